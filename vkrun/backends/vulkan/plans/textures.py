"""Images and texel buffers. Each is a copy of an argument, made before a dispatch and kept."""

import contextlib
from typing import Any

from vkrun.backends.protocol import Slot, Texture
from vkrun.backends.vulkan.driver import generated_constants as vk
from vkrun.backends.vulkan.driver.api import NULL, check, new
from vkrun.backends.vulkan.driver.device import LogicalDevice
from vkrun.backends.vulkan.resources.memory import (
    Allocator,
    MemoryKind,
    MemoryUse,
    Slice,
    allocate_memory,
)
from vkrun.backends.vulkan.submission.commands import CommandBuffer
from vkrun.base.errors import MissingFeatureError, UnsupportedError

_COLOUR = vk.IMAGE_ASPECT_COLOR_BIT
_GENERAL = vk.IMAGE_LAYOUT_GENERAL
_COPIES = vk.IMAGE_USAGE_TRANSFER_SRC_BIT | vk.IMAGE_USAGE_TRANSFER_DST_BIT


def _format_of(device: LogicalDevice, texture: Texture, slot: Slot) -> int:
    """Return the VkFormat of a texture, or raise if the device cannot use it in this slot."""
    name, adapter = texture.format.vulkan_name, device.adapter
    number, properties = getattr(vk, f"FORMAT_{name}"), new("FormatProperties")
    adapter.instance.call.GetPhysicalDeviceFormatProperties(adapter.handle, number, properties)
    offered = (
        properties.bufferFeatures
        if texture.dimension == "buffer"
        else properties.optimalTilingFeatures
    )
    needs = {slot.kind.vulkan_type.replace("COMBINED_IMAGE_SAMPLER", "SAMPLED_IMAGE"): ""}
    if texture.is_filtered:
        needs["SAMPLED_IMAGE_FILTER_LINEAR"] = " with a linear filter"
    for feature, detail in needs.items():
        if not offered & getattr(vk, f"FORMAT_FEATURE_{feature}_BIT"):
            raise MissingFeatureError(f"{adapter.name} has no {slot.kind.noun} of {name}{detail}")
    return int(number)


class TexelBuffer:
    """A view of memory of its own, which is aligned as the device wants."""

    def __init__(
        self, device: LogicalDevice, allocator: Allocator, texture: Texture, slot: Slot
    ) -> None:
        format_ = _format_of(device, texture, slot)
        max_size = device.adapter.properties.limits.maxTexelBufferElements
        if texture.extent[0] > max_size:
            raise UnsupportedError(
                f"a texel buffer of {texture.extent[0]:,} elements is past the limit of "
                f"{device.adapter.name}, {max_size:,}"
            )
        with contextlib.ExitStack() as owned:
            self._memory = memory = allocator.allocate(texture.nbytes, MemoryKind.DEVICE)
            owned.callback(allocator.free, memory)
            self._view = device.create(
                "BufferView",
                buffer=memory.block.buffer,
                format=format_,
                offset=memory.offset,
                range=memory.size,
            )
            owned.callback(device.destroy, "BufferView", self._view)
            self.close = owned.pop_all().close

    def fill_descriptor(self, views: Any, images: Any) -> None:
        views[0] = self._view

    def use(self, writes: bool) -> MemoryUse:
        return self._memory.use(0, self._memory.size, writes)

    def load(self, commands: CommandBuffer, origin: Slice, offset: int) -> None:
        commands.copy(self._memory, 0, origin, offset, self._memory.size)

    def store(self, commands: CommandBuffer, to: Slice, offset: int) -> None:
        commands.copy(to, offset, self._memory, 0, self._memory.size)


