"""Choosing how the work of a group of nests is shared out. Nothing here emits code."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from vkrun.compilers.mlir.linalg.fusion import GroupMember
from vkrun.compilers.mlir.target import WIDTH

WORKGROUP = 64
_LONG = 128  # A reduction of this many terms may be worth a workgroup.
_VERY_LONG = 1 << 15  # A longer one always gets one: lavapipe 22.3 stops loops at 65,535.
_CONTRACTION_TILE = 8


class Schedule(NamedTuple):
    """Either each invocation computes one tile, or each workgroup shares the loops of one point."""

    tile: tuple[int, ...]  # Its side along each dimension of the group's space.
    workgroup: int = WORKGROUP  # How many invocations a workgroup has.
    vector_width: int = WIDTH  # How many steps of the innermost loop are taken at once.
    cooperative: bool = False  # True if a workgroup shares the loops of one point.

    @property
    def tiles_per_workgroup(self) -> int:
        return 1 if self.cooperative else self.workgroup


def choose(group: Sequence[GroupMember]) -> Schedule:
    head = group[0]
    tile = [1] * len(head.shared)
    if all(map(_can_share, group)) and any(map(_gains_by_sharing, group)):
        return Schedule(tuple(tile), cooperative=True)
    if all(member.nest.vectorises and not member.is_rowwise for member in group):
        # Each operand of a contraction is reused along one side of a square tile.
        square = any(member.nest.reduced and not _streams(member) for member in group)
        sides = [_CONTRACTION_TILE] * 2 if square else [WIDTH]
        for axis, side in zip(reversed(range(len(tile))), sides, strict=False):
            extent = head.nest.extents[head.shared[axis]] or side
            tile[axis] = min(extent, WIDTH if extent % side and not extent % WIDTH else side)
    return Schedule(tuple(tile))


def _streams(member: GroupMember) -> bool:
    """Whether it reads one of its inputs once, as a sum does and a matmul does not."""
    loops = {*member.shared, *member.serial}
    return any(loops <= set(access.loops) for access in member.nest.inputs)


def _can_share(member: GroupMember) -> bool:
    reorders = member.accumulates and (not member.serial or member.nest.combiners is not None)
    return member.nest.vectorises and (reorders or member.is_rowwise)


def _gains_by_sharing(member: GroupMember) -> bool:
    def volume(loops: Sequence[int]) -> float:
        return math.prod(member.nest.extents[loop] or math.inf for loop in loops)

    if not member.accumulates or volume(member.serial) < _LONG:
        return False
    if _VERY_LONG < volume(member.serial) < math.inf:
        return True
    along_rows = all(
        x.loops[-1] not in member.shared for x in member.nest.inputs if len(x.loops) > 1
    )
    return (_streams(member) and along_rows) or volume(member.shared) < WORKGROUP
