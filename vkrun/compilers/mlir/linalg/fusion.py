"""Which consecutive nests can run in one kernel.

A group has one space of parallel dimensions, and each point of it runs every nest in turn. That is
safe while each memref that the group writes is indexed alike by all its users, and by the whole
space: then no point reads what another one writes.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from xdsl.ir import OpResult, SSAValue
from xdsl.ir.affine import AffineConstantExpr, AffineExpr

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.linalg.nests import Nest, NestAccess


class GroupMember(NamedTuple):
    """One nest of a group, and how its loops lie in the space of the group."""

    nest: Nest
    shared: list[int]  # The nest's loop for each dimension of the group's space.

    @property
    def serial(self) -> list[int]:
        """The loops that each point runs itself."""
        extents = enumerate(self.nest.extents)
        return [loop for loop, extent in extents if loop not in self.shared and extent != 1]

    def indexing(self, access: NestAccess) -> list[int | str]:
        """For each dimension of the memref: its dimension of the space, "serial", or "0"."""

        def role(loop: int | None, result: AffineExpr) -> int | str:
            if loop is None:
                return "0" if result == AffineConstantExpr(0) else "serial"
            if loop in self.shared:
                return self.shared.index(loop)
            return "serial" if loop in self.serial else "0"

        return list(map(role, access.loops, access.map.results))

    def is_held(self, access: NestAccess) -> bool:
        """Whether each point has one element of the memref, which can stay in a register."""
        return "serial" not in self.indexing(access)

    @property
    def accumulates(self) -> bool:
        """Whether all its results can stay in registers."""
        return all(map(self.is_held, self.nest.outputs))

    @property
    def is_rowwise(self) -> bool:
        """Whether it has serial loops, and writes another element at each of their steps."""
        direct = all(loop in output.loops for output in self.nest.outputs for loop in self.serial)
        return direct and bool(self.serial)


def start(nest: Nest) -> list[GroupMember]:
    order = nest.outputs[0].loops if nest.outputs else range(len(nest.extents))
    loops = [loop for loop in order if loop is not None]
    shared = [
        loop
        for loop in dict.fromkeys(loops)
        if loop not in nest.reduced
        and nest.extents[loop] != 1
        and all(loop in output.loops for output in nest.outputs)
    ]
    return [GroupMember(nest, shared)]


def join(group: list[GroupMember], nest: Nest) -> GroupMember | None:
    """The nest as the group's next member, if that is safe and keeps enough parallel work."""
    rank, found = len(group[0].shared), {}
    if not (nest.outputs and group[0].nest.outputs):
        return None
    for earlier, theirs, ours in _conflicts(group, nest):
        if theirs is None or ours is None or theirs.value is not ours.value:
            return None
        for dimension, loop in zip(earlier.indexing(theirs), ours.loops, strict=True):
            if isinstance(dimension, int) and loop is not None:
                found[dimension] = loop
    if len(set(found.values())) < rank or nest.reduced.intersection(found.values()):
        return None
    member = GroupMember(nest, [found[dimension] for dimension in range(rank)])
    whole = set(range(rank))
    if not all(whole <= set(member.indexing(output)) for output in nest.outputs):
        return None
    for earlier, theirs, ours in _conflicts(group, nest):
        assert theirs is not None and ours is not None
        indexing = member.indexing(ours)
        if indexing != earlier.indexing(theirs) or not whole <= set(indexing):
            return None
    # An elementwise op may run along the rows that a reduction has just gone over.
    follows_rows = rank and not nest.reduced and any(each.nest.reduced for each in group)
    return member if follows_rows or nest.reduced.issuperset(member.serial) else None


def _conflicts(
    group: list[GroupMember], nest: Nest
) -> Iterator[tuple[GroupMember, NestAccess | None, NestAccess | None]]:
    """Each pair of accesses to one buffer of which one writes."""
    for earlier in group:
        for their_root, theirs, they_write in _touched(earlier.nest):
            for our_root, ours, we_write in _touched(nest):
                if their_root is our_root and (they_write or we_write):
                    yield earlier, theirs, ours


def _touched(nest: Nest) -> Iterator[tuple[SSAValue, NestAccess | None, bool]]:
    """The buffer, the access (None from inside the body), and whether it may write."""
    for accesses, writes in ((nest.inputs, False), (nest.outputs, True)):
        yield from ((_root(x.value), x, writes) for x in accesses if ir.is_memref(x.value))
    for op in nest.body.walk() if nest.body else ():
        if ir.name_of(op) != "memref.dim":
            writes = ir.name_of(op) != "memref.load"
            yield from ((_root(value), None, writes) for value in filter(ir.is_memref, op.operands))


def assumed_apart(group: list[GroupMember]) -> Iterator[tuple[SSAValue, SSAValue]]:
    """The pairs of different buffers whose order of accesses the group has changed."""
    for earlier, later in itertools.combinations(group, 2):
        for one, _, writes in _touched(earlier.nest):
            for other, _, also_writes in _touched(later.nest):
                if one is not other and (writes or also_writes):
                    yield one, other


def _root(value: SSAValue) -> SSAValue:
    sources = filter(ir.is_memref, value.op.operands) if isinstance(value, OpResult) else ()
    return next(map(_root, sources), value)


def is_private(group: list[GroupMember], value: SSAValue) -> bool:
    """Whether a memref is a temporary that only this group writes and reads."""
    ops = [member.nest.op for member in group]
    first = next(
        x
        for member in group
        for x in member.nest.accesses
        if x.value is value and (x.reads or x in member.nest.outputs)
    )
    return (
        isinstance(value, OpResult)
        and ir.name_of(value.op) == "memref.alloc"
        and not first.reads
        and all(
            use.operation in ops or ir.name_of(use.operation) in ("memref.dealloc", "memref.dim")
            for use in value.uses
        )
    )
