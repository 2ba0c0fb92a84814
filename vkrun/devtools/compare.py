"""`assert_close`, apart from its signature: importing `vkrun.testing` must not import NumPy."""

from typing import Any

import numpy as np

from vkrun.base.errors import InputError
from vkrun.runtime.buffer import Buffer
from vkrun.values.comparison import Tolerance, compare
from vkrun.values.dtypes import NAMES, Array, convert, name_of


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


def _numbers(given: Any, what: str) -> Array:
    array = given.numpy() if isinstance(given, Buffer) else np.asarray(given)
    if array.dtype.kind == "b":
        return array.astype(np.uint8)
    if name_of(array.dtype) not in NAMES:
        raise InputError(f"{what} holds {array.dtype}, which is no element type of a kernel")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
