"""The pointers in a push-constant block, each as a binding of its own."""

from collections.abc import Iterator

from vkrun.spirv.analysis.facts import Analysis
from vkrun.spirv.analysis.pointers import CHAINS
from vkrun.spirv.analysis.usage import WRITE, Usage
from vkrun.spirv.generated_grammar import Decoration, MemoryAccess, Op, StorageClass
from vkrun.spirv.interface import NO_SET, Array, Binding, Member, Scalar, Struct

_OFFSETS = CHAINS | {Op.PtrAccessChain, Op.CopyObject}
_CASTS = frozenset([Op.Bitcast, Op.ConvertPtrToU, Op.ConvertUToPtr, Op.IAdd, Op.ISub])


def pointers_in(analysis: Analysis, variable: int, usage: Usage) -> Iterator[Binding]:
    """Yield a binding for each pointer in a block, numbered by the pointer's offset."""
    block = analysis.block_layout(variable).type
    assert isinstance(block, Struct)
    numbers = [n for n, member in enumerate(block.members) if getattr(member.type, "pointee", 0)]
    written = set(_written_members(analysis, variable, usage)) if numbers else set()
    for number in numbers:
        target = target_of(analysis, block.keys[number], block.members[number])
        yield target._replace(written=number in written or (None in written and target.written))


def target_of(analysis: Analysis, name: str, pointer: Member) -> Binding:
    """Return what a pointer leads to. It counts as written unless it is declared read-only."""
    assert isinstance(pointer.type, Scalar)
    layout = analysis.layouts.layout(pointer.type.pointee)
    target = layout.type
    if not isinstance(target, Struct):  # As in C, it may point to the first of many.
        target = Struct(None, (Member(None, 0, Array(target, None, target.size, 0)),), 0)
    return Binding(
        NO_SET,
        pointer.offset,
        (name,),
        "address",
        1,
        target,
        frozenset(scalar.name for scalar in layout.scalars),
        read=True,
        written=not all(
            analysis.module.has(pointer.type.pointee, Decoration.NonWritable, member)
            for member in range(len(target.members))
        ),
        measured=False,
        variables=(),
    )


def promised_alignment(analysis: Analysis, usage: Usage) -> int:
    """Return the largest alignment that any load or store assumes of its address."""
    promises = [1]
    for each in usage.instructions():
        if each.opcode in (Op.Load, Op.Store):
            _, *rest = each.operands
            mask, alignment, *_ = *rest[each.opcode == Op.Store :], 0, 0
            promises += [alignment] if mask & MemoryAccess.Aligned else []
    return max(promises)


def _written_members(analysis: Analysis, variable: int, usage: Usage) -> Iterator[int | None]:
    """Yield the members from which a write's address may come, and None for any other source."""
    module = analysis.module
    pending = [
        pointer
        for instruction in usage.instructions()
        for pointer, access in usage.pointers_of(instruction)
        if access & WRITE and module.storage_class(pointer) == StorageClass.PhysicalStorageBuffer
    ]
    seen = set(pending)
    while pending:
        source, origins = module.define(pending.pop()), list[int]()
        path = analysis.pointers.trace(source.pointer) if source.opcode == Op.Load else None
        if source.opcode in _OFFSETS:
            origins = list(source.operands[:1])
        elif source.opcode in _CASTS:
            origins = list(source.operands)
        elif source.opcode == Op.Phi:
            origins = [value for value, _ in source.incoming]
        elif source.opcode == Op.Select:
            _, *origins = source.operands
        elif path and path.variable == variable and len(path.subscripts) == 1:
            yield path.subscripts[0].value
        elif path and _is_plain_local(analysis, usage, path.variable):
            origins = [x.object for x in usage.users[path.variable] if x.opcode == Op.Store]
        elif source.opcode != Op.Constant:
            yield None
        pending += set(origins) - seen
        seen.update(origins)


def _is_plain_local(analysis: Analysis, usage: Usage, variable: int) -> bool:
    is_local = analysis.module.storage_class(variable) == StorageClass.Function
    return is_local and all(user.opcode in (Op.Load, Op.Store) for user in usage.users[variable])
