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


class Opaque:
    """An image, a texel buffer or a sampler. The backend checks its format and its size."""

    def __init__(self, noun: str, vulkan_type: str, limit: str) -> None:
        self.noun, self.vulkan_type, self._limit = noun, vulkan_type, limit

    def most_bound(self, target: Target) -> int:
        return target.max_textures.get(self._limit, 0)

    def most_bytes(self, target: Target) -> int:
        return target.max_allocation_bytes

    def block_alignment(self, storage_alignment: int) -> int:
        return storage_alignment


class Address(Opaque):
    """A pointer among the push constants. It takes no descriptor."""

    def most_bound(self, target: Target) -> int:
        return target.max_push_bytes


# By the names that reflection gives in `Binding.kind`.
DESCRIPTOR_KINDS: dict[str, DescriptorKind] = {
    "uniform": UniformBuffer(),
    "storage": StorageBuffer(),
    "storage_image": Opaque("storage image", "STORAGE_IMAGE", "StorageImages"),
    "storage_texel_buffer": Opaque("storage texel buffer", "STORAGE_TEXEL_BUFFER", "StorageImages"),
    "sampled_image": Opaque("sampled image", "SAMPLED_IMAGE", "SampledImages"),
    "uniform_texel_buffer": Opaque("uniform texel buffer", "UNIFORM_TEXEL_BUFFER", "SampledImages"),
    "combined_image_sampler": Opaque("image with a sampler", "COMBINED_IMAGE_SAMPLER", "Samplers"),
    "sampler": Opaque("sampler", "SAMPLER", "Samplers"),
    "address": Address("pointer", "", ""),
}
