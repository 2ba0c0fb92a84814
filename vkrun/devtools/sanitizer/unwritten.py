"""Elements of an output that no launch writes."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from vkrun.devtools.sanitizer.check import Check, Finding, Inspection, ranges_of, ranges_text
from vkrun.devtools.sanitizer.matrices import lines_of
from vkrun.spirv.generated_grammar import Op
from vkrun.spirv.interface import Array as ArrayType
from vkrun.spirv.interface import Scalar, Struct, Type
from vkrun.spirv.passes.instrument import Instrumenter, MemoryAccess
from vkrun.values.dtypes import Array
from vkrun.values.value import Value

_LARGEST_STORE = 4096  # In bytes. Marking each scalar of a larger one would take too much code.


class _Output(NamedTuple):
    """An argument that some launch writes."""

    label: str
    value: Value
    missing: Array  # For each byte, 1 if nothing has written it yet.


class UnwrittenCheck(Check):
    """The log has a map for each written argument, with a bit for each of its bytes.

    A store sets the bit of the first byte of each scalar. A table says where each map starts.
    """

    def __init__(self, exempt: set[int], note: Callable[[str], None]) -> None:
        """`exempt` has the addresses of the arguments that may be written only in part."""
        self._exempt, self._note = exempt, note
        self._outputs: dict[int, _Output] = {}  # By address.
        self._maps: dict[int, slice] = {}  # By argument, for the launch that is being checked.

    def at_start(self, code: Instrumenter) -> None:
        self._unmapped: set[int] = set()  # The arguments with a write that cannot be marked.
        self._table = code.reserve(self, code.argument_count, self._unmapped)

    def at_untraced_write(self, code: Instrumenter) -> None:
        self._unmapped.update(range(code.argument_count))

    def at_access(self, code: Instrumenter, access: MemoryAccess) -> None:
        if not (access.writes and access.arguments):
            return
        uint, constant = code.emit_uint, code.constant
        layout, offset = _place_in_buffer(code, access)
        if layout.size > _LARGEST_STORE:
            self._unmapped.update(access.arguments)
            return
        entry = constant(self._table + access.arguments.start)
        if access.is_arrayed:
            entry = uint(Op.IAdd, entry, code.index_at(access, 0))
        start = uint(Op.Load, code.log_word(entry))
        for byte in _first_bytes(code, access, layout, offset):
            word = uint(Op.IAdd, start, uint(Op.ShiftRightLogical, byte, constant(5)))
            bit = uint(Op.ShiftLeftLogical, constant(1), uint(Op.BitwiseAnd, byte, constant(31)))
            code.log_atomically(Op.AtomicOr, word, bit)

    def prepare(self, inspection: Inspection) -> None:
        self._maps = {}
        for index, parameter in enumerate(inspection.copy.parameters):
            if parameter.written and parameter.binding:
                # A kernel may write to the end of a padded element, so the map has room to spare.
                words = (inspection.launch.spans[index].size + parameter.binding.stride) // 32 + 2
                start = inspection.extend_log(words)
                self._maps[index] = slice(start, start + words)
        [(_, table)] = inspection.records(self)
        for index, place in self._maps.items():
            table[index] = place.start

    def read(self, inspection: Inspection) -> Iterator[Finding]:
        [(unmapped, _)] = inspection.records(self)
        for index, place in self._maps.items():
            bits = np.unpackbits(inspection.log[place].view(np.uint8), bitorder="little")
            if bits[inspection.launch.spans[index].size :].any():
                argument, what = inspection.name(index)
                message = f"out-of-bounds write of {what}: it ends inside an element"
                yield Finding("out_of_bounds", message, {"access": "write", "argument": argument})
            self._merge(inspection, index, bits, index in unmapped)

    def _merge(self, inspection: Inspection, index: int, bits: Array, unmapped: bool) -> None:
        """Merge a launch's map with the earlier ones: a byte is missing if no launch wrote it."""
        span, own = inspection.launch.spans[index], inspection.users_index(index)
        if own is None or not span.size:
            return  # It is a temporary of the compiler's, or is empty.
        label, binding = inspection.step.labels[own], inspection.copy.parameters[index].binding
        assert binding and binding.block
        if unmapped:
            self._exempt.add(span.start)
            self._note(f"{label} could not be checked for unwritten elements")
        missing = _missing_bytes(bits, span.size, binding.block)
        earlier = self._outputs.get(span.start)
        if earlier and len(earlier.missing) == span.size:
            missing &= earlier.missing
        self._outputs[span.start] = _Output(label, inspection.step.values[own], missing)

    def conclude(self) -> Iterator[Finding]:
        for address, (what, value, missing) in self._outputs.items():
            if address not in self._exempt and missing.any():
                noun = "byte" if value.layout else "element"
                positions = np.unique(np.flatnonzero(missing) // value.array.itemsize)
                listed = ranges_text(positions, noun)
                message = f"{what} has {noun}s that were never written: {listed}"
                yield Finding("unwritten", message, {"what": what, "ranges": ranges_of(positions)})


def _place_in_buffer(code: Instrumenter, access: MemoryAccess) -> tuple[Type, int]:
    """The type that an access reaches, and the id of its offset in bytes."""
    layout: Type = code.analysis.block_layout(access.path.variable).type
    offset = code.constant(0)
    for level in range(access.is_arrayed, len(access.indices)):
        if isinstance(layout, Struct):
            member = layout.members[code.analysis.constants.integer(access.path.indices[level])]
            layout, distance = member.type, code.constant(member.offset)
        else:
            assert isinstance(layout, ArrayType)
            index = code.index_at(access, level)
            distance = code.emit_uint(Op.IMul, index, code.constant(layout.stride))
            layout = layout.element
        offset = code.emit_uint(Op.IAdd, offset, distance)
    return layout, offset


def _first_bytes(code: Instrumenter, access: MemoryAccess, layout: Type, offset: int) -> list[int]:
    """Emit the offset of each scalar that a store writes."""
    scalars, uint = list(_scalars_in(layout)), code.emit_uint
    starts, distances = [offset], [distance for distance, _ in scalars]
    if access.instruction.opcode == Op.CooperativeMatrixStoreKHR:
        lines = lines_of(code, access.instruction)
        sizes = (code.constant(line * layout.size) for line in range(lines.number))
        starts = [uint(Op.IAdd, offset, uint(Op.IMul, lines.stride, size)) for size in sizes]
        distances = [*range(0, lines.nbytes, min(scalar.size for _, scalar in scalars))]
    return [uint(Op.IAdd, start, code.constant(each)) for start in starts for each in distances]


def _scalars_in(layout: Type, offset: int = 0) -> Iterator[tuple[int, Scalar]]:
    if isinstance(layout, Struct):
        for member in layout.members:
            yield from _scalars_in(member.type, offset + member.offset)
    elif isinstance(layout, ArrayType):
        for index in range(layout.length or 0):
            yield from _scalars_in(layout.element, offset + index * layout.stride)
    else:
        yield offset, layout


def _missing_bytes(bits: Array, size: int, block: Struct) -> Array:
    """1 for every byte of each scalar whose first byte is not marked. Padding gets 0."""
    missing = np.zeros(len(bits), np.uint8)
    for _, field in Value(missing[:size], block).fields():
        start = field.ctypes.data - missing.ctypes.data
        marks: Array = np.ndarray(field.shape, np.uint8, bits.data, start, field.strides)
        shape, strides = (*field.shape, field.itemsize), (*field.strides, 1)
        np.ndarray(shape, np.uint8, missing.data, start, strides)[...] = 1 - marks[..., None]
    return missing[:size]
