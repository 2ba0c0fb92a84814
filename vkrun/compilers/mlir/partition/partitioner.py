"""Splitting a function into kernels and host steps."""

import contextlib
import math
from collections.abc import Iterable, Sequence

import numpy as np
from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import Rewriter

from vkrun.base.errors import InputError, printable
from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.codegen.converter import Converter
from vkrun.compilers.mlir.codegen.linalg import tiles
from vkrun.compilers.mlir.codegen.ops import slices, views
from vkrun.compilers.mlir.dispatch.linalg import nests
from vkrun.compilers.mlir.dispatch.rewrites import (
    buffer_limit,
    mapped_loops,
    parallel_reductions,
    resumable_loops,
)
from vkrun.compilers.mlir.ir import assertions, launches
from vkrun.compilers.mlir.partition import expressions
from vkrun.compilers.mlir.partition.captures import Root
from vkrun.compilers.mlir.partition.groups import GroupDispatcher
from vkrun.compilers.mlir.precompiled import Kernels
from vkrun.compilers.mlir.target import CompileTarget
from vkrun.compilers.options import Options
from vkrun.executable.function import Global, Part, Resource
from vkrun.executable.sizes import Size, apply, variable
from vkrun.executable.steps import Allocate, HostStep, If, Loop, Require, RequireInside

_LARGEST_PRIVATE = 1024  # An allocation of more elements in serial code becomes a temporary.
_PARALLEL = *launches.NAMES, "scf.parallel", *nests.NAMES
_ALLOCATIONS = {"memref.alloc", "memref.alloca", "gpu.alloc", "memref.get_global"}
_EFFECTS = "func.call", "cf.assert", "vector.print", "gpu.printf"
# Launches run in order and temporaries outlive the call, which leaves these nothing to do.
_NEEDLESS = {
    "memref.dealloc",
    "gpu.dealloc",
    "gpu.wait",
    "gpu.host_register",
    "gpu.host_unregister",
}


def _bounds_of(loop: Operation) -> Sequence[SSAValue]:
    return loop.operands[: 3 * len(ir.body_of(loop).args)]


def _is_pure(op: Operation) -> bool:
    """Whether a kernel can work the op out for itself at any later time."""

    def reads_no_memory(inner: Operation) -> bool:
        if ir.name_of(inner) in ("memref.dim", "arith.select") or any(
            map(ir.is_memref, inner.results)
        ):
            return not inner.regions and ir.name_of(inner) not in {"func.call", *_ALLOCATIONS}
        return not any(map(ir.is_memref, inner.operands)) and ir.name_of(inner) not in _EFFECTS

    return bool(op.results) and all(map(reads_no_memory, op.walk()))


