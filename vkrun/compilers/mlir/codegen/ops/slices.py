"""Keeping a slice inside its source, where only the kernel knows where that slice lies."""

from collections.abc import Iterator, Sequence

from xdsl.ir import Operation

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.codegen.converter import Converter, Guard
from vkrun.compilers.mlir.codegen.core.vector import Vector
from vkrun.compilers.mlir.ir import assertions, memrefs


def guards_of(
    c: Converter,
    op: Operation,
    extents: Sequence[Vector],
    offsets: Sequence[Vector],
    sizes: Sequence[Vector],
    steps: Sequence[Vector],
) -> Iterator[Guard]:
    """Yield a guard for each dimension in which a `memref.subview` is not proven to be inside."""
    if ir.get(op, memrefs.CHECKED):
        return
    compute, is_ordered = c.indices.compute, c.indices.prover.is_ordered
    for axis, parts in enumerate(zip(extents, offsets, sizes, steps, strict=True)):
        extent, first, size, step = parts
        reach = compute("arith.muli", compute("arith.subi", size, 1), step)
        last = compute("arith.addi", first, reach)
        if all(is_ordered(0, x) for x in (first, size, step)) and is_ordered(last, extent, gap=1):
            continue
        inside = compute("cmpi.ult", first, extent) & compute("cmpi.ult", last, extent)
        is_valid = compute("cmpi.eq", size, 0) | (compute("cmpi.sgt", size, 0) & inside)
        yield Guard(is_valid, op, assertions.slice_message(axis))
