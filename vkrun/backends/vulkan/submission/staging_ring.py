"""Moving data between the host and device memory that the host cannot map."""

import functools
from collections import deque

from vkrun.backends import host
from vkrun.backends.protocol import Pointer
from vkrun.backends.vulkan.resources.memory import Allocator, MemoryKind, Slice
from vkrun.backends.vulkan.submission.commands import CommandBuffer
from vkrun.backends.vulkan.submission.queue import Queue

_SLOTS, _SLOT_BYTES = 4, 2 << 20


class StagingRing:
    """A few reused slots of staging memory. The host copies one while the device copies another."""

    def __init__(self, allocator: Allocator, queue: Queue) -> None:
        self._allocator, self._queue = allocator, queue
        self._slots: list[Slice] = []
        self._busy: set[Slice] = set()  # Those that queued work still uses.

    def upload(self, to: Slice, offset: int, source: Pointer, size: int) -> None:
        """Copy to the device in chunks, the last of which are only queued on return."""
        for done in range(0, size, _SLOT_BYTES):
            slot, part = self._free_slot(), min(size - done, _SLOT_BYTES)
            host.ffi.memmove(slot.pointer, source + done, part)
            slot.flush(part)
            self._copy(slot, to, offset + done, slot, 0, part)

    def download(self, to: Pointer, origin: Slice, offset: int, size: int) -> None:
        arriving: deque[tuple[Slice, int, int]] = deque()
        starts = deque(range(0, size, _SLOT_BYTES))
        while starts or arriving:
            while starts and len(arriving) < _SLOTS:
                slot, done = self._free_slot([each for each, _, _ in arriving]), starts.popleft()
                arriving.append((slot, done, part := min(size - done, _SLOT_BYTES)))
                self._copy(slot, slot, 0, origin, offset + done, part)
                self._queue.flush()
            slot, done, part = arriving.popleft()
            while slot in self._busy and self._queue.advance():
                pass
            slot.invalidate(part)
            host.ffi.memmove(to + done, slot.pointer, part)

    def _copy(self, slot: Slice, *arguments: object) -> None:
        self._busy.add(slot)
        try:
            self._queue.add(CommandBuffer.copy, *arguments)
        finally:
            self._queue.defer(functools.partial(self._busy.discard, slot))

    def _free_slot(self, taken: list[Slice] | None = None) -> Slice:
        """Return the first free slot, so that a loop of transfers repeats its commands."""
        while True:
            for slot in self._slots:
                if slot not in self._busy and slot not in (taken or ()):
                    return slot
            if len(self._slots) < _SLOTS:
                self._slots.append(
                    self._allocator.allocate_dedicated(_SLOT_BYTES, MemoryKind.STAGING)
                )
            elif not self._queue.advance():
                self._busy.clear()  # Nothing is queued, so an interrupt has left these behind.
