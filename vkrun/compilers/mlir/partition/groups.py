"""The dispatches of linalg ops: which share one, with what schedule, and which kernel it runs."""

from collections.abc import Callable, Sequence

from xdsl.ir import Operation, SSAValue

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.analysis import destinations
from vkrun.compilers.mlir.codegen.converter import Converter, guards_among
from vkrun.compilers.mlir.codegen.linalg import tiles, tiling
from vkrun.compilers.mlir.codegen.linalg.blocks import BlockedProduct
from vkrun.compilers.mlir.dispatch.linalg import fusion
from vkrun.compilers.mlir.dispatch.linalg.fusion import GroupMember
from vkrun.compilers.mlir.dispatch.linalg.groups import Group, Grouper
from vkrun.compilers.mlir.dispatch.linalg.nests import Nest
from vkrun.compilers.mlir.dispatch.linalg.schedule import Schedule
from vkrun.compilers.mlir.partition import iterations
from vkrun.compilers.mlir.partition.dispatches import Dispatcher
from vkrun.compilers.mlir.partition.likeness import Likeness
from vkrun.compilers.mlir.precompiled import Kernels
from vkrun.compilers.mlir.strategies import schedules
from vkrun.compilers.mlir.target import CompileTarget
from vkrun.compilers.options import Options
from vkrun.executable.sizes import Size, apply, variable
from vkrun.executable.steps import Dispatch, HostStep, Loop, Require


