"""Other projects' dialects: those that vkrun reads, and what converts the others."""

import re
import shlex

SUPPORTED = "tm_tensor", "iree_linalg_ext"  # The first began as a copy of the second.
_TO_LINALG = "torch-backend-to-linalg-on-tensors-backend-pipeline"
_NAME = re.compile(r"""[`'"!#](torch|stablehlo|chlo|vhlo|mhlo)[.'"<]""")


def are_in(text: str) -> bool:
    """Return whether a text may have an op of the supported dialects, which MLIR does not know."""
    return any(f"{dialect}." in text for dialect in SUPPORTED)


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
