"""Run the node tests that come with the onnx package through `vkrun.load`, and count the outcomes.

A wrong result is put down to torch-mlir if the reference, which runs the same linalg on the CPU,
gives what the device gave. The status is 1 if any other result is wrong.
"""

import argparse
import collections
import fnmatch
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.backend.test.case import node

import vkrun

PASSED, NOT_LOWERED, REFUSED = "passed", "not lowered by torch-mlir", "refused by vkrun"
MISLOWERED, WRONG = "wrong in torch-mlir's linalg", "wrong"


def outcome_of(case: Any, folder: Path) -> tuple[str, str]:
    """Return what becomes of one test, and why."""
    onnx.save(case.model, path := folder / "model.onnx")
    try:
        model = vkrun.load(path)
    except vkrun.Error as error:
        is_theirs = "torch-mlir" in str(error) or "cannot be imported" in str(error)
        return NOT_LOWERED if is_theirs else REFUSED, str(error)
    for given, wanted in case.data_sets:
        inputs, expected = ([*map(_as_array, each)] for each in (given, wanted))
        found = _results(model, inputs)
        if not (difference := _difference(found, expected, case)):
            continue
        try:
            on_cpu = _results(vkrun.reference(path), inputs)
        except vkrun.Error as error:
            return WRONG, f"{difference}; {error}"
        if isinstance(found, str):
            return MISLOWERED if isinstance(on_cpu, str) else REFUSED, difference
        is_theirs = not isinstance(on_cpu, str) and not _difference(found, on_cpu, case)
        return MISLOWERED if is_theirs else WRONG, difference
    return PASSED, ""


def _as_array(value: Any) -> Any:
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def _results(model: Any, inputs: list[Any]) -> list[Any] | str:
    """Return the results of a call, or its error."""
    try:
        found = model(*map(np.asarray, inputs))
    except vkrun.Error as error:
        return str(error)
    return [*found] if isinstance(found, tuple) else [found]


def _difference(found: list[Any] | str, expected: list[Any], case: Any) -> str:
    if isinstance(found, str):
        return found
    for a, b in zip(found, map(np.asarray, expected), strict=True):
        if a.shape != b.shape:
            return f"the shape is {a.shape}, not {b.shape}"
        agrees = a == b
        if b.dtype.kind not in "biu":
            # The tests allow a thousandth, which is less than one step of the narrow floats.
            rtol = max(case.rtol, 2**-6 if b.dtype.name == "bfloat16" else 0)
            agrees = np.isclose(a.astype(float), b.astype(float), rtol, case.atol, equal_nan=True)
        if not agrees.all():
            return f"{a[~agrees][:3]} should be {b[~agrees][:3]}"
    return ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="such as 'test_scatter*'")
    patterns, counts = parser.parse_args().patterns, collections.Counter[str]()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        for case in node.collect_testcases(None):
            if any(fnmatch.fnmatch(case.name, pattern) for pattern in patterns):
                outcome, reason = outcome_of(case, Path(folder))
                counts[outcome] += 1
                reason = " ".join(reason.replace(f"{folder}/", "").split())
                print(case.name, outcome, reason[:200], sep=": ", flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()))
    sys.exit(bool(counts[WRONG]))


if __name__ == "__main__":
    main()
