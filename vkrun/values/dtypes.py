"""Element types, and conversion that never changes a value by more than rounding."""

from typing import Any

import numpy as np

from vkrun.base.errors import InputError, quoted

Array = np.ndarray[Any, np.dtype[Any]]
DType = np.dtype[Any]

NAMES = ("i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64", "f16", "bf16", "f32", "f64")
_LONG_PREFIXES = {"bfloat": "bf", "float": "f", "uint": "u", "int": "i", "ui": "u", "si": "i"}


def dtype_named(text: str) -> DType:
    """Return the type for a name such as "f32", in any letter case, or as NumPy or MLIR has it."""
    name = text.lower()
    prefix = name.rstrip("0123456789")
    name = _LONG_PREFIXES.get(prefix, prefix) + name[len(prefix) :]
    if name not in NAMES:
        raise InputError(
            f"{quoted(text[:40])} is not an element type; those are: {', '.join(NAMES)}"
        )
    if name == "bf16":
        import ml_dtypes

        bfloat: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
        return bfloat
    dtype: np.dtype[Any] = np.dtype(f"{name[0]}{int(name[1:]) // 8}")
    return dtype


def name_of(dtype: DType) -> str:
    """Return the short name of a type, such as "f32" or "u8"."""
    return "bf16" if dtype.name == "bfloat16" else f"{dtype.kind}{dtype.itemsize * 8}"


def is_float(dtype: DType) -> bool:
    return "f" in name_of(dtype)


def type_text(array: Array) -> str:
    """Return an array's shape and element type, as in 2x3xf32."""
    return "x".join([*map(str, array.shape), name_of(array.dtype)])


def convert(array: Array, dtype: DType) -> Array:
    """Return the array in another type, rounding floats. A value that does not fit is refused."""
    if array.dtype == dtype:
        return array
    with np.errstate(all="ignore"):
        source = array.astype(np.float64) if is_float(array.dtype) else array
        if is_float(dtype):
            result = source.astype(np.float64).astype(dtype)
            fits = np.isfinite(result) | ~np.isfinite(source)
        elif is_float(source.dtype):
            limits = np.iinfo(dtype)
            result = source.astype(dtype)
            fits = (
                (source == np.floor(source))
                & (source >= limits.min)
                & (source < float(limits.max + 1))
            )
        else:
            result = source.astype(dtype)
            fits = (result.astype(source.dtype) == source) & ((result < 0) == (source < 0))
    if not np.all(fits):
        position = int(np.argmin(fits))
        where = f" (element {position})" if array.size > 1 else ""
        raise InputError(f"{source.flat[position]}{where} does not fit in {name_of(dtype)}")
    return result
