"""How many workgroups a schedule launches, and how many a device needs.

Vulkan does not tell how many cores a device has. A GPU has from 16 to 144, a workgroup runs on one,
and each needs several to hide its waits for memory.
"""

import math
from collections.abc import Sequence

from vkrun.compilers.mlir.dispatch.linalg import work_space
from vkrun.compilers.mlir.dispatch.linalg.fusion import GroupMember
from vkrun.compilers.mlir.dispatch.linalg.schedule import Schedule
from vkrun.compilers.mlir.target import CompileTarget

GPU_WORKGROUPS, GPU_INVOCATIONS, CPU_WORKGROUPS = 128, 1 << 16, 32


def enough_workgroups(target: CompileTarget) -> int:
    """Return the number below which a dispatch leaves so many cores idle that splitting it pays."""
    return CPU_WORKGROUPS // 4 if target.is_cpu else GPU_WORKGROUPS


def workgroups_of(group: Sequence[GroupMember], schedule: Schedule) -> int | None:
    """Return how many workgroups a schedule launches, or None if that depends on the call."""
    if any(group[0].nest.extents[loop] is None for loop in group[0].shared):
        return None
    space = work_space.sizes_of(
        [*group],
        schedule,
        lambda nest, loop: nest.extents[loop] or 0,
        lambda factors, size: -(-math.prod(factors) // size),
    )
    return -(-math.prod(space) // schedule.points_per_workgroup)
