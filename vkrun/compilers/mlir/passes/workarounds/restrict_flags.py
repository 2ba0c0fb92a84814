"""The `restrict` flag of `bufferization.to_tensor`, without which MLIR refuses to bufferise it.

A user's own bufferisation that spares a function's boundary leaves such ops without the flag.
"""

from xdsl.dialects import builtin
from xdsl.ir import OpResult

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.passes.manager import CompilationUnit


def restore(unit: CompilationUnit) -> None:
    """Set the flag on each op that is the only one to make a tensor of a new allocation."""
    for op in ir.find(unit.module, "bufferization.to_tensor"):
        [memory] = op.operands
        is_fresh = isinstance(memory, OpResult) and ir.name_of(memory.op) == "memref.alloc"
        if is_fresh and [ir.name_of(x.operation) for x in memory.uses].count(ir.name_of(op)) == 1:
            op.properties["restrict"] = builtin.UnitAttr()
