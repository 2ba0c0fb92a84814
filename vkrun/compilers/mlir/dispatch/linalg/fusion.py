"""Which loop nests can be fused into a group, which runs as one kernel.

A group has one space of parallel dimensions, and each point of it runs every nest in turn. That is
safe while each memref that the group writes is indexed alike by all its users, and by the whole
space: then no point reads what another one writes.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from xdsl.ir import BlockArgument, OpResult, SSAValue
from xdsl.ir.affine import AffineConstantExpr, AffineExpr

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.dispatch.linalg.nests import Nest, NestAccess, only_adds_or_drops_ones
from vkrun.compilers.mlir.dispatch.linalg.schedule import Schedule

_MOST_STEPS = 32  # No loop is unrolled further.
_LONGEST_ONLY_ROW = 8192  # A longer one is worth a dispatch of its own, with many workgroups.


class GroupMember(NamedTuple):
    """One nest of a group, and how its loops lie in the space of the group."""

    nest: Nest
    shared: list[int]  # The nest's loop for each dimension of the group's space.

    @property
    def serial(self) -> list[int]:
        """The loops that each point runs itself."""
        extents = enumerate(self.nest.extents)
        return [loop for loop, extent in extents if loop not in self.shared and extent != 1]

    def shared_loop(self, schedule: Schedule) -> int | None:
        """Return the serial loop whose steps a schedule shares out among invocations, if any.

        Lanes that take turns need the innermost loop that has a step for each.
        """
        lengths = {loop: self.nest.extents[loop] or math.inf for loop in reversed(self.serial)}
        enough = math.inf if schedule.spread is None else schedule.workgroup
        loop = max(lengths, key=lambda x: min(lengths[x], enough), default=None)
        return loop if schedule.shared_by else None

    def indexing(self, access: NestAccess) -> list[int | str]:
        """Return the index of each dimension longer than 1: an axis, "serial" or "0"."""

        def role(loop: int | None, result: AffineExpr) -> int | str:
            if loop is None:
                return "0" if result == AffineConstantExpr(0) else "serial"
            if loop in self.shared:
                return self.shared.index(loop)
            return "serial" if loop in self.serial else "0"

        dimensions = zip(access.loops, access.map.results, access.shape, strict=True)
        return [role(loop, result) for loop, result, size in dimensions if size != 1]

    def dimensions_of(self, access: NestAccess) -> set[int]:
        """Return the dimensions of the space along which the access moves."""
        return {axis for axis, loop in enumerate(self.shared) if loop in access.used_loops}

    @property
    def contiguous_dimensions(self) -> list[int]:
        """The dimensions of the space along which some operand is contiguous, outputs first."""
        accesses = *self.nest.outputs, *(x for x in self.nest.inputs if x.reads)
        found = (x for access in accesses for x in self.indexing(access)[-1:])
        return [*dict.fromkeys(x for x in found if isinstance(x, int))]

    @property
    def reuses_its_inputs(self) -> bool:
        """Whether it reads each input element many times, as a matmul does and a sum does not."""
        loops = {*self.shared, *self.serial}
        inputs = [x for x in self.nest.inputs if x.reads and x.shape]
        return bool(inputs) and not any(loops <= set(access.loops) for access in inputs)

    def unrolling(self, schedule: Schedule) -> dict[int, int]:
        """Return by how much it unrolls each innermost loop: as scheduled, or by less."""
        if not (self.nest.vectorises and (self.accumulates or self.is_rowwise)):
            return {}
        found: dict[int, int] = {}
        if schedule.spread is not None and (shared := self.shared_loop(schedule)) is not None:
            inner = {x: self.nest.extents[x] or 1 for x in self.serial if x > shared}
            wanted = max(schedule.steps[-1] // math.prod(inner.values()), 1)
            whole = (self.nest.extents[shared] or math.inf) // schedule.workgroup
            found = {shared: int(min(wanted, whole))} | inner
            return {loop: step for loop, step in found.items() if 1 < step <= _MOST_STEPS}
        for loop, wanted in zip(reversed(self.serial), reversed(schedule.steps), strict=False):
            extent = self.nest.extents[loop]
            has_remainder = schedule.has_remainder_loop and (extent or wanted) >= wanted
            step = wanted if has_remainder else math.gcd(extent or 1, wanted)
            found = {loop: step} | found
            if step != extent:  # Unrolling a loop around this one would change the order.
                break
        return {loop: step for loop, step in found.items() if step > 1}

    def is_held(self, access: NestAccess) -> bool:
        """Return whether each point has one element of the memref, which can stay in a register."""
        own, outputs = self.indexing(access), self.nest.outputs
        others = (x for x in outputs if x.base is access.base and x is not access)
        is_alone = access not in outputs or all(self.indexing(x) == own for x in others)
        return "serial" not in own and is_alone

    @property
    def accumulates(self) -> bool:
        """Whether all its results can stay in registers."""
        return all(map(self.is_held, self.nest.outputs))

    @property
    def is_rowwise(self) -> bool:
        """Whether it has serial loops, and writes another element at each of their steps."""
        direct = all(loop in output.loops for output in self.nest.outputs for loop in self.serial)
        return direct and bool(self.serial)

    @property
    def can_be_shared(self) -> bool:
        """Whether the steps of its serial loops may be dealt out to several invocations."""
        reorders = self.accumulates and (not self.serial or self.nest.combiners is not None)
        return reorders or self.is_rowwise


Group = list[GroupMember]


def start(nest: Nest) -> list[GroupMember]:
    """Return a group of one nest, whose space has the parallel loops that index every output."""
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
    """Return the nest as the group's next member, if that is safe and stays parallel."""
    rank, found = len(group[0].shared), {}
    if not (nest.outputs and group[0].nest.outputs):
        return None
    for earlier, theirs, ours in _conflicts(group, nest):
        if theirs is None or ours is None or theirs.base is not ours.base:
            return None
        loops = [loop for loop, size in zip(ours.loops, ours.shape, strict=True) if size != 1]
        for dimension, loop in zip(earlier.indexing(theirs), loops, strict=True):
            if isinstance(dimension, int) and loop is not None:
                found[dimension] = loop
    if not any(_conflicts(group, nest)):
        return None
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
    is_short = math.prod(extent or math.inf for extent in nest.extents) <= _LONGEST_ONLY_ROW
    follows_rows = (rank or is_short) and not nest.reduced and any(x.nest.reduced for x in group)
    return member if follows_rows or nest.reduced.issuperset(member.serial) else None


