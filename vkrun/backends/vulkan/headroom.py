"""Finding out beforehand whether Kompute's allocations will succeed, since it crashes if not."""

import contextlib
from collections.abc import Sequence

from vkrun.backends.vulkan.driver import generated_constants as vk
from vkrun.backends.vulkan.driver.adapter import Adapter
from vkrun.backends.vulkan.driver.api import NULL, ffi, new
from vkrun.backends.vulkan.driver.device import LogicalDevice
from vkrun.backends.vulkan.resources.memory import MAPPABLE

_BUDGET = "VK_EXT_memory_budget"
_SURE_ON_THE_HOST = 16 << 20
_PADDING = 64 << 10  # A driver may round each allocation up by this much.


class Headroom:
    """The `MemoryAdvisor` of Kompute, which takes the first memory type with the right flags."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter, types = adapter, adapter.memory_types
        self._local, self._staging = (
            next(each for each in types if each.flags & wanted == wanted)
            for wanted in (vk.MEMORY_PROPERTY_DEVICE_LOCAL_BIT, MAPPABLE)
        )
        self.stages_uncached = not self._staging.flags & vk.MEMORY_PROPERTY_HOST_CACHED_BIT
        self.max_allocations: int = adapter.properties.limits.maxMemoryAllocationCount

    def has_room(self, sizes: Sequence[int], on_device: bool) -> bool:
        """Return whether tensors of these sizes fit. One on the device has a staging buffer too."""
        needed = sum(sizes) + _PADDING * len(sizes)
        types = [self._staging, *[self._local] * on_device]
        if self._adapter.kind == "cpu":
            is_sure = needed < _SURE_ON_THE_HOST
        else:
            is_sure = all(4 * needed < self._budget_left(each.heap) for each in types)
        if is_sure:
            return True
        if any(max(sizes) > each.heap_bytes for each in types):
            return False
        return self._try([(each.number, size) for each in types for size in sizes])

    def _budget_left(self, heap: int) -> int:
        if _BUDGET not in self._adapter.extensions:
            return 0
        budget = new("PhysicalDeviceMemoryBudgetPropertiesEXT")
        self._adapter.instance.call.GetPhysicalDeviceMemoryProperties2(
            self._adapter.handle, new("PhysicalDeviceMemoryProperties2", pNext=budget)
        )
        return int(budget.heapBudget[heap] - budget.heapUsage[heap])

    def _try(self, allocations: list[tuple[int, int]]) -> bool:
        """Make the same allocations on a device of our own, and free them again."""
        with contextlib.ExitStack() as held:
            device = held.enter_context(contextlib.closing(LogicalDevice(self._adapter)))
            for type_number, size in allocations:
                info = new("MemoryAllocateInfo", allocationSize=size, memoryTypeIndex=type_number)
                memory = ffi.new("VkDeviceMemory *")
                if device.call.AllocateMemory(device.handle, info, NULL, memory):
                    return False
                held.callback(device.call.FreeMemory, device.handle, memory[0], NULL)
        return True
