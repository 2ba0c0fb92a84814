"""Fused multiply-adds in matrix products and other contractions."""

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.passes.manager import CompilationUnit


def allow_fma(unit: CompilationUnit) -> None:
    """Flag the product and the sum of each contraction, before fusion adds ops to its body."""
    for op in ir.find(unit.module, "linalg.generic"):
        steps = [each for each in ir.children_of(op)[:-1] if ir.name_of(each) != "arith.extf"]
        is_product = [*map(ir.name_of, steps)] == ["arith.mulf", "arith.addf"]
        if is_product and "reduction" in ir.get(op, "iterator_types"):
            for each in steps:
                if ir.get(each, "fastmath", "none") == "none":
                    each.properties["fastmath"] = ir.attribute("#arith.fastmath<contract>")
