"""Values as text that reads back to the same bits, and as files."""

import io
import json
import math
from typing import Any

import numpy as np

from vkrun.base import files
from vkrun.base.errors import InputError
from vkrun.values import npy, pictures
from vkrun.values.dtypes import Array, is_float, name_of, type_text
from vkrun.values.file_formats import SEPARATORS, Format, format_to_write
from vkrun.values.value import Value

MAX_SHOWN = 64  # A longer buffer is abridged to its two ends.
_SHOWN_AT_EACH_END = 8


def format_number(number: Any) -> str:
    """Return the shortest text that reads back as this NumPy scalar."""
    if name_of(number.dtype) != "bf16":
        return str(number).removesuffix(".0")
    with np.errstate(over="ignore"):
        texts = (f"{float(number):.{digits}g}" for digits in range(1, 9))
        return next((text for text in texts if type(number)(float(text)) == number), "nan")


def format_value(value: Value) -> str:
    """Return a value in the syntax of `--args`. A long one is abridged to its two ends."""
    if value.layout is not None:
        if sum(field.size for _, field in value.fields()) <= MAX_SHOWN:
            return json.dumps(to_json(value), separators=(",", ":"))
        return ", ".join(
            f"{path[1:]}={format_value(Value(field))}" for path, field in value.fields()
        )
    flat = value.array.reshape(-1)
    if flat.size <= MAX_SHOWN:
        numbers = [format_number(number) for number in flat]
    else:
        ends = flat[:_SHOWN_AT_EACH_END], flat[-_SHOWN_AT_EACH_END:]
        numbers = [*map(format_number, ends[0]), "...", *map(format_number, ends[1])]
    return f"{type_text(value.array)}={','.join(numbers)}"


def to_json(value: Value) -> Any:
    """Return a value as lists and dicts for strict JSON."""
    if value.layout is not None:
        from vkrun.spirv.packing import unpack

        return strict_json(unpack(value.layout, value.array.data))
    array = value.array
    if not is_float(array.dtype):
        return array.tolist()
    with np.errstate(invalid="ignore"):  # Converting a signalling NaN would warn.
        wide = array.astype(np.float64)
    return wide.tolist() if np.isfinite(wide).all() else strict_json(wide.tolist())


def strict_json(item: Any) -> Any:
    """Return nested data with NaN and the infinities as strings, since JSON has no such numbers."""
    if isinstance(item, dict):
        return {key: strict_json(value) for key, value in item.items()}
    if isinstance(item, (list, tuple)):
        return [strict_json(value) for value in item]
    return str(item) if isinstance(item, float) and not math.isfinite(item) else item


def check_savable(value: Value, path: str, has_type: bool = False) -> None:
    """Refuse a file that cannot hold a value of this type and shape, before any work is done."""
    format_ = format_to_write(path, has_type)
    if value.layout is not None and format_ in (Format.TABLE, Format.PICTURE):
        raise InputError("a struct block is no table or picture: save it as .json, .npy or .bin")
    if format_ is Format.PICTURE:
        pictures.check_picture(value.array, files.suffix_of(path))


def file_contents(value: Value, path: str, has_type: bool = False) -> bytes | memoryview:
    """Return the bytes of a file that holds the value, in the format of the path's suffix.

    With `has_type`, the user has stated a type, so an unknown suffix means raw bytes.
    """
    match format_to_write(path, has_type):
        case Format.NPY:
            return npy.write_npy(value.array)
        case Format.PICTURE:
            return pictures.picture_file(value.array, files.suffix_of(path))
        case Format.JSON:
            return json.dumps(to_json(value)).encode() + b"\n"
        case Format.TABLE:
            return _table_file(value.array, SEPARATORS[files.suffix_of(path)])
        case Format.RAW:
            return value.raw.data


def _table_file(array: Array, separator: str) -> memoryview:
    stream = io.BytesIO()
    for row in array.reshape(-1, array.shape[-1] if array.ndim > 1 and array.size else 1):
        stream.write(f"{separator.join(map(format_number, row))}\n".encode())
    return stream.getbuffer()
