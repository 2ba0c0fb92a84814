"""Importing the caller's own memory into the device, so that a launch needs no copy."""

import sys

from vkrun.backends.vulkan.driver import generated_constants as vk
from vkrun.backends.vulkan.driver.adapter import Adapter
from vkrun.backends.vulkan.driver.api import NULL, Handle, ffi, new
from vkrun.backends.vulkan.driver.device import LogicalDevice
from vkrun.backends.vulkan.resources.memory import ADDRESSED, BUFFER_USAGE, MAPPABLE

EXTENSION = "VK_EXT_external_memory_host"
_HOST_ALLOCATION = vk.EXTERNAL_MEMORY_HANDLE_TYPE_HOST_ALLOCATION_BIT_EXT
_VOID_POINTER = ffi.typeof("void *")


def is_offered(adapter: Adapter) -> bool:
    if EXTENSION not in adapter.extensions:
        return False
    # A current validation layer would report an import that the driver has not announced.
    if adapter.quirks.imports_unannounced and not adapter.instance.validates:
        return True
    question = new(
        "PhysicalDeviceExternalBufferInfo", usage=BUFFER_USAGE, handleType=_HOST_ALLOCATION
    )
    answer = new("ExternalBufferProperties")
    call = adapter.instance.call
    call.GetPhysicalDeviceExternalBufferProperties(adapter.handle, question, answer)
    features = answer.externalMemoryProperties.externalMemoryFeatures
    return bool(features & vk.EXTERNAL_MEMORY_FEATURE_IMPORTABLE_BIT)


def _is_plain_memory(start: int, end: int) -> bool:
    """Return whether a range is writable and maps no file, so that a driver may pin its pages."""
    if sys.platform != "linux":
        return False  # Nothing tells us.
    with open("/proc/self/maps", "rb") as mappings:
        for line in mappings:
            addresses, rights, _, _, inode, *_ = line.split(maxsplit=5)
            low, high = (int(each, 16) for each in addresses.split(b"-"))
            if start < high and low < end and (not rights.startswith(b"rw") or inode != b"0"):
                return False
            if high >= end:
                break
    return True


class Importer:
    """Makes buffers over host pages, for one launch only: the caller may free them at once."""

    def __init__(self, device: LogicalDevice) -> None:
        self._call, self._device = device.call, device.handle
        limits = device.adapter.query("ExternalMemoryHostPropertiesEXT", EXTENSION)
        self._page: int = limits.minImportedHostPointerAlignment
        self._imports: list[tuple[Handle, Handle]] = []
        external = new("ExternalMemoryBufferCreateInfo", handleTypes=_HOST_ALLOCATION)
        usage, flags = BUFFER_USAGE, NULL
        if device.adapter.quirks.has_vector_loads(device.adapter.features):
            usage, flags = usage | vk.BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT, ADDRESSED
        self._buffer_info = new("BufferCreateInfo", pNext=external, usage=usage, size=self._page)
        self._pointer_info = new(
            "ImportMemoryHostPointerInfoEXT", pNext=flags, handleType=_HOST_ALLOCATION
        )
        self._memory_info = new("MemoryAllocateInfo", pNext=self._pointer_info)
        self._properties = new("MemoryHostPointerPropertiesEXT")
        self._result = ffi.new("uint64_t *")
        # Every buffer with the same usage and handle types accepts the same memory types.
        needs = new("MemoryRequirements")
        probe = device.create("Buffer", pNext=external, usage=usage, size=self._page)
        self._call.GetBufferMemoryRequirements(self._device, probe, needs)
        device.destroy("Buffer", probe)
        coherent = (x.number for x in device.adapter.memory_types if x.flags & MAPPABLE == MAPPABLE)
        self._usable_types: int = needs.memoryTypeBits & sum(1 << number for number in coherent)
        self._pins_pages = not device.adapter.quirks.imports_any_page

    def import_range(self, address: int, size: int) -> tuple[Handle, int] | None:
        """Return a buffer over a range's pages and the range's offset in it, or None on failure."""
        call, device, result = self._call, self._device, self._result
        offset = address % self._page
        pages = ffi.cast(_VOID_POINTER, address - offset)
        if self._pins_pages and not _is_plain_memory(address, address + size):
            return None
        if call.GetMemoryHostPointerPropertiesEXT(
            device, _HOST_ALLOCATION, pages, self._properties
        ):
            return None
        types = self._properties.memoryTypeBits & self._usable_types
        if not types:
            return None
        self._pointer_info.pHostPointer = pages
        self._memory_info.allocationSize = -(-(offset + size) // self._page) * self._page
        self._memory_info.memoryTypeIndex = (types & -types).bit_length() - 1
        if call.AllocateMemory(device, self._memory_info, NULL, result):
            return None
        memory = result[0]
        self._buffer_info.size = offset + size
        buffer = 0 if call.CreateBuffer(device, self._buffer_info, NULL, result) else result[0]
        self._imports.append((buffer, memory))
        if not buffer or call.BindBufferMemory(device, buffer, memory, 0):
            return None
        return buffer, offset

    def release_all(self) -> None:
        while self._imports:
            buffer, memory = self._imports.pop()
            self._call.DestroyBuffer(self._device, buffer, NULL)
            self._call.FreeMemory(self._device, memory, NULL)
