"""What is known of one dispatch whose memory is copied, and the record that is made of it."""

import functools
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from vkrun.devtools.applications.model.arguments import (
    BoundMemory,
    DispatchArguments,
)
from vkrun.devtools.applications.model.descriptors import BoundSet
from vkrun.devtools.applications.model.sync_steps import (
    COMPUTE,
    INDIRECT,
    BoundUse,
)
from vkrun.devtools.applications.sessions.copies import CopyReader, MemoryCopy
from vkrun.devtools.capture.record import DispatchRecord, MemorySnapshot
from vkrun.instruments.settings import AddressSpace, DispatchSettings

GRID = struct.Struct("=III")
Grid = tuple[int, int, int]


class SnapshotProbe(NamedTuple):
    """What a dispatch takes, and the copies that the layer has recorded around it."""

    bound: DispatchArguments
    grid: Grid | BoundMemory
    before: Sequence[MemoryCopy]
    after: Sequence[MemoryCopy]  # Of what it may write.
    sets: dict[int, BoundSet | None]
    versions: list[int]  # Of those sets, when it was recorded.

    @property
    def inputs(self) -> list[BoundMemory]:
        return self.bound.all_memory + ([self.grid] if isinstance(self.grid, BoundMemory) else [])


def uses_of(probe: SnapshotProbe) -> list[BoundUse]:
    """Return the ranges that a dispatch may read or write."""
    return [
        BoundUse(
            each.memory.storage,
            each.memory.start,
            each.memory.start + each.source.size,
            writes,
            INDIRECT if each is probe.grid else COMPUTE,
        )
        for each in probe.inputs
        if not isinstance(each.source, bytes)
        for writes in _accesses(each, probe)
    ]


def _accesses(bound: BoundMemory, probe: SnapshotProbe) -> list[bool]:
    """Return False if a dispatch may read some memory, and True if it may write that."""
    binding = bound.memory.binding
    may_write = bound.memory.is_written and bound is not probe.grid
    return [False] * (binding is None or binding.read) + [True] * may_write


def versions_of(sets: dict[int, BoundSet | None]) -> list[int]:
    """Return the versions of the sets that can still change. Pushed descriptors cannot."""
    return [each.set.version for each in sets.values() if each and not each.is_pushed]


def descriptors_of(bound: DispatchArguments, except_sets: set[int]) -> list[object]:
    """Return what the descriptors of a dispatch stand for, apart from those of some sets."""
    return [
        *(
            x.source
            for x in bound.arguments
            if x.memory.binding and x.memory.binding.set not in except_sets
        ),
        *(modes for (number, _), modes in bound.samplers.items() if number not in except_sets),
    ]


def record_of(
    probe: SnapshotProbe,
    reader: CopyReader,
    before: Sequence[MemoryCopy],
    after: Sequence[MemoryCopy] | None = None,
) -> DispatchRecord:
    bound, given = probe.bound, probe.grid
    grid: Any = (
        GRID.unpack(reader.assemble(before, *given.memory[:3]))
        if isinstance(given, BoundMemory)
        else given
    )
    memory = [each.memory for each in bound.all_memory]
    space = AddressSpace({address: each.memory for address, each in bound.addressed.items()})
    settings = DispatchSettings(memory[: len(bound.arguments)], grid, bound.push, space)

    def snapshot(copies: Sequence[MemoryCopy]) -> MemorySnapshot:
        return MemorySnapshot(memory, functools.partial(reader.assemble, copies))

    ending = None if after is None else snapshot(after)
    return DispatchRecord(bound.module, settings, bound.samplers, snapshot(before), ending)
