"""One kernel of a plan, with all that it is bound to."""

from collections.abc import Sequence

from vkrun.backends.protocol import BoundRange, IndirectGrid
from vkrun.backends.target import Triple
from vkrun.backends.vulkan.plans.textures import DeviceImage, TexelBuffer
from vkrun.backends.vulkan.resources.descriptors import DescriptorSet
from vkrun.backends.vulkan.resources.memory import EVERYTHING, Allocator, MemoryUse, Slice
from vkrun.backends.vulkan.resources.pipeline import ComputePipeline
from vkrun.backends.vulkan.submission.commands import CommandBuffer

# The memory of a region, and where its extent starts in that. For an import it is only a token.
RegionMemory = tuple[object, int]


class BoundStage:
    """A pipeline, its descriptors, and the images and addresses that it needs."""

    def __init__(self, pipeline: ComputePipeline) -> None:
        self._pipeline = pipeline
        self.descriptors = DescriptorSet(pipeline.set_layout)
        self._uses = [EVERYTHING] * pipeline.uses_addresses
        self._textures: list[tuple[DeviceImage | TexelBuffer, Slice, int, bool]] = []
        self._addresses: list[tuple[int, bytes]] = []  # By their offsets in the push constants.
        self._descriptor_addresses = b""  # They end the push constants.
        self.texture_bytes = 0

    def bind(
        self, ranges: Sequence[BoundRange], memories: Sequence[RegionMemory], allocator: Allocator
    ) -> None:
        """Fill the descriptors. Those of imported regions get their buffers at each run."""
        layout, descriptors = self._pipeline.set_layout, self.descriptors
        for number, (region, offset, size, written, texture, push_offset) in enumerate(ranges):
            memory, start = memories[region]
            start += offset
            if not isinstance(memory, Slice):
                descriptors.buffers[number].range = size
                self._uses.append(MemoryUse(memory, start, start + size, written, is_mapped=True))
            elif texture:
                kind = TexelBuffer if texture.dimension == "buffer" else DeviceImage
                made = kind(layout.device, allocator, texture, layout.argument_slots[number])
                self._textures.append((made, memory, start, written))
                made.fill_descriptor(descriptors.views + number, descriptors.images + number)
                self._uses.append(made.use(written))
                self.texture_bytes += texture.nbytes
            elif push_offset is None:
                descriptors.buffers[number] = memory.block.buffer, memory.offset + start, size
                self._uses.append(memory.use(start, size, written))
            elif size:  # For an empty one the caller has given the address.
                address = memory.block.address + memory.offset + start
                self._addresses.append((push_offset, address.to_bytes(8, "little")))

    def update(self) -> None:
        """Give the driver the descriptors as they are now."""
        self.descriptors.update()
        device, buffers = self._pipeline.set_layout.device, self.descriptors.buffers
        self._descriptor_addresses = b"".join(
            (device.address_of(buffers[n].buffer) + buffers[n].offset).to_bytes(8, "little")
            for n in self._pipeline.addressed
        )

    def load(self, commands: CommandBuffer) -> None:
        """Record the copies from the arguments' memory into its images and texel buffers."""
        for texture, memory, start, _ in self._textures:
            texture.load(commands, memory, start)

    def dispatch(self, commands: CommandBuffer, grid: Triple | IndirectGrid, push: bytes) -> None:
        for offset, address in self._addresses:
            push = push[:offset] + address + push[offset + 8 :]
        if addresses := self._descriptor_addresses:
            push = push.ljust(self._pipeline.push_bytes - len(addresses), b"\0") + addresses
        commands.dispatch(self._pipeline, self.descriptors, self._uses, grid, push)

    def store(self, commands: CommandBuffer) -> None:
        """Record the copies from its written images and texel buffers back to the arguments."""
        for texture, memory, start, written in self._textures:
            if written:
                texture.store(commands, memory, start)

    def close(self) -> None:
        self.descriptors.close()
        for texture, *_ in self._textures:
            texture.close()
