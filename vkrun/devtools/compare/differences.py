"""Comparing results: with expected values for `assert_close`, and with each other for `diff`."""

from typing import Any, NamedTuple

import numpy as np

from vkrun.base.errors import InputError, counted
from vkrun.runtime.device.buffer import Buffer
from vkrun.values.comparison import Tolerance, compare, compare_values
from vkrun.values.dtypes import NAMES, Array, convert, name_of, type_text
from vkrun.values.value import Value

_EXACT = Tolerance(rtol=0)
# By the name of a type, how much another order of sums may change a result.
_ROUGH_TOLERANCES = {"float64": 1e-9, "float32": 1e-3, "float16": 2e-2, "bfloat16": 1e-1}


class Run(NamedTuple):
    """The outputs of one case on one device."""

    name: str
    backend: str
    outputs: dict[tuple[int, int], tuple[str, Value]]  # By launch and argument.
    written: set[tuple[int, int]]  # Any other output is reported only if it differs.
    guesses: list[str]
    grids: list[tuple[int, ...] | None]  # For each launch.
    subgroup_size: int | None  # None if the results do not depend on it.


def mismatch_report(
    actual: Any, expected: Any, rtol: float | None, atol: float | None, ulp: int | None
) -> str | None:
    found, wanted = _numbers(actual, "actual"), _numbers(expected, "expected")
    if wanted.ndim and wanted.shape != found.shape:
        return f"the result has the shape {found.shape}; expected {wanted.shape}"
    try:
        wanted = np.broadcast_to(convert(wanted, found.dtype), found.shape)
    except InputError as error:
        return f"the result cannot be as expected: {error}"
    mismatch = compare("the result", found, wanted, Tolerance(rtol, atol, ulp))
    return mismatch.report() if mismatch else None


def agrees_roughly(found: Any, expected: Any) -> bool:
    """Whether two results differ by no more than another order of sums explains.

    A float may be off by a small part of its own size plus the typical size.
    """
    if found.shape != expected.shape:
        return False
    if not (tolerance := _ROUGH_TOLERANCES.get(expected.dtype.name)):
        return bool(np.array_equal(found, expected))
    with np.errstate(all="ignore"):
        found, expected = found.astype(float), expected.astype(float)
        finite = np.abs(expected[np.isfinite(expected)])
        typical = np.median(finite) if finite.size else 0
        return bool(np.allclose(found, expected, tolerance, tolerance * typical, equal_nan=True))


def _numbers(given: Any, what: str) -> Array:
    array = given.numpy() if isinstance(given, Buffer) else np.asarray(given)
    if array.dtype.kind == "b":
        return array.astype(np.uint8)
    if name_of(array.dtype) not in NAMES:
        raise InputError(f"{what} holds {array.dtype}, which is no element type of a kernel")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def compare_runs(reference: Run, run: Run, tolerance: Tolerance) -> list[dict[str, Any]]:
    if reference.outputs.keys() != run.outputs.keys():
        raise InputError(f"{reference.name} and {run.name} do not have the same arguments")
    rows = []
    for key, (what, expected) in reference.outputs.items():
        actual = run.outputs[key][1]
        kinds = [str(value.layout or type_text(value.array)) for value in (expected, actual)]
        if kinds[0] != kinds[1]:
            raise InputError(
                f"{what} is {kinds[0]} for {reference.name}, but {kinds[1]} for {run.name}"
            )
        differences = compare_values(what, actual, expected, _EXACT)
        if not (differences or key in run.written):
            continue
        failing = compare_values(what, actual, expected, tolerance) if differences else []
        lines = [mismatch.report("got", "against") for mismatch in failing] or [
            f"{found.what}: {counted(found.differing, 'element')} of {found.total:,} not "
            f"identical, all within the tolerance\n  {found.worst_errors()}"
            for found in differences
        ]
        rows.append(
            {
                "reference": reference.name,
                "run": run.name,
                "argument": key[1],
                "within_tolerance": not failing,
                "differences": [found.to_json() for found in differences],
                "report": f"{run.name} against {reference.name}: "
                + ("\n".join(lines) or f"{what}: identical"),
            }
        )
    return rows


def error_maps(pairs: list[tuple[Run, Run]]) -> dict[str, tuple[Array, Array]]:
    maps = {
        f"{what}\n{run.name}\nagainst {reference.name}": (run.outputs[key][1].array, value.array)
        for reference, run in pairs
        for key, (what, value) in reference.outputs.items()
        if key in run.written and value.array.ndim >= 2 and value.array.size
    }
    if not maps:
        raise InputError(
            "--plot needs an output with two dimensions: give it a shape, as in 64x64xf32"
        )
    return maps
