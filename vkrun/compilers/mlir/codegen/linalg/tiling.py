"""Which points of a group's space each invocation computes, as its schedule lays that out."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from xdsl.ir import Operation

from vkrun.compilers.mlir.codegen.converter import Converter, Guard, pattern
from vkrun.compilers.mlir.codegen.core.vector import Vector, compute, index, iota
from vkrun.compilers.mlir.codegen.linalg import loops
from vkrun.compilers.mlir.codegen.linalg.operands import extent_of
from vkrun.compilers.mlir.codegen.linalg.tiles import Tile, cut
from vkrun.compilers.mlir.dispatch.linalg import fusion, nests, work_space
from vkrun.compilers.mlir.dispatch.linalg.fusion import Group, GroupMember
from vkrun.compilers.mlir.dispatch.linalg.schedule import Schedule
from vkrun.compilers.mlir.ir.assertions import OPERANDS_DISAGREE
from vkrun.compilers.mlir.target import WIDTH

_MOST_OPS_IN_AN_ENDING = 400  # What follows a contraction is a loop, in which so many ops stand.


def point_of(number: Vector, counts: Sequence[Vector]) -> list[Vector]:
    """Return the point of a row-major space that has this number."""
    point = []
    for count in reversed(counts[1:]):
        point.append(number % count)
        number = number // count
    return [number, *reversed(point)][: len(counts)]


def each_point(
    c: Converter, own: Vector, counts: Sequence[Vector], body: Callable[[list[Vector]], None]
) -> None:
    """Run `body` on the point that is numbered `own`, if there is one."""
    c.branch(own < math.prod(counts, start=index(c, 1)), lambda: body(point_of(own, counts)))


def workgroup_number(c: Converter) -> Vector:
    """Return the workgroup's number. A grid that is too long for x continues along y."""
    row = c.built_in("WorkgroupId", 1) * c.built_in("NumWorkgroups", 0)
    return row + c.built_in("WorkgroupId", 0)


def invocation_number(c: Converter) -> Vector:
    return workgroup_number(c) * c.invocations() + c.built_in("LocalInvocationId", 0)


def count_parts(c: Converter, factors: Sequence[Vector], size: int) -> Vector:
    """Return how many parts of a size it takes to cover the product of some indices."""
    return (math.prod(factors, start=index(c, 1)) + (size - 1)) // size


def work_space_of(c: Converter, group: Group, schedule: Schedule) -> list[Vector]:
    """Return the sizes of the space whose points the schedule deals out to workgroups."""
    return work_space.sizes_of(group, schedule, partial(extent_of, c), partial(count_parts, c))


def emit_in_one_workgroup(c: Converter, group: Group, schedule: Schedule) -> None:
    """Emit a loop in which one workgroup takes the place of each that the schedule has."""

    def step(number: Vector, _: list[Any]) -> list[Any]:
        emit(c, group, schedule, number)
        return []

    count = count_parts(c, work_space_of(c, group, schedule), schedule.points_per_workgroup)
    loops.count(c, index(c, 0), count, 1, [], step)


def emit(c: Converter, group: Group, schedule: Schedule, number: Vector | None = None) -> None:
    """Emit the code in which each invocation finds its tile and computes it.

    `number` stands for that of the workgroup.
    """

    def in_workgroup(point: list[Vector]) -> None:
        numbers = dict(zip(schedule.workgroup_axes, point, strict=True))
        across = schedule.across or ()
        counts = work_space.tile_counts(
            group, schedule, partial(extent_of, c), partial(count_parts, c)
        )

        def in_invocation(inner: list[Vector]) -> None:
            numbers.update(zip(across, inner, strict=True))
            _emit_tile(c, group, schedule, [numbers[axis] for axis in range(len(counts))])

        own = numbers[-1] * schedule.workgroup + c.built_in("LocalInvocationId", 0)
        each_point(c, own, [counts[axis] for axis in across], in_invocation)

    def in_order(point: list[Vector]) -> None:
        numbers = dict(zip(schedule.workgroup_axes, point, strict=True))
        _emit_block(c, group, schedule, [numbers[axis] for axis in range(len(point))])

    counts = work_space_of(c, group, schedule)
    own, body = number or workgroup_number(c), in_order if schedule.across is None else in_workgroup
    if schedule.repeats > 1:
        first, total = own * schedule.repeats, math.prod(counts, start=index(c, 1))
        end = compute("arith.minsi", first + schedule.repeats, total)
        c.count([first, end, index(c, 1)], [], lambda at, _: body(point_of(at, counts)) or [])
    elif schedule.points_per_workgroup > 1:
        each_point(c, own * c.invocations() + c.built_in("LocalInvocationId", 0), counts, body)
    elif number:
        body(point_of(number, counts))
    else:
        each_point(c, own, counts, body)


