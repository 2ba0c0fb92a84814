"""A command buffer in which everything happens in order."""

import functools

from vkrun.backends.target import Triple
from vkrun.backends.vulkan import generated_constants as vk
from vkrun.backends.vulkan.api import NULL, Handle, check, ffi, new
from vkrun.backends.vulkan.descriptors import DescriptorSet
from vkrun.backends.vulkan.device import LogicalDevice
from vkrun.backends.vulkan.memory import Slice
from vkrun.backends.vulkan.pipeline import Pipeline

_COMPUTE = vk.PIPELINE_BIND_POINT_COMPUTE
_EARLIER = vk.PIPELINE_STAGE_COMPUTE_SHADER_BIT | vk.PIPELINE_STAGE_TRANSFER_BIT
_LATER = _EARLIER | vk.PIPELINE_STAGE_HOST_BIT
_WRITES = vk.ACCESS_SHADER_WRITE_BIT | vk.ACCESS_TRANSFER_WRITE_BIT
_READS = (
    vk.ACCESS_SHADER_READ_BIT
    | vk.ACCESS_UNIFORM_READ_BIT
    | vk.ACCESS_TRANSFER_READ_BIT
    | vk.ACCESS_HOST_READ_BIT
)
_BARRIER = new("MemoryBarrier", srcAccessMask=_WRITES, dstAccessMask=_READS | _WRITES)
_BEGIN = new("CommandBufferBeginInfo")
_BEGIN_SHARED = new("CommandBufferBeginInfo", flags=vk.COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT)


class CommandBuffer:
    """Each command ends with a barrier to all that can follow it, the host included."""

    def __init__(self, device: LogicalDevice, pool: Handle) -> None:
        self._device, self._call, self._pool = device, device.call, pool
        self._handles = ffi.new("VkCommandBuffer *")
        info = new("CommandBufferAllocateInfo", commandPool=pool, commandBufferCount=1)
        check(device.call.AllocateCommandBuffers(device.handle, info, self._handles), "record")
        self.handle = self._handles[0]
        self.submission = new("SubmitInfo", commandBufferCount=1, pCommandBuffers=self._handles)
        barrier = self.handle, _EARLIER, _LATER, 0, 1, _BARRIER, 0, NULL, 0, NULL
        self._barrier = functools.partial(device.call.CmdPipelineBarrier, *barrier)
        self.is_short = False  # Whether its last run was short enough to poll for.
        self._is_open = False
        self._pipeline: Pipeline | None = None
        self._descriptors: DescriptorSet | None = None

    def begin(self, overlapping: bool = False) -> None:
        """With `overlapping`, it may be submitted again before the driver is done with it."""
        if self._is_open:  # An interrupt cut the last recording short.
            self.reset()
        self._pipeline = self._descriptors = None
        self._is_open = True
        how = _BEGIN_SHARED if overlapping else _BEGIN
        if result := self._call.BeginCommandBuffer(self.handle, how):
            check(result, "record")

    def end(self) -> None:
        if result := self._call.EndCommandBuffer(self.handle):
            check(result, "record")
        self._is_open = False

    def reset(self) -> None:
        self._call.ResetCommandBuffer(self.handle, 0)
        self._is_open = False

    def dispatch(
        self, pipeline: Pipeline, descriptors: DescriptorSet, grid: Triple, push: bytes
    ) -> None:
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
        try:
            call.CmdDispatch(handle, *grid)
        finally:  # The barrier must follow even after an interrupt, since a recording goes on.
            self._barrier()

    def copy(self, to: Slice, to_offset: int, origin: Slice, origin_offset: int, size: int) -> None:
        if size:
            part = ffi.new(
                "VkBufferCopy *", (origin.offset + origin_offset, to.offset + to_offset, size)
            )
            self._call.CmdCopyBuffer(self.handle, origin.block.buffer, to.block.buffer, 1, part)
            self._barrier()

    def fill(self, to: Slice, offset: int, size: int, word: int) -> None:
        """The offset and the size are multiples of 4."""
        if size:
            self._call.CmdFillBuffer(self.handle, to.block.buffer, to.offset + offset, size, word)
            self._barrier()

    def close(self) -> None:
        self._call.FreeCommandBuffers(self._device.handle, self._pool, 1, self._handles)
