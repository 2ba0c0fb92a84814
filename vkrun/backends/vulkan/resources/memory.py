"""Device memory: large blocks from the driver, and the slices that are cut from them."""

import bisect
import enum
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from vkrun.backends import host
from vkrun.backends.protocol import Pointer
from vkrun.backends.vulkan.driver import generated_constants as vk
from vkrun.backends.vulkan.driver.adapter import MemoryType
from vkrun.backends.vulkan.driver.api import NULL, Handle, check, ffi, new
from vkrun.backends.vulkan.driver.device import LogicalDevice
from vkrun.base.errors import MissingFeatureError, OutOfMemoryError
from vkrun.base.integers import round_up

BUFFER_USAGE = (
    vk.BUFFER_USAGE_STORAGE_BUFFER_BIT
    | vk.BUFFER_USAGE_UNIFORM_BUFFER_BIT
    | vk.BUFFER_USAGE_TRANSFER_SRC_BIT
    | vk.BUFFER_USAGE_TRANSFER_DST_BIT
)
_OWN_USAGE = (
    vk.BUFFER_USAGE_INDIRECT_BUFFER_BIT
    | vk.BUFFER_USAGE_UNIFORM_TEXEL_BUFFER_BIT
    | vk.BUFFER_USAGE_STORAGE_TEXEL_BUFFER_BIT
)
ADDRESSED = new("MemoryAllocateFlagsInfo", flags=vk.MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT)
MAPPABLE = vk.MEMORY_PROPERTY_HOST_VISIBLE_BIT | vk.MEMORY_PROPERTY_HOST_COHERENT_BIT
_CACHED, _LOCAL = vk.MEMORY_PROPERTY_HOST_CACHED_BIT, vk.MEMORY_PROPERTY_DEVICE_LOCAL_BIT
_ORDINARY = MAPPABLE | _CACHED | _LOCAL
# The most that a device may ask of a descriptor's offset, or of a range that is flushed.
_ALIGNMENT = 256
_WORTH_HUGE_PAGES = 4 << 20
_SMALLEST_BLOCK, _LARGEST_BLOCK = 1 << 18, 1 << 28


class MemoryUse(NamedTuple):
    """Bytes that one command reads, or may write."""

    memory: object  # Uses of different objects never overlap.
    start: int
    end: int
    writes: bool
    is_mapped: bool  # Whether the host can see these bytes.


# What a kernel with device addresses uses.
EVERYTHING = MemoryUse(None, 0, 1, writes=True, is_mapped=True)


class MemoryKind(enum.Enum):
    """What memory is for: the flags that it needs, and then those that it would like, in order.

    The host reads uncached memory very slowly.
    """

    DEVICE = _LOCAL, ()
    SHARED = MAPPABLE, (_CACHED,)  # The host may use it at any time.
    # It may not be coherent, so the host flushes what it writes, and invalidates before it reads.
    STAGING = vk.MEMORY_PROPERTY_HOST_VISIBLE_BIT, (_CACHED, MAPPABLE)

    def best_of(self, types: list[MemoryType]) -> MemoryType:
        needed, liked = self.value
        usable = (each for each in types if each.flags & needed == needed)
        return min(usable, key=lambda x: [x.flags & ~_ORDINARY, *(f & ~x.flags for f in liked)])


def allocate_memory(
    device: LogicalDevice, requirements: Any, kind: MemoryKind, action: str, chain: Any = NULL
) -> tuple[Handle, MemoryType]:
    """Return new VkDeviceMemory that meets some VkMemoryRequirements, and the type that it has."""
    size, allowed = requirements.size, requirements.memoryTypeBits
    chosen = kind.best_of([x for x in device.adapter.memory_types if allowed >> x.number & 1])
    if size > chosen.heap_bytes:
        raise OutOfMemoryError(
            f"the device has too little memory to {action}: its heap has {chosen.heap_bytes:,}"
        )
    info = new(
        "MemoryAllocateInfo", pNext=chain, allocationSize=size, memoryTypeIndex=chosen.number
    )
    memory = ffi.new("VkDeviceMemory *")
    check(device.call.AllocateMemory(device.handle, info, NULL, memory), action)
    return memory[0], chosen


