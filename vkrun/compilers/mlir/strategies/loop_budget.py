"""Counting the loop iterations of an invocation, for a driver that stops loops after too many."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.dispatch.builder import GraphBuilder
from vkrun.compilers.mlir.dispatch.linalg.fusion import Group, GroupMember
from vkrun.compilers.mlir.dispatch.linalg.schedule import Schedule
from vkrun.executable.sizes import Size, apply

_SLACK = 3  # The driver counts a little more than a loop's own steps.
_STEPS_OF_A_REMAINDER = 200  # The most that the loop in one `arith.remf` takes.


class _SerialLoop(NamedTuple):
    """One loop that an invocation runs."""

    loop: int
    trips: Size
    stride: int  # How far one iteration gets.
    slack: int  # The iterations that it may take beside its trips.


def is_kept(group: Group, schedule: Schedule, graph: GraphBuilder) -> Size:
    """Return whether a kernel keeps to the budget: 1, 0, or a condition on the call's sizes."""
    if graph.target.loop_budget is None or schedule.blocking:
        return 1
    total: Size = 0
    for member in group:
        cost: Size = _cost_of_a_step(member, schedule)
        for each in _loops_from_inside(member, schedule, graph):
            cost = each.trips * cost + each.slack
        total += cost
    return apply("cmpi.sle", total, graph.target.loop_budget)


def window_lengths(member: GroupMember, schedule: Schedule, graph: GraphBuilder) -> dict[int, Size]:
    """Return how many steps of each loop, the outermost first, fit into the budget together.

    A loop that is cut leaves one step to each loop around it, so the steps keep their order.
    """
    assert graph.target.loop_budget is not None
    cost: Size = _cost_of_a_step(member, schedule)
    lengths: dict[int, Size] = {}
    for each in _loops_from_inside(member, schedule, graph):
        affordable = apply("arith.divsi", graph.target.loop_budget, cost)
        trips = apply("arith.maxsi", apply("arith.minsi", each.trips, affordable), 1)
        lengths = {each.loop: trips * each.stride} | lengths
        cost = trips * cost + each.slack
    return lengths


def _cost_of_a_step(member: GroupMember, schedule: Schedule) -> int:
    remainders = len(ir.find(member.nest.op, "arith.remf"))
    unrolled = math.prod(member.unrolling(schedule).values())
    return 1 + remainders * unrolled * _STEPS_OF_A_REMAINDER


def _loops_from_inside(
    member: GroupMember, schedule: Schedule, graph: GraphBuilder
) -> Iterator[_SerialLoop]:
    steps = member.unrolling(schedule)
    for loop in reversed(member.serial):
        step, is_shared = steps.get(loop, 1), loop == member.shared_loop(schedule)
        if is_shared or step != member.nest.extents[loop]:
            stride = step * (schedule.workgroup if is_shared else 1)
            trips = apply("arith.ceildivsi", graph.host.extent(member.nest, loop), stride)
            yield _SerialLoop(loop, trips, stride, step + _SLACK)
