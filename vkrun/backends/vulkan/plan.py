"""Launches of one shape: their descriptors, their scratch memory and their commands."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

from vkrun.backends import host
from vkrun.backends.protocol import Pointer, Region, Timing, Triple, View
from vkrun.backends.vulkan.commands import CommandBuffer
from vkrun.backends.vulkan.memory import Slice
from vkrun.backends.vulkan.pipeline import DescriptorSet, Pipeline
from vkrun.backends.vulkan.stopwatch import Stopwatch

if TYPE_CHECKING:
    from vkrun.backends.vulkan.backend import VulkanBackend

_Copy = tuple[Slice, int, Slice, int, int]  # The arguments of CommandBuffer.copy.


class Plan:
    """With device memory alone, a launch is queued. With any host memory, it is waited for."""

    def __init__(
        self,
        backend: "VulkanBackend",
        pipeline: Pipeline,
        regions: Sequence[Region],
        views: Sequence[View],
    ) -> None:
        self._backend, self._queue, self._pipeline = backend, backend.queue, pipeline
        self._regions, self._views = regions, views
        self._scratch: list[Slice] = []
        self._staging = host.Staging()
        self._paddings: list[tuple[Slice, int, int, int]] = []
        self._inward: list[_Copy] = []
        self._outward: list[_Copy] = []
        self._imported: list[tuple[Region, list[tuple[Pointer, int]]]] = []
        self._commands: CommandBuffer | None = None
        self._grid: Triple | None = None  # What `_commands` was recorded with.
        self._push = b""
        self._without_imports: Plan | None = None
        self._descriptors = DescriptorSet(backend.device, pipeline)
        try:
            self._bind()
            if any(region.storage is None for region in regions):
                self._commands = self._queue.command_buffer()
        except BaseException:
            self.close()
            raise
        self.scratch_bytes = sum(memory.size for memory in self._scratch)

    def run(self, pointers: Sequence[Pointer], grid: Triple, push: bytes) -> None:
        commands = self._commands
        if commands is None:
            self._queue.add(self.record, grid, push)
        elif self._imported:
            self._run_imported(commands, pointers, grid, push)
        else:
            waiter = self._queue.drained()
            self._staging.load(pointers)
            if grid == self._grid and push == self._push:
                waiter.rerun(commands)
            else:
                self._rerecord(commands, grid, push)
                waiter.run(commands)
            self._staging.store(pointers)

    def record(self, commands: CommandBuffer, grid: Triple, push: bytes) -> None:
        for padding in self._paddings:
            commands.fill(*padding)
        for copy in self._inward:
            commands.copy(*copy)
        commands.dispatch(self._pipeline, self._descriptors, grid, push)
        for copy in self._outward:
            commands.copy(*copy)

    def measure(self, pointers: Sequence[Pointer], grid: Triple, push: bytes) -> Timing:
        """Run once between timestamps, and wait."""
        if self._imported:
            return self._staged().measure(pointers, grid, push)
        stopwatch, commands = Stopwatch(self._backend.device), self._queue.command_buffer()
        try:
            commands.begin()
            stopwatch.start(commands)
            self.record(commands, grid, push)
            stopwatch.stop(commands)
            commands.end()
            self._staging.load(pointers)
            submit, wait = self._queue.run_timed(commands)
            self._staging.store(pointers)
            return Timing(stopwatch.seconds(), submit, wait)
        finally:
            commands.close()
            stopwatch.close()

    def close(self) -> None:
        if self._without_imports:
            self._without_imports.close()
        self._queue.afterwards(self._release)

    def _release(self) -> None:
        if self._commands:
            self._commands.close()
        self._descriptors.close()
        for memory in self._scratch:
            self._backend.allocator.free(memory)

    def _bind(self) -> None:
        buffers = self._descriptors.buffers
        for index, region in enumerate(self._regions):
            views = [
                (buffers + i, view) for i, view in enumerate(self._views) if view.region == index
            ]
            for descriptor, view in views:
                descriptor.range = view.size
            if region.storage is None and region.in_place:
                self._imported.append((region, [(d, view.offset) for d, view in views]))
                continue
            home, start = self._home(region)
            for descriptor, view in views:
                descriptor.buffer = home.block.buffer
                descriptor.offset = home.offset + start + view.offset
        if not self._imported:
            self._descriptors.update()

    def _home(self, region: Region) -> tuple[Slice, int]:
        """The memory that the kernel sees for a region, and where the extent starts in it."""
        origin, start = cast(Slice | None, region.storage), region.offset
        if origin is not None and region.in_place:
            return origin, start - region.lead
        if origin is None:
            origin, start = self._allocate(region.extent, mapped=True), region.lead
            self._staging.add(region, origin.pointer)
            if self._backend.shares_memory:
                return origin, 0
        home = self._allocate(region.extent, self._backend.shares_memory)
        whole_words = (region.lead + region.size) // 4 * 4
        self._paddings.append((home, whole_words, region.extent - whole_words, 0))
        self._inward.append((home, region.lead, origin, start, region.size))
        for offset, size in region.writes:
            self._outward.append((origin, start + offset, home, region.lead + offset, size))
        return home, 0

    def _allocate(self, size: int, mapped: bool) -> Slice:
        self._scratch.append(self._backend.allocator.allocate(size, mapped))
        return self._scratch[-1]

    def _rerecord(self, commands: CommandBuffer, grid: Triple, push: bytes) -> None:
        waiter, self._grid = self._queue.waiter, None
        waiter.begin(commands)
        self.record(commands, grid, push)
        waiter.end(commands)
        self._grid, self._push = grid, push

    def _run_imported(
        self, commands: CommandBuffer, pointers: Sequence[Pointer], grid: Triple, push: bytes
    ) -> None:
        importer = self._backend.importer
        try:
            for region, descriptors in self._imported:
                address = host.address_of(pointers[region.argument])
                lent = importer.lend(address - region.lead, region.extent)
                if lent is None:
                    self._staged().run(pointers, grid, push)
                    return
                for descriptor, offset in descriptors:
                    descriptor.buffer, descriptor.offset = lent[0], lent[1] + offset
            self._descriptors.update()
            commands.begin()
            self.record(commands, grid, push)
            commands.end()
            waiter = self._queue.drained()
            self._staging.load(pointers)
            waiter.run(commands)
            self._staging.store(pointers)
        finally:
            importer.take_back()

    def _staged(self) -> "Plan":
        """The same launch on copies, for when the driver turns an import down."""
        if self._without_imports is None:
            regions = [r if r.storage else r._replace(in_place=False) for r in self._regions]
            self._without_imports = Plan(self._backend, self._pipeline, regions, self._views)
            self.scratch_bytes += self._without_imports.scratch_bytes
        return self._without_imports
