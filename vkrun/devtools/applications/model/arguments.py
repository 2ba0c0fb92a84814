"""Finding the memory that a dispatch can reach, from its kernel and from what is bound."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from vkrun.base.integers import round_up
from vkrun.devtools.applications import generated_vulkan as vk
from vkrun.devtools.applications.model import textures
from vkrun.devtools.applications.model.descriptors import (
    AppDescriptorSet,
    BoundSet,
    Descriptor,
    ImageDescriptor,
)
from vkrun.devtools.applications.model.modules import ReflectedKernel
from vkrun.devtools.applications.model.resources import (
    AppMemory,
    BufferRange,
    ResourceTable,
    TexelView,
    UncapturableError,
)
from vkrun.devtools.applications.model.textures import ImageRange, TexelLayout
from vkrun.instruments.settings import ArgumentLabel, KernelMemory
from vkrun.spirv.interface import NO_SET, Binding, scalar_bytes
from vkrun.spirv.kernel import KernelModule

_MAX_DESCRIPTORS = 1 << 16
# How the buffer protocol spells each element.
_CODES = {"f16": "e", "f32": "f", "f64": "d", "i8": "b", "i16": "h", "i32": "i", "i64": "q"}
_CODES |= {f"u{name[1:]}": code.upper() for name, code in _CODES.items() if name[0] == "i"}
_UNLABELLED = ArgumentLabel(None, "")


class BoundMemory(NamedTuple):
    """An argument, and where its bytes come from. Whatever the source lacks is zeros."""

    memory: KernelMemory
    source: BufferRange | ImageRange | bytes
    texels: TexelLayout | None = None
    is_speculative: bool = False  # Whether the application may destroy it while it is recorded.

    def objects(self) -> list[tuple[int, int]]:
        """Return the type and the handle of each object that a copy of it needs."""
        source, allocation = self.source, vk.OBJECT_TYPE_DEVICE_MEMORY
        if isinstance(source, BufferRange):
            buffer = source.buffer
            return [(vk.OBJECT_TYPE_BUFFER, buffer.handle), (allocation, buffer.memory.handle)]
        if isinstance(source, ImageRange):
            allocations = [(allocation, each) for each in source.image.allocations]
            return [(vk.OBJECT_TYPE_IMAGE, source.image.handle), *allocations]
        return []


class DispatchArguments(NamedTuple):
    """All that a dispatch takes from the state of its command buffer."""

    module: KernelModule
    arguments: list[BoundMemory]
    push: bytes
    samplers: dict[tuple[int, int], tuple[str, str]]
    # By its address, each buffer that the kernel could reach through a pointer in memory.
    addressed: dict[int, BoundMemory]

    @property
    def all_memory(self) -> list[BoundMemory]:
        return [*self.arguments, *self.addressed.values()]


def find_arguments(
    kernel: ReflectedKernel,
    sets: Mapping[int, BoundSet | None],
    push: bytes,
    resources: ResourceTable,
) -> DispatchArguments:
    """Return a dispatch's arguments, in the order that vkrun gives them to its kernel."""
    module, entry = kernel.module, kernel.module.entry
    push = push.ljust(size := round_up(entry.push_constant_bytes, 4), b"\0")[:size]
    bound = {binding: _bound_set(binding, sets) for binding in entry.bindings}
    lengths = {x: x.array_size or _written_length(x, found.set) for x, found in bound.items()}
    if sum(lengths.values()) > _MAX_DESCRIPTORS:
        raise UncapturableError(f"it has more than {_MAX_DESCRIPTORS:,} descriptors")
    arguments, samplers = list[BoundMemory](), {}
    for binding, found in bound.items():
        if binding.kind in ("acceleration_structure", "opaque"):
            raise UncapturableError("it has a kind of descriptor that vkrun does not run")
        if binding.kind != "sampler":
            arguments += _arguments_of(binding, found, lengths[binding])
        if "sampler" in binding.kind and binding.is_used and kernel.samples:
            modes = _sampler_modes(module, binding, found.set, lengths[binding])
            samplers[binding.set, binding.binding] = modes
    for pointer in entry.pointers:
        address = int.from_bytes(push[pointer.binding : pointer.binding + 8], "little")
        target = resources.at_address(address) if kernel.follows(pointer) else None
        arguments.append(_in_buffer(pointer, target) if target else _zeros(pointer, 0))
    addressed = {}
    if module.uses_addresses and not kernel.addresses.are_all_pushed:
        for handle, address in sorted(resources.addresses.items(), key=lambda item: item[1]):
            if (buffer := resources.buffers[handle]).size:
                addressed[address] = _in_buffer(None, BufferRange(buffer, 0, buffer.size))
    unsized = {(x.set, x.binding): lengths[x] for x in entry.bindings if x.array_size is None}
    if unsized:  # A case file then has no doubt about which arguments belong to which.
        module = kernel.with_sizes(unsized)
    return DispatchArguments(module, arguments, push, samplers, addressed)


def grid_memory(source: BufferRange) -> BoundMemory:
    """Return the memory of an indirect grid."""
    return _in_buffer(None, source)._replace(is_speculative=False)


