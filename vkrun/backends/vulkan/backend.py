"""The `vulkan` backend: its parts put together, and the moving of data to and from the device."""

import functools
import math
from collections.abc import Sequence

from vkrun.backends import host
from vkrun.backends.protocol import Pointer, Region, Shader, View
from vkrun.backends.vulkan import importing
from vkrun.backends.vulkan.adapter import Adapter
from vkrun.backends.vulkan.commands import CommandBuffer
from vkrun.backends.vulkan.device import LogicalDevice
from vkrun.backends.vulkan.memory import Allocator, Slice
from vkrun.backends.vulkan.pipeline import Pipeline
from vkrun.backends.vulkan.plan import Plan
from vkrun.backends.vulkan.queue import Queue
from vkrun.backends.vulkan.recording import Recording
from vkrun.base.errors import UnsupportedError

# Where importing starts to beat copying: see the size curve in docs/performance.md.
IMPORT_THRESHOLD = 384 << 10
_TRANSFER_CHUNK = 32 << 20


class _Compiled(Pipeline):
    """A pipeline that is not destroyed under queued work."""

    def __init__(self, backend: "VulkanBackend", shader: Shader) -> None:
        super().__init__(backend.device, shader)
        self._queue = backend.queue

    def close(self) -> None:
        self._queue.afterwards(super().close)


class VulkanBackend:
    name = "vulkan"
    binds_whole = False

    def __init__(self, adapter: Adapter, memory_path: str | None) -> None:
        """`memory_path` is "staged", "import", or None to choose by the kind of device."""
        can_import = importing.is_offered(adapter)
        if memory_path == "import" and not can_import:
            raise UnsupportedError(
                f"VKRUN_MEMORY=import needs {importing.EXTENSION} for buffers, which "
                f"{adapter.name} does not offer"
            )
        self.target = adapter.target
        self.device = LogicalDevice(adapter)
        self.queue = Queue(self.device)
        self.allocator = Allocator(self.device, self.queue.reclaim)
        # Whether kernels should work on mapped memory directly.
        self.shares_memory = adapter.kind in ("cpu", "integrated") and memory_path != "staged"
        # Checking each access takes a CPU up to a fifth of a simple kernel's time.
        self.gains_from_proofs = adapter.kind == "cpu" and "pipelineRobustness" in adapter.features
        self.import_threshold = math.inf
        # Without that feature a GPU may put a stray write anywhere in the imported pages.
        drops_strays = adapter.kind == "cpu" or "robustBufferAccess2" in adapter.features
        if can_import and ((self.shares_memory and drops_strays) or memory_path == "import"):
            self.import_threshold = 1 if memory_path == "import" else IMPORT_THRESHOLD

    @functools.cached_property
    def importer(self) -> importing.Importer:
        return importing.Importer(self.device)

    def compile(self, shader: Shader) -> Pipeline:
        return _Compiled(self, shader)

    def prepare(self, pipeline: Pipeline, regions: Sequence[Region], views: Sequence[View]) -> Plan:
        return Plan(self, pipeline, regions, views)

    def record(self, timed: bool) -> Recording:
        return Recording(self.device, self.queue, timed)

    def allocate(self, size: int, host_visible: bool) -> Slice:
        return self.allocator.allocate(size, host_visible or self.shares_memory)

    def free(self, memory: Slice) -> None:
        self.queue.afterwards(lambda: self.allocator.free(memory))

    def write(self, to: Slice, offset: int, source: Pointer, size: int) -> None:
        self._transfer(to, offset, source, size, upload=True)

    def read(self, to: Pointer, origin: Slice, offset: int, size: int) -> None:
        self._transfer(origin, offset, to, size, upload=False)

    def _transfer(
        self, memory: Slice, offset: int, pointer: Pointer, size: int, upload: bool
    ) -> None:
        if memory.pointer is not None:
            self.queue.finish()
            ends = memory.pointer + offset, pointer
            host.copier(size)(*(ends if upload else ends[::-1]), size)
            return
        staging = self.allocator.allocate(min(size, _TRANSFER_CHUNK), mapped=True)
        try:
            for done in range(0, size, _TRANSFER_CHUNK):
                part = min(size - done, _TRANSFER_CHUNK)
                if upload:
                    self.write(staging, 0, pointer + done, part)
                    self.queue.add(CommandBuffer.copy, memory, offset + done, staging, 0, part)
                else:
                    self.queue.add(CommandBuffer.copy, staging, 0, memory, offset + done, part)
                    self.read(pointer + done, staging, 0, part)
        finally:
            self.free(staging)

    def copy(self, to: Slice, to_offset: int, origin: Slice, origin_offset: int, size: int) -> None:
        if to != origin or abs(to_offset - origin_offset) >= size:
            self.queue.add(CommandBuffer.copy, to, to_offset, origin, origin_offset, size)
            return
        between = self.allocate(size, host_visible=False)  # Vulkan copies no overlapping ranges.
        self.copy(between, 0, origin, origin_offset, size)
        self.copy(to, to_offset, between, 0, size)
        self.free(between)

    def fill(self, to: Slice, offset: int, size: int, pattern: bytes) -> None:
        """Repeat a pattern of 1, 2 or 4 bytes. Vulkan fills only whole words."""
        repeated = pattern * (8 // len(pattern))
        head = min(-offset % 4, size)
        tail = (size - head) % 4
        word = repeated[head : head + 4]
        number = int.from_bytes(word, "little")
        self.queue.add(CommandBuffer.fill, to, offset + head, size - head - tail, number)
        for start, data in (offset, repeated[:head]), (offset + size - tail, word[:tail]):
            if data:
                self.write(to, start, host.ffi.from_buffer(data), len(data))

    def finish(self) -> None:
        self.queue.finish()

    def close(self) -> None:
        self.queue.close()
        self.allocator.close()
        self.device.close()
