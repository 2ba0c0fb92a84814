"""Recording commands, with the barriers that make them seem to run in order."""

import functools
from collections.abc import Sequence
from typing import Any, cast

from vkrun.backends.protocol import IndirectGrid
from vkrun.backends.target import Triple
from vkrun.backends.vulkan.driver import generated_constants as vk
from vkrun.backends.vulkan.driver.api import NULL, Handle, check, ffi, new
from vkrun.backends.vulkan.driver.device import LogicalDevice
from vkrun.backends.vulkan.resources.descriptors import DescriptorSet
from vkrun.backends.vulkan.resources.memory import MemoryUse, Slice
from vkrun.backends.vulkan.resources.pipeline import ComputePipeline
from vkrun.backends.vulkan.submission.hazards import Hazards
from vkrun.backends.vulkan.submission.wait_policy import WaitPolicy
from vkrun.backends.vulkan.submission.watchdog import SubmitBudget

_COMPUTE = vk.PIPELINE_BIND_POINT_COMPUTE
_DEVICE = vk.PIPELINE_STAGE_COMPUTE_SHADER_BIT | vk.PIPELINE_STAGE_TRANSFER_BIT
_DEVICE |= vk.PIPELINE_STAGE_DRAW_INDIRECT_BIT
_WRITES = vk.ACCESS_SHADER_WRITE_BIT | vk.ACCESS_TRANSFER_WRITE_BIT
_ALL = (
    _WRITES | vk.ACCESS_SHADER_READ_BIT | vk.ACCESS_UNIFORM_READ_BIT | vk.ACCESS_TRANSFER_READ_BIT
)
_ALL |= vk.ACCESS_INDIRECT_COMMAND_READ_BIT
_TO_DEVICE = new("MemoryBarrier", srcAccessMask=_WRITES, dstAccessMask=_ALL)
_TO_HOST_TOO = new(
    "MemoryBarrier", srcAccessMask=_WRITES, dstAccessMask=_ALL | vk.ACCESS_HOST_READ_BIT
)
_BEGIN = new("CommandBufferBeginInfo")
_BEGIN_SHARED = new("CommandBufferBeginInfo", flags=vk.COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT)


