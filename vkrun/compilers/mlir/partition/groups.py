"""The dispatches of linalg ops: which share one, with what schedule, and which kernel it runs."""

from collections.abc import Callable, Sequence
from typing import Any

from xdsl.ir import Operation, SSAValue

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.codegen import tiling
from vkrun.compilers.mlir.codegen.blocks import BlockedProduct
from vkrun.compilers.mlir.codegen.converter import Converter, guards_among
from vkrun.compilers.mlir.frontend import results
from vkrun.compilers.mlir.frontend.lowered import Kernels
from vkrun.compilers.mlir.linalg import fusion
from vkrun.compilers.mlir.linalg.grouping import Group, Grouper
from vkrun.compilers.mlir.linalg.nests import Nest
from vkrun.compilers.mlir.partition.dispatches import Dispatcher
from vkrun.compilers.mlir.partition.likeness import Likeness
from vkrun.compilers.mlir.scheduling import choice
from vkrun.compilers.mlir.target import CompileTarget
from vkrun.executable import Dispatch, HostStep


class GroupDispatcher(Dispatcher):
    """It holds nests back until it is known which others they can share a kernel with."""

    def __init__(
        self, target: CompileTarget, function: Operation, names: Sequence[str], lowered: Kernels
    ) -> None:
        super().__init__(target, function, names, lowered)
        self.fused_apart: set[tuple[int, int]] = set()
        self.schedules: dict[int, list[Any]] = {}  # By module, as in `Executable.schedules`.
        self.on_dispatch: Callable[[Operation], None] = lambda op: None
        self._grouper = Grouper(
            lambda group: target.fuses or not self._arguments_apart(group), target.max_buffers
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
        copies = [] if group[1:] else results.copied_arguments(group[0].nest.op)
        likeness = Likeness(group, self.roots) if self.target.merges_equal_kernels else None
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

    def _new_kernel(self, group: Group, lines: list[int]) -> Dispatch:
        module, candidates = len(self.kernels), choice.candidates(group, self.target)
        chosen = candidates[self.target.ranks[module] if self.target.ranks else 0]
        self.schedules[module] = [str(chosen), len(candidates)]

        def body(c: Converter) -> None:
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
