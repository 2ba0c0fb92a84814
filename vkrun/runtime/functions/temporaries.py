"""The memory of a call's temporaries, which share storage where their lifetimes allow."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from vkrun.base.errors import InputError
from vkrun.base.integers import round_up
from vkrun.runtime.arguments.spans import BufferView
from vkrun.runtime.device.buffer import new_buffer
from vkrun.runtime.device.engine import Engine
from vkrun.runtime.functions.unroller import Temporary, UnrolledDispatch

_LARGEST_ELEMENT = 16  # A kernel may bind a temporary as an array of vectors.


def memory_on(engine: Engine, source: memoryview | int) -> object:
    """Return device memory with a copy of some bytes, or with so many zeros.

    Kompute has no device memory, so an explicit choice of it keeps everything on the host.
    """
    is_on_host = engine.backends.is_pinned_to_kompute
    return memoryview(bytearray(source)) if is_on_host else new_buffer(engine, source)


class TemporaryMemory:
    """Arenas for temporaries. They are kept for the next call, if that needs the same sizes."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._arenas: list[Any] = []

    @property
    def nbytes(self) -> int:
        """The size of all the arenas."""
        return sum(arena.nbytes for arena in self._arenas)

    def place(self, dispatches: Sequence[UnrolledDispatch]) -> dict[Temporary, object]:
        """Return the memory of each temporary that these dispatches use."""
        lifetimes: dict[Temporary, range] = {}
        memory: dict[Temporary, object] = {}
        for time, dispatch in enumerate(dispatches):
            for each in dispatch.buffers:
                if isinstance(each, Temporary):
                    lifetimes[each] = range(lifetimes.get(each, [time])[0], time + 1)
        target = self._engine.target
        alignment = max(target.offset_alignment, _LARGEST_ELEMENT)
        layouts = _pack(lifetimes, alignment, target.max_storage_bytes)
        sizes = [max(x + _room_for(each) for each, x in layout.items()) for layout in layouts]
        if sizes != [arena.nbytes for arena in self._arenas]:
            self._arenas = [memory_on(self._engine, size) for size in sizes]
        for arena, layout in zip(self._arenas, layouts, strict=True):
            for each, start in layout.items():
                if isinstance(arena, memoryview):
                    memory[each] = arena[start : start + _room_for(each)]
                else:
                    memory[each] = BufferView(arena, start, _room_for(each))
        return memory


def _room_for(temporary: Temporary) -> int:
    if temporary.nbytes < 0:
        raise InputError(f"a buffer cannot have {temporary.nbytes} bytes")
    return round_up(temporary.nbytes or 1, _LARGEST_ELEMENT)


def _pack(
    lifetimes: Mapping[Temporary, range], alignment: int, limit: int
) -> list[dict[Temporary, int]]:
    """Return the offsets in each arena. The largest go first, each into the first gap that fits."""
    layouts: list[dict[Temporary, int]] = []
    # For each arena and each time, the offset and the size of what is there.
    taken: dict[tuple[int, int], list[tuple[int, int]]] = defaultdict(list)
    times = sorted({life[0] for life in lifetimes.values()})  # Any overlap shows at one of these.
    for new in sorted(lifetimes, key=lambda each: -each.nbytes):
        life, size = lifetimes[new], _room_for(new)
        during = times[bisect_left(times, life.start) : bisect_left(times, life.stop)]
        for arena, layout in enumerate([*layouts, {}]):
            start = 0
            for offset, length in sorted({x for time in during for x in taken[arena, time]}):
                if start + size > offset:
                    start = max(start, round_up(offset + length, alignment))
            if not layout or start + size <= limit:
                break
        if not layout:
            layouts.append(layout)
        layout[new] = start
        for time in during:
            taken[arena, time].append((start, size))
    return layouts
