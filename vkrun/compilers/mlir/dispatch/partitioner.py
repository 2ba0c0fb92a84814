"""Splitting a bufferised function into regions for the device and steps for the host."""

import math
from collections.abc import Iterable, Sequence

from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import Rewriter

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.dispatch import (
    constant_regions,
    constants,
    data_sizes,
    host_values,
    size_checks,
    user_launches,
)
from vkrun.compilers.mlir.dispatch.builder import GraphBuilder
from vkrun.compilers.mlir.dispatch.fingerprint import fingerprint_of_loop
from vkrun.compilers.mlir.dispatch.graph import (
    DispatchGraph,
    HostIf,
    HostLoop,
    RegionDispatch,
    Step,
)
from vkrun.compilers.mlir.dispatch.linalg import nests
from vkrun.compilers.mlir.dispatch.linalg.fusion import Group
from vkrun.compilers.mlir.dispatch.linalg.groups import Grouper
from vkrun.compilers.mlir.dispatch.linalg.schedule import WORKGROUP
from vkrun.compilers.mlir.dispatch.regions import ParallelRegion, SerialRegion
from vkrun.compilers.mlir.dispatch.rewrites import (
    attention_chains,
    buffer_limit,
    fused_pads,
    mapped_loops,
    parallel_reductions,
    quantized_weights,
    resumable_loops,
    row_blocks,
)
from vkrun.compilers.mlir.dispatch.rewrites.attention_chains import Attention
from vkrun.compilers.mlir.dispatch.roots import BufferRoot, Root, Roots, ScalarRoot
from vkrun.compilers.mlir.dispatch.user_launches import KernelNames
from vkrun.compilers.mlir.ir import assertions, launches
from vkrun.compilers.mlir.target import CompileTarget
from vkrun.compilers.options import Options
from vkrun.executable import sizes
from vkrun.executable.function import Argument
from vkrun.executable.steps import Read

_LARGEST_PRIVATE = 1024  # An allocation of more elements in serial code becomes a temporary.
_LONGEST_RECOMPUTED = 12  # A size that takes a longer chain of ops is passed to kernels.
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


def partition(
    function: Operation,
    arguments: Sequence[Argument],
    target: CompileTarget,
    options: Options,
    precompiled: KernelNames = (),
) -> DispatchGraph:
    """Return the graph of a `func.func` or a `gpu.func`. It may rewrite the function's ops."""
    values = ir.body_of(function).args[: len(arguments)]
    roots: Roots = {x: _root_of(x, x.index, arguments[x.index]) for x in values}
    empty = DispatchGraph(name=ir.get(function, "sym_name"), arguments=values, roots=roots)
    graph = GraphBuilder(empty, target, options)
    if ir.name_of(function) == "func.func":
        constants.hoist_mutable(function)
        # Reading a size takes a trial run, which could not tell how memrefs overlap.
        may_read = all(each.is_tensor or not each.shape for each in arguments)
        _Partitioner(graph, precompiled, may_read).add_block(ir.body_of(function))
    else:
        user_launches.add_kernel(graph, function, len(arguments))
    return constant_regions.fold(graph.finish())


def add_ops(graph: GraphBuilder, ops: Iterable[Operation]) -> None:
    """Add the buffers, checks and regions of some ops. A strategy passes those that it has made."""
    _Partitioner(graph, ()).add_ops(ops)


def _root_of(value: SSAValue, number: int, argument: Argument) -> Root:
    if argument.shape is None:
        return ScalarRoot(argument.name, sizes.argument(number))
    axes = [axis for axis, size in enumerate(ir.shape_of(value.type)) if size == ir.DYNAMIC]
    dynamic_sizes = [sizes.dimension(number, axis) for axis in axes]
    return BufferRoot(argument.name, number, dynamic_sizes, may_alias=not argument.is_tensor)


