"""Values as text that reads back to the same bits, and as files."""

import json
import math
import os
from typing import Any

import numpy as np

from vkrun.base.errors import InputError
from vkrun.values import npy, pictures
from vkrun.values.dtypes import Array, is_float, name_of, type_text
from vkrun.values.value import Value

MAX_SHOWN = 64  # A longer buffer is abridged to its two ends.
UNREAD_SUFFIXES = (".npz", ".pkl", ".pickle", ".pt", ".xlsx", ".xls", ".exr", ".hdr")
_SHOWN_AT_EACH_END = 8
_SEPARATORS = {".csv": ",", ".tsv": "\t", ".txt": " "}


def format_number(number: Any) -> str:
    """The shortest text that gives this NumPy scalar back."""
    if name_of(number.dtype) != "bf16":
        return str(number).removesuffix(".0")
    with np.errstate(over="ignore"):
        texts = (f"{float(number):.{digits}g}" for digits in range(1, 9))
        return next((text for text in texts if type(number)(float(text)) == number), "nan")


def format_value(value: Value) -> str:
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
    """Strict JSON: NaN and the infinities become strings."""
    if value.layout is not None:
        from vkrun.spirv.packing import unpack

        return strict(unpack(value.layout, value.array.data))
    array = value.array
    if not is_float(array.dtype):
        return array.tolist()
    with np.errstate(invalid="ignore"):  # Converting a signalling NaN would warn.
        wide = array.astype(np.float64)
    return wide.tolist() if np.isfinite(wide).all() else strict(wide.tolist())


def strict(item: Any) -> Any:
    if isinstance(item, dict):
        return {key: strict(value) for key, value in item.items()}
    if isinstance(item, (list, tuple)):
        return [strict(value) for value in item]
    return str(item) if isinstance(item, float) and not math.isfinite(item) else item


def check_savable(value: Value, path: str) -> None:
    if path.lower().endswith(UNREAD_SUFFIXES):
        raise InputError("that format is not written: save it as .npy, .csv, .json or .bin")
    if (suffix := os.path.splitext(path)[1].lower()) in pictures.SUFFIXES:
        pictures.picture_file(value.array, suffix)
    if value.layout is not None and os.path.splitext(path)[1].lower() in _SEPARATORS:
        raise InputError("a struct block is no table: save it as .json, .npy or raw bytes")


def file_contents(value: Value, path: str) -> bytes | memoryview:
    """The suffix chooses the format. An unknown one gives the raw bytes."""
    suffix = os.path.splitext(path)[1].lower()
    if suffix == ".npy":
        return npy.write_npy(value.array)
    if suffix in pictures.SUFFIXES:
        return pictures.picture_file(value.array, suffix)
    if suffix == ".json":
        return json.dumps(to_json(value)).encode() + b"\n"
    if suffix in _SEPARATORS:
        return "".join(
            _SEPARATORS[suffix].join(map(format_number, row)) + "\n" for row in _rows(value.array)
        ).encode()
    return value.raw.data


def _rows(array: Array) -> Array:
    return array.reshape(-1, array.shape[-1] if array.ndim > 1 and array.size else 1)
