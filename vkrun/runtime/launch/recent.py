"""The fast path: a launch that repeats an earlier one finds its plan, and skips the checks."""

import itertools
from collections.abc import Sequence
from typing import Any

from vkrun.backends.host import address_of
from vkrun.backends.protocol import Plan, Pointer
from vkrun.runtime.arguments.memref import SpanKey

_MAX_HOST_ARGUMENTS = 32  # Past this, comparing each pair costs more than checking afresh.
# The shared entries are divided among the plans, but each plan may keep a few of its own.
_SHARED_ENTRIES, _ENTRIES_PER_PLAN = 4096, 8

# What is launched, the forms of its arguments, and its grid or grids as the caller gave them.
Key = tuple[Any, tuple[SpanKey, ...], Any]
Ready = tuple[Plan, Any]  # A plan, and the first grid as three numbers.
_Layout = tuple[int, ...]


class _LaunchesOfKey:
    """Launches with one key. Addresses tell them apart only by how they overlap and align."""

    def __init__(self, sizes: dict[int, int], import_threshold: float, alignment: int) -> None:
        pairs = itertools.combinations(sizes, 2)
        self._pairs = [(one, other, -sizes[one], sizes[other]) for one, other in pairs]
        self._imported = [index for index, size in sizes.items() if size >= import_threshold]
        self._alignment = alignment
        self.launches: dict[_Layout, Ready] = {}

    def layout(self, pointers: Sequence[Pointer]) -> _Layout:
        layout: _Layout = ()
        for one, other, low, high in self._pairs:
            if low < (distance := pointers[one] - pointers[other]) < high:
                layout += one, other, distance, address_of(pointers[one]) % self._alignment
        for index in self._imported:
            layout += (address_of(pointers[index]) % self._alignment,)
        return layout


class RecentLaunches:
    """An index from the arguments of a launch to the plan that has run the same before."""

    def __init__(self, import_threshold: float, alignment: int) -> None:
        self._import_threshold, self._alignment = import_threshold, alignment
        self._by_key: dict[Key, _LaunchesOfKey] = {}
        self._entries: dict[Plan, set[tuple[Key, _Layout]]] = {}

    def find(self, key: Key, pointers: Sequence[Pointer]) -> Ready | None:
        group = self._by_key.get(key)
        return group.launches.get(group.layout(pointers)) if group and all(pointers) else None

    def add(self, key: Key, pointers: Sequence[Pointer], ready: Ready) -> None:
        (_, span_keys, _), (plan, _) = key, ready
        sizes = {index: form.size for index, form in enumerate(span_keys) if form.storage is None}
        if len(sizes) > _MAX_HOST_ARGUMENTS:
            return
        entries = self._entries.setdefault(plan, set())
        if len(entries) >= max(_SHARED_ENTRIES // len(self._entries), _ENTRIES_PER_PLAN):
            victim = next(iter(entries))
            self._remove(*victim)  # This comes first, so that `forget` can always find an entry.
            entries.remove(victim)
        if key not in self._by_key:
            self._by_key[key] = _LaunchesOfKey(sizes, self._import_threshold, self._alignment)
        group = self._by_key[key]
        layout = group.layout(pointers)
        entries.add((key, layout))
        group.launches[layout] = ready

    def forget(self, plan: Plan) -> None:
        for entry in self._entries.get(plan, ()):
            self._remove(*entry)
        self._entries.pop(plan, None)

    def clear(self) -> None:
        self._by_key.clear()
        self._entries.clear()

    def _remove(self, key: Key, layout: _Layout) -> None:
        if group := self._by_key.get(key):
            group.launches.pop(layout, None)
            if not group.launches:
                del self._by_key[key]
