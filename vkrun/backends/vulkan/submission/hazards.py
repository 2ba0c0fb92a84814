"""Tracking uses of memory, to find which commands need a barrier in front of them."""

from collections.abc import Sequence

from vkrun.backends.vulkan.resources.memory import EVERYTHING, MemoryUse

# With more accesses than this to one memory, or more memories, a barrier is cheaper than keeping
# and comparing them all.
_MAX_PER_MEMORY, _MAX_MEMORIES = 64, 512


class Hazards:
    """The uses of memory since the last barrier."""

    def __init__(self, earlier: frozenset[MemoryUse] = frozenset()) -> None:
        self._by_memory: dict[object, set[MemoryUse]] = {}
        self.add(list(earlier))

    def __bool__(self) -> bool:
        return bool(self._by_memory)

    def conflict_with(self, uses: Sequence[MemoryUse]) -> bool:
        """Return whether one of these overlaps an earlier use, and either of the two writes."""
        if self._by_memory and (None in self._by_memory or EVERYTHING in uses):
            return True
        if len(self._by_memory) >= _MAX_MEMORIES:
            return True
        for memory, start, end, writes, _ in uses:
            earlier = self._by_memory.get(memory, ())
            if len(earlier) >= _MAX_PER_MEMORY:
                return True
            for other in earlier:
                if (writes or other.writes) and start < other.end and other.start < end:
                    return True
        return False

    def add(self, uses: Sequence[MemoryUse]) -> None:
        for use in uses:
            self._by_memory.setdefault(use.memory, set()).add(use)

    def clear(self) -> None:
        self._by_memory.clear()

    def frozen(self) -> frozenset[MemoryUse]:
        return frozenset().union(*self._by_memory.values())