def _conflicts(
    group: Sequence[GroupMember], nest: Nest
) -> Iterator[tuple[GroupMember, NestAccess | None, NestAccess | None]]:
    """Yield each pair of accesses to one buffer of which one writes."""
    for earlier in group:
        for their_root, theirs, they_write in earlier.nest.touched:
            for our_root, ours, we_write in nest.touched:
                if their_root is our_root and (they_write or we_write):
                    yield earlier, theirs, ours


def must_precede(group: Sequence[GroupMember], later: Sequence[GroupMember]) -> bool:
    """Return whether swapping two groups could change a result or the printed output.

    It takes any two arguments to overlap, and any body that does not vectorise to print.
    """

    def uses(members: Sequence[GroupMember]) -> list[tuple[object, bool]]:
        found: list[tuple[object, bool]] = [
            (None if isinstance(root, BlockArgument) else root, writes)
            for member in members
            for root, _, writes in member.nest.touched
        ]
        return found + [(None, True)] * any(not member.nest.vectorises for member in members)

    theirs = uses(later)
    return any(a is b and (writes or also) for a, writes in uses(group) for b, also in theirs)


def reordered_pairs(group: list[GroupMember]) -> Iterator[tuple[SSAValue, SSAValue]]:
    """Yield the pairs of different buffers whose order of accesses the group has changed."""
    for earlier, later in itertools.combinations(group, 2):
        for one, _, writes in earlier.nest.touched:
            for other, _, also_writes in later.nest.touched:
                if one is not other and (writes or also_writes):
                    yield one, other


def stored_buffers(group: Sequence[GroupMember]) -> set[SSAValue]:
    """Return the buffers that the group's kernel binds."""
    held = {x.base for member in group for x in member.nest.outputs if member.is_held(x)}
    roots = {root for member in group for root, _, _ in member.nest.touched}
    return {root for root in roots if not (root in held and is_private(group, root))}


def overwritten_after_reading(group: Sequence[GroupMember]) -> set[SSAValue]:
    """Return the memrefs that the group writes, where it may also read the earlier contents.

    A call may update an array in place, by giving it for two arguments that are indexed alike.
    """
    written, read = dict[SSAValue, SSAValue](), set[SSAValue]()
    may_be_in_place, space = False, set(range(len(group[0].shared)))
    for member in group:
        for root, x, _ in member.nest.touched:
            if not x or (x.reads and x.base not in written):
                read.add(root)
                is_alike = not x or set(member.indexing(x)) - {"0"} == space
                may_be_in_place |= is_alike and isinstance(root, BlockArgument)
        written.update((x.base, root) for root, x, writes in member.nest.touched if x and writes)
    return {
        value
        for value, root in written.items()
        if root in read or (may_be_in_place and isinstance(root, BlockArgument))
    }


def may_overlap_tiles(group: Sequence[GroupMember]) -> bool:
    """Return whether an invocation may also compute another's points, if it stores none of them."""
    return not overwritten_after_reading(group) and all(member.accumulates for member in group)


def keeps_to_own_steps(group: Sequence[GroupMember], schedule: Schedule) -> bool:
    """Return whether, with the loops shared out, each invocation touches only its own elements."""
    looping = [member for member in group if member.serial]
    written = {x.base for member in looping for x in member.nest.outputs if not member.is_held(x)}
    uses = [(member, x) for member in group for x in member.nest.accesses if x.base in written]
    unrollings = {tuple(member.unrolling(schedule).values()) for member, _ in uses}
    return (len(unrollings) <= 1 or schedule.spread is not None) and all(
        len(member.serial) == member.indexing(x).count("serial") == 1
        and member.serial[0] in x.loops
        for member, x in uses
    )


def is_private(group: Sequence[GroupMember], value: SSAValue) -> bool:
    """Return whether a memref is a temporary that only this group writes and reads."""
    ops = [member.nest.op for member in group]
    first = next(
        x
        for member in group
        for x in member.nest.accesses
        if x.base is value and (x.reads or x in member.nest.outputs)
    )

    def stays_inside(memref: SSAValue) -> bool:
        return all(
            op in ops
            or ir.name_of(op) in ("memref.dealloc", "memref.dim")
            or (only_adds_or_drops_ones(op) and stays_inside(op.results[0]))
            for op in (use.operation for use in memref.uses)
        )

    is_temporary = isinstance(value, OpResult) and ir.name_of(value.op) == "memref.alloc"
    return is_temporary and not first.reads and stays_inside(value)
