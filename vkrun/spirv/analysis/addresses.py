"""The pointers in a push-constant block, each as a binding of its own."""

from collections.abc import Iterator

from vkrun.spirv.analysis.facts import Analysis
from vkrun.spirv.analysis.pointers import CHAINS
from vkrun.spirv.analysis.usage import WRITE, Usage
from vkrun.spirv.generated_grammar import Decoration, Op, StorageClass
from vkrun.spirv.interface import NO_SET, Array, Binding, Member, Scalar, Struct

_OFFSETS = CHAINS | {Op.PtrAccessChain, Op.CopyObject}


def pointers_in(analysis: Analysis, variable: int, usage: Usage) -> Iterator[Binding]:
    """The number of each is its offset in the block."""
    block = analysis.block_layout(variable).type
    assert isinstance(block, Struct)
    numbers = [n for n, member in enumerate(block.members) if getattr(member.type, "pointee", 0)]
    written = set(_written_members(analysis, variable, usage)) if numbers else set()
    for number in numbers:
        target = target_of(analysis, block.keys[number], block.members[number])
        yield target._replace(written=number in written or (None in written and target.written))


def target_of(analysis: Analysis, name: str, pointer: Member) -> Binding:
    """What a pointer leads to. It counts as written unless it is declared read-only."""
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
        written=not analysis.module.has(pointer.type.pointee, Decoration.NonWritable, 0),
        measured=False,
        variables=(),
    )


def _written_members(analysis: Analysis, variable: int, usage: Usage) -> Iterator[int | None]:
    """For each write through an address, the member that it comes from, if that is plain."""
    module = analysis.module
    for instruction in usage.instructions():
        for pointer, access in usage.pointers_of(instruction):
            if (
                access & WRITE
                and module.storage_class(pointer) == StorageClass.PhysicalStorageBuffer
            ):
                source, seen = module.define(pointer), set()
                while source.opcode in _OFFSETS and source.result not in seen:
                    seen.add(source.result)
                    base, *_ = source.operands
                    source = module.define(base)
                path = analysis.pointers.trace(source.pointer) if source.opcode == Op.Load else None
                is_plain = path and path.variable == variable and len(path.subscripts) == 1
                yield path.subscripts[0].value if path and is_plain else None
