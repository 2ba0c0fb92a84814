"""An application's memory, buffers, images and samplers."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from vkrun.devtools.applications import generated_vulkan as vk


class UncapturableError(Exception):
    """A dispatch cannot be captured. The text says why, and follows the word "because"."""


@dataclasses.dataclass(eq=False)
class AppMemory:
    """Bytes that buffers may share. Only its identity tells it from others."""

    handle: int = 0  # 0 if it is not one allocation.
    mapped: range = range(0)  # The offsets that the application has mapped.
    host_address: int = 0  # That of the first of those.
    buffers: set["AppBuffer"] = dataclasses.field(default_factory=set)


@dataclasses.dataclass(eq=False)
class AppBuffer:
    """A VkBuffer. Until it is bound, and for ever if it is sparse, it has memory of its own."""

    handle: int
    size: int
    is_copyable: bool
    memory: AppMemory = dataclasses.field(default_factory=AppMemory)
    offset: int = 0


class BufferRange(NamedTuple):
    """Some bytes of a buffer."""

    buffer: AppBuffer
    offset: int
    size: int

    @classmethod
    def within(cls, buffer: AppBuffer, offset: int, size: int) -> "BufferRange":
        """Return as much of a range as the buffer has. The size may be VK_WHOLE_SIZE."""
        return cls(buffer, offset, max(min(size, buffer.size - offset), 0))

    @property
    def start(self) -> int:
        """Its offset in the memory."""
        return self.buffer.offset + self.offset


class TexelView(NamedTuple):
    """A VkBufferView."""

    range: BufferRange
    format: int


@dataclasses.dataclass(eq=False)
class AppImage:
    """A VkImage."""

    handle: int
    format: int
    extent: tuple[int, int, int]
    levels: int
    layers: int
    is_copyable: bool
    allocations: list[int] = dataclasses.field(default_factory=list)  # Their handles.
    # By mip level and aspect: what stands for the memory, and how many bytes each layer has.
    parts: dict[tuple[int, int], tuple[AppMemory, int]] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class ImageLayers:
    """Some layers of some mip levels. It yields their bytes in each part that is known by then."""

    image: AppImage
    levels: range
    layers: range

    def __iter__(self) -> Iterator[tuple[AppMemory, int, int]]:
        for (level, _), (memory, size) in self.image.parts.items():
            if level in self.levels:
                yield memory, self.layers.start * size, self.layers.stop * size


class AppImageView(NamedTuple):
    """A VkImageView. It has no image if that belongs to a swapchain."""

    image: AppImage | None
    type: int
    format: int
    aspect: int
    levels: range
    layers: range
    swizzle: tuple[int, ...]


class AppSampler(NamedTuple):
    """A VkSampler."""

    filter: int
    address_modes: tuple[int, int, int]
    border: int
    is_unnormalized: bool
    is_special: bool  # Whether it compares, reduces or converts.


class ResourceTable:
    """The live resources of one device, by their handles."""

    def __init__(self) -> None:
        self.memories: dict[int, AppMemory] = {}
        self.buffers: dict[int, AppBuffer] = {}
        self.addresses: dict[int, int] = {}  # Of the buffers whose address has been asked for.
        self.texel_views: dict[int, TexelView] = {}
        self.images: dict[int, AppImage] = {}
        self.image_views: dict[int, AppImageView] = {}
        self.samplers: dict[int, AppSampler] = {}

    def destroy(self, kind: int, handle: int) -> None:
        if kind == vk.OBJECT_TYPE_DEVICE_MEMORY:
            memory = self.memories.pop(handle, AppMemory())
            memory.mapped = range(0)
            # Such a buffer may outlive its memory, but must no longer be copied.
            for buffer in memory.buffers:
                buffer.size = 0
            memory.buffers.clear()
        elif kind == vk.OBJECT_TYPE_BUFFER:
            buffer = self.buffers.pop(handle, AppBuffer(0, 0, False))
            buffer.size = 0
            buffer.memory.buffers.discard(buffer)
            self.addresses.pop(handle, None)
        elif kind == vk.OBJECT_TYPE_BUFFER_VIEW:
            self.texel_views.pop(handle, None)
        elif kind == vk.OBJECT_TYPE_IMAGE:
            if image := self.images.pop(handle, None):
                image.handle = 0
        elif kind == vk.OBJECT_TYPE_IMAGE_VIEW:
            self.image_views.pop(handle, None)
        elif kind == vk.OBJECT_TYPE_SAMPLER:
            self.samplers.pop(handle, None)

    def at_address(self, address: int) -> BufferRange | None:
        """Return the bytes from a device address to the end of the buffer that reaches furthest."""
        ranges = [
            BufferRange(buffer, address - base, buffer.size - (address - base))
            for handle, base in self.addresses.items()
            if 0 <= address - base < (buffer := self.buffers[handle]).size
        ]
        return max(ranges, key=lambda each: each.size, default=None)

    def on_map_memory(self, handle: int, offset: int, size: int, address: int) -> None:
        memory = self.memories.setdefault(handle, AppMemory(handle))
        memory.mapped, memory.host_address = range(offset, offset + size), address

    def on_buffer(self, handle: int, size: int, is_copyable: int) -> None:
        self.buffers[handle] = AppBuffer(handle, size, bool(is_copyable))

    def on_bind_buffer(self, handle: int, memory: int, offset: int) -> None:
        if buffer := self.buffers.get(handle):
            buffer.memory, buffer.offset = (
                self.memories.setdefault(memory, AppMemory(memory)),
                offset,
            )
            buffer.memory.buffers.add(buffer)

    def on_bind_image(self, handle: int, memory: int) -> None:
        if image := self.images.get(handle):
            image.allocations.append(memory)

    def on_buffer_address(self, handle: int, address: int) -> None:
        if handle in self.buffers:
            self.addresses[handle] = address

    def on_buffer_view(self, handle: int, buffer: int, format: int, offset: int, size: int) -> None:
        if buffer in self.buffers:
            viewed = BufferRange.within(self.buffers[buffer], offset, size)
            self.texel_views[handle] = TexelView(viewed, format)

    def on_image(
        self,
        handle: int,
        format: int,
        width: int,
        height: int,
        depth: int,
        levels: int,
        layers: int,
        is_copyable: int,
    ) -> None:
        extent = width, height, depth
        self.images[handle] = AppImage(handle, format, extent, levels, layers, bool(is_copyable))

    def on_image_view(
        self,
        handle: int,
        image_handle: int,
        view_type: int,
        format: int,
        aspect: int,
        level: int,
        level_count: int,
        layer: int,
        layer_count: int,
        red: int,
        green: int,
        blue: int,
        alpha: int,
    ) -> None:
        image = self.images.get(image_handle)
        levels = range(level, min(level + level_count, image.levels if image else 1))
        layers = range(layer, min(layer + layer_count, image.layers if image else 1))
        swizzle = red, green, blue, alpha
        view = AppImageView(image, view_type, format, aspect, levels, layers, swizzle)
        self.image_views[handle] = view

    def on_sampler(
        self,
        handle: int,
        filter: int,
        u: int,
        v: int,
        w: int,
        border: int,
        is_unnormalized: int,
        is_special: int,
    ) -> None:
        sampler = AppSampler(filter, (u, v, w), border, bool(is_unnormalized), bool(is_special))
        self.samplers[handle] = sampler
