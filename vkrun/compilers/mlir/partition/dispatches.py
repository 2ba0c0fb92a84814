"""Splitting a function into kernels, and the steps with which the host launches them."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import Rewriter

from vkrun.base.errors import InputError, printable
from vkrun.compilers.mlir import ir, schedule
from vkrun.compilers.mlir.codegen import bodies, kernels, tiling, views
from vkrun.compilers.mlir.codegen.converter import Converter
from vkrun.compilers.mlir.codegen.vector import Vector, compute
from vkrun.compilers.mlir.frontend import launches, tensors
from vkrun.compilers.mlir.linalg import fusion, nests
from vkrun.compilers.mlir.partition import expressions
from vkrun.compilers.mlir.partition.captures import Captures, Root
from vkrun.compilers.mlir.target import CompileTarget
from vkrun.executable import Allocate, Dispatch, Expression, HostStep, Loop, Require, RequireInside

_LARGEST_PRIVATE = 1024  # An allocation of more elements in serial code becomes a temporary.
_MOST_POINTS = 127 << 24  # Invocations are numbered in 31 bits, and a grid may overhang a little.
_MOST_GROUPS = 65_535  # Every device allows this many along each axis of the grid.
_LAUNCHES = "gpu.launch", "gpu.launch_func"
_PARALLEL = *_LAUNCHES, "scf.parallel", *nests.NAMES
_ALLOCATIONS = {"memref.alloc", "memref.alloca", "gpu.alloc", "memref.get_global"}
# Launches run in order and temporaries outlive the call, which leaves these nothing to do.
_NEEDLESS = {
    "memref.dealloc",
    "gpu.dealloc",
    "gpu.wait",
    "gpu.host_register",
    "gpu.host_unregister",
}


def _is_pure(op: Operation) -> bool:
    """Whether a kernel can work the op out for itself at any later time."""

    def reads_no_memory(inner: Operation) -> bool:
        if ir.name_of(inner) in ("memref.dim", "arith.select") or any(
            map(ir.is_memref, inner.results)
        ):
            return not inner.regions and ir.name_of(inner) not in {"func.call", *_ALLOCATIONS}
        return not any(map(ir.is_memref, inner.operands)) and ir.name_of(inner) != "func.call"

    return bool(op.results) and all(map(reads_no_memory, op.walk()))


class Partitioner(Captures):
    """Walks over a function, and turns each stretch of it into a kernel or a host step."""

    def __init__(self, target: CompileTarget, function: Operation, names: Sequence[str]) -> None:
        super().__init__(target, function)
        self.name = ir.get(function, "sym_name")
        self.kernels: list[Converter] = []
        self.steps: list[HostStep] = []
        self.arguments = ir.body_of(function).args[: len(names)]
        self.fused_apart: set[tuple[int, int]] = set()
        self._dispatches: list[Dispatch] = []
        self._group: list[fusion.GroupMember] = []
        self._serial: list[Operation] = []
        for number, (name, value) in enumerate(zip(names, self.arguments, strict=True)):
            if ir.is_memref(value):
                axes = [axis for axis, n in enumerate(ir.shape_of(value.type)) if n == ir.DYNAMIC]
                self.roots[value] = Root(name, number, [f"{number}.{axis}" for axis in axes])
            else:
                self.roots[value] = Root(name, None, [str(number)])

    def add_kernel(self, function: Operation, local_size: Sequence[int]) -> None:
        """A `gpu.func` on its own, whose caller gives the grid."""

        def body(c: Converter) -> None:
            self.bring(c, self.arguments)
            bodies.run(c, function, [c.values[each] for each in self.arguments])

        self._dispatch(function, local_size, None, body)

    def add_block(self, block: Block) -> None:
        for op in list(block.ops)[:-1]:
            name = ir.name_of(op)
            if name in _NEEDLESS:
                continue
            if name in _ALLOCATIONS:
                self._allocate(op)
            elif name == "cf.assert":
                self._require(op)
            elif name == "memref.subview":
                with contextlib.suppress(InputError):  # Only the device knows a loaded offset.
                    self._check_slice(op)
            elif name in nests.NAMES:
                self._add_nest(nests.nest_of(op))
            elif ir.find(op, *_PARALLEL) and not self._is_for_one_invocation(op):
                self._flush()
                self._add_parallel(op)
            elif not _is_pure(op):
                self._flush_group()
                self._serial.append(op)
        self._flush()

    def _require(self, assertion: Operation) -> None:
        said = printable(ir.get(assertion, "msg")).replace("{", "{{").replace("}", "}}")
        sides = [self.on_host(assertion, assertion.operands[0]), 0]
        self.steps.append(Require("cmpi.ne", sides, f"line {ir.line_of(assertion)}: {said}"))

    def _is_for_one_invocation(self, op: Operation) -> bool:
        """Whether it is control flow that the host cannot follow, around ops that need no grid."""
        name = ir.name_of(op)
        if name == "scf.parallel" or ir.find(op, *_LAUNCHES):
            return False
        return (
            name not in ("scf.for", "scf.if")
            or bool(op.results)
            or not all(map(self.is_on_host, op.operands))
        )

    def finish(self, first_module: int = 0) -> list[Operation]:
        """The `gpu.module` of each kernel. A lone kernel binds every argument, used or not."""
        modules = []
        for number, (c, dispatch) in enumerate(zip(self.kernels, self._dispatches, strict=True)):
            used: list[Any] = [x.key for x in c.interface.buffers if x.used and x.key in self.roots]
            values = {*used, *(self.arguments if len(self.kernels) == 1 else ())}
            bound = {n: x for x in values if (n := self.roots[x].buffer) is not None}
            buffers = [self.buffer(c, bound[each]) for each in sorted(bound)]
            modules.append(c.interface.finish(c, f"kernel{first_module + number}", buffers))
            dispatch.buffers.extend(sorted(bound))
            dispatch.push.extend([each.type, each.source] for each in c.interface.push_constants)
        return modules

    def _dispatch(
        self,
        op: Operation,
        local_size: Sequence[int],
        grid: list[Expression] | None,
        body: Callable[[Converter], None],
    ) -> None:
        c = kernels.generate(self.target, op, self.name, local_size, body)
        limits = list(c.indices.limits.values())
        nodes = c.indices.nodes[: max((limit.node + 1 for limit in limits), default=0)]
        self._dispatches.append(Dispatch(len(self.kernels), [], [], grid, nodes, limits))
        self.steps.append(self._dispatches[-1])
        self.kernels.append(c)

    def _add_temporary(self, value: SSAValue, sizes: list[Expression], data: bytes | None) -> None:
        number, element = len(self.roots), ir.element_of(value.type)
        self.roots[value] = Root("temporary" if data is None else "constant", number, sizes)
        self.bring(self.host, [value])
        count: Expression | None = self.buffer(self.host, value).count
        if count is None:
            view = self.host.values[value]
            count = self.expression(self.host.op, view.sizes[0] * view.strides[0])
        self.steps.append(
            Allocate(number, ["arith.muli", count, ir.dtype_of(element).itemsize], data)
        )

    def _allocate(self, op: Operation) -> None:
        self.host.op, data = op, None
        self.host.carrier(ir.element_of(op.results[0].type))
        if ir.name_of(op) == "memref.get_global":
            definition = ir.lookup(op, ir.get(op, "name"))
            contents = ir.get(definition, "initial_value")
            if not (isinstance(contents, ir.Dense) and ir.get(definition, "constant")):
                raise ir.refusal(op, "the global must be a constant, written as dense<...>")
            dtype = ir.dtype_of(ir.element_of(op.results[0].type))
            data = np.asarray(contents.values(), dtype).tobytes()
        sizes = [self.on_host(op, size) for size in op.operands if str(size.type) == "index"]
        self._add_temporary(op.results[0], sizes, data)

    def _add_nest(self, nest: nests.Nest) -> None:
        self._flush_serial()
        self._check_shapes(nest)
        member = fusion.join(self._group, nest) if self._group else None
        apart = self._arguments_apart([*self._group, member]) if member else set()
        if member and (self.target.fuses or not apart):
            self.fused_apart |= apart
            self._group.append(member)
        else:
            self._flush_group()
            self._group = fusion.start(nest)

    def _arguments_apart(self, group: list[fusion.GroupMember]) -> set[tuple[int, int]]:
        """The pairs of arguments that must not overlap, if these nests are to share a kernel."""
        positions = {value: number for number, value in enumerate(self.arguments)}
        pairs = fusion.assumed_apart(group)
        return {(positions[a], positions[b]) for a, b in pairs if a in positions and b in positions}  # type: ignore[index]

    def _check_shapes(self, nest: nests.Nest) -> None:
        """Have each call check that the operands' sizes agree, and that every index is inside."""
        c, op = self.host, nest.op
        self.bring(c, (x.value for x in nest.accesses if ir.is_memref(x.value)))
        loops = range(len(nest.extents))
        extents = [tiling.extent_of(c, nest, loop) for loop in loops]
        for number, access in enumerate(nest.accesses):
            root = self.roots.get(access.value)
            name = f'"{root.name}"' if root else f"operand {number}"
            for axis, (loop, result) in enumerate(
                zip(access.loops, access.map.results, strict=True)
            ):
                size = self.expression(op, c.values[access.value].sizes[axis])
                subject = f"line {ir.line_of(op)}: dimension {axis} of {name}"
                if loop is None:
                    ends = [self.expression(op, extent) for extent in extents]
                    self.steps.append(
                        RequireInside(expressions.of_affine(result), ends, size, subject)
                    )
                elif size != (needed := self.expression(op, extents[loop])):
                    message = subject + " is {0:,}, but the other sizes make it {1:,}"
                    self.steps.append(Require("cmpi.eq", [size, needed], message))

    def _check_slice(self, op: Operation) -> None:
        c = self.host
        self.bring(c, op.operands)
        view, *slices = views.offsets_sizes_strides(c, op, [c.values[x] for x in op.operands])
        root = self.roots.get(op.operands[0])
        subject = f'"{root.name}"' if root else "its source"
        for axis, parts in enumerate(zip(view.sizes, *slices, strict=True)):
            extent, first, size, step = (self.expression(op, x) for x in parts)
            last = ["arith.addi", first, ["arith.muli", ["arith.subi", size, 1], step]]
            message = f"line {ir.line_of(op)}: a slice reaches index {{0:,}}, but dimension {axis}"
            message += f" of {subject} is {{1:,}}"
            ends: list[HostStep] = [
                Require("cmpi.ult", [x, extent], message) for x in (first, last)
            ]
            # The loop runs once, or not at all for an empty slice, which has no ends to check.
            self.steps.append(Loop("", [0, ["cmpi.sgt", size, 0], 1], ends))

    def _flush(self) -> None:
        self._flush_serial()
        self._flush_group()

    def _flush_group(self) -> None:
        group, self._group = self._group, []
        if not group:
            return
        chosen, op = schedule.choose(group), group[0].nest.op

        def body(c: Converter) -> None:
            self.bring(c, (value for each in group for value in ir.free_values(each.nest.op)))
            tiling.emit(c, group, chosen)

        counts = tiling.tile_counts(self.host, group, chosen)
        grid = self._grid(op, counts, chosen.tiles_per_workgroup)
        self._dispatch(op, [chosen.workgroup, 1, 1], grid, body)

    def _grid(self, op: Operation, counts: Sequence[Vector], per_group: int) -> list[Expression]:
        total: Expression = 1
        for count in counts:
            total = expressions.folded(["arith.muli", total, self.expression(op, count)])
        if not isinstance(total, int) or total > _MOST_POINTS:
            message = f"line {ir.line_of(op)}: it takes {{0:,}} invocations; the limit is {{1:,}}"
            self.steps.append(Require("cmpi.sle", [total, _MOST_POINTS], message))
        groups = ["arith.ceildivsi", total, per_group]
        sizes = ["arith.minsi", groups, _MOST_GROUPS], ["arith.ceildivsi", groups, _MOST_GROUPS]
        return [*map(expressions.folded, sizes), 1]

    def _flush_serial(self) -> None:
        """Host code that touches memory runs in one invocation, and stores its results."""
        ops, self._serial = self._serial, []
        if not ops:
            return
        for op in ops:
            self._hoist_from(op)
        inside = {inner for op in ops for inner in op.walk()}
        spilled = []
        for op in ops:
            for value in op.results:
                if any(use.operation not in inside for use in value.uses):
                    if ir.is_memref(value):
                        raise ir.refusal(op, "a memref cannot be chosen or carried at run time")
                    spilled.append(value)
                    self.host.op = op
                    self._add_temporary(value, [], None)

        def body(c: Converter) -> None:
            for op in ops:
                self.bring(c, ir.free_values(op))
                c.convert(op)
            for value in spilled:
                self.spill(c, value)

        self._dispatch(ops[0], [1, 1, 1], [1, 1, 1], body)

    def _hoist_from(self, serial: Operation) -> None:
        """Leave to the host what one invocation cannot do: large allocations, and size checks."""
        for op in ir.find(serial, "memref.alloc", "cf.assert"):
            if not all(map(self.is_on_host, op.operands)):
                continue
            if ir.name_of(op) == "cf.assert":
                if ir.get(op, "msg") == tensors.RESIZED:
                    self._require(op)
                    Rewriter.erase_op(op)
            elif op.operands or math.prod(ir.shape_of(op.results[0].type)) > _LARGEST_PRIVATE:
                ir.detach(op)
                ir.insert_before(serial, op)
                self._allocate(op)

    def _add_parallel(self, op: Operation) -> None:
        name = ir.name_of(op)
        if name.startswith("gpu.launch"):
            self._add_launch(op)
        elif name == "scf.parallel" and op.results:
            raise ir.refusal(op, "its reductions are not supported: use scf.for or linalg.reduce")
        elif op.results:
            raise ir.refusal(op, "it cannot both launch kernels and have results")
        elif name == "scf.parallel":
            self._add_parallel_loop(op)
        elif name == "scf.for":
            variable, body = f"loop{len(self.roots)}", ir.body_of(op)
            bits, is_signed = expressions.bits_of(body.args[0]), not ir.get(op, "unsignedCmp")
            self.roots[body.args[0]] = Root(variable, None, [expressions.wrapped(variable, bits)])
            bounds = [
                expressions.extended(self.on_host(op, x), bits, is_signed) for x in op.operands
            ]
            self._add_loop(variable, bounds, body)
        elif name == "scf.if":
            condition = self.on_host(op, op.operands[0])
            # Each arm is a loop that runs once or not at all.
            for region, once in zip(
                op.regions, ([0, condition, 1], [condition, 1, 1]), strict=True
            ):
                for block in region.blocks:
                    self._add_loop("", once, block)
        else:
            raise ir.refusal(op, "only scf.for and scf.if can go around a launch or a linalg op")

    def _add_loop(self, variable: str, bounds: list[Expression], body: Block) -> None:
        outer, self.steps = self.steps, []
        self.add_block(body)
        self.steps = [*outer, Loop(variable, bounds, self.steps)]

    def _add_launch(self, op: Operation) -> None:
        grid, block = ([self.on_host(op, x) for x in sizes] for sizes in launches.sizes_of(op))

        def body(c: Converter) -> None:
            if op.regions:
                self.bring(
                    c,
                    (
                        x
                        for inner in ir.body_of(op).ops
                        for x in ir.free_values(inner)
                        if not op.is_ancestor(x.owner)
                    ),
                )
                bodies.run_launch(c, op)
            else:
                arguments = launches.arguments_of(op)
                self.bring(c, arguments)
                bodies.run(c, ir.lookup(op, ir.get(op, "kernel")), [c.values[x] for x in arguments])

        self._dispatch(op, launches.launched_size(op, block), grid, body)

    def _add_parallel_loop(self, op: Operation) -> None:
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
                for each in zip(counters, lowers, uppers, strict=True):
                    c.indices.note_counter(*each)
                c.run(ir.body_of(op), counters)

            tiling.each_point(c, tiling.invocation_number(c), counts, at)

        grid = self._grid(op, [count for _, count, _ in loops(self.host)], schedule.WORKGROUP)
        self._dispatch(op, [schedule.WORKGROUP, 1, 1], grid, body)
