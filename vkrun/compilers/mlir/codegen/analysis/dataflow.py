"""Where a kernel's values come from, across loops, branches and calls."""

import contextlib
import functools

from xdsl.ir import Operation, OpResult, SSAValue

from vkrun.base import integers
from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.analysis.forwarding import forwarded, passed
from vkrun.compilers.mlir.codegen.core.spec import KernelSpec
from vkrun.compilers.mlir.codegen.indices import operations
from vkrun.compilers.mlir.ir import launches

_LOOPS = "scf.for", "scf.while"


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
            for source, target in (*passed(op), *forwarded(op)) if name not in _LOOPS else ():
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