class DeviceImage:
    """An image in the general layout, which suits every use."""

    def __init__(
        self, device: LogicalDevice, allocator: Allocator, texture: Texture, slot: Slot
    ) -> None:
        self._device, self._texture = device, texture
        is_storage, is_cube = slot.kind.vulkan_type == "STORAGE_IMAGE", texture.dimension == "cube"
        fields = {
            "format": _format_of(device, texture, slot),
            "imageType": getattr(vk, f"IMAGE_TYPE_{'2D' if is_cube else texture.dimension}"),
            "tiling": vk.IMAGE_TILING_OPTIMAL,
            "usage": _COPIES
            | (vk.IMAGE_USAGE_STORAGE_BIT if is_storage else vk.IMAGE_USAGE_SAMPLED_BIT),
            "flags": vk.IMAGE_CREATE_CUBE_COMPATIBLE_BIT * is_cube,
        }
        self._check_size(fields)
        self._range = _COLOUR, 0, 1, 0, texture.layers
        with contextlib.ExitStack() as owned:
            self._image = device.create(
                "Image",
                extent=texture.extent,
                mipLevels=1,
                arrayLayers=texture.layers,
                samples=1,
                **fields,
            )
            owned.callback(device.destroy, "Image", self._image)
            self._bind_memory(owned)
            view_type = getattr(
                vk, f"IMAGE_VIEW_TYPE_{texture.dimension.upper()}{'_ARRAY' * texture.arrayed}"
            )
            self._view = device.create(
                "ImageView",
                image=self._image,
                viewType=view_type,
                format=fields["format"],
                subresourceRange=self._range,
            )
            owned.callback(device.destroy, "ImageView", self._view)
            self.close = owned.pop_all().close

    def _check_size(self, fields: dict[str, int]) -> None:
        adapter, limits = self._device.adapter, new("ImageFormatProperties")
        adapter.instance.call.GetPhysicalDeviceImageFormatProperties(
            adapter.handle, *fields.values(), limits
        )
        max_size = limits.maxExtent.width, limits.maxExtent.height, limits.maxExtent.depth
        sizes = (*self._texture.extent, self._texture.layers), (*max_size, limits.maxArrayLayers)
        for axis, size, limit in zip(
            ("width", "height", "depth", "number of layers"), *sizes, strict=True
        ):
            if size > limit:
                raise UnsupportedError(
                    f"an image's {axis} is {size:,}; the limit of {adapter.name} is {limit:,}"
                )

    def _bind_memory(self, owned: contextlib.ExitStack) -> None:
        device, needs = self._device, new("MemoryRequirements")
        device.call.GetImageMemoryRequirements(device.handle, self._image, needs)
        action = f"allocate an image of {needs.size:,} bytes"
        memory, _ = allocate_memory(device, needs, MemoryKind.DEVICE, action)
        owned.callback(device.call.FreeMemory, device.handle, memory, NULL)
        check(device.call.BindImageMemory(device.handle, self._image, memory, 0), action)

    def fill_descriptor(self, views: Any, images: Any) -> None:
        images.imageView, images.imageLayout = self._view, _GENERAL

    def use(self, writes: bool) -> MemoryUse:
        return MemoryUse(self, 0, 1, writes, is_mapped=False)

    def load(self, commands: CommandBuffer, origin: Slice, offset: int) -> None:
        commands.prepare_for([origin.use(offset, self._texture.nbytes, False), self.use(True)])
        commands.reset_image(self._image, self._range)
        copy, region = self._device.call.CmdCopyBufferToImage, self._copy_region(origin, offset)
        copy(commands.handle, origin.block.buffer, self._image, _GENERAL, 1, region)

    def store(self, commands: CommandBuffer, to: Slice, offset: int) -> None:
        commands.prepare_for([self.use(False), to.use(offset, self._texture.nbytes, True)])
        copy, region = self._device.call.CmdCopyImageToBuffer, self._copy_region(to, offset)
        copy(commands.handle, self._image, _GENERAL, to.block.buffer, 1, region)

    def _copy_region(self, memory: Slice, offset: int) -> Any:
        layers = _COLOUR, 0, 0, self._texture.layers
        return new(
            "BufferImageCopy",
            bufferOffset=memory.offset + offset,
            imageSubresource=layers,
            imageExtent=self._texture.extent,
        )
