"""Loops on tensors. Bufferisation refuses one whose next tensor is not in the last one's memory."""

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.analysis import destinations
from vkrun.compilers.mlir.ir import assertions
from vkrun.compilers.mlir.passes.bufferization import out_params
from vkrun.compilers.mlir.passes.manager import CompilationUnit


def yield_in_place(unit: CompilationUnit) -> None:
    """Make each `scf.for` put the tensors that it yields in the memory of those that it got."""
    for loop in ir.find(unit.module, "scf.for"):
        end = ir.terminator_of(loop)
        pairs = [*zip(end.operands, ir.body_of(loop).args[1:], strict=True)]
        for new, old in pairs:
            if ir.is_tensor(new) and destinations.origin_of(new) is not old:
                assertions.assert_same_shape(end, new, old, assertions.RESIZED)
        end.operands = [
            out_params.materialized(new, old, end) if ir.is_tensor(new) else new
            for new, old in pairs
        ]
