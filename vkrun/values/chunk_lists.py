"""Raw bytes that are kept in several files. A list names those, one on each line, in order."""

import os
import re

from vkrun.base import files
from vkrun.base.errors import InputError, quoted

CHUNK_LIST_SUFFIX = ".chunks"
_MAX_LIST_BYTES = 64 << 20


def chunk_paths(path: str) -> list[str]:
    """Return the files of a list, which all lie beside it."""
    names = files.read_text(path, _MAX_LIST_BYTES).split()
    for name in names:
        if not re.fullmatch(r"\w[\w.-]*", name):
            raise InputError(f"{files.shown(path)} has {quoted(name[:40])}, which is no plain name")
    return [os.path.join(os.path.dirname(path), name) for name in names]


def read_chunks(path: str, limit: int) -> bytearray:
    """Return the bytes that a list stands for, or refuse more than `limit` of them."""
    data = bytearray()
    for chunk in chunk_paths(path):
        data += files.read_bytes(chunk, limit)
        if len(data) > limit:
            raise InputError(f"{files.shown(path)} is larger than the limit of {limit:,} bytes")
    return data
