"""Cutting the long loops of attention, scans and scatters into several dispatches.

It is for a driver that stops loops early. A loop on the host launches the kernel for one stretch of
the steps after another, and the values that the loop carries wait in memory in between.
"""

import functools
from collections.abc import Sequence
from typing import Any

from xdsl.ir import Block, Operation, SSAValue

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.dispatch.rewrites import mapped_loops
from vkrun.compilers.mlir.ir.writer import GENERATED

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
    arith = functools.partial(ir.arith_before, parallel)
    cost = ir.index_before(parallel, 1)
    for lower, upper, step in bounds[1:]:
        trips = arith("ceildivsi", arith("subi", upper, lower), step)
        cost = arith("muli", cost, arith("addi", trips, _SLACK))
    trips = arith("maxsi", arith("divsi", budget, cost), 1)
    _run_in_stretches(parallel, loop, arith("muli", trips, loop.operands[2]))


def _run_in_stretches(parallel: Operation, loop: Operation, length: SSAValue) -> None:
    lower, upper, step, *initial = loop.operands
    counts, point = mapped_loops.counts_of(parallel), ir.body_of(parallel).args
    states = [ir.allocate_before(parallel, value.type, counts) for value in initial]
    # An empty loop still takes one launch, for the code behind it.
    last = ir.arith_before(parallel, "maxsi", upper, ir.arith_before(parallel, "addi", lower, 1))
    first = _wrap(parallel, "scf.for", [lower, last, length], "scf.yield")
    end = ir.arith_before(
        parallel, "minsi", ir.arith_before(parallel, "addi", first, length), upper
    )
    is_first = ir.compare_before(loop, "eq", first, lower)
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
    parallel.properties["operandSegmentSizes"] = ir.array("i32", [1, 1, 1, 0])
    return parallel  # type: ignore[no-any-return]


def _wrap(op: Operation, name: str, bounds: Sequence[SSAValue], terminator: str) -> SSAValue:
    """Put a new loop around an op, and return its counter."""
    body = Block([end := ir.create(terminator, location=op.location)], arg_types=[bounds[0].type])
    ir.insert_before(op, ir.create(name, bounds, blocks=[body]))
    ir.detach(op)
    body.insert_op_before(op, end)
    return body.args[0]
