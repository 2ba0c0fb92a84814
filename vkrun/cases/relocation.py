"""Running a launch whose memory holds the device addresses that its buffers once had."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from vkrun.backends import host
from vkrun.base.errors import InputError, about, quoted
from vkrun.cases.argument_names import assignments
from vkrun.cases.case_values import CaseValues
from vkrun.runtime.arguments.parameters import Parameter
from vkrun.runtime.device.buffer import Buffer, new_buffer
from vkrun.runtime.kernels.kernel import Kernel
from vkrun.spirv.analysis.address_flow import AddressFlow
from vkrun.spirv.interface import has_pointer
from vkrun.values.dtypes import Array
from vkrun.values.value import Value

_Move = tuple[int, int, int]  # An address, the number of bytes from there, and their new address.


class AddressedRange(NamedTuple):
    """A part of a shared buffer, and the address that the case's data knows it by."""

    address: int
    buffer: str
    offset: int
    size: int


class Relocation:
    """Puts buffers on the device for a launch, and translates each address that leads into them.

    It looks at the push constants, and at the memory from which the kernel may take an address.
    Afterwards it translates back, so that an expectation can hold addresses too.
    """

    def __init__(self, texts: Sequence[str], kernel: Kernel, values: CaseValues) -> None:
        self._kernel, self._wholes, self.ranges = kernel, dict[str, Array](), list[AddressedRange]()
        for key, reference in assignments(texts, "addresses").items():
            with about(f"the address {quoted(key[:40])}"):
                part = values.shared(reference).raw
                name = reference.partition("[")[0]
                whole = self._wholes[name] = values.shared(name).raw
                offset = part.ctypes.data - whole.ctypes.data
                self.ranges.append(AddressedRange(_address_in(key), name, offset, part.size))
        analysis = kernel.program.analysis
        self._holders = AddressFlow(
            analysis, analysis.usage(kernel.program.entry.function)
        ).holders()
        self.buffers: dict[str, Buffer] = {}  # By their names, during a launch.

    def launch(
        self,
        values: Sequence[Value],
        parameters: Sequence[Parameter],
        arguments: Sequence[Any],
        grid: Any,
        push: Any,
    ) -> None:
        """Launch the kernel. `values` holds the memory of the arguments and the pointers."""
        kernel = self._kernel
        self.buffers = {
            x: new_buffer(kernel.engine, whole.size) for x, whole in self._wholes.items()
        }
        moves = [
            (x.address, x.size, self.buffers[x.buffer].address + x.offset) for x in self.ranges
        ]
        holders = list(self._memory_with_addresses(values, parameters))
        _translate(holders, moves)
        for name, buffer in self.buffers.items():
            buffer.write(self._wholes[name].data)
        try:
            placed = [self._placed(each, moves) for each in arguments]
            kernel(*placed, grid=grid, push=self._placed(push, moves))
            for name, buffer in self.buffers.items():
                buffer.read_into(self._wholes[name].data)
        finally:
            self.buffers = {}
            _translate(holders, [(new, size, old) for old, size, new in moves])

    def _memory_with_addresses(
        self, values: Sequence[Value], parameters: Sequence[Parameter]
    ) -> Iterator[Array]:
        if self._holders.in_pointed_memory:
            yield from self._wholes.values()
        for value, parameter in zip(values, parameters, strict=True):
            if (binding := parameter.binding) and binding.block:
                is_source = self._holders.variables.intersection(binding.variables)
                if is_source or has_pointer(binding.block):
                    yield value.raw

    def _placed(self, given: Any, moves: Sequence[_Move]) -> Any:
        """Return an argument or a push constant as the launch is to get it."""
        if isinstance(given, dict):
            return {key: self._placed(each, moves) for key, each in given.items()}
        if isinstance(given, list):
            return [self._placed(each, moves) for each in given]
        if isinstance(given, int):
            return next((given - a + b for a, size, b in moves if a <= given <= a + size), given)
        if isinstance(given, memoryview | np.ndarray) and given.nbytes:
            for name, whole in self._wholes.items():
                if 0 <= (offset := host.address_of(given) - whole.ctypes.data) < whole.size:
                    return self.buffers[name][offset : offset + given.nbytes]
        return given


def _address_in(text: str) -> int:
    try:
        if 0 < (address := int(text, 0)) < 1 << 64:
            return address
    except ValueError:
        pass
    raise InputError("it must be a number of 64 bits, such as 0x7f0000001000")


def _translate(memory: Sequence[Array], moves: Sequence[_Move]) -> None:
    """Move each 64-bit word that points into a range, or to its end. The memory may overlap."""
    starts, sizes, targets = np.array(sorted(moves), np.uint64).T
    changes = []
    for data in memory:
        for phase in data, data[4:]:  # A pair of 32-bit words is aligned only as those are.
            words = phase[: phase.size // 8 * 8].view(np.uint64)
            places = np.flatnonzero(words - starts[0] <= (starts + sizes).max() - starts[0])
            for start, size, target in zip(starts, sizes, targets, strict=True):
                inside = places[words[places] - start <= size]
                changes.append((words, inside, words[inside] - start + target))
    for words, inside, translated in changes:
        words[inside] = translated
