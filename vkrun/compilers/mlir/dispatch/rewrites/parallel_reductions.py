"""An `scf.parallel` with reductions, as one that stores its terms and linalg ops that sum them."""

from typing import Any

from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.dispatch.rewrites import mapped_loops
from vkrun.compilers.mlir.ir.writer import listed


def can_split(loop: Operation) -> bool:
    """Return whether a temporary can hold each result. It would keep only 32 bits of an index."""
    return all(str(each) == ir.element_of(each) != "index" for each in loop.result_types)


def split(loop: Operation) -> None:
    end: Any = ir.body_of(loop).last_op
    lowers, uppers, steps, initial = ir.segments(loop, loop.operands)
    counts, after = mapped_loops.counts_of(loop), loop.next_op
    assert after is not None
    point = [
        ir.arith_before(end, "divsi", ir.arith_before(end, "subi", *pair), step)
        for *pair, step in zip(ir.body_of(loop).args, lowers, steps, strict=True)
    ]
    totals = {}
    for number, (term, start) in enumerate(zip(end.operands, initial, strict=True)):
        terms, total = (ir.allocate_before(loop, term.type, x) for x in (counts, ()))
        ir.insert_before(end, ir.create("memref.store", [term, terms, *point]))
        ir.insert_before(after, ir.create("memref.store", [start, total]))
        ir.insert_before(after, _sum(terms, total, ir.body_of(end, number)))
        totals[number] = ir.value_before(after, "memref.load", [total], term.type)
    Rewriter.replace_op(end, ir.create("scf.reduce"))
    loop.operands = [*lowers, *uppers, *steps]
    loop.properties["operandSegmentSizes"] = ir.array("i32", [*[len(steps)] * 3, 0])
    ir.drop_results(loop, totals)


def _sum(terms: SSAValue, total: SSAValue, combiner: Block) -> Operation:
    body, returning = Block(arg_types=combiner.arg_types), combiner.last_op
    assert returning is not None
    Rewriter.inline_block(combiner, InsertPoint.at_end(body), body.args[::-1])
    Rewriter.replace_op(returning, ir.create("linalg.yield", returning.operands))
    loops = [f"d{axis}" for axis in range(len(ir.shape_of(terms.type)))]
    maps = [f"affine_map<({listed(loops)}) -> ({each})>" for each in (listed(loops), "")]
    attributes = {
        "indexing_maps": f"[{listed(maps)}]",
        "iterator_types": f"[{listed(['#linalg.iterator_type<reduction>'] * len(loops))}]",
        "operandSegmentSizes": "array<i32: 1, 1>",
    }
    return ir.create("linalg.generic", [terms, total], (), attributes, [body])
