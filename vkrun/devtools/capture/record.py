"""A dispatch as plain data, which can be saved, checked or compared without a device."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from vkrun.base.overlaps import group_overlaps
from vkrun.instruments.settings import DispatchSettings, KernelMemory
from vkrun.spirv.kernel import KernelModule


class MemorySnapshot:
    """A copy of the memory of a dispatch's arguments. Those that overlap share one region."""

    def __init__(
        self,
        arguments: Sequence[KernelMemory],
        read: Callable[[object, int, int], bytes | memoryview],
    ) -> None:
        """Copy each region with `read(storage, start, size)`."""
        self._sizes = [each.size for each in arguments]
        self.groups = group_overlaps(arguments, [each.is_written for each in arguments])
        self.regions = [memoryview(read(x.storage, x.start, x.size)) for x in self.groups]
        # For each argument, the number of its region and its offset there.
        self.places = {
            index: (number, offset)
            for number, group in enumerate(self.groups)
            for index, offset in group.members
        }

    def argument(self, index: int) -> memoryview:
        """Return the bytes of one argument."""
        number, offset = self.places[index]
        return self.regions[number][offset : offset + self._sizes[index]]


class DispatchRecord(NamedTuple):
    """A module, its settings, and its memory before and after it has run.

    The snapshots have the arguments, and then the buffers of the settings' address space.
    """

    kernel: KernelModule
    settings: DispatchSettings
    # The filter and the address mode, by set and binding.
    samplers: Mapping[tuple[int, int], tuple[str, str]]
    before: MemorySnapshot
    after: MemorySnapshot | None = None  # None if it has not finished.
