"""Functions that the entry point does not need. One may call it, and its type will change."""

from xdsl.dialects import builtin

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.passes.manager import CompilationUnit


def remove(unit: CompilationUnit) -> None:
    """Remove them, and make the entry point's callees private, so that they go once inlined."""
    entry = unit.entry_point()
    needed = {op for root in (entry, *ir.find(unit.module, "gpu.func")) for op in ir.reached(root)}
    for op in ir.find(unit.module, "func.func"):
        if op not in needed and op.parent_op() is unit.module:
            ir.detach(op)
        if op is not entry:
            op.properties["sym_visibility"] = builtin.StringAttr("private")
