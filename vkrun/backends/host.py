"""Raw host memory: addresses, and copies to and from a backend's mapped memory."""

import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

import _cffi_backend

from vkrun.backends.protocol import Pointer, Region

ffi: Any = _cffi_backend.FFI()
CHAR_POINTER = ffi.typeof("char *")
UINTPTR = ffi.typeof("uintptr_t")
_LARGE_COPY_BYTES = 4 << 20
_COPY_THREADS = min(4, os.cpu_count() or 1)

Copy = Callable[[Pointer, Pointer, int], object]


def pointer_to(address: int) -> Pointer:
    return ffi.cast(CHAR_POINTER, address)


def address_of(memory: object) -> int:
    """Return the address of a cffi pointer, or of a contiguous object with the buffer protocol."""
    return int(
        ffi.cast(UINTPTR, memory if isinstance(memory, ffi.CData) else ffi.from_buffer(memory))
    )


def prefer_huge_pages(pointer: Pointer, size: int) -> None:
    """Ask Linux for huge pages, which spare a large array most faults and misses of the TLB."""
    if sys.platform == "linux":
        import ctypes
        import mmap

        start = address_of(pointer)
        skipped = -start % mmap.PAGESIZE
        place, length = ctypes.c_void_p(start + skipped), ctypes.c_size_t(size - skipped)
        ctypes.CDLL(None).madvise(place, length, mmap.MADV_HUGEPAGE)  # A refusal changes nothing.


def copier(size: int) -> Copy:
    """Return the fastest function that copies this many bytes between separate places."""
    move: Copy = ffi.memmove
    return _copy_in_parallel if size >= _LARGE_COPY_BYTES else move


def _copy_in_parallel(destination: Pointer, source: Pointer, size: int) -> None:
    # One core cannot fill the memory bus. Unlike cffi's memmove, that of ctypes releases the GIL.
    import ctypes
    import threading

    to, origin, share = address_of(destination), address_of(source), size // _COPY_THREADS
    threads = []
    done = 0
    try:
        for _ in range(_COPY_THREADS - 1):
            thread = threading.Thread(target=ctypes.memmove, args=(to + done, origin + done, share))
            try:
                thread.start()
            except RuntimeError:  # No thread to be had, as at interpreter shutdown.
                break
            threads.append(thread)
            done += share
        ctypes.memmove(to + done, origin + done, size - done)
    finally:
        for thread in threads:
            thread.join()


class Staging:
    """Copies host regions into mapped memory before a launch, and the written parts back after."""

    def __init__(self) -> None:
        self._loads: list[tuple[Copy, int, Pointer, int]] = []
        self._stores: list[tuple[Copy, int, int, Pointer, int]] = []
        self._paddings: list[tuple[Pointer, bytes]] = []
        # For mapped memory that is not coherent.
        self.after_loading: list[Callable[[], None]] = []
        self.before_storing: list[Callable[[], None]] = []

    def add(self, region: Region, mapped: Pointer) -> None:
        data, padding = mapped + region.lead, region.extent - region.lead - region.size
        index = region.argument
        self._loads.append((copier(region.size), index, data, region.size))
        for offset, size in region.writes:
            self._stores.append((copier(size), index, offset, data + offset, size))
        ffi.memmove(data + region.size, bytes(padding), padding)
        if padding and region.writes:
            self._paddings.append((data + region.size, bytes(padding)))

    def load(self, pointers: Sequence[Pointer]) -> None:
        # Buffers that are only written go in too: a kernel may leave parts of them as they were.
        for copy, index, mapped, size in self._loads:
            copy(mapped, pointers[index], size)
        for mapped, zeros in self._paddings:
            ffi.memmove(mapped, zeros, len(zeros))
        for flush in self.after_loading:
            flush()

    def store(self, pointers: Sequence[Pointer]) -> None:
        for invalidate in self.before_storing:
            invalidate()
        for copy, index, offset, mapped, size in self._stores:
            copy(pointers[index] + offset if offset else pointers[index], mapped, size)
