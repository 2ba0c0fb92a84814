"""Shuffles of vectors of rank 0. MLIR 22 crashes when it folds an extract from one."""

from xdsl.rewriter import Rewriter

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.passes.manager import CompilationUnit


def expand(unit: CompilationUnit) -> None:
    """Replace each such shuffle by a `vector.from_elements` of its operands' scalars."""
    for op in ir.find(unit.module, "vector.shuffle"):
        if not ir.shape_of(op.operands[0].type):
            type_, whole = op.results[0].type, {"static_position": "array<i64>"}
            element = ir.element_of(type_)
            scalars = [
                ir.value_before(op, "vector.extract", [x], element, whole) for x in op.operands
            ]
            chosen = [scalars[position] for position in ir.get(op, "mask")]
            Rewriter.replace_op(
                op, [], [ir.value_before(op, "vector.from_elements", chosen, type_)]
            )
