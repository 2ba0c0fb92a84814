"""What to tell a user whose file is in a dialect that another project's tool must convert first."""

import re
import shlex

_TO_LINALG = "torch-backend-to-linalg-on-tensors-backend-pipeline"
_NAME = re.compile(r"""[`'"!#](torch|stablehlo|chlo|vhlo|mhlo)[.'"<]""")


def advice_for(error: str, shown: str, source: str | bytes) -> str | None:
    """Return a message with the converting command, if an error of MLIR's names such a dialect."""
    if not (found := _NAME.search(error.replace(shown, ""))):
        return None
    file = shlex.quote(f"./{shown}" if shown.startswith("-") else shown)
    if found[1] == "torch":
        is_onnx = "torch.onnx" in source if isinstance(source, str) else b"torch.onnx" in source
        first = f"{'torch-onnx' if is_onnx else 'torchdynamo-export'}-to-torch-backend-pipeline"
        dialect, package = "the torch dialect", "torch-mlir"
        command = f"torch-mlir-opt {file} --{first} --{_TO_LINALG}"
    else:
        dialect, package = "StableHLO", "iree-base-compiler"
        command = f"iree-opt {file} --iree-stablehlo-input-transformation-pipeline"
    command += " -o linalg.mlir"
    return f"{shown} is in {dialect}: install {package}, and convert it with `{command}`"
