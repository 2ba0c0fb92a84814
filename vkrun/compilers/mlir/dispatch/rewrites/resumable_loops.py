"""Cutting the long loops of attention, scans and scatters into several dispatches.

It is for a driver that stops loops early. A loop on the host launches the kernel for one stretch of
the steps after another, and the values that the loop carries wait in memory in between.
"""

from collections.abc import Sequence
from typing import Any

from xdsl.ir import Block, Operation, SSAValue

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.dispatch.rewrites import mapped_loops
from vkrun.compilers.mlir.dispatch.rewrites.parallel_reductions import allocate
from vkrun.compilers.mlir.ir.writer import GENERATED, listed

_SLACK = 3  # The driver counts a little more than a loop's own steps.


def split(op: Operation, budget: int) -> None:
    """Split one of vkrun's own loops, or a parallel loop around one, if it may pass the budget."""
    is_parallel = ir.name_of(op) == "scf.parallel"
    loops = [x for x in (ir.children_of(op) if is_parallel else [op]) if ir.get(x, GENERATED)]
    if len(loops) != 1 or op.results or ir.find(op, "memref.alloc", "memref.alloca"):
        return
    [loop] = loops
    nested = ir.find(loop, "scf.for")
    bounds = [each.operands[:3] for each in nested]
    if any(op.is_ancestor(x.owner) for each in bounds for x in each):
        return
    steps = 1
    for known in ([*map(ir.constant_of, each)] for each in bounds):
        steps *= budget if None in known else len(range(*known)) + _SLACK
    if steps < budget or any(map(ir.is_memref, loop.results)):
        return
    parallel = op if is_parallel else _in_one_invocation(op)
    cost = ir.index_before(parallel, 1)
    for lower, upper, step in bounds[1:]:
        trips = ir.arith_before(
            parallel, "ceildivsi", ir.arith_before(parallel, "subi", upper, lower), step
        )
        cost = ir.arith_before(
            parallel, "muli", cost, ir.arith_before(parallel, "addi", trips, _SLACK)
        )
    trips = ir.arith_before(parallel, "divsi", ir.index_before(parallel, budget), cost)
    length = ir.arith_before(
        parallel, "muli", ir.arith_before(parallel, "maxsi", trips, 1), loop.operands[2]
    )
    _run_in_stretches(parallel, loop, length)


def _run_in_stretches(parallel: Operation, loop: Operation, length: SSAValue) -> None:
    lower, upper, step, *initial = loop.operands
    counts, point = mapped_loops.counts_of(parallel), ir.body_of(parallel).args
    states = [allocate(parallel, value, counts) for value in initial]
    # An empty loop still takes one launch, for the code behind it.
    last = ir.arith_before(parallel, "maxsi", upper, ir.arith_before(parallel, "addi", lower, 1))
    first = _wrap(parallel, "scf.for", [lower, last, length], "scf.yield")
    end = ir.arith_before(
        parallel, "minsi", ir.arith_before(parallel, "addi", first, length), upper
    )
    is_first = ir.value_before(loop, "arith.cmpi", [first, lower], "i1", {"predicate": "0"})
    resumed = []
    for value, state, result in zip(initial, states, loop.results, strict=True):
        kept = ir.value_before(loop, "memref.load", [state, *point], value.type)
        resumed.append(ir.value_before(loop, "arith.select", [is_first, value, kept], value.type))
        ir.insert_before(loop.next_op, ir.create("memref.store", [result, state, *point]))
    loop.operands = [first, end, step, *resumed]
    del loop.attributes[GENERATED]


def _in_one_invocation(loop: Operation) -> Operation:
    zero, one = ir.index_before(loop, 0), ir.index_before(loop, 1)
    _wrap(loop, "scf.parallel", [zero, one, one], "scf.reduce")
    parallel: Any = loop.parent_op()
    sizes = f"array<i32: {listed([1, 1, 1, 0])}>"
    parallel.properties["operandSegmentSizes"] = ir.attribute(sizes)
    return parallel  # type: ignore[no-any-return]


def _wrap(op: Operation, name: str, bounds: Sequence[SSAValue], terminator: str) -> SSAValue:
    """Put a new loop around an op, and return its counter."""
    body = Block([end := ir.create(terminator, location=op.location)], arg_types=[bounds[0].type])
    ir.insert_before(op, ir.create(name, bounds, blocks=[body]))
    ir.detach(op)
    body.insert_op_before(op, end)
    return body.args[0]
