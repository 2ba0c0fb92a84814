"""Constants that exporters write in f64 only to truncate them, or to compare an f32 with them."""

from typing import cast

import numpy as np
from xdsl.ir import Operation, OpResult
from xdsl.rewriter import Rewriter

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.passes.manager import CompilationUnit

# The predicates of `arith.cmpf` that give the same with a constant rounded down, or rounded up.
_ROUND_DOWN, _ROUND_UP = (2, 5, 9, 12), (3, 4, 10, 11)


def fold(unit: CompilationUnit) -> None:
    """Replace each `arith.truncf` of a constant. MLIR does that only where nothing is lost.

    Also compare an f32 as it is, where it is widened only to be compared with a constant.
    """
    for op in ir.find(unit.entry_point(), "arith.cmpf"):
        _narrow_comparison(op)
    for op in ir.find(unit.entry_point(), "arith.truncf"):
        value, element = ir.constant_of(op.operands[0]), str(op.results[0].type)
        is_plain = element in ("f16", "f32") and not ir.get(op, "roundingmode")
        if isinstance(value, float) and is_plain:
            attributes = {"value": ir.rounded_float(value, element)}
            Rewriter.replace_op(
                op, [], [ir.value_before(op, "arith.constant", (), element, attributes)]
            )


def _narrow_comparison(op: Operation) -> None:
    (wide, _), limit = op.operands, ir.constant_of(op.operands[1])
    is_widened = isinstance(wide, OpResult) and ir.name_of(wide.op) == "arith.extf"
    if not (is_widened and isinstance(limit, float)):
        return
    widening, predicate = cast(Operation, wide.owner), ir.get(op, "predicate")
    if ir.spelled(widening.operands[0].type) != "f32":
        return
    near = np.float32(limit)
    if float(near) != limit:
        if predicate not in _ROUND_DOWN + _ROUND_UP:
            return
        if (float(near) < limit) == (predicate in _ROUND_UP):
            near = np.nextafter(near, np.float32(np.inf if predicate in _ROUND_UP else -np.inf))
    if limit and abs(near) < np.finfo(np.float32).tiny:  # A device may flush such numbers.
        return
    old, attributes = [*op.operands], {"value": ir.rounded_float(float(near), "f32")}
    op.operands = [*widening.operands, ir.value_before(op, "arith.constant", (), "f32", attributes)]
    for unused in (each for each in old if not each.first_use):
        Rewriter.erase_op(cast(Operation, unused.owner))
