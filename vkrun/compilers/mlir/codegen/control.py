"""Loops, branches and calls. The vectors that they carry are split into pieces."""

from collections.abc import Callable, Sequence
from typing import Any

from xdsl.ir import Operation

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.codegen.converter import Converter, pattern
from vkrun.compilers.mlir.codegen.core.vector import Vector, index
from vkrun.compilers.mlir.codegen.indices.carried import CarriedValues
from vkrun.compilers.mlir.codegen.subgroups.lockstep import flow_of


def _count(
    c: Converter,
    op: Operation,
    carried: CarriedValues,
    bounds: Sequence[Vector],
    initial: Sequence[Any],
    body: Callable[[Vector, list[Any]], Sequence[Any]],
) -> list[Any]:
    """Emit a counted loop of the source, whose counter and carried indices may need 64 bits."""
    is_signed = not ir.get(op, "unsignedCmp")

    def step(counter: Vector, held: list[Any]) -> list[Any]:
        counter = c.indices.counter(counter, bounds, is_signed)
        return carried.send(body(counter, carried.receive(held)))

    ends, comparison = c.indices.loop_bounds(bounds, is_signed), f"cmpi.{'us'[is_signed]}lt"
    return carried.receive(flow_of(c, op).count(ends, carried.send(initial), step, comparison))


@pattern("scf.for")
def for_loop(c: Converter, op: Operation, *operands: Any) -> list[Any]:
    def body(counter: Vector, values: list[Any]) -> list[Any]:
        return c.run(ir.body_of(op), [counter, *values])

    return _count(c, op, c.carried(op, ir.body_of(op).args[1:]), operands[:3], operands[3:], body)


@pattern("scf.parallel")
def parallel_loop(c: Converter, op: Operation, *operands: Any) -> list[Any]:
    *ends, initial = ir.segments(op, operands)
    bounds, reduce = list(zip(*ends, strict=True)), ir.children_of(op)[-1]

    def along(point: list[Vector], totals: list[Any]) -> list[Any]:
        if (axis := len(point)) < len(bounds):
            return _count(
                c,
                op,
                c.carried(op, [region.block.args[0] for region in reduce.regions]),
                bounds[axis],
                totals,
                lambda n, so_far: along([*point, n], so_far),
            )
        pairs = enumerate(zip(totals, c.run(ir.body_of(op), point), strict=True))
        return [c.run(ir.body_of(reduce, n), pair)[0] for n, pair in pairs]

    return along([], initial)


@pattern("scf.while")
def while_loop(c: Converter, op: Operation, *initial: Any) -> list[Any]:
    """Lower an `scf.while` as a loop that carries its condition, and then its results."""
    carried = c.carried(op, ir.body_of(op, 1).args)

    def tested(values: Sequence[Any]) -> list[Any]:
        condition, *results = c.run(ir.body_of(op, 0), values)
        return [condition, *carried.send(results)]

    def step(held: list[Any]) -> list[Any]:
        return tested(c.run(ir.body_of(op, 1), carried.receive(held[1:])))

    return carried.receive(flow_of(c, op).repeat(tested(initial), lambda x: x[0], step)[1:])


@pattern("scf.if")
def conditional(c: Converter, op: Operation, condition: Vector) -> list[Any]:
    carried = c.carried(op)

    def arm(region: int) -> list[Any]:
        if not op.regions[region].blocks:
            return []
        with c.indices.prover.given(op.operands[0], truth=region == 0):
            return carried.send(c.run(ir.body_of(op, region)))

    return carried.receive(flow_of(c, op).branch(condition, lambda: arm(0), lambda: arm(1)))


@pattern("scf.index_switch")
def switch(c: Converter, op: Operation, selector: Vector) -> list[Any]:
    cases, carried = ir.get(op, "cases"), c.carried(op)

    def starting_at(case: int) -> list[Any]:
        if case == len(cases):
            return carried.send(c.run(ir.body_of(op, 0)))
        return flow_of(c, op).branch(
            c.indices.compute("cmpi.eq", selector, cases[case]),
            lambda: carried.send(c.run(ir.body_of(op, case + 1))),
            lambda: starting_at(case + 1),
        )

    return carried.receive(starting_at(0))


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
    return c.indices.counter(position, [index(c, 0), c.loop_extents[loop], index(c, 1)])
