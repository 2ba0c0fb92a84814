"""Planning the copies around a dispatch, and putting its memory together from them."""

import collections
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from vkrun.devtools.applications.model.arguments import BoundMemory
from vkrun.devtools.applications.model.resources import BufferRange
from vkrun.devtools.applications.model.textures import ImageRange, TexelLayout
from vkrun.devtools.applications.process.channel import LayerCommand
from vkrun.devtools.applications.sessions.blocks import BlockPlace
from vkrun.devtools.applications.sessions.recordings import CommandRecording

# A smaller range is quicker to copy again than to look for.
_MIN_REMEMBERED_BYTES, _MAX_REMEMBERED = 16 << 10, 256


class MemoryCopy(NamedTuple):
    """A copy of some bytes of a storage: in a block, or at hand."""

    storage: object
    start: int
    size: int
    place: BlockPlace | bytes
    texels: TexelLayout | None = None

    def part(self, storage: object, start: int, size: int) -> "MemoryCopy | None":
        """Return the copy of a range, if this is a plain copy that has all of it."""
        skipped = start - self.start
        if storage is not self.storage or not 0 <= skipped <= self.size - size:
            return None
        if self.texels or isinstance(self.place, bytes):
            return None
        return MemoryCopy(
            storage, start, size, self.place._replace(offset=self.place.offset + skipped)
        )


class CopyPlanner:
    """Plans the copies of one command buffer. It copies a range again only after a write to it."""

    def __init__(self, recording: CommandRecording[Any]) -> None:
        self._recording = recording
        self._current = collections.defaultdict[object, list[MemoryCopy]](list)  # By storage.

    def forget(self, storage: object = None, start: int = 0, size: int = 1 << 64) -> None:
        """Take note of a write to a range, or to anything at all."""
        if storage is None:
            self._current.clear()
        elif copies := self._current.get(storage):
            copies[:] = [x for x in copies if x.start + x.size <= start or start + size <= x.start]

    def copy(self, memory: Iterable[BoundMemory], commands: list[int]) -> list[MemoryCopy]:
        """Return copies of this memory as it is now, and add the commands that make new ones."""
        copies: list[MemoryCopy] = []
        for (storage, start, *_), source, texels, _ in sorted(memory, key=lambda x: -x.memory.size):
            if isinstance(source, bytes):
                copies.append(MemoryCopy(storage, start, len(source), source))
                continue
            known = () if texels else [*copies[:_MAX_REMEMBERED], *self._current.get(storage, ())]
            parts = (each.part(storage, start, source.size) for each in reversed(known))
            if found := next(filter(None, parts), None):
                copies.append(found)
            elif source.size:
                place = self._recording.allocate(source.size)
                commands += _copy_command(source, place)
                copies.append(MemoryCopy(storage, start, source.size, place, texels))
                if source.size >= _MIN_REMEMBERED_BYTES and not texels:
                    earlier = self._current[storage][1 - _MAX_REMEMBERED :]
                    self._current[storage] = [*earlier, copies[-1]]
        return copies[::-1]  # The largest come last, where `assemble` looks first.


def _copy_command(source: BufferRange | ImageRange, place: BlockPlace) -> tuple[int, ...]:
    block, offset = place
    if isinstance(source, ImageRange):
        return LayerCommand.COPY_IMAGE, *source.operands, block.buffer, offset
    buffers = source.buffer.handle, block.buffer
    return LayerCommand.COPY_BUFFER, *buffers, source.offset, offset, source.size


class CopyReader:
    """Reads the copies of one dispatch, each of them once."""

    def __init__(self, read: Callable[[BlockPlace, int], memoryview]) -> None:
        self._read = read
        self._contents: dict[MemoryCopy, memoryview] = {}

    def bytes_of(self, copy: MemoryCopy) -> memoryview:
        if copy not in self._contents:
            place = copy.place
            data = memoryview(place) if isinstance(place, bytes) else self._read(place, copy.size)
            self._contents[copy] = copy.texels.reordered(data) if copy.texels else data
        return self._contents[copy]

    def assemble(
        self, copies: Sequence[MemoryCopy], storage: object, start: int, size: int
    ) -> memoryview:
        """Return a range of a storage. A later copy overrides earlier ones, and gaps are zeros."""
        end = start + size
        inside = [
            x for x in copies if x.storage is storage and x.start < end and start < x.start + x.size
        ]
        if inside and (last := inside[-1]).start <= start and end <= last.start + last.size:
            return self.bytes_of(last)[start - last.start : end - last.start]
        whole = memoryview(bytearray(size))
        for copy in inside:
            first, stop = max(start, copy.start), min(end, copy.start + copy.size)
            part = self.bytes_of(copy)[first - copy.start : stop - copy.start]
            whole[first - start : stop - start] = part
        return whole
