"""Launches of one shape: their descriptors, their scratch memory and their commands."""

import _thread
import functools
import weakref
from collections.abc import Sequence
from typing import cast

from vkrun.backends import host
from vkrun.backends.protocol import Pointer, Region, Stage, Timing, Work
from vkrun.backends.vulkan.driver.device import LogicalDevice
from vkrun.backends.vulkan.driver.worker_threads import LARGE_BYTES, ThreadPlacement
from vkrun.backends.vulkan.plans.stage import BoundStage, RegionMemory
from vkrun.backends.vulkan.resources.host_import import Importer
from vkrun.backends.vulkan.resources.memory import Allocator, MemoryKind, Slice
from vkrun.backends.vulkan.submission.commands import CommandBuffer
from vkrun.backends.vulkan.submission.placement_policy import LONG_CHAIN, PlacementPolicy
from vkrun.backends.vulkan.submission.queue import Queue
from vkrun.backends.vulkan.submission.stopwatch import Stopwatch

# Generous guesses at what a driver holds for a descriptor set, and for a command buffer.
_SET_BYTES, _COMMANDS_BYTES = 32 << 10, 128 << 10
_MAX_FALLBACK_BYTES = 512 << 20  # The newest fallback does not count.
_Copy = tuple[Slice, int, Slice, int, int]  # The arguments of CommandBuffer.copy.


class PlanResources:
    """The queue, the allocator and the importer that all the plans of one device share."""

    def __init__(self, device: LogicalDevice, shares_memory: bool, mutex: _thread.LockType) -> None:
        self.device = device
        self.shares_memory = shares_memory  # Whether kernels should work on mapped memory directly.
        self.memory_kind = MemoryKind.SHARED if shares_memory else MemoryKind.DEVICE
        self.queue = Queue(device, mutex)
        self.allocator = Allocator(device, self.queue.reclaim)
        # A plan whose import failed has a fallback that copies instead.
        self.fallbacks: dict[VulkanPlan, VulkanPlan] = {}
        # By the last pipeline of a chain, so that its plans for other buffers or sizes share one.
        self.policies = weakref.WeakKeyDictionary[object, PlacementPolicy]()

    @functools.cached_property
    def importer(self) -> Importer:
        return Importer(self.device)


