"""Where a kernel's values come from, across loops, branches and calls."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence

from xdsl.ir import Operation, OpResult, SSAValue

from vkrun.base import integers
from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.codegen.core.spec import KernelSpec
from vkrun.compilers.mlir.codegen.indices import operations
from vkrun.compilers.mlir.ir import launches

LOOPS = "scf.for", "scf.while"
_YIELD_RESULTS = "scf.if", "scf.index_switch", "scf.execute_region", "memref.alloca_scope"
_Edges = list[tuple[Sequence[SSAValue], Sequence[SSAValue]]]


def forwarded(op: Operation) -> Iterator[tuple[SSAValue, SSAValue]]:
    """Yield each value that a loop or a branch passes on unchanged, and the one that it becomes."""
    name, blocks = ir.name_of(op), [block for region in op.regions for block in region.blocks]
    yields = [block.last_op.operands if block.last_op else () for block in blocks]
    edges: _Edges = []
    if name == "scf.for":
        edges += itertools.product([op.operands[3:], yields[0]], [blocks[0].args[1:], op.results])
    elif name == "scf.while":
        edges += itertools.product([op.operands, yields[1]], [blocks[0].args])
        edges += itertools.product([yields[0][1:]], [blocks[1].args, op.results])
    elif name in _YIELD_RESULTS:
        edges += itertools.product(yields, [op.results])
    return _pairs(edges)


def _passed(op: Operation) -> Iterator[tuple[SSAValue, SSAValue]]:
    """Yield the same for the arguments and results of a call, a launch or a warp."""
    name, edges = ir.name_of(op), _Edges()
    if name == "func.call":
        for block in ir.lookup(op, ir.get(op, "callee")).regions[0].blocks[:1]:
            returned = block.last_op.operands if block.last_op else ()
            edges += (op.operands, block.args), (returned, op.results)
    elif name == "gpu.launch_func":
        edges.append((launches.arguments_of(op), ir.body_of(launches.kernel_of(op)).args))
    elif name == "gpu.launch":
        edges.append((launches.sizes_of(op).block, ir.body_of(op).args[9:]))
    elif name == "gpu.warp_execute_on_lane_0":
        edges.append((op.operands[1:], ir.body_of(op).args))
    return _pairs(edges)


def _pairs(edges: _Edges) -> Iterator[tuple[SSAValue, SSAValue]]:
    return (pair for sources, targets in edges for pair in zip(sources, targets, strict=False))


class DataFlow:
    """All the ops that a kernel may run, and the ways in which values reach them."""

    def __init__(self, spec: KernelSpec) -> None:
        self._spec = spec
        called = [launches.kernel_of(op) for op in spec.ops if ir.name_of(op) == "gpu.launch_func"]
        roots = *spec.ops, *called, *spec.captured
        self.ops = {op: ir.name_of(op) for root in roots for op in ir.reached(root)}
        self._constants: dict[SSAValue, int | None] = {}

    def find(self, *names: str) -> list[Operation]:
        return [op for op, name in self.ops.items() if name in names]

    @functools.cached_property
    def _sources(self) -> dict[SSAValue, list[SSAValue]]:
        sources: dict[SSAValue, list[SSAValue]] = {}
        for op, name in self.ops.items():
            # A loop cannot carry a memref, and what it carries is no constant.
            for source, target in (*_passed(op), *forwarded(op)) if name not in LOOPS else ():
                sources.setdefault(target, []).append(source)
        return sources

    def aliases(self, memref: SSAValue) -> list[SSAValue]:
        """Return a memref and all those that it may be a view of, back to their allocations."""
        found = [memref]
        for value in found:  # The list grows meanwhile.
            operands = value.op.operands if isinstance(value, OpResult) else ()
            sources = self._sources.get(value, operands)
            found += (x for x in sources if ir.is_memref(x) and x not in found)
        return found

    def constant(self, value: SSAValue) -> int | None:
        """Return what an integer folds to, or None. Of several callers, take the largest."""
        known, waiting = self._constants, [value]
        while waiting:  # A chain of ops may be too long for recursion.
            last = waiting[-1]
            operands = last.op.operands if isinstance(last, OpResult) else ()
            inputs = self._sources.get(last, operands)
            known.setdefault(last, None)  # This also ends the cycle of a recursive call.
            if missing := next((x for x in inputs if x not in known), None):
                waiting.append(missing)
                continue
            numbers = [number for x in inputs if (number := known[x]) is not None]
            if last in self._sources:
                known[last] = max(numbers, default=None)
            elif isinstance(last, OpResult) and len(numbers) == len(inputs):
                known[last] = self._fold(last, numbers)
            waiting.pop()
        return known[value]

    def _fold(self, value: OpResult, operands: list[int]) -> int | None:
        name, result = operations.short_name(value.op), ir.constant_of(value)
        if name == "block_dim":
            result = self._spec.local_size["xyz".index(ir.get(value.op, "dimension"))]
        elif name in (*operations.CASTS, "exts", "extu", "trunc"):
            [result] = operands
        elif f"arith.{name}i" in integers.OPERATIONS:
            with contextlib.suppress(ZeroDivisionError):
                result = integers.evaluate(f"arith.{name}i", operands, 64)
        return result if isinstance(result, int) else None