class CommandBuffer:
    """Records commands. One gets a barrier only if it depends on another since the last barrier.

    On a GPU, long work is cut into parts, each a VkCommandBuffer for a submit of its own. A barrier
    also waits for the commands of earlier submits, so the cuts change no order.
    """

    def __init__(self, device: LogicalDevice, pool: Handle) -> None:
        self._device, self._call, self._pool = device, device.call, pool
        self._parts: list[Any] = []  # The VkSubmitInfo of each. Some may be spare.
        self.earlier_submissions: list[Any] = []  # They go in front of `submission`, the last one.
        self._enter_part(0)
        self._has_watchdog = not device.adapter.quirks.is_dependable
        self._budget: SubmitBudget | None = None
        self._begin_info = _BEGIN
        self.hazards = Hazards()
        self._has_written_for_host = False
        self.wait_policy = WaitPolicy()
        self.length = 0  # How many commands it holds, apart from barriers.
        self._is_open = False
        self._pipeline: ComputePipeline | None = None
        self._descriptors: DescriptorSet | None = None

    def begin(self, overlapping: bool = False, after: frozenset[MemoryUse] = frozenset()) -> None:
        """Start recording. With `overlapping`, it may be submitted again while it still runs.

        `after` has the uses in earlier command buffers that no barrier has followed yet.
        """
        self.hazards, self._has_written_for_host = Hazards(after), False
        if self._is_open:  # An interrupt cut the last recording short.
            self.reset()
        self._pipeline = self._descriptors = None
        self._is_open, self.length = True, 0
        if self._has_watchdog:
            self._budget = SubmitBudget()
            self._enter_part(0)
        self._begin_info = _BEGIN_SHARED if overlapping else _BEGIN
        if result := self._call.BeginCommandBuffer(self.handle, self._begin_info):
            check(result, "record")

    def _enter_part(self, number: int) -> None:
        """Record into this part from here on. It is allocated if it is new."""
        if number == len(self._parts):
            handles = ffi.new("VkCommandBuffer *")
            info = new("CommandBufferAllocateInfo", commandPool=self._pool, commandBufferCount=1)
            check(self._call.AllocateCommandBuffers(self._device.handle, info, handles), "record")
            self._parts.append(new("SubmitInfo", commandBufferCount=1, pCommandBuffers=handles))
        self.earlier_submissions, self.submission = self._parts[:number], self._parts[number]
        self.handle = self.submission.pCommandBuffers[0]
        self._pipeline_barrier = functools.partial(self._call.CmdPipelineBarrier, self.handle)

    def _start_next_part(self) -> None:
        check(self._call.EndCommandBuffer(self.handle), "record")
        self._enter_part(len(self.earlier_submissions) + 1)
        self._pipeline = self._descriptors = None
        check(self._call.BeginCommandBuffer(self.handle, self._begin_info), "record")

    def barrier(self) -> None:
        """Have all that follows wait for all that came before."""
        self._pipeline_barrier(_DEVICE, _DEVICE, 0, 1, _TO_DEVICE, 0, NULL, 0, NULL)
        self.hazards.clear()

    def barrier_for_host(self, clears_hazards: bool = True) -> None:
        """Make writes to mapped memory visible to the host. With `clears_hazards`, order all."""
        if self._has_written_for_host:
            later = _DEVICE | vk.PIPELINE_STAGE_HOST_BIT
            self._pipeline_barrier(_DEVICE, later, 0, 1, _TO_HOST_TOO, 0, NULL, 0, NULL)
            self._has_written_for_host = False
            self.hazards.clear()
        elif clears_hazards and self.hazards:
            self.barrier()

    def prepare_for(self, uses: Sequence[MemoryUse], work: int = 0) -> None:
        """Add any barrier or cut that a command needs, given its uses of memory and its work."""
        if self._budget and self._budget.needs_another(work, uses):
            self._start_next_part()
        if self.hazards.conflict_with(uses):
            self.barrier()
        self.hazards.add(uses)
        self.length += 1
        if not self._has_written_for_host:
            self._has_written_for_host = any(use.writes and use.is_mapped for use in uses)

    def end(self, clears_hazards: bool = True) -> None:
        self.barrier_for_host(clears_hazards)
        if result := self._call.EndCommandBuffer(self.handle):
            check(result, "record")
        self._is_open = False

    def reset(self) -> None:
        for part in self._parts:
            self._call.ResetCommandBuffer(part.pCommandBuffers[0], 0)
        self._is_open = False

    def dispatch(
        self,
        pipeline: ComputePipeline,
        descriptors: DescriptorSet,
        uses: Sequence[MemoryUse],
        grid: Triple | IndirectGrid,
        push: bytes,
    ) -> None:
        if isinstance(grid, IndirectGrid):
            sizes = cast(Slice, grid.storage)
            uses = [*uses, sizes.use(grid.offset, 12, False)]
        workload = pipeline.workload
        self.prepare_for(uses, workload.of_dispatch(grid, push, uses) if workload else 0)
        call, handle = self._call, self.handle
        if descriptors is not self._descriptors:
            bound, self._pipeline, self._descriptors = self._pipeline, None, None
            if pipeline is not bound:
                call.CmdBindPipeline(handle, _COMPUTE, pipeline.handle)
            call.CmdBindDescriptorSets(
                handle, _COMPUTE, pipeline.layout, 0, 1, descriptors.handles, 0, NULL
            )
            self._pipeline, self._descriptors = pipeline, descriptors
        if push:
            call.CmdPushConstants(
                handle, pipeline.layout, vk.SHADER_STAGE_COMPUTE_BIT, 0, len(push), push
            )
        if isinstance(grid, IndirectGrid):
            call.CmdDispatchIndirect(handle, sizes.block.buffer, sizes.offset + grid.offset)
        else:
            call.CmdDispatch(handle, *grid)

    def reset_image(self, image: Handle, subresources: tuple[int, ...]) -> None:
        """Drop an image's contents, and give it the general layout."""
        change = new(
            "ImageMemoryBarrier",
            srcAccessMask=_WRITES,
            dstAccessMask=_ALL,
            newLayout=vk.IMAGE_LAYOUT_GENERAL,
            image=image,
            subresourceRange=subresources,
        )
        self._pipeline_barrier(_DEVICE, _DEVICE, 0, 0, NULL, 0, NULL, 1, change)

    def copy(self, to: Slice, to_offset: int, origin: Slice, origin_offset: int, size: int) -> None:
        if size:
            self.prepare_for(
                [origin.use(origin_offset, size, False), to.use(to_offset, size, True)]
            )
            part = ffi.new(
                "VkBufferCopy *", (origin.offset + origin_offset, to.offset + to_offset, size)
            )
            self._call.CmdCopyBuffer(self.handle, origin.block.buffer, to.block.buffer, 1, part)

    def fill(self, to: Slice, offset: int, size: int, word: int) -> None:
        """Record a fill with one word. The offset and the size are multiples of 4."""
        if size:
            self.prepare_for([to.use(offset, size, True)])
            self._call.CmdFillBuffer(self.handle, to.block.buffer, to.offset + offset, size, word)

    def close(self) -> None:
        for part in self._parts:
            self._call.FreeCommandBuffers(self._device.handle, self._pool, 1, part.pCommandBuffers)