class VulkanPlan:
    """A `Plan` whose work is queued if all its memory is on the device, and else is waited for.

    The regions are copied in once before all the dispatches, and out once after them.
    """

    def __init__(
        self, resources: PlanResources, regions: Sequence[Region], stages: Sequence[Stage]
    ) -> None:
        self._resources, self._queue = resources, resources.queue
        self._regions, self._stages = regions, stages
        self._threads = resources.device.threads
        is_large = sum(region.size for region in regions) >= LARGE_BYTES
        self._placement = ThreadPlacement.SPREAD if is_large else ThreadPlacement.FREE
        self._policy: PlacementPolicy | None = None
        if is_large and len(stages) >= LONG_CHAIN and self._threads.can_move:
            self._policy = resources.policies.setdefault(stages[-1].pipeline, PlacementPolicy())
        self._bound: list[BoundStage] = []
        self._bound_to_imports: list[BoundStage] = []  # Their descriptors change at each run.
        self._scratch: list[Slice] = []
        self._staging = host.Staging()
        self._paddings: list[tuple[Slice, int, int, int]] = []
        self._copies_in: list[_Copy] = []
        self._copies_out: list[_Copy] = []
        self._imported: list[tuple[Region, list[tuple[Pointer, int]]]] = []
        self._commands: CommandBuffer | None = None
        self._work: Work = ()  # What `_commands` holds.
        try:
            self._bind()
            if any(region.storage is None for region in regions):
                self._commands = self._queue.command_buffer()
        except BaseException:
            self.close()
            raise
        self.scratch_bytes = sum(memory.size for memory in self._scratch)
        self.scratch_bytes += sum(bound.texture_bytes for bound in self._bound)
        objects = _SET_BYTES * len(stages) + (_COMMANDS_BYTES if self._commands else 0)
        self.footprint = self.scratch_bytes + objects

    def run(self, pointers: Sequence[Pointer], work: Work) -> None:
        if policy := self._policy:
            if not policy.runs_left:
                return self._run_trial(policy, pointers, work)
            policy.runs_left -= 1
            self._placement = policy.placement
        if self._placement is not self._threads.placement:
            self._threads.prepare_for(self._placement)
        commands = self._commands
        if commands is None:
            if len(work) == 1:
                self._queue.add(self.record, work)
            else:
                self._queue.add_sequence(len(work), self.record, work)
        elif self._imported:
            self._run_imported(commands, pointers, work)
        else:
            waiter = self._queue.idle_waiter()
            self._staging.load(pointers)
            if work == self._work:
                waiter.run(commands, True)
            else:
                self._rerecord(commands, work)
                waiter.run(commands)
            self._staging.store(pointers)
        return None

    def _run_trial(self, policy: PlacementPolicy, pointers: Sequence[Pointer], work: Work) -> None:
        def run_and_wait() -> None:
            self._policy, self._placement = None, policy.placement
            try:
                self.run(pointers, work)
                self._queue.finish()
            finally:
                self._policy = policy

        self._queue.finish()
        policy.run_trial(run_and_wait)

    def record(
        self, commands: CommandBuffer, work: Work, stopwatch: Stopwatch | None = None
    ) -> None:
        if self._placement not in (ThreadPlacement.FREE, self._threads.placement):
            self._threads.prepare_for(self._placement)  # It may be part of a recording.
        for padding in self._paddings:
            commands.fill(*padding)
        for copy in self._copies_in:
            commands.copy(*copy)
        for bound in self._bound:
            bound.load(commands)
        if stopwatch:
            commands.barrier()
            stopwatch.start(commands)
        for stage, grid, push in work:
            self._bound[stage].dispatch(commands, grid, push)
        if stopwatch:
            stopwatch.stop(commands)
        for bound in self._bound:
            bound.store(commands)
        for copy in self._copies_out:
            commands.copy(*copy)

    def measure(self, pointers: Sequence[Pointer], work: Work) -> Timing:
        """Run once with timestamps around the dispatches, and wait."""
        if self._imported:
            return self._fallback().measure(pointers, work)
        stopwatch, commands = Stopwatch(self._resources.device), self._queue.command_buffer()
        try:
            commands.begin()
            self.record(commands, work, stopwatch)
            commands.end()
            self._staging.load(pointers)
            submit, wait = self._queue.run_timed(commands)
            self._staging.store(pointers)
            return Timing(stopwatch.seconds(), submit, wait)
        finally:
            commands.close()
            stopwatch.close()

    def close(self) -> None:
        if fallback := self._resources.fallbacks.pop(self, None):
            fallback.close()
        self._queue.defer(self._release)

    def _release(self) -> None:
        if self._commands:
            self._commands.close()
        for bound in self._bound:
            bound.close()
        for memory in self._scratch:
            self._resources.allocator.free(memory)

    def _bind(self) -> None:
        memories: list[RegionMemory] = []
        # For each imported region, the descriptors that show it, and where in it each one starts.
        showing: dict[int, list[tuple[Pointer, int]]] = {}
        for number, region in enumerate(self._regions):
            if region.storage is None and region.in_place:
                self._imported.append((region, showing.setdefault(number, [])))
            memories.append((object(), 0) if number in showing else self._memory_for(region))
        for pipeline, ranges in self._stages:
            self._bound.append(bound := BoundStage(pipeline))
            bound.bind(ranges, memories, self._resources.allocator)
            for number, each in enumerate(ranges):
                if each.region in showing:
                    showing[each.region].append((bound.descriptors.buffers + number, each.offset))
            if any(each.region in showing for each in ranges):
                self._bound_to_imports.append(bound)
            else:
                bound.update()

    def _memory_for(self, region: Region) -> tuple[Slice, int]:
        """Return the memory that the kernel sees for a region, and where the extent starts."""
        origin, start = cast(Slice | None, region.storage), region.offset
        if origin is not None and region.in_place:
            return origin, start - region.lead
        if origin is None:
            origin, start = self._allocate(region.extent, MemoryKind.STAGING), region.lead
            self._staging.add(region, origin.pointer)
            if not origin.block.is_coherent:
                self._staging.after_loading.append(functools.partial(origin.flush, origin.size))
                if region.writes:
                    invalidate = functools.partial(origin.invalidate, origin.size)
                    self._staging.before_storing.append(invalidate)
            if self._resources.shares_memory:
                return origin, 0
        memory = self._allocate(region.extent, self._resources.memory_kind)
        whole_words = (region.lead + region.size) // 4 * 4
        self._paddings.append((memory, whole_words, region.extent - whole_words, 0))
        self._copies_in.append((memory, region.lead, origin, start, region.size))
        for offset, size in region.writes:
            self._copies_out.append((origin, start + offset, memory, region.lead + offset, size))
        return memory, 0

    def _allocate(self, size: int, kind: MemoryKind) -> Slice:
        self._scratch.append(self._resources.allocator.allocate(size, kind))
        return self._scratch[-1]

    def _rerecord(self, commands: CommandBuffer, work: Work) -> None:
        waiter, self._work = self._queue.waiter, ()
        waiter.begin(commands)
        self.record(commands, work)
        waiter.end(commands)
        self._work = work

    def _run_imported(
        self, commands: CommandBuffer, pointers: Sequence[Pointer], work: Work
    ) -> None:
        importer = self._resources.importer
        try:
            for region, descriptors in self._imported:
                address = host.address_of(pointers[region.argument])
                imported = importer.import_range(address - region.lead, region.extent)
                if imported is None:
                    self._fallback().run(pointers, work)
                    return
                for descriptor, offset in descriptors:
                    descriptor.buffer, descriptor.offset = imported[0], imported[1] + offset
            for bound in self._bound_to_imports:
                bound.update()
            commands.begin()
            self.record(commands, work)
            commands.end()
            waiter = self._queue.idle_waiter()
            self._staging.load(pointers)
            waiter.run(commands)
            self._staging.store(pointers)
        finally:
            importer.release_all()

    def _fallback(self) -> "VulkanPlan":
        """Return the same plan on copies, for when the driver refuses an import."""
        fallbacks = self._resources.fallbacks
        if self not in fallbacks:
            while sum(fallback.footprint for fallback in fallbacks.values()) > _MAX_FALLBACK_BYTES:
                _, other = fallbacks.popitem()
                other.close()
            regions = [r if r.storage else r._replace(in_place=False) for r in self._regions]
            fallbacks[self] = VulkanPlan(self._resources, regions, self._stages)
        return fallbacks[self]