class Partitioner(GroupDispatcher):
    """Walks over a function, and turns each stretch of it into a kernel or a host step."""

    def __init__(
        self,
        target: CompileTarget,
        options: Options,
        function: Operation,
        names: Sequence[str],
        lowered: Kernels,
    ) -> None:
        super().__init__(target, options, function, names, lowered)
        self._serial: list[Operation] = []

    def add_function(self) -> None:
        self._add_block(ir.body_of(self.function))

    def _add_block(self, block: Block) -> None:
        if budget := self.target.loop_budget:
            for op in list(block.ops):
                resumable_loops.split(op, budget)
        for op in list(block.ops):
            if ir.name_of(op) == "scf.parallel" and all(map(self.is_on_host, _bounds_of(op))):
                if mapped_loops.is_mapped(op):
                    mapped_loops.to_launch(op)
                elif op.results and parallel_reductions.can_split(op):
                    parallel_reductions.split(op)
            elif ir.name_of(op) == "linalg.generic":
                buffer_limit.fit(op, self.target.max_buffers)
        for op in list(block.ops)[:-1]:
            name = ir.name_of(op)
            if name in _NEEDLESS:
                continue
            if name in _ALLOCATIONS:
                self._allocate(op)
            elif name == "cf.assert" and self.is_on_host(op.operands[0]):
                self._require(op)
            elif name == "memref.subview":
                with contextlib.suppress(InputError):  # Only the device knows a loaded offset.
                    self._check_slice(op)
                    op.attributes[slices.CHECKED] = UnitAttr()
            elif name in nests.NAMES:
                self._add_nest(nests.nest_of(op))
            elif ir.find(op, *_PARALLEL) and not self._is_for_one_invocation(op):
                self._flush()
                self._add_parallel(op)
            elif not _is_pure(op):
                self.flush_groups()
                self._serial.append(op)
        self._flush()

    def _require(self, assertion: Operation) -> None:
        said = printable(ir.get(assertion, "msg")).replace("{", "{{").replace("}", "}}")
        holds = self.on_host(assertion, assertion.operands[0])
        self.steps.append(Require("cmpi.ne", holds, 0, f"line {ir.line_of(assertion)}: {said}"))

    def _is_for_one_invocation(self, op: Operation) -> bool:
        """Whether it is control flow that the host cannot follow, around ops that need no grid."""
        name = ir.name_of(op)
        if (name == "scf.parallel" and not op.results) or ir.find(op, *launches.NAMES):
            return False
        return (
            name not in ("scf.for", "scf.if")
            or bool(op.results)
            or not all(map(self.is_on_host, op.operands))
        )

    def _add_temporary(
        self, value: SSAValue, sizes: list[Size], data: bytes | Resource | None
    ) -> None:
        number, element = len(self.roots), ir.element_of(value.type)
        self.roots[value] = Root("temporary" if data is None else "constant", number, sizes)
        self.bring(self.host, [value])
        count: Size | None = self.buffer(self.host, value).count
        if count is None:
            view = self.host.values[value]
            count = self.expression(self.host.op, view.sizes[0] * view.strides[0])
        nbytes = count * ir.dtype_of(element).itemsize
        if data is None or not nbytes:
            self.steps.append(Allocate(number, nbytes))
        else:
            assert isinstance(nbytes, int)
            self.globals.append(Global([Part(number, nbytes)], data))

    def _allocate(self, op: Operation) -> None:
        self.host.op = op
        data: bytes | Resource | None = None
        self.host.carrier(ir.element_of(op.results[0].type))
        if ir.name_of(op) == "memref.get_global":
            definition = ir.lookup(op, ir.get(op, "name"))
            contents = ir.get(definition, "initial_value")
            if not (isinstance(contents, ir.Dense | ir.Blob) and ir.get(definition, "constant")):
                raise ir.refusal(op, "the global must be a constant with its elements given")
            element = ir.element_of(op.results[0].type)
            if isinstance(contents, ir.Dense):
                stored = np.asarray(contents.values()).astype(ir.dtype_of(element))
                if element == "index" and (stored != contents.values()).any():
                    raise ir.refusal(
                        op, "an index in memory has 32 bits, and one of these has more"
                    )
                data = stored.tobytes()
            elif element == "index":
                raise ir.refusal(
                    op, "a dense_resource cannot hold an index, which has 32 bits here"
                )
            else:
                data = Resource(contents.key)
        sizes = [self.on_host(op, size) for size in op.operands if str(size.type) == "index"]
        self._add_temporary(op.results[0], sizes, data)

    def _add_nest(self, nest: nests.Nest) -> None:
        self._flush_serial()
        self._check_shapes(nest)
        self.add_nest(nest)

    def _check_shapes(self, nest: nests.Nest) -> None:
        """Have each call check that the operands' sizes agree, and that every index is inside."""
        c, op = self.host, nest.op
        self.bring(c, (x.value for x in nest.accesses if ir.is_memref(x.value)))
        loops = range(len(nest.extents))
        extents = [tiles.extent_of(c, nest, loop) for loop in loops]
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
                    self.steps.append(Require("cmpi.eq", size, needed, message))

    def _check_slice(self, op: Operation) -> None:
        c = self.host
        self.bring(c, op.operands)
        view, *window = views.offsets_sizes_strides(c, op, [c.values[x] for x in op.operands])
        root = self.roots.get(op.operands[0])
        subject = f'"{root.name}"' if root else "its source"
        for axis, parts in enumerate(zip(view.sizes, *window, strict=True)):
            extent, first, size, step = (self.expression(op, x) for x in parts)
            last = first + (size - 1) * step
            message = f"line {ir.line_of(op)}: a slice reaches index {{0:,}}, but dimension {axis}"
            message += f" of {subject} is {{1:,}}"
            ends: list[HostStep] = [Require("cmpi.ult", x, extent, message) for x in (first, last)]
            self._demand(op, "cmpi.sge", [size, 0], "a slice has the size {0:,}")
            # An empty slice has no ends to check.
            self.steps.append(If(apply("cmpi.sgt", size, 0), ends))

    def _flush(self) -> None:
        self._flush_serial()
        self.flush_groups()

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

        self.dispatch(ops[0], [1, 1, 1], [1, 1, 1], body)

    def _hoist_from(self, serial: Operation) -> None:
        """Leave to the host what one invocation cannot do: large allocations, and size checks."""
        for op in ir.find(serial, "memref.alloc", "cf.assert"):
            if not all(map(self.is_on_host, op.operands)):
                continue
            if ir.name_of(op) == "cf.assert":
                if ir.get(op, "msg") == assertions.RESIZED:
                    self._require(op)
                    Rewriter.erase_op(op)
            elif op.operands or math.prod(ir.shape_of(op.results[0].type)) > _LARGEST_PRIVATE:
                ir.detach(op)
                ir.insert_before(serial, op)
                self._allocate(op)

    def _add_parallel(self, op: Operation) -> None:
        name = ir.name_of(op)
        if name.startswith("gpu.launch"):
            self.add_launch(op)
        elif op.results:
            raise ir.refusal(op, "it cannot both launch kernels and have results")
        elif name == "scf.parallel":
            self.add_parallel_loop(op)
        elif name == "scf.for":
            counter, body = variable(f"loop{len(self.roots)}"), ir.body_of(op)
            bits, is_signed = expressions.bits_of(body.args[0]), not ir.get(op, "unsignedCmp")
            self.roots[body.args[0]] = Root(
                counter.name, None, [expressions.wrapped(counter, bits)]
            )
            start, stop, stride = [
                expressions.extended(self.on_host(op, x), bits, is_signed) for x in op.operands
            ]
            steps = self._steps_of([body])
            self.steps.append(Loop(counter, start, stop, stride, steps))
        elif name == "scf.if":
            condition = self.on_host(op, op.operands[0])
            arms = [self._steps_of(region.blocks) for region in op.regions]
            self.steps.append(If(condition, *arms))
        else:
            raise ir.refusal(op, "only scf.for and scf.if can go around a launch or a linalg op")

    def _steps_of(self, blocks: Iterable[Block]) -> list[HostStep]:
        outer, self.steps = self.steps, []
        for block in blocks:
            self._add_block(block)
        inner, self.steps = self.steps, outer
        return inner
