"""Results that bufferisation has left elsewhere than in their argument, such as a repeated one."""

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.passes.manager import CompilationUnit


def insert(unit: CompilationUnit) -> None:
    """Copy each such result into its argument, at the end of the entry point."""
    function = unit.entry_point()
    arguments, end = ir.body_of(function).args, ir.terminator_of(function)
    for value, result in zip(end.operands, unit.signature.tensor_results(), strict=False):
        if value is not (target := arguments[result.argument]):
            ir.insert_before(end, ir.create("memref.copy", [value, target]))
