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
_MIN_REMEMBERED_BYTES, _MAX_REMEMBERED = 32 << 10, 1 << 18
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
        self._by_place: dict[tuple[int, int, int], str] = {}  # What each range held last time.
        self._scratch = bytearray()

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

    def add(
        self, data: bytes | memoryview, suffix: str = ".bin", storage: object = None, start: int = 0
    ) -> str:
        """Return the path for data, relative to the capture. It may be from `start` in a storage.

        Chunks are cut at fixed offsets there, so that different ranges of one storage share them.
        """
        view, start = memoryview(data), 0 if storage is None else start
        # A raw file must not look like one of NumPy's.
        if suffix == ".bin" and (len(view) > _MAX_WHOLE_BYTES or view[:6] == _NPY_START):
            inner = range(-start % CHUNK_BYTES or CHUNK_BYTES, len(view), CHUNK_BYTES)
            cuts = itertools.pairwise([0, *inner, len(view)])
            names = [self._add_file(view[a:b], suffix, (id(storage), start + a)) for a, b in cuts]
            view, suffix = memoryview("".join(f"{x}\n" for x in names).encode()), CHUNK_LIST_SUFFIX
        return f"{BLOB_FOLDER}/{self._add_file(view, suffix, (id(storage), start))}"

    def _add_file(self, view: memoryview, suffix: str, place: tuple[int, int]) -> str:
        if suffix != ".bin" or len(view) < _MIN_REMEMBERED_BYTES:
            return self._add_by_hash(view, _digest(view) + suffix)
        address = None
        if self._period is not None and isinstance(view.obj, mmap.mmap):
            address = ctypes.addressof(ctypes.c_char.from_buffer(view)), len(view)
            if address in self._by_address:
                return self._by_address[address]
        # Comparing takes a third of the time of hashing, and most memory has not changed.
        name = self._by_place.get(key := (*place, len(view)))
        if not (name and self._holds(name, view)):
            is_zeros = _ZEROS == view  # noqa: SIM300
            name = self._add_by_hash(view, (self._zeros if is_zeros else _digest(view)) + suffix)
            if len(self._by_place) >= _MAX_REMEMBERED:
                self._by_place.clear()
            self._by_place[key] = name
        if address:
            self._by_address[address] = name
        return name

    def _add_by_hash(self, view: memoryview, name: str) -> str:
        if not os.path.exists(path := os.path.join(self._folder, name)):
            self._unwritten[path] = view
        return name

    def _holds(self, name: str, view: memoryview) -> bool:
        """Return whether a stored file has these bytes."""
        if len(self._scratch) != len(view):
            self._scratch = bytearray(len(view))
        try:
            with open(os.path.join(self._folder, name), "rb", buffering=0) as file:
                return file.readinto(self._scratch) == len(view) and self._scratch == view
        except OSError:
            return False


def _digest(data: bytearray | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
