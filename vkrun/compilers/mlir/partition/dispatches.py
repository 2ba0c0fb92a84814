"""Making kernels, and the steps with which the host launches them."""

from collections.abc import Callable, Sequence
from typing import Any

from xdsl.ir import Operation, OpResult, SSAValue

from vkrun.base.errors import MissingFeatureError
from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.codegen import bodies, kernels
from vkrun.compilers.mlir.codegen.converter import Converter
from vkrun.compilers.mlir.codegen.core.interface import MOST_INVOCATIONS
from vkrun.compilers.mlir.codegen.core.vector import Vector, compute
from vkrun.compilers.mlir.codegen.linalg import tiling
from vkrun.compilers.mlir.dispatch.linalg.schedule import WORKGROUP
from vkrun.compilers.mlir.ir import launches
from vkrun.compilers.mlir.partition.captures import Captures, Root
from vkrun.compilers.mlir.precompiled import Kernels
from vkrun.compilers.mlir.target import CompileTarget
from vkrun.compilers.options import Options
from vkrun.executable.function import Global
from vkrun.executable.sizes import Size, apply, argument, dimension, product
from vkrun.executable.steps import Dispatch, HostStep, PushConstant, Require
from vkrun.spirv.analysis.facts import Analysis
from vkrun.spirv.analysis.reflect import reflect
from vkrun.spirv.parsing import parse

_MOST_POINTS = 127 << 24  # Invocations are numbered in 31 bits, and a grid may overhang a little.
_MOST_GROUPS = 65_535  # Every device allows this many along each axis of the grid.


