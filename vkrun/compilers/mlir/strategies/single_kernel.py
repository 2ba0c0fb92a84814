"""The strategy that suits every region: one kernel, with one of the schedules for the device."""

from collections.abc import Sequence
from dataclasses import dataclass

from vkrun.compilers.mlir.dispatch.builder import GraphBuilder
from vkrun.compilers.mlir.dispatch.graph import HostLoop
from vkrun.compilers.mlir.dispatch.linalg import fusion, work_space
from vkrun.compilers.mlir.dispatch.linalg.fusion import Group
from vkrun.compilers.mlir.dispatch.linalg.schedule import Schedule
from vkrun.compilers.mlir.dispatch.regions import LinalgRegion, ScheduledRegion, Window
from vkrun.compilers.mlir.strategies import loop_budget, schedules
from vkrun.compilers.mlir.strategies.registry import Candidate
from vkrun.executable.sizes import Size, apply, product, variable


def candidates(region: LinalgRegion, graph: GraphBuilder) -> Sequence[Candidate]:
    """Return a candidate for each schedule whose loops the driver may run to their end."""
    offered = schedules.candidates(region.group, graph.target, graph.copies_of(region))
    fits = [loop_budget.is_kept(region.group, each, graph) for each in offered]
    is_usable = [x == 1 or (x != 0 and graph.options.makes_assumptions) for x in fits]
    if not is_usable[0]:
        return [InWindows()]
    return [OneDispatch(each) for each, usable in zip(offered, is_usable, strict=True) if usable]


@dataclass(frozen=True)
class OneDispatch:
    """Runs the whole region at once."""

    schedule: Schedule
    is_preferred: bool = True

    def apply(self, region: LinalgRegion, graph: GraphBuilder) -> None:
        fits = loop_budget.is_kept(region.group, self.schedule, graph)
        add_dispatch(graph, ScheduledRegion(region, self.schedule, assumption=fits))


@dataclass(frozen=True)
class InWindows:
    """Runs each op apart, with a loop on the host for each loop that is too long for the driver.

    A reduction adds to its result, so it can be launched for one window of its steps after another.
    """

    is_preferred: bool = True

    def apply(self, region: LinalgRegion, graph: GraphBuilder) -> None:
        for member in region.group:
            self._add_op(fusion.start(member.nest), graph)

    def _add_op(self, group: Group, graph: GraphBuilder) -> None:
        [member], [schedule, *_] = group, schedules.candidates(group, graph.target)
        is_short = loop_budget.is_kept(group, schedule, graph) == 1
        lengths = {} if is_short else loop_budget.window_lengths(member, schedule, graph)
        windows, loops = [], []
        for loop, length in lengths.items():
            start, extent = variable(f"window{loop}"), graph.host.extent(member.nest, loop)
            windows.append(Window(loop, start, apply("arith.minsi", start + length, extent)))
            loops.append((start, 0, extent, length))
        with graph.collecting() as steps:
            add_dispatch(graph, ScheduledRegion(graph.linalg_region(group), schedule, windows))
        for header in reversed(loops):
            steps = [HostLoop(*header, steps)]
        graph.add(*steps)


def add_dispatch(graph: GraphBuilder, region: ScheduledRegion) -> None:
    """Add the dispatch of a region, with the grid that its schedule needs."""
    schedule = region.schedule
    space = work_space.sizes_of(region.linalg.group, schedule, graph.host.extent, _count_parts)
    graph.add_flat_dispatch(region, space, schedule.points_per_workgroup, schedule.workgroup)


def _count_parts(factors: Sequence[Size], size: int) -> Size:
    return apply("arith.ceildivsi", product(factors), size)
