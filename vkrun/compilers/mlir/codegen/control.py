"""Loops, branches and calls. The vectors that they carry are split into pieces."""

from collections.abc import Sequence
from typing import Any

from xdsl.ir import Operation

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.codegen.converter import Converter, pattern
from vkrun.compilers.mlir.codegen.lockstep import flow_of
from vkrun.compilers.mlir.codegen.vector import Vector


def _run(c: Converter, op: Operation, region: int, arguments: Sequence[Any] = ()) -> list[Any]:
    return c.indices.carried(op, c.run(ir.body_of(op, region), arguments))


@pattern("scf.for")
def for_loop(c: Converter, op: Operation, *operands: Any) -> list[Any]:
    def body(counter: Vector, carried: list[Any]) -> list[Any]:
        return _run(c, op, 0, [counter, *carried])

    comparison = "cmpi.ult" if ir.get(op, "unsignedCmp") else "cmpi.slt"
    return flow_of(c, op).count(
        c.indices.bounds(operands[:3]), c.indices.carried(op, operands[3:]), body, comparison
    )


@pattern("scf.parallel")
def parallel_loop(c: Converter, op: Operation, *operands: Any) -> list[Any]:
    *ends, initial = ir.segments(op, operands)
    bounds, reduce = list(zip(*ends, strict=True)), ir.children_of(op)[-1]

    def along(point: list[Vector], totals: list[Any]) -> list[Any]:
        if len(point) < len(bounds):
            counted = c.indices.bounds(bounds[len(point)])
            return flow_of(c, op).count(
                counted, totals, lambda n, so_far: along([*point, n], so_far)
            )
        pairs = enumerate(zip(totals, c.run(ir.body_of(op), point), strict=True))
        return c.indices.carried(op, [c.run(ir.body_of(reduce, n), pair)[0] for n, pair in pairs])

    return along([], c.indices.carried(op, initial))


@pattern("scf.while")
def while_loop(c: Converter, op: Operation, *initial: Any) -> list[Any]:
    # The loop carries what its first region gives: the condition, and then the results.
    first = _run(c, op, 0, initial)
    repeat = flow_of(c, op).repeat
    return repeat(first, lambda x: x[0], lambda x: _run(c, op, 0, _run(c, op, 1, x[1:])))[1:]


@pattern("scf.if")
def conditional(c: Converter, op: Operation, condition: Vector) -> list[Any]:
    def arm(region: int) -> list[Any]:
        return _run(c, op, region) if op.regions[region].blocks else []

    return flow_of(c, op).branch(condition, lambda: arm(0), lambda: arm(1))


@pattern("scf.index_switch")
def switch(c: Converter, op: Operation, selector: Vector) -> list[Any]:
    cases = ir.get(op, "cases")

    def starting_at(case: int) -> list[Any]:
        if case == len(cases):
            return _run(c, op, 0)
        return flow_of(c, op).branch(
            selector.equals(cases[case]),
            lambda: _run(c, op, case + 1),
            lambda: starting_at(case + 1),
        )

    return starting_at(0)


@pattern("scf.execute_region", "memref.alloca_scope")
def region(c: Converter, op: Operation) -> list[Any]:
    return c.run(ir.body_of(op))


@pattern("func.call")
def call(c: Converter, op: Operation, *arguments: Any) -> list[Any]:
    callee = ir.lookup(op, ir.get(op, "callee"))
    if callee in c.callers:
        raise c.refusal("Vulkan has no recursion")
    if not callee.regions[0].blocks:
        raise c.refusal("the function that it calls has no body")
    c.callers.append(callee)
    results = c.run(ir.body_of(callee), arguments)
    c.callers.pop()
    return results


@pattern("linalg.index")
def loop_index(c: Converter, op: Operation) -> Vector:
    loop: int = ir.get(op, "dim")
    position = c.loop_indices[loop].labelled("index")
    c.indices.note_counter(position, position.constant(0), c.loop_extents[loop])
    return position
