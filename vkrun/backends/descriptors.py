"""The kinds of descriptor that vkrun can bind. A kernel with any other kind is refused."""

from typing import Protocol

from vkrun.backends.target import Target


class DescriptorKind(Protocol):
    """All that differs between one kind of descriptor and another."""

    noun: str  # For messages.
    vulkan_type: str  # The end of its VkDescriptorType's name.

    def most_bound(self, target: Target) -> int:
        """How many of them a kernel may have."""

    def most_bytes(self, target: Target) -> int:
        """How large one may be."""

    def block_alignment(self, storage_alignment: int) -> int:
        """The alignment of a block, given the one that it would have in a storage buffer."""


class StorageBuffer:
    """A buffer that a kernel may write."""

    noun, vulkan_type = "storage buffer", "STORAGE_BUFFER"

    def most_bound(self, target: Target) -> int:
        return target.max_storage_buffers

    def most_bytes(self, target: Target) -> int:
        return target.max_storage_bytes

    def block_alignment(self, storage_alignment: int) -> int:
        return storage_alignment


class UniformBuffer:
    """A small buffer that a kernel only reads."""

    noun, vulkan_type = "uniform buffer", "UNIFORM_BUFFER"

    def most_bound(self, target: Target) -> int:
        return target.max_uniform_buffers

    def most_bytes(self, target: Target) -> int:
        return target.max_uniform_bytes

    def block_alignment(self, storage_alignment: int) -> int:
        return 16


# By the names that reflection gives in `Binding.kind`.
DESCRIPTOR_KINDS: dict[str, DescriptorKind] = {
    "uniform": UniformBuffer(),
    "storage": StorageBuffer(),
}
