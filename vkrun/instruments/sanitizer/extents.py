"""Which bytes an access covers."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from vkrun.instruments.sanitizer.checked_code import CheckedCode, VisitedAccess
from vkrun.spirv.analysis.accesses import MATRIX_ACCESSES, Access
from vkrun.spirv.generated_grammar import Op
from vkrun.spirv.interface import Array, Scalar, Struct, Type
from vkrun.spirv.words import Word

MAX_SCALARS = 1024  # An access of more would take too much code to follow.


class MatrixLines(NamedTuple):
    """The rows of a cooperative matrix in memory, or its columns if it is column-major."""

    number: int
    nbytes: int  # In each line.
    stride: int | None  # The id of the distance between two lines, in elements of the buffer.


class Extent(NamedTuple):
    """An access starts at `start` plus each index times its stride, and has the type `layout`."""

    start: int
    strides: dict[int, int]  # By the level of the index.
    layout: Type
    lines: MatrixLines | None

    @property
    def scalars(self) -> list[tuple[int, int]]:
        """The offset and the size of each scalar. The list is cut after `MAX_SCALARS + 1`."""
        return list(itertools.islice(_scalars_in(self.layout, 0), MAX_SCALARS + 1))

    @property
    def granule(self) -> int:
        """The largest number of bytes such that the access covers only whole, aligned blocks."""
        starts = {offset for offset, _ in self.scalars}
        ends = {offset + size for offset, size in self.scalars}
        line = self.lines.nbytes if self.lines else 0
        return math.gcd(self.start, line, *self.strides.values(), *starts ^ ends)

    def offset(self, code: CheckedCode, visit: VisitedAccess) -> Word:
        """Emit its distance from the start of its variable, in bytes."""
        distances = (visit.indices[level] * stride for level, stride in self.strides.items())
        return sum(distances, code.word(self.start))

    def stride_of_lines(self, code: CheckedCode) -> Word:
        """Emit the distance between two lines of a matrix, in elements of the buffer."""
        stride = self.lines and self.lines.stride
        return Word(code, code.as_uint(stride)) if stride else code.word(0)

    def reach(self, code: CheckedCode) -> Word:
        """Emit the number of bytes from its start to its end."""
        if self.lines is None:
            return code.word(self.layout.size)
        lines_before = self.stride_of_lines(code) * (self.layout.size * (self.lines.number - 1))
        return lines_before + self.lines.nbytes


def layout_of_root(code: CheckedCode, variable: int) -> Type:
    if variable in code.arguments:
        return code.analysis.block_layout(variable).type
    return code.analysis.layouts.layout(code.module.pointee(variable)).type


def extent_of(code: CheckedCode, access: Access) -> Extent:
    layout, start, strides = layout_of_root(code, access.path.variable), 0, {}
    for level, subscript in enumerate(access.path.subscripts):
        if not level and code.is_arrayed(access.path.variable):
            continue
        if isinstance(layout, Struct):
            member = layout.members[subscript.value or 0]
            layout, start = member.type, start + member.offset
        elif isinstance(layout, Array):
            strides[level], layout = layout.stride, layout.element
    is_matrix = access.instruction.opcode in MATRIX_ACCESSES
    return Extent(start, strides, layout, _lines_of(code, access) if is_matrix else None)


def index_at(layout: Type, offset: int) -> int:
    """Return the index of a byte's element in the outermost array, or 0 if there is no array."""
    while isinstance(layout, Struct):
        member = max((x for x in layout.members if x.offset <= offset), key=lambda x: x.offset)
        layout, offset = member.type, offset - member.offset
    return offset // layout.stride if isinstance(layout, Array) else 0


def _lines_of(code: CheckedCode, access: Access) -> MatrixLines:
    instruction, constants = access.instruction, code.analysis.constants
    value = instruction.result or instruction.object
    matrix = code.module.type_of(value, Op.TypeCooperativeMatrixKHR)
    shape = constants.integer(matrix.rows), constants.integer(matrix.columns)
    number, length = reversed(shape) if constants.integer(instruction.memory_layout) else shape
    element = code.analysis.layouts.scalar(matrix.component_type)
    return MatrixLines(number, length * element.size, instruction.stride)


def _scalars_in(layout: Type, offset: int) -> Iterator[tuple[int, int]]:
    if isinstance(layout, Scalar):
        yield offset, layout.size
    elif isinstance(layout, Array):
        for index in range(layout.length or 0):
            yield from _scalars_in(layout.element, offset + index * layout.stride)
    else:
        for member in layout.members:
            yield from _scalars_in(member.type, offset + member.offset)
