"""The kinds of descriptor that vkrun can bind. A kernel with any other kind is refused."""

from collections.abc import Callable
from operator import attrgetter
from typing import NamedTuple

from vkrun.backends.target import Target


class DescriptorKind(NamedTuple):
    """All that differs between one kind of descriptor and another."""

    noun: str  # For messages.
    vulkan_type: str  # The end of its VkDescriptorType's name.
    max_count: Callable[[Target], int]  # How many of them a kernel may have.
    max_bytes: Callable[[Target], int] = attrgetter("max_allocation_bytes")

    def block_alignment(self, storage_alignment: int) -> int:
        """Return the alignment of a block, given the one that it has in a storage buffer."""
        return 16 if self.vulkan_type == "UNIFORM_BUFFER" else storage_alignment


def _buffer(use: str) -> DescriptorKind:
    limits = attrgetter(f"max_{use}_buffers"), attrgetter(f"max_{use}_bytes")
    return DescriptorKind(f"{use} buffer", f"{use.upper()}_BUFFER", *limits)


def _opaque(noun: str, vulkan_type: str, limit: str) -> DescriptorKind:
    """Return a kind of image, texel buffer or sampler. The backend checks its format and size."""
    return DescriptorKind(noun, vulkan_type, lambda target: target.max_textures.get(limit, 0))


# By the names that reflection gives in `Binding.kind`.
DESCRIPTOR_KINDS = {
    "uniform": _buffer("uniform"),
    "storage": _buffer("storage"),
    "storage_image": _opaque("storage image", "STORAGE_IMAGE", "StorageImages"),
    "storage_texel_buffer": _opaque(
        "storage texel buffer", "STORAGE_TEXEL_BUFFER", "StorageImages"
    ),
    "sampled_image": _opaque("sampled image", "SAMPLED_IMAGE", "SampledImages"),
    "uniform_texel_buffer": _opaque(
        "uniform texel buffer", "UNIFORM_TEXEL_BUFFER", "SampledImages"
    ),
    "combined_image_sampler": _opaque("image with a sampler", "COMBINED_IMAGE_SAMPLER", "Samplers"),
    "sampler": _opaque("sampler", "SAMPLER", "Samplers"),
    # A pointer among the push constants, which takes no descriptor.
    "address": DescriptorKind("pointer", "", attrgetter("max_push_bytes")),
}
