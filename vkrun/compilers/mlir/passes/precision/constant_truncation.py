"""Constants that exporters write in f64 and then truncate, so that a model seems to need f64."""

from xdsl.rewriter import Rewriter

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.passes.manager import CompilationUnit


def fold(unit: CompilationUnit) -> None:
    """Replace each `arith.truncf` of a constant. MLIR does that only where nothing is lost."""
    for op in ir.find(unit.entry_point(), "arith.truncf"):
        value, element = ir.constant_of(op.operands[0]), str(op.results[0].type)
        is_plain = element in ("f16", "f32") and not ir.get(op, "roundingmode")
        if isinstance(value, float) and is_plain:
            attributes = {"value": ir.rounded_float(value, element)}
            Rewriter.replace_op(
                op, [], [ir.value_before(op, "arith.constant", (), element, attributes)]
            )
