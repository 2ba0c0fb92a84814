"""The memory into which a device copies snapshots and timestamps."""

import dataclasses
import mmap
import os
import sys
from collections.abc import Callable
from typing import NamedTuple

from vkrun.base.integers import round_up
from vkrun.devtools.applications.model.resources import UncapturableError
from vkrun.devtools.applications.process.channel import LayerChannel, LayerRequest

MIN_BLOCK_BYTES = 64 << 10
_MAX_BLOCKS = 1024  # Drivers may allow only 4,096 allocations, and the application needs its own.


@dataclasses.dataclass(eq=False)
class SnapshotBlock:
    """A buffer of the layer's. Unless it is shared, `view` is a copy that must be refreshed."""

    buffer: int
    address: int  # In the application's process.
    is_shared: bool
    view: memoryview
    users: int = 0  # How many command buffers name it. Until they are reset, it must live.


class BlockPlace(NamedTuple):
    """A position in a block."""

    block: SnapshotBlock
    offset: int


class BlockPool:
    """The blocks of one device, which together never pass a limit.

    Only reading a shared block can be done at any time. All else needs the layer to be waiting.
    """

    def __init__(self, channel: LayerChannel, limit: int, make_room: Callable[[], bool]) -> None:
        """Start empty. `make_room` waits for some work to end, and returns False if none does."""
        self._channel, self.limit, self._make_room = channel, limit, make_room
        self._all: list[SnapshotBlock] = []
        self._idle: list[SnapshotBlock] = []
        self.are_all_shared = True

    @property
    def busy_bytes(self) -> int:
        return _size_of(self._all) - _size_of(self._idle)

    def acquire(self, needed: int, preferred: int) -> SnapshotBlock:
        """Return a block of at least `needed` bytes. A new one has `preferred`, if those fit."""
        needed = round_up(needed, MIN_BLOCK_BYTES)
        preferred = max(round_up(preferred, MIN_BLOCK_BYTES), needed)
        while needed <= self.limit:
            if block := self._reuse(needed, 2 * preferred):
                return block
            self._free_idle(preferred)  # So memory grows only while more is in use at once.
            for size in preferred, needed:
                self._free_idle(_size_of(self._all) + size - self.limit)
                if _size_of(self._all) + size <= self.limit and len(self._all) < _MAX_BLOCKS:
                    return self._allocate(size)
            if block := self._reuse(needed, self.limit):
                return block
            if not self._make_room():
                break
        raise UncapturableError(
            f"its snapshots do not fit in {self.limit >> 20:,} MiB beside the others that are "
            "recorded: raise --snapshot-memory, or choose fewer dispatches"
        )

    def recycle(self, block: SnapshotBlock) -> None:
        self._idle.append(block)

    def _reuse(self, least: int, most: int) -> SnapshotBlock | None:
        fitting = [each for each in self._idle if least <= len(each.view) <= most]
        if block := min(fitting, key=lambda each: len(each.view), default=None):
            self._idle.remove(block)
        return block

    def _free_idle(self, wanted: int) -> None:
        for block in [each for each in self._idle if not each.users]:
            if wanted > 0:
                wanted -= len(block.view)
                self._idle.remove(block)
                self._all.remove(block)
                self._channel.request(LayerRequest.FREE_BLOCK, block.buffer)

    def _allocate(self, size: int) -> SnapshotBlock:
        if sys.platform != "linux":
            raise UncapturableError("snapshots need Linux")
        try:
            with open(os.memfd_create("vkrun-snapshots"), "r+b") as file:
                file.truncate(size)
                mapping = mmap.mmap(file.fileno(), size)
                self._channel.request(LayerRequest.ALLOCATE_BLOCK, size, files=[file.fileno()])
        except ConnectionError:
            raise
        except OSError as error:
            raise UncapturableError(f"its snapshots got no memory: {error.strerror}") from None
        buffer, address, is_shared = self._channel.receive_words(3)
        if not buffer:
            raise UncapturableError("the device has no memory left for its snapshots")
        self.are_all_shared &= bool(is_shared)
        self._all.append(SnapshotBlock(buffer, address, bool(is_shared), memoryview(mapping)))
        return self._all[-1]

    def read(self, place: BlockPlace, size: int, refreshes: bool) -> memoryview:
        """Return a view of some bytes, which is valid until the block is next used."""
        block, offset = place
        view = block.view[offset : offset + size]
        if refreshes and not block.is_shared:
            self._channel.read_host_memory(block.address + offset, view)
        return view

    def clear(self, place: BlockPlace, size: int) -> None:
        block, offset = place
        block.view[offset : offset + size] = bytes(size)
        if not block.is_shared:
            self._channel.request(LayerRequest.CLEAR_HOST_MEMORY, block.address + offset, size)

    def close(self) -> None:
        """Have the layer free every block, before the application destroys the device."""
        for block in self._all:
            self._channel.request(LayerRequest.FREE_BLOCK, block.buffer)
        self._all, self._idle = [], []


def _size_of(blocks: list[SnapshotBlock]) -> int:
    return sum(len(each.view) for each in blocks)
