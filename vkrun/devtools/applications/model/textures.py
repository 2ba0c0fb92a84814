"""An application's images and samplers, as a case file can hold them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from vkrun.devtools.applications import generated_vulkan as vk
from vkrun.devtools.applications.model.resources import (
    AppImage,
    AppImageView,
    AppMemory,
    AppSampler,
    UncapturableError,
)
from vkrun.spirv.interface import ImageType, scalar_bytes

_PLANES = vk.IMAGE_ASPECT_PLANE_0_BIT, vk.IMAGE_ASPECT_PLANE_1_BIT, vk.IMAGE_ASPECT_PLANE_2_BIT
_MEANINGS = {"f": ("SFLOAT", "UNORM", "SNORM"), "i": ("SINT",), "u": ("UINT",)}
_FILTERS = {vk.FILTER_NEAREST: "nearest", vk.FILTER_LINEAR: "linear"}
_ADDRESS_MODES = {
    vk.SAMPLER_ADDRESS_MODE_REPEAT: "repeat",
    vk.SAMPLER_ADDRESS_MODE_MIRRORED_REPEAT: "mirror",
    vk.SAMPLER_ADDRESS_MODE_CLAMP_TO_EDGE: "clamp",
    vk.SAMPLER_ADDRESS_MODE_CLAMP_TO_BORDER: "border",
}
_CLEAR_BORDERS = vk.BORDER_COLOR_FLOAT_TRANSPARENT_BLACK, vk.BORDER_COLOR_INT_TRANSPARENT_BLACK


class TexelLayout(NamedTuple):
    """How the texels of an image lie in its copy."""

    element: str
    order: tuple[int, ...]  # For each channel that the kernel sees, its position in memory.

    @property
    def size(self) -> int:
        return scalar_bytes(self.element) * len(self.order)

    def reordered(self, data: memoryview) -> memoryview:
        """Return the texels with their channels in the kernel's order."""
        if self.order == tuple(range(len(self.order))):
            return data
        width, size = scalar_bytes(self.element), self.size
        source, result = bytes(data), bytearray(len(data))
        for channel, position in enumerate(self.order):
            for byte in range(width):
                result[channel * width + byte :: size] = source[position * width + byte :: size]
        return memoryview(result)


class ImageRange(NamedTuple):
    """Some layers of one mip level of an image."""

    operands: tuple[int, ...]  # Those of the layer's command that copies it.
    image: AppImage
    memory: AppMemory
    start: int
    shape: tuple[int, ...]
    texels: TexelLayout

    @property
    def size(self) -> int:
        return math.prod(self.shape[:-1]) * self.texels.size


def texel_layout(declared: ImageType, format: int, swizzle: Sequence[int] = ()) -> TexelLayout:
    """Return the layout of texels of this VkFormat, if a case can give them to the kernel."""
    name = vk.FORMAT_NAMES.get(format, str(format))
    if declared.format and declared.format.vulkan_name == name:
        element, channels = declared.format.element, "RGBA"[: declared.format.channels]
    else:
        element, channels, meaning = vk.TEXEL_LAYOUTS.get(format, ("", "", ""))
        fits = meaning in _MEANINGS.get(declared.sampled[0], ())
        if not fits or declared.format not in (None, (element, len(channels), meaning)):
            raise UncapturableError(f"a case cannot hold its {declared} in the format {name}")
    seen = "RGBA"
    for position, choice in enumerate(swizzle):
        if choice != vk.COMPONENT_SWIZZLE_IDENTITY:
            source = choice - vk.COMPONENT_SWIZZLE_R
            letter = "RGBA"[source] if 0 <= source < 4 else "-"
            seen = seen[:position] + letter + seen[position + 1 :]
    if seen != "RGBA" and not (len(channels) == 4 and set(seen) <= set(channels)):
        raise UncapturableError("a case cannot hold the swizzle of one of its images")
    return TexelLayout(element, tuple(channels.index(x) for x in seen[: len(channels)]))


def image_range(declared: ImageType, view: AppImageView, layout: int) -> ImageRange:
    """Return what a kernel sees through a view, whose image is in this layout."""
    image = view.image
    if image is None:
        raise UncapturableError("it uses an image of a swapchain")
    if not image.is_copyable:
        raise UncapturableError("one of its images cannot be copied")
    if view.levels[1:]:
        raise UncapturableError("a case cannot hold an image with several mip levels")
    texels = texel_layout(declared, view.format, view.swizzle)
    level, (width, height, depth) = view.levels.start, image.extent
    divisors = dict(zip(_PLANES, vk.PLANE_DIVISORS.get(image.format, ()), strict=False))
    is_plain = image.format == view.format or image.format in vk.TEXEL_LAYOUTS
    is_packed = "PACK32" in vk.FORMAT_NAMES.get(image.format, "")
    if not (view.aspect in divisors or is_plain or is_packed):
        raise UncapturableError("it sees a compressed image through a view of another format")
    if (depth > 1 and declared.dimension != "3D") or not view.layers:
        raise UncapturableError("it sees a slice of a 3D image")
    across, down = divisors.get(view.aspect, (1, 1))
    extent = [max(x >> min(level, 32), 1) for x in (width // across, height // down, depth)]
    memory, layer_bytes = image.parts.setdefault(
        (level, view.aspect), (AppMemory(), math.prod(extent) * texels.size)
    )
    first, count = view.layers.start, view.layers.stop - view.layers.start
    count = count if "L" in declared.axes else 1
    sizes = dict(zip("WHDL", [*extent, count], strict=True))
    shape = *(sizes[axis] for axis in declared.axes), len(texels.order)
    operands = image.handle, layout, view.aspect, level, first, count, *extent
    return ImageRange(operands, image, memory, first * layer_bytes, shape, texels)


def sampler_modes(samplers: Sequence[AppSampler], axes: int) -> tuple[str, str]:
    """Return the filter and the address mode that all the samplers of a binding have."""
    modes = {(x.filter, mode) for x in samplers for mode in x.address_modes[:axes]}
    filter_, mode = min(modes, default=(vk.FILTER_NEAREST, vk.SAMPLER_ADDRESS_MODE_CLAMP_TO_EDGE))
    has_border = mode == vk.SAMPLER_ADDRESS_MODE_CLAMP_TO_BORDER
    faults = {
        "with unnormalized coordinates": any(x.is_unnormalized for x in samplers),
        "that compares, reduces or converts": any(x.is_special for x in samplers),
        "whose modes differ between axes, or within an array": len(modes) > 1,
        "with a coloured border": has_border
        and any(x.border not in _CLEAR_BORDERS for x in samplers),
        "with its filter or address mode": filter_ not in _FILTERS or mode not in _ADDRESS_MODES,
    }
    for fault in filter(faults.get, faults):
        raise UncapturableError(f"a case cannot hold a sampler {fault}")
    return _FILTERS[filter_], _ADDRESS_MODES[mode]
