"""The kernel of each kind of region."""

from collections.abc import Sequence

from xdsl.ir import Operation, OpResult, SSAValue

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.codegen import bodies, kernels
from vkrun.compilers.mlir.codegen.converter import Converter, guards_among
from vkrun.compilers.mlir.codegen.core.interface import KernelBuffer
from vkrun.compilers.mlir.codegen.core.spec import KernelSpec
from vkrun.compilers.mlir.codegen.core.vector import Vector, compute
from vkrun.compilers.mlir.codegen.dispatches.captures import Captures
from vkrun.compilers.mlir.codegen.linalg import tiling
from vkrun.compilers.mlir.codegen.linalg.attention import FusedAttention
from vkrun.compilers.mlir.codegen.linalg.blocks import BlockedProduct
from vkrun.compilers.mlir.dispatch.fingerprint import FIRST_LINE
from vkrun.compilers.mlir.dispatch.graph import DispatchGraph, RegionDispatch
from vkrun.compilers.mlir.dispatch.regions import (
    LaunchRegion,
    MergedRegion,
    ParallelRegion,
    ScheduledRegion,
    SerialRegion,
    SharedRegion,
    scheduled_parts,
)
from vkrun.compilers.mlir.dispatch.roots import Roots, from_roots
from vkrun.compilers.mlir.target import CompileTarget
from vkrun.compilers.options import Options
from vkrun.executable.sizes import GRID, Size, Variable, variable


def emit(
    dispatch: RegionDispatch,
    graph: DispatchGraph,
    target: CompileTarget,
    options: Options,
    takes_line: bool,
) -> kernels.EmittedKernel:
    """Return the kernel of a dispatch. One that may be shared has `parameters_of` as its sizes.

    With `takes_line`, the lines of its failures depend on a push constant.
    """
    region, roots = dispatch.region, graph.roots
    spec = KernelSpec(graph.name, [region.op], dispatch.workgroup_size)
    if isinstance(region, SharedRegion):
        # Equal regions share the kernel, so it must not see a root that its fingerprint lacks.
        roots = {**{x: roots[x] for x in graph.arguments}, **region.fingerprint.roots}
    if parts := scheduled_parts(region):
        spec = spec._replace(ops=[op for part in parts for op in part.linalg.ops])
    elif isinstance(region, SerialRegion):
        spec = spec._replace(ops=region.ops)
    elif isinstance(region, LaunchRegion):
        grid = dispatch.grid or GRID
        spec = spec._replace(grid=grid, cluster=region.cluster, dynamic_bytes=region.dynamic_bytes)
    spec = spec._replace(captured=_ops_behind(spec.ops, roots))

    def body(c: Converter) -> list[KernelBuffer]:
        captures = Captures(c, roots)
        if takes_line and isinstance(region, SharedRegion):
            c.line_shift = c.from_host(FIRST_LINE - region.fingerprint.first_line, "line_shift")
        match region:
            case ScheduledRegion():
                _emit_linalg(c, captures, region)
            case MergedRegion():
                for part in region.parts:
                    if part is not region.parts[0]:
                        c.barrier()
                    _emit_linalg(c, captures, part, is_alone=True)
            case ParallelRegion():
                _emit_parallel(c, captures, region)
            case SerialRegion():
                _emit_serial(c, captures, region)
            case LaunchRegion():
                _emit_launch(c, captures, region)
        # A function's only kernel binds every argument, so that it can be launched in its place.
        return captures.bindings(graph.arguments if len(graph.dispatches) == 1 else ())

    return kernels.emit(spec, target, options, body)


def _ops_behind(ops: Sequence[Operation], roots: Roots) -> list[Operation]:
    """Return the ops between the roots and these."""
    seen: dict[SSAValue, None] = {}
    for value in from_roots((x for op in ops for x in ir.free_values(op)), roots, seen):
        seen[value] = None
    return [x.op for x in seen if isinstance(x, OpResult) and x not in roots]


def parameters_of(region: SharedRegion) -> dict[Variable, Size]:
    """Return the values that one region gives to the variables in the sizes of its kernel."""
    parameters = dict(region.fingerprint.parameters)
    for loop, *ends in region.windows if isinstance(region, ScheduledRegion) else ():
        parameters.update(zip(_window_parameters(loop), ends, strict=True))
    return parameters


def _window_parameters(loop: int) -> tuple[Variable, Variable]:
    return variable(f"window{loop}_start"), variable(f"window{loop}_end")


def _emit_linalg(
    c: Converter, captures: Captures, region: ScheduledRegion, is_alone: bool = False
) -> None:
    """Emit a region. With `is_alone`, one workgroup does the work of all."""
    group, schedule = region.linalg.group, region.schedule
    for window in region.windows:
        start, stop = (captures.size(x.name, x) for x in _window_parameters(window.loop))
        c.loop_windows[region.op, window.loop] = start, stop
    used = [value for op in region.linalg.ops for value in ir.free_values(op)]
    captures.materialize(used)
    written = (c.values[x.value].buffer for member in group for x in member.nest.outputs)
    c.updated = {buffer.base or buffer for buffer in written}
    guards = guards_among(c.values[each] for each in used)
    if scores := region.linalg.scores:
        c.guarded(guards, FusedAttention(c, group, scores, schedule).emit)
    elif schedule.blocking:
        c.guarded(guards, BlockedProduct(c, group, schedule).emit)
    else:
        emit = tiling.emit_in_one_workgroup if is_alone else tiling.emit
        c.guarded(guards, lambda: emit(c, group, schedule))


def _emit_parallel(c: Converter, captures: Captures, region: ParallelRegion) -> None:
    op = region.op
    captures.materialize(ir.free_values(op))
    bounds = [*zip(*ir.segments(op, [c.values[x] for x in op.operands])[:3], strict=True)]
    counts = [
        (compute("arith.maxsi", upper - lower, 0) + step - 1) // step
        for lower, upper, step in bounds
    ]

    def at(point: list[Vector]) -> None:
        counters = [lower + n * step for n, (lower, _, step) in zip(point, bounds, strict=True)]
        c.run(ir.body_of(op), [*map(c.indices.counter, counters, bounds)])

    tiling.each_point(c, tiling.invocation_number(c), counts, at)


def _emit_serial(c: Converter, captures: Captures, region: SerialRegion) -> None:
    for op in region.ops:
        captures.materialize(ir.free_values(op))
        c.convert(op)
    for value in region.spilled:
        captures.spill(value)


def _emit_launch(c: Converter, captures: Captures, region: LaunchRegion) -> None:
    captures.materialize(region.arguments)
    if ir.name_of(region.kernel) == "gpu.launch":
        bodies.run_launch(c, region.kernel)
    else:
        bodies.run(c, region.kernel, [c.values[each] for each in region.arguments])
