"""Choosing the format of a file of values. Its name decides, and raw bytes are never a default."""

import enum
import re

from vkrun.base import files
from vkrun.base.errors import InputError
from vkrun.values import npy, pictures
from vkrun.values.dtypes import DType


class Format(enum.Enum):
    """The formats that vkrun reads and writes."""

    NPY = enum.auto()
    TABLE = enum.auto()
    JSON = enum.auto()
    PICTURE = enum.auto()
    RAW = enum.auto()


SEPARATORS = {".csv": ",", ".tsv": "\t", ".txt": " "}
FORMATS = {
    ".npy": Format.NPY,
    ".json": Format.JSON,
    **dict.fromkeys(SEPARATORS, Format.TABLE),
    **dict.fromkeys(pictures.FORMATS, Format.PICTURE),
    **dict.fromkeys([".bin", ".raw"], Format.RAW),
}
# Files of these kinds have a structure of their own, so they are not the bytes of an array, even if
# the user gives a type.
FOREIGN_SUFFIXES = frozenset(
    [
        *(".npz", ".pkl", ".pickle", ".pt", ".pth", ".safetensors", ".gguf", ".onnx", ".pb"),
        *(".h5", ".hdf5", ".hdf", ".nc", ".mat", ".fits", ".nii", ".parquet", ".feather", ".arrow"),
        *(".xlsx", ".xls", ".ods", ".toml", ".yaml", ".yml", ".xml", ".jsonl"),
        *(".exr", ".hdr", ".pfm", ".avif", ".heic", ".jxl", ".dds", ".ktx", ".ktx2", ".dcm"),
        *(".wav", ".flac", ".mp3", ".gz", ".bz2", ".xz", ".zst", ".zip", ".tar"),
    ]
)
_CONTROL_CHARACTER = re.compile(rb"[\0-\x08\x0e-\x1f]")
_LINE_OF_NUMBERS = re.compile(
    rb'(?:\A(?:\xef\xbb\xbf)?|[\r\n])[ \t"]*[-+]?\.?\d[-+.\deE,; \t"]*+(?:[\r\n]|\Z)'
)


def format_to_read(path: str, data: bytes, stated: DType | None) -> Format:
    """Return the format of a file that holds `data`. `stated` is the type in front of it, if any.

    Under a name that says nothing, as that of a pipe, a table and an .npy file are known by their
    contents.
    """
    suffix = files.suffix_of(path)
    named = FORMATS.get(suffix)
    if named in (None, Format.RAW) and data.startswith(npy.MAGIC):
        return Format.NPY
    if named:
        return named
    if suffix in FOREIGN_SUFFIXES:
        if stated is not None and stated.itemsize == 1:
            return Format.RAW  # A kernel may well take the bytes of such a file, to decode them.
        raise InputError(f"a {suffix} file is not read: save one array as .npy or .csv")
    if _LINE_OF_NUMBERS.search(data) and not _CONTROL_CHARACTER.search(data):
        return Format.TABLE
    if stated is None:
        raise InputError(
            "its name does not tell its format: for raw bytes, name it .bin or put a type in "
            "front, as in f32=@FILE; for a table, name it .csv"
        )
    return Format.RAW


def format_to_write(path: str, has_type: bool) -> Format:
    """Return the format that a file of this name gets. `has_type` says that a type is in front."""
    suffix = files.suffix_of(path)
    if suffix in FORMATS:
        return FORMATS[suffix]
    if has_type and suffix not in FOREIGN_SUFFIXES:
        return Format.RAW
    hint = "" if suffix in FOREIGN_SUFFIXES else ", or for raw bytes put its type in front of the @"
    raise InputError(f"vkrun writes no such format: name it .npy, .csv, .json, .png or .bin{hint}")
