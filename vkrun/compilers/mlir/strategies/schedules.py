"""The schedules that could run a group on a device, with the most promising first."""

import math
from collections.abc import Sequence

from vkrun.compilers.mlir.dispatch.linalg.fusion import GroupMember
from vkrun.compilers.mlir.dispatch.linalg.schedule import WORKGROUP, Schedule
from vkrun.compilers.mlir.strategies import cpu, cpu_unoptimised, cpu_vectors, gpu
from vkrun.compilers.mlir.target import WIDTH, CompileTarget

_LONG = 128  # A reduction of this many terms may be worth sharing.
_LONG_ON_A_GPU = 32
_VERY_LONG = 1 << 15  # A longer one always gets a workgroup: lavapipe 22.3 stops loops at 65,535.
_MOST_CANDIDATES = 12


def candidates(
    group: Sequence[GroupMember], target: CompileTarget, copies: int = 1
) -> list[Schedule]:
    """Return the schedules for a group, whose kernel a call launches so many times.

    The first is the default, and the others are for `--tune`.
    """
    single = (1,) * len(group[0].shared)
    if not all(member.nest.vectorises for member in group):
        return [Schedule(single)]
    if target.is_cpu and target.has_vector_loads:
        return cpu_vectors.schedules(group, target, copies)[:_MOST_CANDIDATES]
    if not any(member.is_rowwise for member in group):
        on_a_cpu = cpu.tiles if target.optimises else cpu_unoptimised.tiles
        alone = (on_a_cpu if target.is_cpu else gpu.tiles)(group, target)
    elif target.is_cpu:
        alone = [Schedule(single, target.subgroup_size, (n * WIDTH,)) for n in (2, 1, 4)]
    else:
        alone = [Schedule(single)]
    if not (
        all(member.can_be_shared for member in group) and any(member.serial for member in group)
    ):
        return alone[:_MOST_CANDIDATES]
    shared = _shared(group, target)
    if _has_very_long_loops(group) and target.is_cpu:
        return shared
    is_thin = math.prod(shared[0].tile) > 1
    if not alone[0].blocking and any(_gains_by_sharing(x, target, is_thin) for x in group):
        return [*shared, *alone][:_MOST_CANDIDATES]
    return [*alone[: _MOST_CANDIDATES - 1], shared[0]]


def _shared(group: Sequence[GroupMember], target: CompileTarget) -> list[Schedule]:
    tile = (1,) * len(group[0].shared) if target.is_cpu else gpu.thin_rows(group)
    found = [Schedule(tile, size, shared_by="workgroup") for size in (WORKGROUP, 2 * WORKGROUP)]
    if target.has_whole_subgroups and not _has_very_long_loops(group):
        # Only a CPU pays much for each step of a loop.
        steps = (2 * WIDTH, WIDTH, 4 * WIDTH) if target.is_cpu else (WIDTH, 2 * WIDTH)
        found[:0] = (Schedule(tile, target.subgroup_size, (n,), "subgroup") for n in steps)
    return found


def _has_very_long_loops(group: Sequence[GroupMember]) -> bool:
    """Return whether a reduction is very long. A dynamic one counts if it has few results."""
    is_narrow = group[0].nest.volume(group[0].shared) < WORKGROUP
    lengths = (member.nest.volume(member.serial) for member in group if member.accumulates)
    return any(length > _VERY_LONG and (length < math.inf or is_narrow) for length in lengths)


def _gains_by_sharing(member: GroupMember, target: CompileTarget, is_thin: bool) -> bool:
    least = _LONG if target.is_cpu or not target.has_whole_subgroups else _LONG_ON_A_GPU
    if not member.accumulates or member.nest.volume(member.serial) < least:
        return False
    along_rows = all(
        x.loops[-1] not in member.shared for x in member.nest.inputs if len(x.loops) > 1
    )
    if member.nest.volume(member.shared) < (
        2 * target.subgroup_size if target.is_cpu else WORKGROUP
    ):
        return True
    is_read_once = is_thin or not member.reuses_its_inputs
    return along_rows and is_read_once and not cpu.has_a_cheaper_way(member, target)
