"""Combining the partial results of the invocations that have shared a reduction."""

import math

from vkrun.compilers.mlir.codegen.converter import Converter
from vkrun.compilers.mlir.codegen.core.vector import Vector, compute
from vkrun.compilers.mlir.codegen.subgroups import collectives
from vkrun.compilers.mlir.dispatch.linalg.schedule import Schedule


def combine(c: Converter, key: object, name: str, partial: Vector, schedule: Schedule) -> Vector:
    """Return the totals of this invocation's own tile. `partial` has the whole block."""
    if schedule.spread is not None:
        return _reduce_scatter(c, name, partial, schedule)
    if schedule.shared_by == "subgroup":
        return collectives.reduce_subgroup(c, name, partial)
    if not schedule.shared_by:
        return partial
    scalars = enumerate(map(partial.with_lanes, partial.lanes.flat))
    totals = [collectives.reduce_workgroup(c, (key, n), name, x).lane for n, x in scalars]
    return partial.with_lanes(totals).reshape(partial.shape)


def _reduce_scatter(c: Converter, name: str, partial: Vector, schedule: Schedule) -> Vector:
    """Reduce by exchanges between pairs of lanes, in each of which a lane gives half away.

    So there are fewer exchanges than results, where a reduction of each would take three or more.
    """
    assert schedule.spread is not None
    rank, owners = len(schedule.tile), math.prod(schedule.spread)
    split = [n for pair in zip(schedule.tile, schedule.spread, strict=True) for n in pair]
    owners_first = [*range(1, 2 * rank, 2), *range(0, 2 * rank, 2)]
    shape = [side for side in schedule.tile if side > 1]
    parts = partial.reshape(split).transpose(owners_first).reshape([owners, *shape])
    lane = c.built_in("LocalInvocationId", 0).labelled("i32")
    for bit in (1 << n for n in reversed(range(owners.bit_length() - 1))):
        is_low, low, high = (lane & bit).equals(0), parts[:bit], parts[bit:]
        given = collectives.from_lane(c, is_low.choose(high, low), lane ^ bit)
        parts = compute(name, is_low.choose(low, high), given)
    for bit in (owners << n for n in range((schedule.workgroup // owners).bit_length() - 1)):
        parts = compute(name, parts, collectives.from_lane(c, parts, lane ^ bit))
    return parts[0]
