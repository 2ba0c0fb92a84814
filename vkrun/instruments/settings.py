"""A description of one dispatch that holds no device object, whoever makes the dispatch."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from vkrun.spirv.interface import Binding, Scalar, has_pointer
from vkrun.spirv.kernel import KernelModule


class ArgumentLabel(NamedTuple):
    """How the user knows some memory. A compiler may reorder arguments, or add some."""

    position: int | None  # Among the user's arguments. None for a Buffer that is not one of them.
    text: str


class KernelMemory(NamedTuple):
    """Memory that a kernel can reach: one argument, or a buffer that only an address leads to."""

    storage: object  # Only its identity counts. It is None for host memory.
    start: int
    size: int
    label: ArgumentLabel
    binding: Binding | None = None  # None if it is no argument.
    format: str = ""  # That of its elements in the buffer protocol, or "" if it is untyped.
    shape: tuple[int, ...] = ()  # Given only for an image or a texel buffer.

    @property
    def is_written(self) -> bool:
        """Whether the kernel may write it."""
        return self.binding is None or self.binding.written


class AddressSpace(NamedTuple):
    """What a kernel that uses device addresses can reach."""

    buffers: Mapping[int, KernelMemory] = {}  # By their addresses.
    scratch_address: int = 0  # Of memory that may take the accesses through invalid addresses.


NO_ADDRESSES = AddressSpace()


class DispatchSettings(NamedTuple):
    """All that a dispatch consists of, apart from its kernel and the contents of its memory."""

    # One for each descriptor in the order of the bindings, and then one for each pushed pointer.
    arguments: Sequence[KernelMemory] = ()
    grid: tuple[int, int, int] = (1, 1, 1)
    push: bytes = b""
    address_space: AddressSpace = NO_ADDRESSES


def may_leave_arguments(kernel: KernelModule, settings: DispatchSettings) -> bool:
    """Return whether the kernel may follow an address to memory that is none of its arguments.

    It may if an address is stored inside a buffer, or was given as a number.
    """
    entry, arguments = kernel.entry, settings.arguments
    pointers = arguments[len(arguments) - len(entry.pointers) :]
    blocks = [each.block for each in (*entry.bindings, *entry.pointers) if each.block]
    pushed = entry.push_constants.members if entry.push_constants else ()
    types = [*blocks, *(each.type for each in pushed if not isinstance(each.type, Scalar))]
    is_plain = pointers and all(each.size for each in pointers) and not any(map(has_pointer, types))
    return kernel.uses_addresses and not is_plain
