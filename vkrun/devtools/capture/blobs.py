"""Storing the data of a capture by its contents, so that equal data is stored once."""

import ctypes
import hashlib
import itertools
import mmap
import os

from vkrun.base import files
from vkrun.values.chunk_lists import CHUNK_LIST_SUFFIX

BLOB_FOLDER = "blobs"
CHUNK_BYTES = 256 << 10
_MAX_WHOLE_BYTES = 4 * CHUNK_BYTES
_NPY_START = b"\x93NUMPY"  # `values.npy` has it too, but a capture does without NumPy.
_ZEROS = bytearray(CHUNK_BYTES)  # Unlike bytes and views, it compares with a view at full speed.


class BlobStore:
    """Names data by its hash, and collects what the folder does not have yet.

    Large data is cut into chunks, so that a small change to it takes little room.
    """

    def __init__(self, folder: str) -> None:
        self._folder = os.path.join(folder, BLOB_FOLDER)
        files.make_directory(self._folder)
        self._unwritten: dict[files.Path, bytes | memoryview] = {}
        self._zeros = _digest(_ZEROS)
        self._period: object = None
        self._by_address: dict[tuple[int, int], str] = {}

    def take_unwritten(self) -> dict[files.Path, bytes | memoryview]:
        """Return the files that have been added since the last call, and that the folder lacks."""
        unwritten, self._unwritten = self._unwritten, {}
        return unwritten

    def trust_mappings(self, period: object) -> None:
        """Promise that no mapped memory changes until this is called with another value.

        Many dispatches may share one snapshot, which is then hashed only once.
        """
        if period != self._period:
            self._period, self._by_address = period, {}

    def add(self, data: bytes | memoryview, suffix: str = ".bin", start: int = 0) -> str:
        """Return the path for data, relative to the capture. `start` is its offset in a storage.

        Chunks are cut at fixed offsets, so that different ranges of one storage share them.
        """
        view = memoryview(data)
        # A raw file must not look like one of NumPy's.
        if suffix == ".bin" and (len(view) > _MAX_WHOLE_BYTES or view[:6] == _NPY_START):
            cuts = [
                0,
                *range(-start % CHUNK_BYTES or CHUNK_BYTES, len(view), CHUNK_BYTES),
                len(view),
            ]
            names = [self._add_file(view[a:b], suffix) for a, b in itertools.pairwise(cuts)]
            view, suffix = memoryview("".join(f"{x}\n" for x in names).encode()), CHUNK_LIST_SUFFIX
        return f"{BLOB_FOLDER}/{self._add_file(view, suffix)}"

    def _add_file(self, view: memoryview, suffix: str) -> str:
        key = None
        if self._period is not None and len(view) >= 4096 and isinstance(view.obj, mmap.mmap):
            key = ctypes.addressof(ctypes.c_char.from_buffer(view)), len(view)
            if key in self._by_address:
                return self._by_address[key]
        name = (self._zeros if _ZEROS == view else _digest(view)) + suffix  # noqa: SIM300
        if not os.path.exists(path := os.path.join(self._folder, name)):
            self._unwritten[path] = view
        if key:
            self._by_address[key] = name
        return name


def _digest(data: bytearray | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
