"""Device memory: blocks, and slices of them.

Only coherent host-visible memory is mapped. Every device has some, and it needs no flushing.
"""

import bisect
from collections.abc import Callable

from vkrun.backends.protocol import Pointer
from vkrun.backends.vulkan import generated_constants as vk
from vkrun.backends.vulkan.api import NULL, check, ffi, new
from vkrun.backends.vulkan.device import LogicalDevice
from vkrun.base.errors import OutOfMemoryError
from vkrun.base.integers import round_up

BUFFER_USAGE = (
    vk.BUFFER_USAGE_STORAGE_BUFFER_BIT
    | vk.BUFFER_USAGE_UNIFORM_BUFFER_BIT
    | vk.BUFFER_USAGE_TRANSFER_SRC_BIT
    | vk.BUFFER_USAGE_TRANSFER_DST_BIT
)
MAPPABLE = vk.MEMORY_PROPERTY_HOST_VISIBLE_BIT | vk.MEMORY_PROPERTY_HOST_COHERENT_BIT
_ORDINARY = MAPPABLE | vk.MEMORY_PROPERTY_HOST_CACHED_BIT | vk.MEMORY_PROPERTY_DEVICE_LOCAL_BIT
_ALIGNMENT = 256  # The most that a device may ask of a descriptor's offset.
_SMALLEST_BLOCK, _LARGEST_BLOCK = 1 << 18, 1 << 28


def memory_types(device: LogicalDevice) -> list[int]:
    """The property flags of each memory type."""
    properties = new("PhysicalDeviceMemoryProperties")
    device.adapter.instance.call.GetPhysicalDeviceMemoryProperties(
        device.adapter.handle, properties
    )
    return [properties.memoryTypes[i].propertyFlags for i in range(properties.memoryTypeCount)]


class Block:
    """One allocation, with one buffer over all of it."""

    def __init__(self, device: LogicalDevice, size: int, mapped: bool) -> None:
        self._device = device
        self.size = size
        self.holes = [(0, size)]  # The offset and size of each free part, in order.
        self.pointer: Pointer = None
        self.buffer = device.create("Buffer", size=size, usage=BUFFER_USAGE)
        self._memory = 0
        try:
            self._back(mapped)
        except BaseException:
            self.close()
            raise

    def _back(self, mapped: bool) -> None:
        call, handle = self._device.call, self._device.handle
        needs = new("MemoryRequirements")
        call.GetBufferMemoryRequirements(handle, self.buffer, needs)
        required = MAPPABLE if mapped else vk.MEMORY_PROPERTY_DEVICE_LOCAL_BIT
        # The host reads uncached memory very slowly.
        preferred = vk.MEMORY_PROPERTY_HOST_CACHED_BIT if mapped else 0
        _, _, index = min(
            (flags & ~_ORDINARY, preferred & ~flags, index)
            for index, flags in enumerate(memory_types(self._device))
            if needs.memoryTypeBits >> index & 1 and flags & required == required
        )
        memory, action = ffi.new("VkDeviceMemory *"), f"allocate {self.size:,} bytes"
        info = new("MemoryAllocateInfo", allocationSize=needs.size, memoryTypeIndex=index)
        check(call.AllocateMemory(handle, info, NULL, memory), action)
        self._memory = memory[0]
        check(call.BindBufferMemory(handle, self.buffer, self._memory, 0), action)
        if mapped:
            pointer = ffi.new("void **")
            check(call.MapMemory(handle, self._memory, 0, self.size, 0, pointer), action)
            self.pointer = ffi.cast("char *", pointer[0])

    def take(self, size: int) -> int | None:
        for index, (offset, room) in enumerate(self.holes):
            if room >= size:
                self.holes[index : index + 1] = [(offset + size, room - size)] * (room > size)
                return offset
        return None

    def give_back(self, offset: int, size: int) -> None:
        index = bisect.bisect(self.holes, (offset, 0))
        if index < len(self.holes) and self.holes[index][0] == offset + size:
            size += self.holes.pop(index)[1]
        if index and sum(self.holes[index - 1]) == offset:
            index -= 1
            offset, before = self.holes.pop(index)
            size += before
        self.holes.insert(index, (offset, size))

    def close(self) -> None:
        self._device.destroy("Buffer", self.buffer)
        self._device.call.FreeMemory(self._device.handle, self._memory, NULL)


class Slice:
    """A part of a block. This is the `Storage` of the vulkan backend."""

    def __init__(self, block: Block, offset: int, size: int) -> None:
        self.block, self.offset, self.size = block, offset, size
        self.pointer: Pointer = None if block.pointer is None else block.pointer + offset


class Allocator:
    """Hands out slices. Blocks grow with use, since a device may allow only 4,096 of them."""

    def __init__(self, device: LogicalDevice, reclaim: Callable[[], None]) -> None:
        self._device = device
        self._reclaim = reclaim
        self._blocks: dict[bool, list[Block]] = {True: [], False: []}

    def allocate(self, size: int, mapped: bool) -> Slice:
        room = _rounded(size)
        blocks = self._blocks[mapped]
        for last_try in (False, True):
            for block in reversed(blocks):
                if (offset := block.take(room)) is not None:
                    return Slice(block, offset, size)
            if not last_try:
                self._reclaim()
        shared = min(max(sum(block.size for block in blocks) // 2, _SMALLEST_BLOCK), _LARGEST_BLOCK)
        try:
            block = Block(self._device, room if room > shared // 2 else _rounded(shared), mapped)
        except OutOfMemoryError:
            block = Block(self._device, room, mapped)
        blocks.append(block)
        block.take(room)
        return Slice(block, 0, size)

    def free(self, memory: Slice) -> None:
        block = memory.block
        block.give_back(memory.offset, _rounded(memory.size))
        blocks = self._blocks[block.pointer is not None]
        worth_keeping = block is blocks[0] and block.size <= _SMALLEST_BLOCK
        if block.holes == [(0, block.size)] and not worth_keeping:
            blocks.remove(block)
            block.close()

    def close(self) -> None:
        for blocks in self._blocks.values():
            while blocks:
                blocks.pop().close()


def _rounded(size: int) -> int:
    return round_up(size or 1, _ALIGNMENT)
