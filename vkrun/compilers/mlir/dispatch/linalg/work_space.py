"""The space of work that a schedule deals out to workgroups.

The host needs it for the grid, and the kernel to find its own point. So the functions here take
any kind of number, and the two cannot disagree.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

from vkrun.compilers.mlir.dispatch.linalg.fusion import Group, GroupMember
from vkrun.compilers.mlir.dispatch.linalg.nests import Nest
from vkrun.compilers.mlir.dispatch.linalg.schedule import Blocking, Schedule

Number = TypeVar("Number")
ExtentOf = Callable[[Nest, int], Number]
# It gives how many parts of a size it takes to cover the product of some numbers.
CountParts = Callable[[Sequence[Number], int], Number]


def sizes_of(
    group: Group, schedule: Schedule, extent_of: ExtentOf[Number], count_parts: CountParts[Number]
) -> list[Number]:
    """Return the sizes of the space. A workgroup takes `points_per_workgroup` of its points."""
    if blocking := schedule.blocking:
        [product] = (member for member in group if member.serial)
        batch, *sides = product_loops(product, blocking)
        axes = [*(([loop], 1) for loop in batch), *zip(sides, blocking.block, strict=True)]
        return [count_parts([extent_of(product.nest, x) for x in loops], n) for loops, n in axes]
    counts = tile_counts(group, schedule, extent_of, count_parts)
    if schedule.across is not None:
        counts.append(count_parts([counts[axis] for axis in schedule.across], schedule.workgroup))
    return [counts[axis] for axis in schedule.workgroup_axes]


def tile_counts(
    group: Group, schedule: Schedule, extent_of: ExtentOf[Number], count_parts: CountParts[Number]
) -> list[Number]:
    """Return how many tiles there are along each parallel dimension of the group."""
    nest, shared = group[0]
    sides = zip(shared, schedule.block, strict=True)
    return [count_parts([extent_of(nest, loop)], side) for loop, side in sides]


def product_loops(member: GroupMember, blocking: Blocking) -> list[list[int]]:
    """Return the loops of a contraction that are its batch, its rows and its columns."""
    rows, columns = ([member.shared[x] for x in axes] for axes in (blocking.rows, blocking.columns))
    return [[loop for loop in member.shared if loop not in rows + columns], rows, columns]
