"""SPIR-V's data types, with their layout in memory."""

from typing import NamedTuple

from vkrun.base.errors import InputError
from vkrun.base.integers import round_up
from vkrun.spirv.analysis.constants import Constants
from vkrun.spirv.generated_grammar import Decoration, FPEncoding, Op
from vkrun.spirv.interface import Array, Member, Scalar, Struct, Type
from vkrun.spirv.module import Instruction, Module, malformed, op_name

MAX_NESTING = 64
MAX_MEMBERS = 65_536  # In one type, counting those of nested structs.


class Layout(NamedTuple):
    """A type as it lies in memory."""

    type: Type
    alignment: int  # By the standard rules for storage buffers.
    scalars: frozenset[Scalar]
    standard: bool = True  # False if only scalar block layout allows it.
    depth: int = 0
    members: int = 0


class Layouts:
    """The layouts of the types of one module. Each is worked out once."""

    def __init__(self, module: Module, constants: Constants) -> None:
        self._module = module
        self._constants = constants
        self._known: dict[tuple[int, int | None, bool], Layout] = {}

    def scalar(self, target: int) -> Scalar:
        instruction = self._module.define(target)
        if instruction.opcode == Op.TypeBool:
            return Scalar("bool", 4)
        if instruction.opcode == Op.TypePointer:
            return Scalar("u64", 8, instruction.type)
        if instruction.opcode not in (Op.TypeInt, Op.TypeFloat):
            raise malformed(f"an {op_name(instruction.opcode)} stands where data is expected")
        width = instruction.width
        if width not in (8, 16, 32, 64):
            raise malformed(f"the type %{target} is {width} bits wide")
        if instruction.opcode == Op.TypeInt:
            prefix = "i" if instruction.signedness else "u"
        else:
            is_bfloat = (
                width == 16 and instruction.floating_point_encoding == FPEncoding.BFloat16KHR
            )
            prefix = "bf" if is_bfloat else "f"
        return Scalar(f"{prefix}{width}", width // 8)

    def layout(
        self, target: int, matrix_stride: int | None = None, row_major: bool = False, depth: int = 0
    ) -> Layout:
        """Return a type's layout. An undecorated one gets the standard storage layout."""
        key = target, matrix_stride, row_major
        layout = self._known.get(key)
        if layout is None and depth <= MAX_NESTING:
            layout = self._known[key] = self._build(*key, depth + 1)
        if layout is None or layout.depth > MAX_NESTING:
            raise InputError(f"a type is nested deeper than the limit of {MAX_NESTING} levels")
        if layout.members > MAX_MEMBERS:
            raise InputError(f"a type has more members than the limit of {MAX_MEMBERS:,}")
        return layout

    def _build(self, target: int, matrix_stride: int | None, row_major: bool, depth: int) -> Layout:
        instruction = self._module.define(target)
        match instruction.opcode:
            case Op.TypeVector:
                scalar = self.scalar(instruction.component_type)
                return self._vector(scalar, instruction.component_count)
            case Op.TypeMatrix:
                return self._matrix(instruction, matrix_stride, row_major)
            case Op.TypeArray | Op.TypeRuntimeArray:
                element = self.layout(instruction.element_type, matrix_stride, row_major, depth)
                fixed = instruction.opcode == Op.TypeArray
                length = self._constants.integer(instruction.length) if fixed else None
                stride = self._module.decoration(target, Decoration.ArrayStride)
                return _repeat(element, length, stride)
            case Op.TypeStruct:
                return self._struct(instruction, depth)
        scalar = self.scalar(target)
        return Layout(scalar, scalar.size, frozenset([scalar]))

    def _vector(self, scalar: Scalar, length: int) -> Layout:
        alignment = scalar.size * (2 if length == 2 else 4)
        array = Array(scalar, length, scalar.size, scalar.size * length)
        return Layout(array, alignment, frozenset([scalar]))

    def _matrix(self, matrix: Instruction, stride: int | None, row_major: bool) -> Layout:
        vector = self._module.define(matrix.column_type, Op.TypeVector)
        scalar = self.scalar(vector.component_type)
        rows, columns = vector.component_count, matrix.column_count
        if not row_major:
            return _repeat(self._vector(scalar, rows), columns, stride)
        by_rows = _repeat(self._vector(scalar, columns), rows, stride)
        assert isinstance(by_rows.type, Array)
        row_stride = by_rows.type.stride
        column = Array(scalar, rows, row_stride, (rows - 1) * row_stride + scalar.size)
        return by_rows._replace(type=Array(column, columns, scalar.size, by_rows.type.size))

    def _struct(self, instruction: Instruction, depth: int) -> Layout:
        module, target = self._module, instruction.result
        members, layouts, end, standard = [], [], 0, True
        for index, member_type in enumerate(instruction.member_types):
            stride = module.decoration(target, Decoration.MatrixStride, index)
            row_major = module.has(target, Decoration.RowMajor, index)
            layout = self.layout(member_type, stride, row_major, depth)
            offset = module.decoration(target, Decoration.Offset, index)
            if offset is None:
                offset = round_up(end, layout.alignment)
            size = layout.type.size
            if module.define(member_type).opcode == Op.TypeVector:
                standard &= offset % 16 + size <= 16 or offset % 16 == 0
            else:
                standard &= layout.standard and offset % layout.alignment == 0
            end = max(end, offset + size)
            members.append(Member(module.name(target, index), offset, layout.type))
            layouts.append(layout)
        return Layout(
            Struct(module.name(target), tuple(members), end),
            max((layout.alignment for layout in layouts), default=1),
            frozenset().union(*(layout.scalars for layout in layouts)),
            standard,
            1 + max((layout.depth for layout in layouts), default=0),
            len(layouts) + sum(layout.members for layout in layouts),
        )


def _repeat(element: Layout, length: int | None, stride: int | None) -> Layout:
    if length == 0:
        raise malformed("an array has a length of 0; check the specialization constants")
    stride = stride or round_up(element.type.size, element.alignment) or 1
    size = (length - 1) * stride + element.type.size if length else 0
    return element._replace(
        type=Array(element.type, length, stride, size),
        standard=element.standard and stride % element.alignment == 0,
        depth=element.depth + 1,
    )
