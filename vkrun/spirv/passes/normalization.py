"""The changes that fit a module to a launch."""

from collections.abc import Sequence
from typing import NamedTuple

from vkrun.base.errors import UnsupportedError
from vkrun.spirv.analysis.facts import Analysis
from vkrun.spirv.analysis.pointers import CHAINS
from vkrun.spirv.analysis.usage import Usage
from vkrun.spirv.builder import ModuleBuilder
from vkrun.spirv.generated_grammar import BuiltIn, Decoration, ExecutionMode, Op
from vkrun.spirv.interface import Binding, EntryPoint, TexelFormat
from vkrun.spirv.module import Instruction, make
from vkrun.spirv.passes.image_formats import declare_formats
from vkrun.spirv.passes.index_clamping import clamp_indices

ENTRY_NAME = "main"


class Adjustment(NamedTuple):
    """How one binding differs from a buffer of its own that starts and ends where it should."""

    shift: int = 0  # Bytes bound in front of the argument, to reach an aligned offset.
    surplus: int = 0  # Elements bound behind it, which OpArrayLength must not count.
    limit: int | None = None  # Where its indices must stop, if they must be clamped.
    aliased: bool = False  # It shares memory with another binding.
    texels: TexelFormat | None = None  # The format that an image must be declared with.


def normalize(analysis: Analysis, entry: EntryPoint, adjustments: Sequence[Adjustment]) -> bytes:
    """Return the module with one entry point, "main", and with bindings 0..n-1 of set 0."""
    builder, usage = ModuleBuilder(analysis.module), analysis.usage(entry.function)
    pairs = list(zip(entry.bindings, adjustments, strict=True))
    limits = {v: a.limit for binding, a in pairs for v in binding.variables if a.limit is not None}
    if limits:
        clamp_indices(analysis, builder, usage, limits)
    if formats := {v: a.texels for binding, a in pairs for v in binding.variables if a.texels}:
        declare_formats(analysis, builder, usage, formats)
    _keep_one_entry(builder, entry, analysis.size_constants)
    _renumber(builder, pairs)
    surpluses = {v: change.surplus for binding, change in pairs for v in binding.variables}
    if any(surpluses.values()):
        _trim_lengths(analysis, builder, usage, surpluses)
    for binding, change in pairs:
        for variable in binding.variables if change.shift else ():
            _shift(analysis, builder, usage, variable, change.shift)
    return builder.finish().to_bytes()


def _keep_one_entry(builder: ModuleBuilder, entry: EntryPoint, size_constants: list[int]) -> None:
    """Remove the other entry points, and fix the local size to the one that was checked."""
    built_ins = {
        make(Op.Decorate, c, Decoration.BuiltIn, BuiltIn.WorkgroupSize) for c in size_constants
    }
    builder.annotations = [each for each in builder.annotations if each not in built_ins]
    builder.keep_entry_point(entry.function)
    builder.entry_points = [builder.entry_points[0].replace(name=ENTRY_NAME)]
    size_modes = ExecutionMode.LocalSizeId, ExecutionMode.LocalSize
    builder.execution_modes = [x for x in builder.execution_modes if x.mode not in size_modes]
    # Unlike LocalSizeId, a literal size needs no device feature.
    builder.add_execution_mode(ExecutionMode.LocalSize, *entry.local_size)


def _renumber(builder: ModuleBuilder, pairs: list[tuple[Binding, Adjustment]]) -> None:
    """Renumber the bindings, and drop the decorations that are untrue of aliased ones."""
    variables = {variable for binding, _ in pairs for variable in binding.variables}
    aliased = {v for binding, change in pairs if change.aliased for v in binding.variables}
    promises = (Decoration.Restrict, Decoration.NonWritable, Decoration.Aliased)

    def is_stale(instruction: Instruction) -> bool:
        if instruction.opcode == Op.MemberDecorate:
            return bool(aliased) and instruction.decoration in promises
        if instruction.opcode != Op.Decorate:
            return False
        if instruction.decoration in (Decoration.DescriptorSet, Decoration.Binding):
            return instruction.target in variables
        return instruction.target in aliased and instruction.decoration in promises

    builder.annotations = [each for each in builder.annotations if not is_stale(each)]
    for number, (binding, change) in enumerate(pairs):
        for variable in binding.variables:
            builder.decorate(variable, Decoration.DescriptorSet, 0)
            builder.decorate(variable, Decoration.Binding, number)
            if change.aliased:
                builder.decorate(variable, Decoration.Aliased)


def _trim_lengths(
    analysis: Analysis, builder: ModuleBuilder, usage: Usage, surpluses: dict[int, int]
) -> None:
    """Subtract the padding from each length that the kernel asks for."""
    queries = {each for each in usage.instructions() if each.opcode == Op.ArrayLength}

    def trim(instruction: Instruction) -> Instruction:
        if instruction not in queries:
            return instruction
        path = analysis.pointers.trace(instruction.structure)
        if path is None:
            raise UnsupportedError(
                "the length of a padded buffer is read through a variable pointer"
            )
        length = builder.emit(Op.ArrayLength, instruction.result_type, *instruction.operands)
        surplus = builder.constant(surpluses.get(path.variable, 0))
        return make(Op.ISub, instruction.result_type, instruction.result, length, surplus)

    builder.rewrite_code(trim)


def _can_shift(usage: Usage, variable: int) -> bool:
    """Return whether the variable can take a new block type with no other id changing its own."""
    return all(
        user.opcode == Op.ArrayLength or (user.opcode in CHAINS and user.indexes)
        for user in usage.users.get(variable, ())
    )


def _shift(
    analysis: Analysis, builder: ModuleBuilder, usage: Usage, variable: int, shift: int
) -> None:
    """Give the variable a block type of its own, with every member `shift` bytes further in."""
    module = analysis.module
    old_block = module.define(module.pointee(variable))
    if old_block.opcode != Op.TypeStruct or not _can_shift(usage, variable):
        raise UnsupportedError("an argument overlaps another at an offset that cannot be bound")
    block, pointer = builder.new_id(), builder.new_id()
    for each in list(builder.annotations):
        if each.opcode == Op.Decorate and each.target == old_block.result:
            builder.annotations.append(each.replace(target=block))
        elif each.opcode == Op.MemberDecorate and each.structure_type == old_block.result:
            distance = shift if each.decoration == Decoration.Offset else 0
            moved = tuple(parameter + distance for parameter in each.parameters)
            builder.annotations.append(each.replace(structure_type=block, parameters=moved))
    declaration = module.define(variable)
    position = builder.globals.index(declaration)
    builder.globals[position : position + 1] = [
        old_block.replace(result=block),
        make(Op.TypePointer, pointer, declaration.storage_class, block),
        declaration.replace(result_type=pointer),
    ]
