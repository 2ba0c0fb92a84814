"""Turning a graph's steps into those of an `Executable`, with each distinct kernel emitted once."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from xdsl.ir import Operation, SSAValue

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.analysis import destinations
from vkrun.compilers.mlir.codegen.dispatches import precompiled_launches, region_kernels
from vkrun.compilers.mlir.codegen.kernels import EmittedKernel
from vkrun.compilers.mlir.dispatch import regions
from vkrun.compilers.mlir.dispatch.graph import (
    AtLoad,
    DispatchGraph,
    HostIf,
    HostLoop,
    RegionDispatch,
    Step,
)
from vkrun.compilers.mlir.dispatch.regions import (
    LinalgRegion,
    PrecompiledRegion,
    Region,
    ScheduledRegion,
    SharedRegion,
)
from vkrun.compilers.mlir.dispatch.roots import BufferRoot
from vkrun.compilers.mlir.precompiled import Kernels
from vkrun.compilers.mlir.target import CompileTarget
from vkrun.compilers.options import Options
from vkrun.executable.sizes import Size, Variable, apply, interpret
from vkrun.executable.steps import Between, Dispatch, HostStep, If, Loop, PushConstant, Require


class KernelEntry(NamedTuple):
    """A kernel, and the region that it has been made for. Equal regions launch it too."""

    kernel: EmittedKernel | bytes  # One that was SPIR-V already is its bytes.
    region: Region

    @property
    def makes_assumptions(self) -> bool:
        """Whether it counts on bounds that a call may break."""
        return not isinstance(self.kernel, bytes) and self.kernel.makes_assumptions


class ModuleTable:
    """The modules of one function, which its steps and its fallback steps share."""

    def __init__(
        self,
        target: CompileTarget,
        precompiled: Kernels,
        op_names: Mapping[int, str],
        on_emit: Callable[[Operation], None],
    ) -> None:
        """Start with no modules.

        `on_emit` is told the first op of each new one, to show progress.
        """
        self.modules: list[KernelEntry] = []
        self._target, self._precompiled, self._on_emit = target, precompiled, on_emit
        self._op_names = op_names  # By their lines in the source.
        self._numbers: dict[object, int] = {}

    def steps_of(
        self, steps: Sequence[Step], graph: DispatchGraph, options: Options
    ) -> list[HostStep]:
        """Return what the host does for these steps of a graph, but for those at load."""
        found: list[HostStep] = []
        for step in steps:
            match step:
                case HostIf(condition, then, otherwise):
                    arms = (self.steps_of(arm, graph, options) for arm in (then, otherwise))
                    found.append(If(condition, *arms))
                case HostLoop(variable, start, stop, stride, body):
                    inner = self.steps_of(body, graph, options)
                    found.append(Loop(variable, start, stop, stride, inner))
                case RegionDispatch():
                    found += self._launch(step, graph, options)
                case LinalgRegion():
                    raise ValueError("a linalg region has no kernel until a strategy is applied")
                case AtLoad():
                    pass
                case _:
                    found.append(step)
        return found

    def _launch(
        self, step: RegionDispatch, graph: DispatchGraph, options: Options
    ) -> Iterator[HostStep]:
        region, number = step.region, self._number_of(step, graph, options)
        kernel, first = self.modules[number]
        if isinstance(kernel, bytes):
            yield from precompiled_launches.steps_of(step, number, kernel, graph.roots)
            return
        roots = (graph.roots[x] for x in _counterparts(kernel.bindings, first, region))
        dispatch = Dispatch(
            number,
            [root.number for root in roots if isinstance(root, BufferRoot)],
            step.grid,
            [PushConstant(each.type, each.source) for each in kernel.push_constants],
            [*kernel.spec_constants.values()],
            kernel.bounds,
            kernel.limits,
            regions.lines_of(region),
            regions.title_of(region, self._op_names),
            tuning_key=step.tuning_key,
        )
        if isinstance(region, ScheduledRegion):
            if region.assumption != 1:
                yield Require("cmpi.ne", region.assumption, 0, "", is_assumption=True)
            if len(region.linalg.ops) == 1:
                dispatch = dispatch._replace(copies=destinations.copied_arguments(region.op))
        if isinstance(region, SharedRegion):
            dispatch = _with_parameters(dispatch, region_kernels.parameters_of(region))
        yield dispatch

    def _number_of(self, step: RegionDispatch, graph: DispatchGraph, options: Options) -> int:
        """Return the number of a dispatch's module, and make that if none so far will do."""
        region = step.region
        key: object = region
        # For the sanitizer, each kernel must have its own lines and names.
        takes_line = False
        if isinstance(region, SharedRegion) and not options.source_lines:
            takes_line = len(graph.first_lines[region.fingerprint.digest]) > 1
            key = region.fingerprint.digest, None if takes_line else region.fingerprint.first_line
            for part in regions.scheduled_parts(region):
                key = key, part.schedule, tuple(window.loop for window in part.windows)
        if key in self._numbers:
            known = self.modules[self._numbers[key]]
            if options.makes_assumptions or not known.makes_assumptions:
                return self._numbers[key]
        self._on_emit(region.op)
        kernel: EmittedKernel | bytes
        if isinstance(region, PrecompiledRegion):
            precompiled_launches.check_subgroup_size(region.op, self._target, options)
            kernel = self._precompiled[tuple(ir.get(region.op, "kernel"))]
        else:
            kernel = region_kernels.emit(step, graph, self._target, options, takes_line)
        self._numbers[key] = len(self.modules)
        self.modules.append(KernelEntry(kernel, region))
        return self._numbers[key]


def _counterparts(values: Sequence[SSAValue], first: Region, region: Region) -> Sequence[SSAValue]:
    """Return the roots of a region that stand where these do in an equal one."""
    if not (isinstance(first, SharedRegion) and isinstance(region, SharedRegion)):
        return values
    own = dict(zip(first.fingerprint.roots, region.fingerprint.roots, strict=True))
    return [own.get(value, value) for value in values]


def _with_parameters(dispatch: Dispatch, parameters: Mapping[Variable, Size]) -> Dispatch:
    """Return a dispatch with values in the place of its kernel's parameters."""

    def leaf(size: int | Variable) -> Size:
        return size if isinstance(size, int) else parameters.get(size, size)

    def bound(size: Size) -> Size:
        return interpret(size, leaf, lambda operator, operands: apply(operator, *operands))

    return dispatch._replace(
        push=[each._replace(value=bound(each.value)) for each in dispatch.push],
        bounds=[Between(*map(bound, x)) if isinstance(x, Between) else x for x in dispatch.bounds],
    )
