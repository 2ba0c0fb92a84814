"""Lowering torch-mlir's own dialect to linalg, in another process, since its passes may crash."""

import importlib.util
import os
import re
import subprocess
import sys

from vkrun.base import external
from vkrun.base.errors import InputError, UnsupportedError, printable

FROM_ONNX = "torch-onnx-to-torch-backend-pipeline"
FROM_FX = "func.func(torch-match-quantized-custom-ops),torchdynamo-export-to-torch-backend-pipeline"
_TO_LINALG = "torch-backend-to-linalg-on-tensors-backend-pipeline"
_MOST_SECONDS = 600  # On a few ops, its patterns never come to an end.
_SHIFT = re.compile(rb"%(\d+) = arith\.sh(l|ru|rs)i (%\w+), (%in\w*) : i(\d+)")
_OP = re.compile(r'name = "((?:onnx|torch)\.[\w.]+)"|"((?:onnx|torch)\.[\w.]+)"\(')
_CULPRIT = re.compile(r"onnx|torch\.(?!operator|constant|prim\.)")  # The others only feed an op.


def find_tool() -> str | None:
    """Return the path of `torch-mlir-opt` in its package, without importing that."""
    found = importlib.util.find_spec("torch_mlir")
    folders = found.submodule_search_locations or () if found else ()
    name = "torch-mlir-opt" + ".exe" * (sys.platform == "win32")
    return next(
        filter(os.path.exists, (os.path.join(x, "_mlir_libs", name) for x in folders)), None
    )


def missing(package: str | None, extra: str) -> UnsupportedError:
    """Return the error for a package of an extra that is not installed."""
    return UnsupportedError(
        f"this model needs the package {package}: install vkrun's extra, `pip install '.[{extra}]'`"
    )


def cause_of(error: Exception) -> str:
    """Return the start of another library's error, on one line."""
    return printable(" ".join(str(error).split())[:300] or type(error).__name__)


def to_linalg(module: bytes, first_passes: str, subject: str) -> bytes:
    """Return the text of a module, given as text or as bytecode, in linalg on tensors."""
    if (tool := find_tool()) is None:
        raise UnsupportedError("this torch-mlir has no torch-mlir-opt: install a current one")
    pipeline = f"--pass-pipeline=builtin.module({first_passes},{_TO_LINALG})"
    command = [tool, pipeline, "--mlir-disable-threading"]
    try:
        result = external.run(command, module, seconds=_MOST_SECONDS)
    except subprocess.TimeoutExpired:
        raise InputError(f"torch-mlir has not lowered {subject} in {_MOST_SECONDS} s") from None
    if result.returncode == 0:
        return _SHIFT.sub(_defined_shift, result.stdout)
    said = result.stderr.decode(errors="replace")
    errors = re.findall(r"error: (?:loc\(.*?\): )?(.*)", said)
    names = [name for pair in _OP.findall(said) for name in pair if _CULPRIT.match(name)]
    cause = errors[0].partition(" that was explicitly")[0] if errors else "it has crashed"
    what = f"{names[0]} in {subject}" if names else subject
    raise InputError(f"torch-mlir cannot lower {what}: {printable(cause[:300])}")


def _defined_shift(found: re.Match[bytes]) -> bytes:
    """Return a shift that moves all bits out if its amount is large. MLIR's is undefined then."""
    number, kind, value, amount, bits = (each.decode() for each in found.groups())
    own, type_ = f"%shift{number}_", f"i{bits}"
    ops = (
        f"{own}most = arith.constant {int(bits) - 1}",
        f"{own}part = arith.minui {amount}, {own}most",
        f"{own}over = arith.subi {amount}, {own}part",
        f"{own}one = arith.constant 1",
        f"{own}rest = arith.minui {own}over, {own}one",
        f"{own}moved = arith.sh{kind}i {value}, {own}part",
        f"%{number} = arith.sh{kind}i {own}moved, {own}rest",
    )
    return " ".join(f"{op} : {type_}" for op in ops).encode()
