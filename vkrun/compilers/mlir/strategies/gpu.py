"""Schedules for GPUs, which want many invocations that each need few registers."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.dispatch.linalg.fusion import GroupMember
from vkrun.compilers.mlir.dispatch.linalg.schedule import WORKGROUP, Blocking, Schedule
from vkrun.compilers.mlir.target import WIDTH, CompileTarget

_THREADS = 8, 16  # Every device allows 128 invocations in a workgroup.
_SHORTEST_SIDE = 8  # A thinner product would leave most of a block idle.
_DEPTH = 16


def tiles(group: Sequence[GroupMember], target: CompileTarget) -> list[Schedule]:
    head, rank = group[0], len(group[0].shared)
    # Four elements that lie side by side in memory move in one access.
    contiguous = [x for member in group for x in member.contiguous_dimensions][:2] or [rank - 1]
    if any(member.serial for member in group):
        contiguous = contiguous[:1]
    sides = [min(head.nest.extents[loop] or WIDTH, WIDTH) for loop in head.shared]
    plain = Schedule(tuple(side if axis in contiguous else 1 for axis, side in enumerate(sides)))
    others = plain._replace(workgroup=2 * WORKGROUP), Schedule((1,) * rank)
    blocked = (
        Schedule((1,) * rank, math.prod(_THREADS), blocking=x) for x in _blocks(group, target)
    )
    return [*dict.fromkeys([*blocked, plain, *others])]


def _blocks(group: Sequence[GroupMember], target: CompileTarget) -> Iterator[Blocking]:
    looping = [member for member in group if member.serial]
    if len(looping) != 1 or not _is_a_product(member := looping[0]):
        return
    first, second = (member.dimensions_of(each) for each in member.nest.inputs)
    # Neighbouring invocations lie along the columns, so those are what is contiguous in the result.
    rows, columns = sorted([tuple(sorted(first - second)), tuple(sorted(second - first))])
    extents = [member.nest.extents[loop] or math.inf for loop in member.shared]
    if min(math.prod(extents[axis] for axis in side) for side in (rows, columns)) < _SHORTEST_SIDE:
        return
    plain = Blocking(rows, columns, _THREADS, (WIDTH, WIDTH), _DEPTH)
    taller = plain._replace(tile=(2 * WIDTH, WIDTH))
    for matrix in _matrices(member, target, plain)[:1]:
        depth = max(2 * _DEPTH, matrix[2])
        yield from (each._replace(matrix=matrix, depth=depth) for each in (plain, taller))
    yield from (plain, taller, plain._replace(depth=_DEPTH // 2))


def _is_a_product(member: GroupMember) -> bool:
    nest = member.nest
    names = {ir.name_of(op) for op in nest.body.walk()} if nest.body else set()
    return (
        member.accumulates
        and (len(nest.inputs), len(nest.outputs)) == (2, 1)
        and all(access.reads and ir.is_memref(access.value) for access in nest.inputs)
        and names.isdisjoint(["linalg.index", "memref.load", "cf.assert"])
        and 0 not in nest.extents
    )


def _matrices(member: GroupMember, target: CompileTarget, blocking: Blocking) -> list[Any]:
    """Return the device's matrix shapes that can do this product, the largest first."""
    nest, subgroups = member.nest, math.prod(_THREADS) // target.subgroup_size
    types = [ir.element_of(access.value.type) for access in nest.accesses]
    if not (nest.is_a_sum_of_products and target.has_whole_subgroups and types[0] == types[1]):
        return []
    if "f16" in types and not {"Float16", "StorageBuffer16BitAccess"} <= {*target.capabilities}:
        return []
    rows, columns = blocking.block
    listed: Any = target.cooperative_matrices or ()
    return sorted(
        (
            (m, n, k)
            for m, n, k, *elements in listed
            if elements == [*types, types[-1]] and types[0] in ("f16", "f32")
            if rows % m == columns % n == 2 * _DEPTH % k == 0
            if subgroups and rows // m * (columns // n) % subgroups == 0
        ),
        key=math.prod,
        reverse=True,
    )