def _emit_block(c: Converter, group: Group, schedule: Schedule, point: Sequence[Vector]) -> None:
    """Emit a block of tiles. If they cannot overlap others, one at the edge gets slower code."""
    (nest, shared), spread = group[0], schedule.spread or ()
    ragged = [
        axis
        for axis, lanes in enumerate(spread)
        if lanes > 1 and (nest.extents[shared[axis]] or 1) % schedule.block[axis]
    ]
    if not ragged or fusion.may_overlap_tiles(group):
        _emit_tile(c, group, schedule, point)
        return
    [axis], extent = ragged, extent_of(c, nest, shared[ragged[0]])
    thin = schedule._replace(tile=(*schedule.tile[:axis], 1, *schedule.tile[axis + 1 :]))
    first, lane = point[axis] * schedule.tile[axis], _lane_point(c, spread)[axis]

    def row(number: Vector, _: list[Any]) -> list[Any]:
        own = [*point[:axis], number, *point[axis + 1 :]]
        exists = number * spread[axis] + lane < extent
        return c.branch(exists, lambda: _emit_tile(c, group, thin, own, axis))

    def edge() -> None:
        c.count([first, count_parts(c, [extent], spread[axis]), index(c, 1)], [], row)

    is_whole = point[axis] < extent // schedule.block[axis]
    c.branch(is_whole, lambda: _emit_tile(c, group, schedule, point, axis), edge)


def _lane_point(c: Converter, spread: Sequence[int]) -> list[Vector]:
    """Return where this invocation lies among those that lie side by side."""
    lane, point = c.built_in("LocalInvocationId", 0), list[Vector]()
    for axis, lanes in enumerate(spread):
        point.append(lane // math.prod(spread[axis + 1 :]) % lanes)
    return point


def _emit_tile(
    c: Converter,
    group: Group,
    schedule: Schedule,
    point: Sequence[Vector],
    whole_axis: int | None = None,
) -> None:
    """Emit this invocation's tile. Along `whole_axis`, it is known not to cross the edge."""
    tile = _tile_at(c, group, schedule, point, whole_axis=whole_axis)
    if schedule.shared_by and schedule.block != schedule.tile:
        tile.block = _tile_at(c, group, schedule._replace(tile=schedule.block, spread=None), point)
        tile.block.schedule = schedule
    if schedule.sliced is None:
        tile.run(
            group, waits=bool(schedule.shared_by) and not fusion.keeps_to_own_steps(group, schedule)
        )
        tile.store(group)
        return
    # Unrolling all that follows the loops would take the driver's compiler long.
    end = 1 + max(number for number, member in enumerate(group) if member.serial)
    tile.run(group[:end])
    axis, side = tile.sliced_axis, schedule.tile[schedule.sliced]
    ops = math.prod(tile.shape) // side * sum(member.nest.work for member in group[end:])
    length = math.gcd(side, WIDTH)
    if ops * length > _MOST_OPS_IN_AN_ENDING and axis != -1:
        length = 1

    def ending(offset: Vector, _: list[Any]) -> list[Any]:
        part = _tile_at(c, group, schedule, point, offset, length)
        for value, whole in tile.held.items():
            part.held[value] = cut(whole, axis, 0, length)
            for start in range(length, side, length):
                own = cut(whole, axis, start, length)
                part.held[value] = offset.equals(start).choose(own, part.held[value])
        part.run(group[end:])
        part.store(group)
        return []

    if length == side:
        ending(index(c, 0), [])
    else:
        c.count([index(c, each) for each in (0, side, length)], [], ending)


def _tile_at(
    c: Converter,
    group: Group,
    schedule: Schedule,
    point: Sequence[Vector],
    offset: Vector | int = 0,
    length: int | None = None,
    whole_axis: int | None = None,
) -> Tile:
    """Return the tile, or the part of it from `offset` on along the sliced dimension."""
    (nest, shared), sides = group[0], schedule.tile
    tiled = [axis for axis, side in enumerate(sides) if side > 1]
    shape = [length if length and axis == schedule.sliced else sides[axis] for axis in tiled]
    spread = schedule.spread or (1,) * len(sides)
    lane = _lane_point(c, spread) if math.prod(spread) > 1 else [index(c, 0)] * len(sides)
    indices, inside = list(point), Vector.of(c, 1, "i1")
    for axis, block in enumerate(schedule.block):
        known, extent = nest.extents[shared[axis]], extent_of(c, nest, shared[axis])
        within = iota(c, shape, tiled.index(axis)) if axis in tiled else index(c, 0)
        start = point[axis] * block
        first = start + (offset if axis == schedule.sliced else 0) + lane[axis]
        indices[axis] = first + within * spread[axis]
        if (known or 1) % block == 0 or axis == whole_axis:
            continue
        if known and known > block and fusion.may_overlap_tiles(group):
            # The last tile moves back inside, and writes only what the one before it has not.
            indices[axis] += compute("arith.minsi", start, known - block) - start
            inside &= (indices[axis] < start) ^ 1
        else:
            # Lanes past the edge repeat the last ones, so only the writes need a mask.
            side = within.lanes.size if spread[axis] == 1 else 1
            run = math.gcd(known or 1, side, WIDTH)  # So many stay side by side.
            starts = first + within // run * run * spread[axis]
            inside &= starts < extent
            indices[axis] = compute("arith.minsi", starts, extent - run) + within % run
    return Tile(c, indices, shape, inside, schedule)


@pattern("linalg.generic", "memref.copy")
def in_one_invocation(c: Converter, op: Operation, *operands: Any) -> None:
    nest, guards = nests.nest_of(op), list[Guard]()
    for places in nest.places:
        extent, *others = (c.values[value].sizes[axis] for value, axis in places)
        guards += (
            Guard(c.indices.compute("cmpi.eq", size, extent), op, OPERANDS_DISAGREE)
            for size in others
            if not c.indices.prover.is_equal(size, extent)
        )
    group = [GroupMember(nest, [])]
    c.guarded(guards, lambda: _emit_tile(c, group, Schedule(tile=(), workgroup=1), []))
