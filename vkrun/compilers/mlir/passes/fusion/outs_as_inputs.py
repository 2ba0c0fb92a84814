"""Elementwise ops that read their `outs`.

MLIR's fusion would repeat the update of such an op for every step of a larger consumer.
"""

from xdsl.dialects import builtin

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.passes.manager import CompilationUnit


def add_inputs(unit: CompilationUnit) -> None:
    """Give each elementwise op the `outs` that it reads as inputs too, and read them there."""
    for op in ir.find(unit.module, "linalg.generic"):
        if not op.results or set(ir.get(op, "iterator_types")) - {"parallel"}:
            continue
        body, maps = ir.body_of(op), [*map(builtin.AffineMapAttr, ir.get(op, "indexing_maps"))]
        inputs, outputs = ir.segments(op, list(zip(op.operands, maps, body.args, strict=True)))
        for tensor, map_, element in outputs:
            if element.first_use:
                element.replace_all_uses_with(body.insert_arg(element.type, len(inputs)))
                inputs.append((tensor, map_, element))
        op.operands = [tensor for tensor, _, _ in inputs + outputs]
        op.properties["indexing_maps"] = builtin.ArrayAttr(map_ for _, map_, _ in inputs + outputs)
        op.properties["operandSegmentSizes"] = ir.array("i32", [len(inputs), len(outputs)])
