"""The pointers in a push-constant block, each as a binding of its own."""

from collections.abc import Iterator

from vkrun.spirv.analysis.facts import Analysis
from vkrun.spirv.analysis.usage import Usage
from vkrun.spirv.generated_grammar import Capability, Decoration, MemoryAccess, Op
from vkrun.spirv.interface import NO_SET, Array, Binding, Member, Scalar, Struct


def pointers_in(analysis: Analysis, variable: int, usage: Usage) -> Iterator[Binding]:
    """Yield a binding for each pointer in a block, numbered by the pointer's offset.

    A 64-bit integer counts as one if the kernel makes a pointer of it.
    """
    declared = (each.capability for each in analysis.module.find(Op.Capability))
    if Capability.PhysicalStorageBufferAddresses not in declared:
        return
    from vkrun.spirv.analysis.address_flow import AddressFlow  # Few kernels need it.

    block, flow = analysis.block_layout(variable).type, AddressFlow(analysis, usage)
    assert isinstance(block, Struct)
    followed, written = flow.followed(), flow.followed(only_written=True)
    for number, (key, member) in enumerate(zip(block.keys, block.members, strict=True)):
        if getattr(member.type, "pointee", 0):
            target = target_of(analysis, key, member)
        elif number in followed.pushed:
            target = _target_of_integer(analysis, key, member, flow.pointees(number))
        else:
            continue
        may_be_written = target.written and not written.are_all_pushed
        yield target._replace(written=number in written.pushed or may_be_written)


def _target_of_integer(
    analysis: Analysis, name: str, member: Member, pointees: set[int]
) -> Binding:
    """Return what an integer leads to: an array of the scalars that the kernel finds there."""
    scalars = {scalar for each in pointees for scalar in analysis.layouts.layout(each).scalars}
    element = next(iter(scalars)) if len(scalars) == 1 else Scalar("u8", 1)
    block = Struct(None, (Member(None, 0, Array(element, None, element.size, 0)),), 0)
    names = frozenset(each.name for each in scalars)
    return Binding(
        NO_SET, member.offset, (name,), "address", 1, block, names, True, True, False, ()
    )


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