class GroupDispatcher(Dispatcher):
    """It holds nests back until it is known which others they can share a kernel with."""

    def __init__(
        self,
        target: CompileTarget,
        options: Options,
        function: Operation,
        names: Sequence[str],
        lowered: Kernels,
    ) -> None:
        super().__init__(target, options, function, names, lowered)
        self.fused_apart: set[tuple[int, int]] = set()
        self.schedules: dict[int, tuple[str, int]] = {}  # By module, as in `Executable.schedules`.
        self.on_dispatch: Callable[[Operation], None] = lambda op: None
        self._grouper = Grouper(
            lambda group: options.fuses_arguments or not self._arguments_apart(group),
            target.max_buffers,
        )
        self._made: dict[object, tuple[Dispatch, list[SSAValue], list[HostStep]]] = {}

    def add_nest(self, nest: Nest) -> None:
        for group in self._grouper.add(nest):
            self._add_group(group)

    def flush_groups(self) -> None:
        for group in self._grouper.finish():
            self._add_group(group)

    def _arguments_apart(self, group: Group) -> set[tuple[int, int]]:
        """The pairs of arguments that must not overlap, if these nests are to share a kernel."""
        positions: dict[SSAValue, int] = {x: number for number, x in enumerate(self.arguments)}
        pairs = fusion.assumed_apart(group)
        return {(positions[a], positions[b]) for a, b in pairs if a in positions and b in positions}

    def _add_group(self, group: Group) -> None:
        self.on_dispatch(group[0].nest.op)
        self.fused_apart |= self._arguments_apart(group)
        lines = _lines_of(group)
        if self._may_pass_the_loop_budget(group):
            for member in group:
                self._add_in_windows(fusion.start(member.nest))
            return
        copies = [] if group[1:] else destinations.copied_arguments(group[0].nest.op)
        likeness = Likeness(group, self.roots) if not self.options.source_lines else None
        if likeness and likeness.key in self._made:
            first, buffers, checks = self._made[likeness.key]
            self.steps += checks
            stand_ins = dict(zip(buffers, likeness.buffers, strict=True))
            self.repeat(first._replace(buffers=[], push=[], lines=lines, copies=copies), stand_ins)
            return
        start, dispatch = len(self.steps), self._new_kernel(group, lines)
        self.steps[-1] = dispatch._replace(copies=copies)
        if likeness:
            self._made[likeness.key] = dispatch, likeness.buffers, self.steps[start:-1]

    def _extent(self, member: GroupMember, loop: int) -> Size:
        return self.expression(member.nest.op, tiles.extent_of(self.host, member.nest, loop))

    def _is_within_budget(self, group: Group, schedule: Schedule) -> Size:
        """Return 1 or 0, or else the condition that each call's sizes must meet."""
        if self.target.loop_budget is None or schedule.blocking:
            return 1
        count = iterations.count(group, schedule, self._extent)
        return apply("cmpi.sle", count, self.target.loop_budget)

    def _may_pass_the_loop_budget(self, group: Group) -> bool:
        """Whether a group's loops may be too long for the driver, with no other version to run."""
        if self.target.loop_budget is None:
            return False
        fits = self._is_within_budget(group, schedules.candidates(group, self.target)[0])
        return fits != 1 and (fits == 0 or not self.options.makes_assumptions)

    def _add_in_windows(self, group: Group) -> None:
        """Add one nest, with a loop on the host for each of its own long loops."""
        [member], schedule = group, schedules.candidates(group, self.target)[0]
        assert self.target.loop_budget is not None
        is_short = self._is_within_budget(group, schedule) == 1
        windows = iterations.windows(member, schedule, self._extent, self.target.loop_budget)
        named = {f"window{x.loop}": x for x in windows if not is_short}
        outer, self.steps = self.steps, []
        self._emit(group, [schedule], 0, _lines_of(group), named)
        for name, window in reversed(named.items()):
            self.steps = [Loop(variable(name), 0, window.extent, window.length, self.steps)]
        self.steps[:0] = outer

    def _new_kernel(self, group: Group, lines: list[int]) -> Dispatch:
        everything = schedules.candidates(group, self.target)
        candidates = [each for each in everything if self._is_within_budget(group, each) != 0]
        rank = (
            self.options.schedule_indices[len(self.kernels)] if self.options.schedule_indices else 0
        )
        if (fits := self._is_within_budget(group, candidates[rank])) != 1:
            self.steps.append(Require("cmpi.ne", fits, 0, "", is_assumption=True))
        return self._emit(group, candidates, rank, lines, {})

    def _emit(
        self,
        group: Group,
        candidates: list[Schedule],
        rank: int,
        lines: list[int],
        windows: dict[str, iterations.Window],
    ) -> Dispatch:
        """Make a group's kernel. `windows` has each window by the variable of its host loop."""
        chosen = candidates[rank]
        self.schedules[len(self.kernels)] = str(chosen), len(candidates)

        def body(c: Converter) -> None:
            for name, (loop, extent, length) in windows.items():
                end = apply("arith.minsi", variable(name) + length, extent)
                c.loop_windows[group[0].nest.op, loop] = (
                    self.pushed_size(c, f"{name}_start", variable(name)),
                    self.pushed_size(c, f"{name}_end", end),
                )
            used = [value for each in group for value in ir.free_values(each.nest.op)]
            self.bring(c, used)
            written = (c.values[x.value].buffer for each in group for x in each.nest.outputs)
            c.updated = {buffer.base or buffer for buffer in written}
            guards = guards_among(c.values[each] for each in used)
            if chosen.blocking:
                c.guarded(guards, BlockedProduct(c, group, chosen).emit)
            else:
                c.guarded(guards, lambda: tiling.emit(c, group, chosen))

        op = group[0].nest.op
        if chosen.blocking:
            grid = self.grid_for(op, BlockedProduct(self.host, group, chosen).grid(), 1)
        else:
            grid = self.grid_for(op, *tiling.grid_of(self.host, group, chosen))
        return self.dispatch(op, [chosen.workgroup, 1, 1], grid, body, lines)


def _lines_of(group: Group) -> list[int]:
    """An op that MLIR has fused into another still has its own lines in the body."""
    ops = (op for member in group for op in member.nest.op.walk())
    return sorted({ir.line_of(op) for op in ops if ir.name_of(op) != "linalg.yield"} - {0})
