"""The `vulkan` backend: its parts put together, and the moving of data to and from the device."""

import _thread
import math
from collections.abc import Sequence

from vkrun.backends import host
from vkrun.backends.protocol import Pointer, Region, Shader, Stage, Timing, Work
from vkrun.backends.vulkan.driver.adapter import Adapter
from vkrun.backends.vulkan.driver.device import LogicalDevice
from vkrun.backends.vulkan.plans.plan import PlanResources, VulkanPlan
from vkrun.backends.vulkan.plans.recording import VulkanRecording
from vkrun.backends.vulkan.resources import host_import
from vkrun.backends.vulkan.resources.memory import MemoryKind, Slice
from vkrun.backends.vulkan.resources.pipeline import ComputePipeline
from vkrun.backends.vulkan.submission.commands import CommandBuffer
from vkrun.backends.vulkan.submission.staging_ring import StagingRing
from vkrun.base.errors import UnsupportedError

# Importing starts to beat copying here: see the `curve` row of benchmarks/launch.py.
IMPORT_THRESHOLD = 384 << 10


class _QueuedPipeline(ComputePipeline):
    """A pipeline that is destroyed only after the queued work that may use it."""

    def __init__(self, resources: PlanResources, shader: Shader) -> None:
        super().__init__(resources.device, shader)
        self._queue = resources.queue

    def close(self) -> None:
        self._queue.defer(super().close)


class VulkanBackend:
    """The `Backend` that calls Vulkan directly."""

    name = "vulkan"
    binds_whole = False

    def __init__(self, adapter: Adapter, memory_path: str | None, mutex: _thread.LockType) -> None:
        """Open the device. `mutex` is the lock that the runtime holds around every call.

        `memory_path` is "staged", "import", or None to choose by the kind of device.
        """
        can_import = host_import.is_offered(adapter)
        if memory_path == "import" and not can_import:
            raise UnsupportedError(
                f"VKRUN_MEMORY=import needs {host_import.EXTENSION} for buffers, which "
                f"{adapter.name} does not offer"
            )
        self.title, self.target = adapter.name, adapter.target
        quirks, features = adapter.quirks, adapter.features
        self.shares_memory = quirks.shares_memory and memory_path != "staged"
        self.device = LogicalDevice(adapter)
        self._resources = PlanResources(self.device, self.shares_memory, mutex)
        self.queue, self.allocator = self._resources.queue, self._resources.allocator
        self._ring = StagingRing(self.allocator, self.queue)
        self.gains_from_proofs = quirks.checks_bounds_slowly and "pipelineRobustness" in features
        self.gains_from_vector_loads = quirks.has_vector_loads(features)
        self.import_threshold = math.inf
        # A write out of bounds that is not dropped could land anywhere in the imported pages.
        is_confined = quirks.drops_writes_out_of_bounds or "robustBufferAccess2" in features
        if can_import and ((self.shares_memory and is_confined) or memory_path == "import"):
            self.import_threshold = 1 if memory_path == "import" else IMPORT_THRESHOLD

    @property
    def is_lost(self) -> bool:
        return self.queue.is_lost

    def compile(self, shader: Shader) -> ComputePipeline:
        return _QueuedPipeline(self._resources, shader)

    def prepare(self, regions: Sequence[Region], stages: Sequence[Stage]) -> VulkanPlan:
        return VulkanPlan(self._resources, regions, stages)

    def record(self, timed: bool) -> VulkanRecording:
        return VulkanRecording(self.device, self.queue, timed)

    def measure(self, plan: VulkanPlan, pointers: Sequence[Pointer], work: Work) -> Timing:
        return plan.measure(pointers, work)

    def allocate(self, size: int, host_visible: bool) -> Slice:
        return self.allocator.allocate(
            size, MemoryKind.SHARED if host_visible else self._resources.memory_kind
        )

    def address_of(self, memory: Slice) -> int:
        return memory.block.address + memory.offset

    def free(self, memory: Slice) -> None:
        self.queue.defer(lambda: self.allocator.free(memory))

    def write(self, to: Slice, offset: int, source: Pointer, size: int) -> None:
        if to.pointer is None:
            self._ring.upload(to, offset, source, size)
        else:
            self.queue.finish()
            host.copier(size)(to.pointer + offset, source, size)

    def read(self, to: Pointer, origin: Slice, offset: int, size: int) -> None:
        if origin.pointer is None or not origin.block.is_cached:
            self._ring.download(to, origin, offset, size)
        else:
            self.queue.finish()
            host.copier(size)(to, origin.pointer + offset, size)

    def copy(self, to: Slice, to_offset: int, origin: Slice, origin_offset: int, size: int) -> None:
        if to != origin or abs(to_offset - origin_offset) >= size:
            self.queue.add(CommandBuffer.copy, to, to_offset, origin, origin_offset, size)
            return
        between = self.allocate(size, host_visible=False)  # Vulkan copies no overlapping ranges.
        self.copy(between, 0, origin, origin_offset, size)
        self.copy(to, to_offset, between, 0, size)
        self.free(between)

    def fill(self, to: Slice, offset: int, size: int, pattern: bytes) -> None:
        """Fill a range. Vulkan fills only whole words, so the bytes at either end are written."""
        repeated = pattern * (8 // len(pattern))
        head = min(-offset % 4, size)
        tail = (size - head) % 4
        word = repeated[head : head + 4]
        number = int.from_bytes(word, "little")
        self.queue.add(CommandBuffer.fill, to, offset + head, size - head - tail, number)
        for start, data in (offset, repeated[:head]), (offset + size - tail, word[:tail]):
            if data:
                self.write(to, start, host.ffi.from_buffer(data), len(data))

    def has_queued_work(self) -> bool:
        return self.queue.is_busy()

    def finish(self) -> None:
        self.queue.finish()

    def close(self) -> None:
        self.queue.close()
        self.allocator.close()
        self.device.close()
