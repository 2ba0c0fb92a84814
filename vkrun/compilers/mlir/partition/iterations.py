"""How many loop iterations an invocation spends on linalg ops, and how to keep that in a budget.

It is for a driver that stops loops early. A reduction adds to its result, so it can be launched
for one window of its steps after another.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.dispatch.linalg.fusion import GroupMember
from vkrun.compilers.mlir.dispatch.linalg.schedule import Schedule
from vkrun.executable.sizes import Size, apply

ExtentOf = Callable[[GroupMember, int], Size]
_SLACK = 3  # The driver counts a little more than a loop's own steps.
_STEPS_OF_A_REMAINDER = 200  # The most that the loop in one `arith.remf` takes.


class Window(NamedTuple):
    """The part of one loop of a nest that one launch runs."""

    loop: int
    extent: Size
    length: Size


class _SerialLoop(NamedTuple):
    """One loop that an invocation runs."""

    loop: int
    extent: Size
    stride: int  # How far one iteration gets.
    slack: int  # The iterations that it may take beside those.


def count(group: Sequence[GroupMember], schedule: Schedule, extent_of: ExtentOf) -> Size:
    """Return an upper bound on the iterations of one invocation."""
    total: Size = 0
    for member in group:
        cost: Size = _cost_of_a_step(member, schedule)
        for each in _loops_from_inside(member, schedule, extent_of):
            cost = _cost(apply("arith.ceildivsi", each.extent, each.stride), cost, each)
        total = total + cost
    return total


def windows(
    member: GroupMember, schedule: Schedule, extent_of: ExtentOf, budget: int
) -> list[Window]:
    """Return a window for each loop, the outermost first, that together keep to the budget.

    A loop that is cut leaves one step to each loop around it, so the steps keep their order.
    """
    cost: Size = _cost_of_a_step(member, schedule)
    found = []
    for each in _loops_from_inside(member, schedule, extent_of):
        needed = apply("arith.ceildivsi", each.extent, each.stride)
        trips = apply(
            "arith.maxsi", apply("arith.minsi", needed, apply("arith.divsi", budget, cost)), 1
        )
        found.append(Window(each.loop, each.extent, trips * each.stride))
        cost = _cost(trips, cost, each)
    return found[::-1]


def _cost(trips: Size, inner: Size, loop: _SerialLoop) -> Size:
    return trips * inner + loop.slack


def _cost_of_a_step(member: GroupMember, schedule: Schedule) -> int:
    remainders = len(ir.find(member.nest.op, "arith.remf"))
    unrolled = math.prod(member.unrolling(schedule).values())
    return 1 + remainders * unrolled * _STEPS_OF_A_REMAINDER


def _loops_from_inside(
    member: GroupMember, schedule: Schedule, extent_of: ExtentOf
) -> Iterator[_SerialLoop]:
    steps = member.unrolling(schedule)
    for loop in reversed(member.serial):
        step, is_shared = steps.get(loop, 1), bool(schedule.shared_by) and loop == member.longest
        if is_shared or step != member.nest.extents[loop]:
            stride = step * (schedule.workgroup if is_shared else 1)
            yield _SerialLoop(loop, extent_of(member, loop), stride, step + _SLACK)
