"""Loops that vkrun has written in sequence only because they update a tensor, made parallel."""

from xdsl.rewriter import Rewriter

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.ir.writer import PARALLEL
from vkrun.compilers.mlir.passes.manager import CompilationUnit


def restore(unit: CompilationUnit) -> None:
    """Turn each marked `scf.for` into an `scf.parallel`, if it now updates its memory in place."""
    for loop in ir.find(unit.module, "scf.for"):
        if not ir.get(loop, PARALLEL) or loop.results or ir.find(loop, "memref.copy"):
            continue
        Rewriter.replace_op(ir.terminator_of(loop), ir.create("scf.reduce", location=loop.location))
        counts = {"operandSegmentSizes": ir.array("i32", [1, 1, 1, 0])}
        body = loop.regions[0].detach_block(0)
        parallel = ir.create("scf.parallel", loop.operands, (), counts, [body], loop.location)
        Rewriter.replace_op(loop, parallel)
