"""Launches that have passed their checks, so that one just like them can run at once."""

import itertools
from collections.abc import Sequence

from vkrun.backends.host import address_of
from vkrun.backends.protocol import Plan, Pointer, Triple
from vkrun.runtime.memref import Form
from vkrun.runtime.program import Program

_MAX_LAUNCHES = 1024
_MAX_HOST_ARGUMENTS = 32  # Past this, comparing each pair costs more than checking afresh.

Key = tuple[Program, tuple[Form, ...], object]  # The last is the grid, as the caller gave it.
Ready = tuple[Plan, Triple]


class _Family:
    """Launches with one key. Addresses tell them apart only by how they overlap and align."""

    def __init__(self, sizes: dict[int, int], import_threshold: float, alignment: int) -> None:
        pairs = itertools.combinations(sizes, 2)
        self._pairs = [(one, other, -sizes[one], sizes[other]) for one, other in pairs]
        self._imported = [index for index, size in sizes.items() if size >= import_threshold]
        self._alignment = alignment
        self.launches: dict[tuple[int, ...], Ready] = {}

    def layout(self, pointers: Sequence[Pointer]) -> tuple[int, ...]:
        layout: tuple[int, ...] = ()
        for one, other, low, high in self._pairs:
            if low < (distance := pointers[one] - pointers[other]) < high:
                layout += one, other, distance, address_of(pointers[one]) % self._alignment
        for index in self._imported:
            layout += (address_of(pointers[index]) % self._alignment,)
        return layout


class Recent:
    def __init__(self, import_threshold: float, alignment: int) -> None:
        self._import_threshold, self._alignment = import_threshold, alignment
        self._families: dict[Key, _Family] = {}
        self._count = 0

    def find(self, key: Key, pointers: Sequence[Pointer]) -> Ready | None:
        family = self._families.get(key)
        return family.launches.get(family.layout(pointers)) if family and all(pointers) else None

    def add(self, key: Key, pointers: Sequence[Pointer], ready: Ready) -> None:
        sizes = {index: form[2] for index, form in enumerate(key[1]) if form[0] is None}
        if len(sizes) > _MAX_HOST_ARGUMENTS:
            return
        if self._count >= _MAX_LAUNCHES:
            self.clear()
        if key not in self._families:
            self._families[key] = _Family(sizes, self._import_threshold, self._alignment)
        family = self._families[key]
        family.launches[family.layout(pointers)] = ready
        self._count += 1

    def clear(self) -> None:
        self._families.clear()
        self._count = 0