def _bound_set(binding: Binding, sets: Mapping[int, BoundSet | None]) -> BoundSet:
    """Return the set of a binding. That of an unused one is never looked at, as it may be stale."""
    found = sets.get(binding.set, _NOTHING) if binding.is_used else _NOTHING
    if found is None:
        raise UncapturableError("its descriptors are in a descriptor buffer")
    if binding.is_used and binding.binding not in found.set.layout:
        raise UncapturableError(f"no set that is bound has its {binding.set}.{binding.binding}")
    return found


_NOTHING = BoundSet(AppDescriptorSet({}), {})


def _written_length(binding: Binding, held: AppDescriptorSet) -> int:
    return 1 + max(held.bindings.get(binding.binding, ()), default=0)


def _arguments_of(binding: Binding, bound: BoundSet, length: int) -> Iterator[BoundMemory]:
    held, declared = (
        bound.set.bindings.get(binding.binding, {}),
        bound.set.layout.get(binding.binding),
    )
    if declared and declared.type == vk.DESCRIPTOR_TYPE_INLINE_UNIFORM_BLOCK:
        items = (held.get(index) for index in range(binding.min_size))
        data = bytes(each if isinstance(each, int) else 0 for each in items)
        yield _zeros(binding, len(data))._replace(source=data)
        return
    is_speculative = bool(declared and declared.is_partly_bound)
    for index in range(length):
        descriptor = held.get(index)
        # Copying it would change its layout, from one that it need not be in.
        if (
            is_speculative
            and length > 1
            and isinstance(descriptor, ImageDescriptor)
            and descriptor.layout != vk.IMAGE_LAYOUT_GENERAL
        ):
            raise UncapturableError(
                "it has a partly bound array of images that are not in the general layout"
            )
        argument = _argument(binding, descriptor, bound.offsets.get((binding.binding, index), 0))
        yield argument._replace(is_speculative=is_speculative)


def _argument(binding: Binding, descriptor: Descriptor, dynamic_offset: int) -> BoundMemory:
    """Return one argument. Zeros stand in for a descriptor that is null, unwritten or dead."""
    image = binding.image
    if isinstance(descriptor, BufferRange) and not image:
        buffer, offset, size = descriptor
        if (shifted := BufferRange.within(buffer, offset + dynamic_offset, size)).size:
            return _in_buffer(binding, shifted)
    elif isinstance(descriptor, TexelView) and image and descriptor.range.buffer.size:
        texels = textures.texel_layout(image, descriptor.format)
        count = descriptor.range.size // texels.size
        plain = _in_buffer(binding, descriptor.range._replace(size=count * texels.size))
        return _as_texels(plain, (count, len(texels.order)), texels)
    elif isinstance(descriptor, ImageDescriptor) and image and (view := descriptor.view):
        if image.compares_depth or image.dimension in ("other", "multisampled", "buffer"):
            raise UncapturableError("it has a depth image, a multisampled one or an attachment")
        if view.image is None or view.image.handle:
            part = textures.image_range(image, view, descriptor.layout)
            memory = KernelMemory(part.memory, part.start, part.size, _UNLABELLED, binding)
            return _as_texels(BoundMemory(memory, part), part.shape, part.texels)
    if image is None:
        return _zeros(binding, binding.min_size + binding.stride)
    element, channels = image.format[:2] if image.format else (image.sampled, 1)
    shape = *(6 if x == "L" and image.dimension == "cube" else 1 for x in image.axes), channels
    empty = _zeros(binding, math.prod(shape) * scalar_bytes(element))
    return _as_texels(empty, shape, TexelLayout(element, tuple(range(channels))))


def _in_buffer(binding: Binding | None, source: BufferRange) -> BoundMemory:
    if not source.buffer.is_copyable:
        raise UncapturableError("one of its buffers cannot be copied")
    # Vulkan lets a range be smaller than its block, and vkrun does not.
    size = max(source.size, binding.min_size if binding else 0)
    memory = KernelMemory(source.buffer.memory, source.start, size, _UNLABELLED, binding)
    return BoundMemory(memory, source, is_speculative=binding is None or binding.set == NO_SET)


def _zeros(binding: Binding, size: int) -> BoundMemory:
    return BoundMemory(KernelMemory(AppMemory(), 0, size, _UNLABELLED, binding), b"")


def _as_texels(plain: BoundMemory, shape: tuple[int, ...], texels: TexelLayout) -> BoundMemory:
    memory = plain.memory._replace(shape=shape, format=_CODES[texels.element])
    return BoundMemory(memory, plain.source, texels)


def _sampler_modes(
    module: KernelModule, binding: Binding, held: AppDescriptorSet, length: int
) -> tuple[str, str]:
    written = [held.bindings.get(binding.binding, {}).get(index) for index in range(length)]
    samplers = held.layout[binding.binding].samplers or [
        each.sampler for each in written if isinstance(each, ImageDescriptor)
    ]
    # A sampler on its own may be used with any of the images.
    images = [x.image for x in module.entry.bindings if x.image and "sample" in x.kind]
    dimensions = [each.dimension for each in ([binding.image] if binding.image else images)]
    axes = max(({"1D": 1, "3D": 3}.get(each, 2) for each in dimensions), default=1)
    return textures.sampler_modes([each for each in samplers if each], axes)
