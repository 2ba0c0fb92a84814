"""Clamping the indices into a buffer, so that they cannot reach another argument's memory."""

from vkrun.base.errors import UnsupportedError
from vkrun.spirv.analysis.facts import Analysis
from vkrun.spirv.analysis.pointers import PointerPath
from vkrun.spirv.analysis.usage import ESCAPES, Usage
from vkrun.spirv.builder import ModuleBuilder
from vkrun.spirv.generated_grammar import Op, StorageClass
from vkrun.spirv.interface import Binding
from vkrun.spirv.module import Instruction

LAST_BOUND_ELEMENT = -1  # As a limit, this says to read the length from the descriptor.
_BUFFERS = StorageClass.StorageBuffer, StorageClass.Uniform


def spare_bytes(binding: Binding) -> int:
    """Return the room needed behind a buffer for the element that clamped indices reach."""
    return 2 * binding.last_array.stride if binding.last_array else 0


def clamp_indices(
    analysis: Analysis, builder: ModuleBuilder, usage: Usage, limits: dict[int, int]
) -> None:
    """Clamp the indices into each variable that has a limit.

    An index past the last array of a buffer stops at the variable's limit. Either a spare element
    is there, or robust buffer access drops the access, so the write is lost. Any other index stops
    at its array's end.
    """
    if any(usage.access(variable) & ESCAPES for variable in limits):
        raise UnsupportedError("a buffer is used in a way that cannot be traced")
    reachable = {id(instruction) for instruction in usage.instructions()}
    ends: dict[tuple[int, ...], int] = {}  # The last indices that the current block has computed.

    def clamped(pointer: int) -> int:
        path = analysis.pointers.trace(pointer)
        if path is None:
            raise UnsupportedError("a buffer is reached through a pointer that cannot be traced")
        indices, limit = path.indices, limits.get(path.variable)
        for level, subscript in enumerate(path.subscripts):
            if limit is None or subscript.is_safe:
                continue
            is_last_array = (
                path.is_last_member(level) and subscript.composite.opcode == Op.TypeArray
            )
            if subscript.length is not None and not is_last_array:
                last = builder.constant(subscript.length - 1)
            elif limit == LAST_BOUND_ELEMENT and subscript.length is None:
                if (array := (path.variable, *indices[:level])) not in ends:
                    length = runtime_length(analysis, builder, path, indices[:level])
                    ends[array] = builder.emit_uint(Op.ISub, length, builder.constant(1))
                last = ends[array]
            else:
                last = builder.constant(limit)
            index = builder.as_uint(subscript.id)
            inside = builder.emit_bool(Op.ULessThan, index, last)
            indices[level] = builder.emit_uint(Op.Select, inside, index, last)
        if indices == path.indices:
            return pointer
        return builder.chain(analysis.module.define(pointer).result_type, path, indices)

    def rewrite(instruction: Instruction) -> Instruction:
        if instruction.opcode == Op.Label:
            ends.clear()
        if instruction.opcode != Op.ArrayLength and id(instruction) in reachable:
            for pointer, _ in usage.pointers_of(instruction):
                if analysis.module.storage_class(pointer) in _BUFFERS:
                    instruction = instruction.replace_id(pointer, clamped(pointer))
        return instruction

    builder.rewrite_code(rewrite)


def runtime_length(
    analysis: Analysis, builder: ModuleBuilder, path: PointerPath, indices: list[int]
) -> int:
    """Emit the length of the runtime array that `indices` lead to from the path's variable."""
    if not indices:
        raise UnsupportedError("an array of buffers without a size cannot be bounds-checked")
    *outer, member = indices
    block = path.variable
    if outer:
        struct = path.subscripts[len(outer)].composite.result
        pointer = builder.declare(Op.TypePointer, analysis.module.storage_class(block), struct)
        block = builder.chain(pointer, path, outer)
    return builder.emit_uint(Op.ArrayLength, block, analysis.constants.integer(member))