class Block:
    """One allocation, with one buffer over all of it."""

    def __init__(self, device: LogicalDevice, size: int, kind: MemoryKind) -> None:
        self._device = device
        self.size, self.kind = size, kind
        self.free_ranges = [(0, size)]  # The offset and size of each free part, in order.
        self.pointer: Pointer = None
        self._has_address = "bufferDeviceAddress" in device.adapter.features
        usage = BUFFER_USAGE | _OWN_USAGE
        if self._has_address:
            usage |= vk.BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT
        self.buffer = device.create("Buffer", size=size, usage=usage)
        self._memory = 0
        try:
            self._bind_memory()
        except BaseException:
            self.close()
            raise

    def _bind_memory(self) -> None:
        call, handle = self._device.call, self._device.handle
        needs = new("MemoryRequirements")
        call.GetBufferMemoryRequirements(handle, self.buffer, needs)
        action, chain = f"allocate {self.size:,} bytes", ADDRESSED if self._has_address else NULL
        self._memory, chosen = allocate_memory(self._device, needs, self.kind, action, chain)
        self.is_coherent = chosen.flags & MAPPABLE == MAPPABLE
        self.is_cached = bool(chosen.flags & _CACHED)
        check(call.BindBufferMemory(handle, self.buffer, self._memory, 0), action)
        if self.kind is not MemoryKind.DEVICE:
            pointer = ffi.new("void **")
            check(call.MapMemory(handle, self._memory, 0, self.size, 0, pointer), action)
            self.pointer = ffi.cast("char *", pointer[0])
            if self._device.adapter.quirks.runs_on_the_cpu and self.size >= _WORTH_HUGE_PAGES:
                host.prefer_huge_pages(self.pointer, self.size)

    @functools.cached_property
    def address(self) -> int:
        device = self._device
        if not self._has_address:
            raise MissingFeatureError(f"{device.adapter.name} does not offer bufferDeviceAddress")
        return device.address_of(self.buffer)

    def sync_range(self, command: str, offset: int, size: int) -> None:
        """Flush or invalidate a range, which only memory that is not coherent needs."""
        if not self.is_coherent:
            part = new("MappedMemoryRange", memory=self._memory, offset=offset, size=_rounded(size))
            check(getattr(self._device.call, command)(self._device.handle, 1, part), "transfer")

    def allocate(self, size: int) -> int | None:
        """Take the first free range that fits, and return its offset, or None if none does."""
        for index, (offset, room) in enumerate(self.free_ranges):
            if room >= size:
                self.free_ranges[index : index + 1] = [(offset + size, room - size)] * (room > size)
                return offset
        return None

    def free(self, offset: int, size: int) -> None:
        """Mark a range as free, and merge it with its free neighbours."""
        index = bisect.bisect(self.free_ranges, (offset, 0))
        if index < len(self.free_ranges) and self.free_ranges[index][0] == offset + size:
            size += self.free_ranges.pop(index)[1]
        if index and sum(self.free_ranges[index - 1]) == offset:
            index -= 1
            offset, before = self.free_ranges.pop(index)
            size += before
        self.free_ranges.insert(index, (offset, size))

    def close(self) -> None:
        self._device.destroy("Buffer", self.buffer)
        self._device.call.FreeMemory(self._device.handle, self._memory, NULL)


class Slice:
    """A part of a block. This is the `Storage` of the vulkan backend."""

    def __init__(self, block: Block, offset: int, size: int) -> None:
        self.block, self.offset, self.size = block, offset, size
        self.pointer: Pointer = None if block.pointer is None else block.pointer + offset

    def use(self, start: int, size: int, writes: bool) -> MemoryUse:
        return MemoryUse(self, start, start + size, writes, self.pointer is not None)

    def flush(self, size: int) -> None:
        """Make the first bytes, which the host has written, visible to the device."""
        self.block.sync_range("FlushMappedMemoryRanges", self.offset, size)

    def invalidate(self, size: int) -> None:
        """Make the first bytes, which the device has written, visible to the host."""
        self.block.sync_range("InvalidateMappedMemoryRanges", self.offset, size)


class Allocator:
    """Hands out slices. Blocks grow with use, since a device may allow only 4,096 of them."""

    def __init__(self, device: LogicalDevice, reclaim: Callable[[], None]) -> None:
        self._device = device
        self._reclaim = reclaim
        self._blocks: dict[MemoryKind, list[Block]] = {kind: [] for kind in MemoryKind}
        self._dedicated: list[Block] = []

    def allocate(self, size: int, kind: MemoryKind) -> Slice:
        room = _rounded(size)
        blocks = self._blocks[kind]
        for last_try in (False, True):
            for block in reversed(blocks):
                if (offset := block.allocate(room)) is not None:
                    return Slice(block, offset, size)
            if not last_try:
                self._reclaim()
        shared = min(max(sum(block.size for block in blocks) // 2, _SMALLEST_BLOCK), _LARGEST_BLOCK)
        try:
            block = Block(self._device, room if room > shared // 2 else _rounded(shared), kind)
        except OutOfMemoryError:
            block = Block(self._device, room, kind)
        blocks.append(block)
        block.allocate(room)
        return Slice(block, 0, size)

    def allocate_dedicated(self, size: int, kind: MemoryKind) -> Slice:
        """Return a slice with a block of its own, for what lives as long as the device."""
        self._dedicated.append(Block(self._device, _rounded(size), kind))
        return Slice(self._dedicated[-1], 0, size)

    def free(self, memory: Slice) -> None:
        block = memory.block
        block.free(memory.offset, _rounded(memory.size))
        blocks = self._blocks[block.kind]
        worth_keeping = block is blocks[0] and block.size <= _SMALLEST_BLOCK
        if block.free_ranges == [(0, block.size)] and not worth_keeping:
            blocks.remove(block)
            block.close()

    def close(self) -> None:
        for blocks in *self._blocks.values(), self._dedicated:
            while blocks:
                blocks.pop().close()


def _rounded(size: int) -> int:
    return round_up(size or 1, _ALIGNMENT)
