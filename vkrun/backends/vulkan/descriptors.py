"""Descriptor sets, and the pools that they come from."""

from collections.abc import Sequence

from vkrun.backends.protocol import Slot
from vkrun.backends.vulkan import generated_constants as vk
from vkrun.backends.vulkan.api import NULL, Handle, check, ffi, new
from vkrun.backends.vulkan.device import LogicalDevice

_DESCRIPTORS_PER_POOL = 1024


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
        described = [
            (n, *each, vk.SHADER_STAGE_COMPUTE_BIT) for n, each in enumerate(self.bindings)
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
        """Most pipelines need only one set, so the pools start small and double."""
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


class DescriptorSet:
    """Fill `buffers`, which has an entry for each descriptor, and then call `update`."""

    def __init__(self, layout: SetLayout) -> None:
        self._layout = layout
        self.handles = ffi.new("VkDescriptorSet *", layout.take())
        self.buffers = ffi.new("VkDescriptorBufferInfo[]", layout.descriptors)
        self._writes = ffi.new("VkWriteDescriptorSet[]", len(layout.bindings))
        first = 0
        for number, (kind, count) in enumerate(layout.bindings):
            self._writes[number] = {
                "sType": vk.STRUCTURE_TYPES["VkWriteDescriptorSet"],
                "dstSet": self.handles[0],
                "dstBinding": number,
                "descriptorCount": count,
                "descriptorType": kind,
                "pBufferInfo": self.buffers + first,
            }
            first += count

    def update(self) -> None:
        device, writes = self._layout.device, self._writes
        device.call.UpdateDescriptorSets(device.handle, len(writes), writes, 0, NULL)

    def close(self) -> None:
        self._layout.unused.append(self.handles[0])
