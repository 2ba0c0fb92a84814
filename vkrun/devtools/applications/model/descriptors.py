"""An application's descriptor sets, and what a command buffer has bound."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from vkrun.devtools.applications import generated_vulkan as vk
from vkrun.devtools.applications.model.resources import (
    AppImageView,
    AppSampler,
    BufferRange,
    ResourceTable,
    TexelView,
)
from vkrun.devtools.applications.process.messages import ProtocolError, integers_in

_DYNAMIC = vk.DESCRIPTOR_TYPE_UNIFORM_BUFFER_DYNAMIC, vk.DESCRIPTOR_TYPE_STORAGE_BUFFER_DYNAMIC
_BUFFERS = vk.DESCRIPTOR_TYPE_UNIFORM_BUFFER, vk.DESCRIPTOR_TYPE_STORAGE_BUFFER, *_DYNAMIC
_TEXELS = vk.DESCRIPTOR_TYPE_UNIFORM_TEXEL_BUFFER, vk.DESCRIPTOR_TYPE_STORAGE_TEXEL_BUFFER
_WITH_SAMPLER = vk.DESCRIPTOR_TYPE_SAMPLER, vk.DESCRIPTOR_TYPE_COMBINED_IMAGE_SAMPLER
_MAX_PUSH_BYTES, _MAX_COPIED = 1 << 16, 1 << 24


class ImageDescriptor(NamedTuple):
    """An image, a sampler, or both."""

    sampler: AppSampler | None
    view: AppImageView | None
    layout: int


# Each element of an inline uniform block is a byte. None is a null descriptor.
Descriptor = BufferRange | TexelView | ImageDescriptor | int | None


class LayoutBinding(NamedTuple):
    """One binding of a set's layout."""

    type: int
    length: int
    samplers: Sequence[AppSampler | None]  # Empty unless they are immutable.
    is_partly_bound: bool  # Whether an element that is not used may be stale.


SetLayout = dict[int, LayoutBinding]


@dataclasses.dataclass(eq=False)
class AppDescriptorSet:
    """The descriptors that have been written, by their binding and their element."""

    layout: SetLayout
    bindings: dict[int, dict[int, Descriptor]] = dataclasses.field(default_factory=dict)
    version: int = 0  # It rises with each update.

    def places(self, binding: int, element: int) -> Iterator[tuple[int, int]]:
        """Yield each binding and element from these on. An update may run into later bindings."""
        for number in sorted(self.layout):
            if number >= binding:
                length = self.layout[number].length
                yield from ((number, each) for each in range(element, length))
                element = max(element - length, 0)

    def write(self, binding: int, element: int, descriptors: Sequence[Descriptor]) -> None:
        self.version += 1
        for descriptor, (number, index) in zip(
            descriptors, self.places(binding, element), strict=False
        ):
            self.bindings.setdefault(number, {})[index] = descriptor


class BoundSet(NamedTuple):
    """A set, with the offsets of its dynamic buffers by their binding and their element."""

    set: AppDescriptorSet
    offsets: dict[tuple[int, int], int]
    is_pushed: bool = False


class BoundState:
    """The sets and the push constants that a command buffer has for its next dispatch."""

    def __init__(self) -> None:
        self.sets: dict[int, BoundSet | None] = {}  # None stands for a descriptor buffer.
        self.push = b""
        self.dynamic_offsets: list[int] = []  # For the sets that are bound next.

    def write_push_constants(self, offset: int, data: bytes) -> None:
        if offset > _MAX_PUSH_BYTES:
            raise ProtocolError("the layer has sent push constants past any device's limit")
        self.push = self.push[:offset].ljust(offset, b"\0") + data + self.push[offset + len(data) :]


