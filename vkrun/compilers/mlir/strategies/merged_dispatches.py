"""Running neighbouring small dispatches as one, in a single workgroup.

A step of a decoder has hundreds of ops on one row each. A dispatch and its barrier take longer than
such an op, on a GPU and on a CPU alike. A barrier within a workgroup costs next to nothing.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence

from vkrun.compilers.mlir.analysis import destinations
from vkrun.compilers.mlir.dispatch.fingerprint import fingerprint_of_groups
from vkrun.compilers.mlir.dispatch.graph import DispatchGraph, RegionDispatch, Step
from vkrun.compilers.mlir.dispatch.linalg import fusion
from vkrun.compilers.mlir.dispatch.regions import MergedRegion, ScheduledRegion
from vkrun.compilers.mlir.strategies import occupancy
from vkrun.compilers.mlir.target import CompileTarget
from vkrun.executable.steps import Allocate, Require, RequireInside

_MANY_DISPATCHES = 64  # With fewer, little is gained, and each keeps its own line in a profile.
_MOST_STEPS_ON_A_CPU, _MOST_STEPS_ON_A_GPU = 1 << 19, 1 << 13  # Of the loops of one small op.
_STEPS_OF_A_STORE = 4
_MOST_PARTS, _MOST_BUFFERS = 24, 28


def merge(graph: DispatchGraph, target: CompileTarget) -> DispatchGraph:
    """Return the graph with one dispatch for each run of small ones at its top level."""
    if len(graph.dispatches) < _MANY_DISPATCHES or target.loop_budget:
        return graph
    return dataclasses.replace(graph, steps=[*_merged(graph, target)])


def _merged(graph: DispatchGraph, target: CompileTarget) -> Iterator[Step]:
    run: list[RegionDispatch] = []
    for step in graph.steps:
        if isinstance(step, Allocate | Require | RequireInside):
            yield step  # The host takes these before it launches anything.
            continue
        is_small = isinstance(step, RegionDispatch) and _is_small(step, target)
        if not (is_small and isinstance(step, RegionDispatch) and _fit([*run, step], target)):
            yield from _as_one(run, graph)
            run = []
        if is_small and isinstance(step, RegionDispatch):
            run.append(step)
        else:
            yield step
    yield from _as_one(run, graph)


def _is_small(step: RegionDispatch, target: CompileTarget) -> bool:
    region = step.region
    if not isinstance(region, ScheduledRegion) or region.linalg.no_alias_pairs:
        return False
    group, schedule = region.linalg.group, region.schedule
    if schedule.blocking or not all(member.nest.vectorises for member in group):
        return False
    if destinations.copied_arguments(region.op):  # A call in place leaves that dispatch out.
        return False
    steps = max(
        math.prod(n or math.inf for n in member.nest.extents)
        * (1 if member.nest.reduced else _STEPS_OF_A_STORE)
        for member in group
    )
    most = _MOST_STEPS_ON_A_CPU if target.is_cpu else _MOST_STEPS_ON_A_GPU
    return steps <= most and bool(occupancy.workgroups_of(group, schedule))


def _fit(run: Sequence[RegionDispatch], target: CompileTarget) -> bool:
    """Return whether some small dispatches can be one kernel."""
    groups = [each.linalg.group for each in _regions_of(run)]
    buffers = {buffer for group in groups for buffer in fusion.stored_buffers(group)}
    has_one_size = all(each.workgroup_size == run[0].workgroup_size for each in run)
    has_room = len(buffers) <= min(target.max_buffers, _MOST_BUFFERS) and len(run) <= _MOST_PARTS
    return has_one_size and has_room


def _regions_of(run: Sequence[RegionDispatch]) -> list[ScheduledRegion]:
    return [each.region for each in run if isinstance(each.region, ScheduledRegion)]


def _as_one(run: list[RegionDispatch], graph: DispatchGraph) -> list[RegionDispatch]:
    if len(run) < 2:
        return run
    parts = _regions_of(run)
    fingerprint = fingerprint_of_groups([each.linalg.group for each in parts], graph.roots)
    return [RegionDispatch(MergedRegion(parts, fingerprint), (1, 1, 1), run[0].workgroup_size)]
