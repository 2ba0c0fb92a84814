"""Signed and unsigned integer types, which exporters leave around ops that take neither."""

import re

from xdsl.ir import Operation
from xdsl.rewriter import Rewriter

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.analysis import signature
from vkrun.compilers.mlir.passes.manager import CompilationUnit

# Strings, symbols and cooperative matrices, whose signs mean something, are passed over.
_SIGN = re.compile(
    r'("(?:\\.|[^"\\])*"|@[\w$.]+|(?:dense_resource|mma_matrix)<[^>]*>)'
    r"|(?:(?<![\w.$])|(?<=[\d?\]]x))[su](?=i\d+\b)"
)


def erase(unit: CompilationUnit) -> None:
    """Give every integer a signless type, and note on each function which ones had no sign."""
    for function in ir.find(unit.module, "func.func", "gpu.func"):
        signature.note_unsigned(function)
    if any(map(_has_sign, unit.module.walk())):
        text = _SIGN.sub(r"\1", ir.to_text(unit.module))
        unit.module = ir.parse(text, unit.source.shown)
    for op in ir.find(unit.module, "builtin.unrealized_conversion_cast"):
        if op.operand_types == op.result_types:
            Rewriter.replace_op(op, [], op.operands)


def _has_sign(op: Operation) -> bool:
    arguments = (x for region in op.regions for block in region.blocks for x in block.args)
    return any(ir.element_of(x.type).startswith(("si", "ui")) for x in (*op.results, *arguments))