class DescriptorTable:
    """The live layouts and sets of one device, by their handles."""

    def __init__(self, resources: ResourceTable) -> None:
        self._resources = resources
        self._set_layouts: dict[int, SetLayout] = {}
        self._pipeline_layouts: dict[int, list[SetLayout]] = {}
        self._sets: dict[int, AppDescriptorSet] = {}
        self._pools: dict[int, set[int]] = defaultdict(set)

    def destroy(self, kind: int, handle: int) -> None:
        if kind == vk.OBJECT_TYPE_DESCRIPTOR_SET_LAYOUT:
            self._set_layouts.pop(handle, None)
        elif kind == vk.OBJECT_TYPE_PIPELINE_LAYOUT:
            self._pipeline_layouts.pop(handle, None)

    def bind(self, state: BoundState, first: int, handles: Sequence[int]) -> None:
        """Bind sets, which share the pending dynamic offsets in the order of their bindings."""
        offsets, state.dynamic_offsets = iter(state.dynamic_offsets), []
        for number, handle in enumerate(handles, first):
            found = self._sets.get(handle) or AppDescriptorSet({})
            places = (
                (binding, element)
                for binding, (kind, length, *_) in sorted(found.layout.items())
                if kind in _DYNAMIC
                for element in range(length)
            )
            state.sets[number] = BoundSet(found, dict(zip(places, offsets, strict=False)))

    def pushed_set(self, state: BoundState, pipeline_layout: int, number: int) -> AppDescriptorSet:
        """Return the set that push descriptors go to. It keeps those that were pushed earlier."""
        layouts = self._pipeline_layouts.get(pipeline_layout, [])
        layout, bound = layouts[number] if number < len(layouts) else {}, state.sets.get(number)
        if not (bound and bound.is_pushed and bound.set.layout == layout):
            bound = state.sets[number] = BoundSet(AppDescriptorSet(layout), {}, is_pushed=True)
        return bound.set

    def decode(self, kind: int, data: bytes) -> Sequence[Descriptor]:
        """Return the descriptors of this type that a message holds."""
        if kind == vk.DESCRIPTOR_TYPE_INLINE_UNIFORM_BLOCK:
            return data
        words, resources = integers_in(data), self._resources
        triples = zip(words[::3], words[1::3], words[2::3], strict=False)
        if kind in _BUFFERS:
            buffers = resources.buffers
            return [
                BufferRange.within(buffers[handle], offset, size) if handle in buffers else None
                for handle, offset, size in triples
            ]
        if kind in _TEXELS:
            return [resources.texel_views.get(handle) for handle in words[::3]]
        # The field that a type does not use may hold anything.
        return [
            ImageDescriptor(
                resources.samplers.get(sampler) if kind in _WITH_SAMPLER else None,
                resources.image_views.get(view) if kind != vk.DESCRIPTOR_TYPE_SAMPLER else None,
                layout,
            )
            for sampler, view, layout in triples
        ]

    def on_set_layout(self, handle: int) -> None:
        self._set_layouts[handle] = {}

    def on_set_layout_binding(
        self, layout: int, binding: int, kind: int, length: int, flags: int, *, data: bytes
    ) -> None:
        samplers = [self._resources.samplers.get(each) for each in integers_in(data)]
        is_partly_bound = bool(flags & vk.DESCRIPTOR_BINDING_PARTIALLY_BOUND_BIT)
        self._set_layouts.get(layout, {})[binding] = LayoutBinding(
            kind, length, samplers, is_partly_bound
        )

    def on_pipeline_layout(self, handle: int, *, data: bytes) -> None:
        self._pipeline_layouts[handle] = [self._set_layouts.get(x, {}) for x in integers_in(data)]

    def on_descriptor_set(self, handle: int, pool: int, layout: int) -> None:
        self._sets[handle] = AppDescriptorSet(self._set_layouts.get(layout, {}))
        self._pools[pool].add(handle)

    def on_free_descriptor_sets(self, pool: int, *, data: bytes) -> None:
        for handle in integers_in(data):
            self._sets.pop(handle, None)
            self._pools[pool].discard(handle)

    def on_reset_descriptor_pool(self, pool: int) -> None:
        for handle in self._pools.pop(pool, ()):
            self._sets.pop(handle, None)

    def on_write_descriptors(
        self, handle: int, binding: int, element: int, kind: int, *, data: bytes
    ) -> None:
        if handle in self._sets:
            self._sets[handle].write(binding, element, self.decode(kind, data))

    def on_copy_descriptors(
        self,
        source: int,
        source_binding: int,
        source_element: int,
        handle: int,
        binding: int,
        element: int,
        count: int,
    ) -> None:
        if count > _MAX_COPIED:
            raise ProtocolError("the layer has sent a copy of too many descriptors")
        if source in self._sets and handle in self._sets:
            held = self._sets[source]
            places = itertools.islice(held.places(source_binding, source_element), count)
            copied = [held.bindings.get(number, {}).get(index) for number, index in places]
            self._sets[handle].write(binding, element, copied)
