"""Comparing two arrays: for `assert_close`, and for kernels that should compute the same."""

from typing import Any

import numpy as np

from vkrun.base.errors import InputError
from vkrun.runtime.device.buffer import Buffer
from vkrun.values.comparison import Tolerance, compare
from vkrun.values.dtypes import NAMES, Array, convert, name_of

# By the name of a type, how much another order of sums may change a result.
_ROUGH_TOLERANCES = {"float64": 1e-9, "float32": 1e-3, "float16": 2e-2, "bfloat16": 1e-1}


def mismatch_report(
    actual: Any, expected: Any, rtol: float | None, atol: float | None, ulp: int | None
) -> str | None:
    """Return how `actual` differs from `expected`, or None if it is within the tolerance."""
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
    """Return whether two results differ by no more than another order of sums explains.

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
