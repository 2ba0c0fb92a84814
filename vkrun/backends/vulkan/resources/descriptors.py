"""Descriptor sets, and the pools that they come from."""

from collections.abc import Sequence

from vkrun.backends.protocol import Sampling, Slot
from vkrun.backends.vulkan.driver import generated_constants as vk
from vkrun.backends.vulkan.driver.api import NULL, Handle, check, ffi, new
from vkrun.backends.vulkan.driver.device import LogicalDevice

_DESCRIPTORS_PER_POOL = 1024
_ADDRESS_MODES = {
    "clamp": vk.SAMPLER_ADDRESS_MODE_CLAMP_TO_EDGE,
    "repeat": vk.SAMPLER_ADDRESS_MODE_REPEAT,
    "mirror": vk.SAMPLER_ADDRESS_MODE_MIRRORED_REPEAT,
    "border": vk.SAMPLER_ADDRESS_MODE_CLAMP_TO_BORDER,
}


class SetLayout:
    """The layout of one pipeline's sets, and their pools.

    A pool may take an allocation of its own, so sets share pools, and are reused instead of freed.
    """

    def __init__(self, device: LogicalDevice, slots: Sequence[Slot]) -> None:
        self.device = device
        # The VkDescriptorType and the number of descriptors of each binding.
        self.bindings: list[tuple[int, int]] = [
            (getattr(vk, f"DESCRIPTOR_TYPE_{slot.kind.vulkan_type}"), slot.descriptors)
            for slot in slots
        ]
        self.descriptors = sum(slot.descriptors for slot in slots)
        self.unused: list[Handle] = []
        self._pools: list[Handle] = []
        self.slots = slots
        # The slot of each descriptor that takes an argument. Samplers are a part of the layout.
        self.argument_slots = [
            x for x in slots if x.kind.vulkan_type != "SAMPLER" for _ in range(x.descriptors)
        ]
        self._samplers = {x: _sampler(device, x) for x in {slot.sampling for slot in slots} if x}
        fixed = [
            ffi.new("VkSampler[]", [self._samplers[x.sampling]] * x.descriptors)
            if x.sampling
            else NULL
            for x in slots
        ]
        described = [
            (n, *each, vk.SHADER_STAGE_COMPUTE_BIT, fixed[n])
            for n, each in enumerate(self.bindings)
        ]
        self.handle = device.create(
            "DescriptorSetLayout",
            bindingCount=len(described),
            pBindings=ffi.new("VkDescriptorSetLayoutBinding[]", described),
        )

    def take(self) -> Handle:
        if not self.unused:
            self._add_pool()
        return self.unused.pop()

    def _add_pool(self) -> None:
        """Add a pool of sets. Most pipelines need only one set, so pools start small and double."""
        device, most = self.device, _DESCRIPTORS_PER_POOL // (self.descriptors or 1) or 1
        count = min(1 << len(self._pools), most)
        sizes = [(kind, number * count) for kind, number in self.bindings]
        sizes = sizes or [(vk.DESCRIPTOR_TYPE_STORAGE_BUFFER, 1)]  # A pool may not be empty.
        pool = device.create(
            "DescriptorPool",
            maxSets=count,
            poolSizeCount=len(sizes),
            pPoolSizes=ffi.new("VkDescriptorPoolSize[]", sizes),
        )
        self._pools.append(pool)
        info = new(
            "DescriptorSetAllocateInfo",
            descriptorPool=pool,
            descriptorSetCount=count,
            pSetLayouts=ffi.new("VkDescriptorSetLayout[]", [self.handle] * count),
        )
        sets = ffi.new("VkDescriptorSet[]", count)
        check(device.call.AllocateDescriptorSets(device.handle, info, sets), "allocate descriptors")
        self.unused.extend(sets)

    def close(self) -> None:
        for pool in self._pools:
            self.device.destroy("DescriptorPool", pool)
        self.device.destroy("DescriptorSetLayout", self.handle)
        for sampler in self._samplers.values():
            self.device.destroy("Sampler", sampler)


def _sampler(device: LogicalDevice, sampling: Sampling) -> Handle:
    filter_ = getattr(vk, f"FILTER_{sampling.filter.upper()}")
    modes = {f"addressMode{axis}": _ADDRESS_MODES[sampling.address] for axis in "UVW"}
    return device.create(
        "Sampler",
        borderColor=vk.BORDER_COLOR_INT_TRANSPARENT_BLACK
        if sampling.is_integer
        else vk.BORDER_COLOR_FLOAT_TRANSPARENT_BLACK,
        magFilter=filter_,
        minFilter=filter_,
        **modes,
    )


class DescriptorSet:
    """A descriptor set. Fill each entry of `buffers`, `images` or `views`, then call `update`."""

    def __init__(self, layout: SetLayout) -> None:
        self._layout = layout
        self.handles = ffi.new("VkDescriptorSet *", layout.take())
        self.buffers = ffi.new("VkDescriptorBufferInfo[]", layout.descriptors)
        self.images = ffi.new("VkDescriptorImageInfo[]", layout.descriptors)
        self.views = ffi.new("VkBufferView[]", layout.descriptors)
        first, writes = 0, []
        for number, (kind, count) in enumerate(layout.bindings):
            if kind != vk.DESCRIPTOR_TYPE_SAMPLER:
                writes.append(
                    {
                        "sType": vk.STRUCTURE_TYPES["VkWriteDescriptorSet"],
                        "dstSet": self.handles[0],
                        "dstBinding": number,
                        "descriptorCount": count,
                        "descriptorType": kind,
                        "pBufferInfo": self.buffers + first,
                        "pImageInfo": self.images + first,
                        "pTexelBufferView": self.views + first,
                    }
                )
                first += count
        self._writes = ffi.new("VkWriteDescriptorSet[]", writes)

    def update(self) -> None:
        device, writes = self._layout.device, self._writes
        device.call.UpdateDescriptorSets(device.handle, len(writes), writes, 0, NULL)

    def close(self) -> None:
        self._layout.unused.append(self.handles[0])