class _Partitioner:
    """Walks over ops. It holds linalg ops and serial code back, until their regions are whole."""

    def __init__(
        self, graph: GraphBuilder, precompiled: KernelNames, may_read: bool = False
    ) -> None:
        self._graph, self._host, self._precompiled = graph, graph.host, precompiled
        self._grouper = Grouper(self._may_fuse, graph.target.max_buffers)
        self._serial: list[Operation] = []
        self._may_read, self._has_read = may_read, False  # Of sizes that depend on data.
        self._depths: dict[SSAValue, int] = {}  # The longest chain of pure ops behind each value.
        self._attentions: dict[Operation, Attention] = {}  # By each of their ops.

    def add_block(self, block: Block) -> None:
        self._rewrite(block)
        self.add_ops([*block.ops][:-1])

    def add_ops(self, ops: Iterable[Operation]) -> None:
        for op in ops:
            self._read_back(self._needs_of(op), op)
            self._add_op(op)
            if op.next_op:  # A result must have its room before anything is built there.
                self._read_back(filter(_is_returned_size, op.results), op.next_op)
        self._flush()

    def _needs_of(self, op: Operation) -> Sequence[SSAValue]:
        """Return the integers that the host should know before it comes to an op.

        A function that waits for the device anyway also has the host check and follow all it can.
        """
        is_loop = ir.name_of(op) == "scf.for" and not op.results and ir.find(op, *_PARALLEL)
        if self._has_read and (is_loop or ir.name_of(op) == "cf.assert"):
            return op.operands
        return data_sizes.sizes_of(op)

    def _read_back(self, values: Iterable[SSAValue], place: Operation) -> None:
        """Have the host read those of these integers that only the device can compute."""
        if not self._may_read:
            return
        unknown = [each for each in dict.fromkeys(values) if not self._host.knows(each)]
        if not (pairs := [data_sizes.insert_read(each, place) for each in unknown]):
            return
        self._add_groups(self._grouper.finish())
        self._serial += (stored for stored, _ in pairs)
        self._flush_serial()
        roots, self._has_read = self._graph.roots, True
        for stored, read in pairs:
            variable, buffer = sizes.variable(f"read{len(roots)}"), roots[stored.results[0]]
            assert isinstance(buffer, BufferRoot)
            roots[read] = ScalarRoot(variable.name, variable)
            self._graph.add(Read(variable, buffer.number))

    def _rewrite(self, block: Block) -> None:
        """Turn the ops of a block into ops that each fit one dispatch."""
        target = self._graph.target
        roots = self._graph.roots.items()
        may_alias = {x for x, root in roots if isinstance(root, BufferRoot) and root.may_alias}
        quantized_weights.fuse(block, self._host, target.is_cpu, may_alias)
        if not may_alias:
            fused = {op for each in attention_chains.find(block, target) for op in each.ops}
            row_blocks.split(block, target, fused)
        fused_pads.fuse(block, target.is_cpu, may_alias)
        if target.loop_budget:
            for op in [*block.ops]:
                resumable_loops.split(op, target.loop_budget)
        for op in [*block.ops]:
            if ir.name_of(op) == "scf.parallel" and self._host.knows(*_bounds_of(op)):
                if mapped_loops.is_mapped(op):
                    mapped_loops.to_launch(op)
                elif op.results and parallel_reductions.can_split(op):
                    parallel_reductions.split(op)
            elif ir.name_of(op) == "linalg.generic":
                buffer_limit.fit(op, target.max_buffers)
        for each in () if may_alias else attention_chains.find(block, target):
            self._attentions |= dict.fromkeys(each.ops, each)

    def _add_op(self, op: Operation) -> None:
        name = ir.name_of(op)
        if name in _NEEDLESS:
            return
        if name in _ALLOCATIONS or name == "memref.expand_shape":
            self._pass_costly_sizes(op)
        if name == "memref.get_global":
            graph = self._graph
            add = graph.add_mutable_global if constants.is_mutable(op) else graph.add_global
            add(op, constants.contents_of(op))
        elif name in _ALLOCATIONS:
            self._graph.add_temporary(op, op.results[0])
        elif name == "cf.assert" and self._host.knows(op.operands[0]):
            size_checks.check_assertion(self._graph, op)
        elif name == "memref.subview":
            size_checks.check_slice(self._graph, op)
        elif name in nests.NAMES:
            self._flush_serial()
            size_checks.check_nest(self._graph, nest := nests.nest_of(op))
            if (attention := self._attentions.get(op)) is None:
                self._add_groups(self._grouper.add(nest))
            elif op is attention.ops[-1]:
                self._flush()
                self._graph.add(self._graph.linalg_region(*attention))
        elif ir.find(op, *_PARALLEL) and not self._is_for_one_invocation(op):
            self._flush()
            self._add_parallel(op)
        elif _is_pure(op):
            depth = 1 + max((self._depths.get(x, 0) for x in op.operands), default=0)
            self._depths |= dict.fromkeys(op.results, depth)
        else:
            self._add_groups(self._grouper.finish())
            self._serial.append(op)

    def _pass_costly_sizes(self, op: Operation) -> None:
        """Make a root of each size of a new memref that ends a long chain of ops.

        In a model with dynamic shapes, each layer's sizes follow from those of the layer before.
        Kernels that computed them again would grow from layer to layer.
        """
        for value in op.operands:
            is_costly = self._depths.get(value, 0) > _LONGEST_RECOMPUTED
            if is_costly and (size := self._host.find(value)) is not None:
                self._graph.roots.setdefault(value, ScalarRoot("size", size))

    def _may_fuse(self, group: Group) -> bool:
        return self._graph.options.fuses_arguments or not self._graph.no_alias_pairs(group)

    def _add_groups(self, groups: Iterable[Group]) -> None:
        self._graph.add(*map(self._graph.linalg_region, groups))

    def _flush(self) -> None:
        self._flush_serial()
        self._add_groups(self._grouper.finish())

    def _flush_serial(self) -> None:
        """Add the region of the serial code so far, with a buffer for each result used later."""
        ops, self._serial = self._serial, []
        if not ops:
            return
        for op in ops:
            self._hoist_from(op)
        inside = {inner for op in ops for inner in op.walk()}
        results = (value for op in ops for value in op.results)
        spilled = [x for x in results if any(use.operation not in inside for use in x.uses)]
        for value in spilled:
            if ir.is_memref(value):
                raise ir.refusal(value.op, "a memref cannot be chosen or carried at run time")
            is_loaded = ir.name_of(value.op) in ("memref.load", "vector.load")  # So it has 32 bits.
            is_wide = ir.element_of(value.type) == "index" and not is_loaded
            self._graph.add_temporary(value.op, value, is_wide)
        self._graph.add(RegionDispatch(SerialRegion(ops, spilled), (1, 1, 1), (1, 1, 1)))

    def _hoist_from(self, serial: Operation) -> None:
        """Leave to the host what one invocation cannot do: large allocations, and size checks."""
        for op in ir.find(serial, "memref.alloc", "cf.assert"):
            if not self._host.knows(*op.operands):
                continue
            if ir.name_of(op) == "cf.assert":
                if ir.get(op, "msg") == assertions.RESIZED:
                    size_checks.check_assertion(self._graph, op)
                    Rewriter.erase_op(op)
            elif op.operands or math.prod(ir.shape_of(op.results[0].type)) > _LARGEST_PRIVATE:
                ir.detach(op)
                ir.insert_before(serial, op)
                self._graph.add_temporary(op, op.results[0])

    def _is_for_one_invocation(self, op: Operation) -> bool:
        """Return whether it is control flow that the host cannot follow, and needs no grid."""
        name = ir.name_of(op)
        if (name == "scf.parallel" and not op.results) or ir.find(op, *launches.NAMES):
            return False
        is_for_host = name in ("scf.for", "scf.if") and not op.results
        return not (is_for_host and self._host.knows(*op.operands))

    def _add_parallel(self, op: Operation) -> None:
        """Add an op that needs a grid, or control flow around such ops."""
        name = ir.name_of(op)
        if name in launches.NAMES:
            user_launches.add_launch(self._graph, op, self._precompiled)
        elif op.results:
            raise ir.refusal(op, "it cannot both launch kernels and have results")
        elif name == "scf.parallel":
            self._add_parallel_loop(op)
        elif name == "scf.for":
            self._add_host_loop(op)
        elif name == "scf.if":
            condition = self._host.size(op, op.operands[0])
            self._graph.add(HostIf(condition, *(self._steps_of(x.blocks) for x in op.regions)))
        else:
            raise ir.refusal(op, "only scf.for and scf.if can go around a launch or a linalg op")

    def _add_parallel_loop(self, op: Operation) -> None:
        bounds = ir.segments(op, [self._host.size(op, each) for each in op.operands])[:3]
        counts = [
            sizes.apply("arith.ceildivsi", sizes.apply("arith.maxsi", upper - lower, 0), step)
            for lower, upper, step in zip(*bounds, strict=True)
        ]
        region = ParallelRegion(op, fingerprint_of_loop(op, self._graph.roots))
        self._graph.add_flat_dispatch(region, counts, WORKGROUP, WORKGROUP)

    def _add_host_loop(self, op: Operation) -> None:
        [counter], roots = ir.body_of(op).args, self._graph.roots
        bits, is_signed = host_values.bits_of(counter), not ir.get(op, "unsignedCmp")
        start, stop, stride = (
            host_values.extended(self._host.size(op, each), bits, is_signed) for each in op.operands
        )
        variable = sizes.variable(f"loop{len(roots)}")
        roots[counter] = ScalarRoot(variable.name, host_values.truncated(variable, bits))
        outside, self._may_read = self._may_read, False
        self._graph.add(HostLoop(variable, start, stop, stride, self._steps_of([ir.body_of(op)])))
        self._may_read = outside

    def _steps_of(self, blocks: Iterable[Block]) -> list[Step]:
        with self._graph.collecting() as steps:
            for block in blocks:
                self.add_block(block)
        return steps


def _is_returned_size(value: SSAValue) -> bool:
    users = (ir.name_of(use.operation) for use in value.uses)
    return not ir.is_memref(value) and "func.return" in users


def _bounds_of(loop: Operation) -> Sequence[SSAValue]:
    """Return the starts, the ends and the steps of an `scf.parallel`."""
    return loop.operands[: 3 * len(ir.body_of(loop).args)]


def _is_pure(op: Operation) -> bool:
    """Return whether a kernel can compute the op for itself at any later time."""

    def reads_no_memory(inner: Operation) -> bool:
        name = ir.name_of(inner)
        if name in ("memref.dim", "arith.select") or any(map(ir.is_memref, inner.results)):
            return not inner.regions and name != "func.call" and name not in _ALLOCATIONS
        return not any(map(ir.is_memref, inner.operands)) and name not in _EFFECTS

    return bool(op.results) and all(map(reads_no_memory, op.walk()))
