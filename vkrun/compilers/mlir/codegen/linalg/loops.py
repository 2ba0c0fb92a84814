"""The serial loops of one op, unrolled and shared out as its schedule says."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from vkrun.compilers.mlir.codegen.converter import Converter
from vkrun.compilers.mlir.codegen.core.vector import Vector, index
from vkrun.compilers.mlir.codegen.linalg.operands import extent_of
from vkrun.compilers.mlir.dispatch.linalg.fusion import GroupMember
from vkrun.compilers.mlir.dispatch.linalg.schedule import Schedule


class UnrolledSteps(NamedTuple):
    """The steps of one loop that an iteration takes."""

    first: Vector
    number: int = 1
    stride: int = 1


# It takes the steps of each serial loop and the carried values, and gives the next of those.
Iteration = Callable[[Mapping[int, UnrolledSteps], list[Any]], list[Any]]
_Inner = Callable[[UnrolledSteps, list[Any]], list[Any]]


def emit(
    c: Converter, member: GroupMember, schedule: Schedule, initial: list[Any], body: Iteration
) -> list[Any]:
    """Emit the loops around a body, and return what they carry."""
    nest, serial, unrolling = member.nest, member.serial, member.unrolling(schedule)
    shared = member.shared_loop(schedule)

    def from_depth(outer: dict[int, UnrolledSteps], carried: list[Any]) -> list[Any]:
        if len(outer) == len(serial):
            return body(outer, carried)
        loop = serial[len(outer)]
        whole_loop, step = (index(c, 0), extent_of(c, nest, loop)), unrolling.get(loop, 1)
        lower, upper = c.loop_windows.get((nest.op, loop), whole_loop)

        def inner(steps: UnrolledSteps, carried: list[Any]) -> list[Any]:
            return from_depth({**outer, loop: steps}, carried)

        if loop == shared and schedule.spread is not None:
            return _interleaved(c, lower, upper, step, schedule.workgroup, carried, inner)
        if loop == shared:
            lower += c.built_in("LocalInvocationId", 0) * step
            bounds = [lower, upper, index(c, step * schedule.workgroup)]
            return c.count(bounds, carried, lambda at, x: inner(UnrolledSteps(at, step), x))
        if step == nest.extents[loop]:
            return inner(UnrolledSteps(lower, step), carried)
        whole = upper if (nest.extents[loop] or 1) % step == 0 else upper // step * step
        carried = count(
            c, lower, whole, step, carried, lambda at, x: inner(UnrolledSteps(at, step), x)
        )
        if whole is upper:
            return carried
        return count(c, whole, upper, 1, carried, lambda at, x: inner(UnrolledSteps(at), x))

    return from_depth({}, initial)


def _interleaved(
    c: Converter,
    lower: Vector,
    upper: Vector,
    step: int,
    lanes: int,
    carried: list[Any],
    inner: _Inner,
) -> list[Any]:
    """Deal a loop's steps out to the lanes in turn. All lanes stay together until the last few."""
    lane = c.built_in("LocalInvocationId", 0)
    for number in dict.fromkeys([step, 1]):

        def iteration(at: Vector, carried: list[Any], number: int = number) -> list[Any]:
            return inner(UnrolledSteps(at + lane, number, lanes), carried)

        end = lower + (upper - lower) // (number * lanes) * (number * lanes)
        lower, carried = end, count(c, lower, end, number * lanes, carried, iteration)
    if lower.lane == upper.lane:
        return carried
    last = UnrolledSteps(lower + lane)
    return c.branch(last.first < upper, lambda: inner(last, carried), lambda: carried)


def count(
    c: Converter,
    lower: Vector,
    upper: Vector,
    step: int,
    carried: list[Any],
    body: Callable[[Vector, list[Any]], list[Any]],
) -> list[Any]:
    """Emit a counted loop, or only its body if it is known to run once."""
    if isinstance(lower.lane, int) and isinstance(upper.lane, int):
        if upper.lane <= lower.lane:
            return carried
        if upper.lane <= lower.lane + step:
            return body(lower, carried)
    return c.count([lower, upper, index(c, step)], carried, body)