class Dispatcher(Captures):
    """The kernels of one function, and its steps so far."""

    def __init__(
        self,
        target: CompileTarget,
        options: Options,
        function: Operation,
        names: Sequence[str],
        lowered: Kernels,
    ) -> None:
        super().__init__(target, options, function)
        self.function, self.name = function, ir.get(function, "sym_name")
        self.kernels: list[Converter | bytes] = []  # One that was SPIR-V already is its bytes.
        self.steps: list[HostStep] = []
        self.globals: list[Global] = []
        self.arguments = ir.body_of(function).args[: len(names)]
        self._lowered = lowered
        # Each dispatch, and what stands in it for the values that its kernel was made with.
        self._dispatches: list[tuple[Dispatch, dict[SSAValue, SSAValue]]] = []
        for number, (name, value) in enumerate(zip(names, self.arguments, strict=True)):
            if str(value.type) != ir.element_of(value.type):
                axes = [axis for axis, n in enumerate(ir.shape_of(value.type)) if n == ir.DYNAMIC]
                self.roots[value] = Root(name, number, [dimension(number, axis) for axis in axes])
            else:
                self.roots[value] = Root(name, None, [argument(number)])

    def add_kernel(self, local_size: Sequence[int]) -> None:
        """The function is a `gpu.func` on its own, whose caller gives the grid."""

        def body(c: Converter) -> None:
            c.interface.cluster = launches.declared_cluster(self.function)
            c.interface.dynamic_bytes = launches.DEFAULT_DYNAMIC_BYTES
            self.bring(c, self.arguments)
            bodies.run(c, self.function, [c.values[each] for each in self.arguments])

        self.dispatch(self.function, local_size, None, body)

    def finish(self, first_module: int) -> list[Operation]:
        """The `gpu.module` of each kernel. A lone kernel binds every argument, if they all fit."""
        modules: list[Operation] = []
        bindings: dict[int, list[SSAValue]] = {}
        for number, c in enumerate(self.kernels):
            if isinstance(c, bytes):
                continue
            used: list[Any] = [x.key for x in c.interface.buffers if x.used and x.key in self.roots]
            values = {*used, *(self.arguments if len(self._dispatches) == 1 else ())}
            if sum(self.roots[x].buffer is not None for x in values) > self.target.max_buffers:
                values = {*used} or {*self.arguments[:1]}
            bound = {n: x for x in values if (n := self.roots[x].buffer) is not None}
            bindings[number] = [bound[each] for each in sorted(bound)]
            buffers = [self.buffer(c, each) for each in bindings[number]]
            modules.append(c.interface.finish(c, f"kernel{first_module + len(modules)}", buffers))
        for dispatch, stand_ins in self._dispatches:
            if not isinstance(c := self.kernels[dispatch.module], bytes):
                roots: Any = (self.roots[stand_ins.get(x, x)] for x in bindings[dispatch.module])
                assert isinstance(dispatch.buffers, list) and isinstance(dispatch.push, list)
                dispatch.buffers.extend(root.buffer for root in roots)
                dispatch.push.extend(
                    PushConstant(x.type, x.source) for x in c.interface.push_constants
                )
        return modules

    def dispatch(
        self,
        op: Operation,
        local_size: Sequence[Size],
        grid: list[Size] | None,
        body: Callable[[Converter], None],
        lines: Sequence[int] = (),
    ) -> Dispatch:
        c = kernels.generate(self.target, self.options, op, self.name, local_size, body)
        limits = list(c.indices.bounds.limits.values())
        nodes = c.indices.bounds.nodes[: max((limit.bound + 1 for limit in limits), default=0)]
        spec = [*c.interface.run_time_sizes.values()]
        lines = lines or [ir.line_of(op)]
        return self._add(c, Dispatch(len(self.kernels), [], grid, [], spec, nodes, limits, lines))

    def _add(self, kernel: Converter | bytes, dispatch: Dispatch) -> Dispatch:
        self.kernels.append(kernel)
        self.repeat(dispatch, {})
        return dispatch

    def repeat(self, dispatch: Dispatch, stand_ins: dict[SSAValue, SSAValue]) -> None:
        """Launch a kernel that has been made already."""
        self._dispatches.append((dispatch, stand_ins))
        self.steps.append(dispatch)

    def grid_for(self, op: Operation, counts: Sequence[Vector], per_group: int) -> list[Size]:
        total = product([self.expression(op, count) for count in counts])
        if not isinstance(total, int) or total > _MOST_POINTS:
            message = "it takes {0:,} invocations; the limit is {1:,}"
            self._demand(op, "cmpi.sle", [total, _MOST_POINTS], message)
        groups = apply("arith.ceildivsi", total, per_group)
        return [*(apply(x, groups, _MOST_GROUPS) for x in ("arith.minsi", "arith.ceildivsi")), 1]

    def _demand(self, op: Operation, comparison: str, sides: list[Size], said: str) -> None:
        if apply(comparison, *sides) != 1:
            self.steps.append(
                Require(comparison, sides[0], sides[1], f"line {ir.line_of(op)}: {said}")
            )

    def add_launch(self, op: Operation) -> None:
        grid, block, cluster, shared = (
            [self.on_host(op, x) for x in sizes] for sizes in launches.sizes_of(op)
        )
        if not op.regions and (code := self._lowered.get(tuple(ir.get(op, "kernel")))):
            self._add_lowered(op, code, grid, block)
            return
        kernel = launches.kernel_of(op)
        cluster = cluster or [*launches.declared_cluster(kernel)]
        self._check_cluster(op, grid, cluster)
        for size in shared:
            self._demand(op, "cmpi.sge", [size, 0], "it asks for {0:,} bytes of workgroup memory")

        def body(c: Converter) -> None:
            c.interface.cluster, [c.interface.dynamic_bytes] = cluster, shared or [0]
            c.interface.grid = grid
            if op.regions:
                inside = (x for inner in ir.body_of(op).ops for x in ir.free_values(inner))
                self.bring(c, (x for x in inside if not op.is_ancestor(x.owner)))
                bodies.run_launch(c, op)
            else:
                self.bring(c, arguments := launches.arguments_of(op))
                bodies.run(c, kernel, [c.values[x] for x in arguments])

        self.dispatch(op, self._local_size(op, kernel, block), grid, body)

    def _local_size(self, op: Operation, kernel: Operation, block: list[Size]) -> Sequence[Size]:
        declared = launches.declared_size(kernel)
        if all(isinstance(size, int) for size in block):
            return launches.launched_size(op, block)
        for axis, size, stated in zip("xyz", block, declared or [0] * 3, strict=True):
            said = f"its workgroups have {{0:,}} invocations along {axis}"
            if declared:
                self._demand(
                    op, "cmpi.eq", [size, stated], said + ", and its kernel declares {1:,}"
                )
            self._demand(op, "cmpi.sgt", [size, 0], said)
        said = "its workgroups have {0:,} invocations; the limit is {1:,}"
        self._demand(op, "cmpi.sle", [product(block), MOST_INVOCATIONS], said)
        return declared or block

    def _check_cluster(self, op: Operation, grid: list[Size], cluster: list[Size]) -> None:
        for axis, groups, size in zip("xyz", grid, cluster, strict=True):
            if size != 1:
                self._demand(
                    op, "cmpi.sgt", [size, 0], f"a cluster has {{0:,}} blocks along {axis}"
                )
                said = f"along {axis}, its grid is no whole number of clusters"
                self._demand(op, "cmpi.eq", [apply("arith.remsi", groups, size), 0], said)

    def _add_lowered(self, op: Operation, code: bytes, grid: list[Size], block: list[Size]) -> None:
        """Argument i is set 0 binding i, as MLIR's conversion has it."""
        module, given = reflect(Analysis(parse(code))), launches.arguments_of(op)
        [entry], size = module.entry_points, self.options.subgroup_size
        if size not in (None, self.target.subgroup_size):
            reason = f"the device has no subgroups of {size}, and SPIR-V cannot be emulated"
            raise MissingFeatureError(f"{ir.where(op)}: {reason}")
        if entry.push_constants or any(
            each.set or each.binding >= len(given) or each.array_size != 1 or not each.block
            for each in entry.bindings
        ):
            raise ir.refusal(op, "its SPIR-V needs more than a buffer in set 0 for each argument")
        for axis, wanted, own in zip("xyz", block, entry.local_size, strict=True):
            said = (
                f"its workgroups have {{0:,}} invocations along {axis}, and its SPIR-V has {{1:,}}"
            )
            self._demand(op, "cmpi.eq", [wanted, own], said)
        buffers = [self._whole_buffer(op, given[each.binding]) for each in entry.bindings]
        self._add(code, Dispatch(len(self.kernels), buffers, grid, lines=[ir.line_of(op)]))

    def _whole_buffer(self, op: Operation, value: SSAValue) -> int:
        casts = "memref.cast", "memref.reinterpret_cast"
        while isinstance(value, OpResult) and ir.name_of(value.op) in casts:
            value = value.op.operands[0]
        root = self.roots.get(value)
        if root is None or root.buffer is None:
            raise ir.refusal(op, "outside @main, a kernel that is SPIR-V takes only whole memrefs")
        return root.buffer

    def add_parallel_loop(self, op: Operation) -> None:
        def loops(c: Converter) -> list[tuple[Vector, Vector, Vector]]:
            """The first index, the number of steps and the step of each dimension."""
            self.bring(c, op.operands)
            bounds = zip(*ir.segments(op, [c.values[x] for x in op.operands])[:3], strict=True)
            return [
                (lower, (compute("arith.maxsi", upper - lower, 0) + step - 1) // step, step)
                for lower, upper, step in bounds
            ]

        def body(c: Converter) -> None:
            self.bring(c, ir.free_values(op))
            lowers, counts, steps = zip(*loops(c), strict=True)

            def at(point: list[Vector]) -> None:
                places = zip(lowers, point, steps, strict=True)
                counters = [lower + number * step for lower, number, step in places]
                uppers = ir.segments(op, [c.values[x] for x in op.operands])[1]
                bounds = zip(lowers, uppers, steps, strict=True)
                c.run(ir.body_of(op), [*map(c.indices.counter, counters, bounds)])

            tiling.each_point(c, tiling.invocation_number(c), counts, at)

        grid = self.grid_for(op, [count for _, count, _ in loops(self.host)], WORKGROUP)
        self.dispatch(op, [WORKGROUP, 1, 1], grid, body)
