"""Schedules for GPUs, which want many invocations that each need few registers."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.dispatch.linalg.fusion import GroupMember
from vkrun.compilers.mlir.dispatch.linalg.schedule import PADDING, WORKGROUP, Blocking, Schedule
from vkrun.compilers.mlir.strategies import occupancy
from vkrun.compilers.mlir.target import WIDTH, CompileTarget

# How invocations lie, and what each computes, from blocks of 128x128 down to 16x32.
_SHAPES = [
    ((16, 16), (8, 8)),
    ((8, 16), (8, 4)),
    ((8, 16), (4, 4)),
    ((8, 8), (4, 4)),
    ((8, 8), (2, 4)),
]
_THIN = 8  # A product with no more rows than this would leave most of a block idle.
_DEPTH = 16
_WIDE_SUBGROUP = 32  # GPUs with narrower ones, such as Intel's, would spill the largest tile.
_LEAST_USE = 0.6  # The part of its blocks that a product should fill.


def tiles(group: Sequence[GroupMember], target: CompileTarget) -> list[Schedule]:
    """Return the schedules in which each invocation has results of its own."""
    head, rank = group[0], len(group[0].shared)
    # Four elements that lie side by side in memory move in one access.
    contiguous = [x for member in group for x in member.contiguous_dimensions][:2] or [rank - 1]
    if any(member.serial for member in group):
        contiguous = contiguous[:1]
    sides = [min(head.nest.extents[loop] or WIDTH, WIDTH) for loop in head.shared]
    tile = (side if axis in contiguous else 1 for axis, side in enumerate(sides))
    plain = Schedule(tuple(map(max, tile, thin_rows(group))))
    others = plain._replace(workgroup=2 * WORKGROUP), Schedule((1,) * rank)
    return [*dict.fromkeys([*_blocked(group, target), plain, *others])]


def thin_rows(group: Sequence[GroupMember]) -> tuple[int, ...]:
    """Return a tile with all the rows of a thin product, so that its matrix is read only once."""
    looping, tile = [member for member in group if member.serial], [1] * len(group[0].shared)
    if len(looping) == 1 and (member := looping[0]).accumulates and member.nest.inputs:
        largest = max(member.nest.inputs, key=lambda x: math.prod(map(abs, x.shape)))
        rows = [axis for axis in range(len(tile)) if axis not in member.dimensions_of(largest)]
        for axis in rows if size_along(member, rows) <= _THIN else ():
            tile[axis] = int(size_along(member, [axis]))
    return tuple(tile)


def _product_in(
    group: Sequence[GroupMember],
) -> tuple[GroupMember, tuple[int, ...], tuple[int, ...]] | None:
    """Return a group's one product, with the dimensions that are its rows and its columns."""
    looping = [member for member in group if member.serial]
    if len(looping) != 1 or not _is_a_product(member := looping[0]):
        return None
    first, second = (member.dimensions_of(each) for each in member.nest.inputs)
    # Neighbouring invocations lie along the columns, so those are what is contiguous in the result.
    rows, columns = sorted([tuple(sorted(first - second)), tuple(sorted(second - first))])
    return member, rows, columns


def size_along(member: GroupMember, axes: Sequence[int]) -> float:
    """Return how many points some dimensions of a group's space have. Dynamic ones are endless."""
    return member.nest.volume(member.shared[axis] for axis in axes)


def _blocked(group: Sequence[GroupMember], target: CompileTarget) -> list[Schedule]:
    """Return the blockings of a product: first the largest blocks of which there are enough."""
    if not (found := _product_in(group)):
        return []
    member, *sides = found
    sizes = [size_along(member, axes) for axes in sides]
    if min(sizes) <= _THIN:
        return []
    single = (1,) * len(member.shared)
    schedules = [
        Schedule(single, math.prod(each.threads), blocking=each)
        for shape in _SHAPES
        for each in variants(member, target, Blocking(sides[0], sides[1], *shape, _DEPTH))
    ]

    def rank(schedule: Schedule) -> tuple[bool, bool, int]:
        assert schedule.blocking
        block = schedule.blocking.block
        pairs = (x for x in zip(sizes, block, strict=True) if x[0] < math.inf)
        use = math.prod(size / (-(-size // side) * side) for size, side in pairs)
        count = occupancy.workgroups_of(group, schedule)
        is_medium = schedule.workgroup <= 2 * WORKGROUP  # It suits a size that is not known.
        fills = is_medium if count is None else count >= occupancy.GPU_WORKGROUPS * (2 - is_medium)
        suits = fills and use >= _LEAST_USE
        return not schedule.blocking.matrix, not suits, math.prod(block) * (-1 if suits else 1)

    return sorted(schedules, key=rank)


def variants(member: GroupMember, target: CompileTarget, plain: Blocking) -> Iterator[Blocking]:
    """Yield a blocking with and without cooperative matrices, where the device has room for it."""
    most = 2 * WORKGROUP if has_few_registers(target) else target.max_invocations
    by_matrices = (
        plain._replace(matrix=matrix, depth=max(2 * _DEPTH, matrix[2]))
        for matrix in _matrices(member, target, plain)[:1]
    )
    for each in (*by_matrices, plain) if math.prod(plain.threads) <= most else ():
        if workgroup_bytes(member, target, each) <= target.max_workgroup_bytes:
            yield each


def has_few_registers(target: CompileTarget) -> bool:
    return min((target.subgroup_size, *target.subgroup_sizes)) < _WIDE_SUBGROUP


def workgroup_bytes(member: GroupMember, target: CompileTarget, blocking: Blocking) -> int:
    """Return how much workgroup memory a product takes."""
    itemsize = max(x.element_bytes for x in member.nest.inputs)
    elements = sum(map(blocking.elements_of, range(2)))
    if not blocking.matrix:
        return elements * max(itemsize, 4)  # Narrow elements may be held in whole words.
    band = blocking.band(math.prod(blocking.threads) // target.subgroup_size)
    sums = band * (blocking.block[1] + PADDING) * member.nest.outputs[0].element_bytes
    return elements * itemsize + sums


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
    nest, subgroups = member.nest, math.prod(blocking.threads) // target.subgroup_size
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
            if subgroups and rows // m * (columns // n) % subgroups == m % blocking.threads[0] == 0
        ),
        key=math.prod,
        reverse=True,
    )
