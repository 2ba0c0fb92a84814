"""Reductions, scans, contractions and outer products."""

import functools
from collections.abc import Sequence

import numpy as np
from xdsl.ir import Operation

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.codegen.converter import Converter, check_lanes, pattern
from vkrun.compilers.mlir.codegen.core import casts
from vkrun.compilers.mlir.codegen.core.vector import Vector, compute
from vkrun.compilers.mlir.ir import combiners
from vkrun.compilers.mlir.target import WIDTH


def combiner(kind: str, element: str) -> str:
    """Return the `arith` op for a combining kind of the vector or gpu dialect."""
    if kind in ("add", "mul", "and", "or", "xor"):
        kind += "f" if ir.is_float(element) else "i"
    return f"arith.{kind}"


def identity(name: str, like: Vector) -> Vector:
    """Return the value that changes no other value that it is combined with."""
    return like.constant(combiners.identity(name, like.element))


def reduce(name: str, source: Vector, axes: Sequence[int]) -> Vector:
    """Combine whole pieces first, so that only the last few steps are scalar."""

    def fold(rows: Sequence[Vector]) -> Vector:
        return functools.reduce(functools.partial(compute, name), rows)

    last = len(source.shape) - 1
    leading = [axis for axis in axes if axis != last]
    rest = [axis for axis in range(last + 1) if axis not in leading]
    rows = source.transpose(leading + rest).reshape([-1, *(source.shape[axis] for axis in rest)])
    total = fold([rows[n] for n in range(rows.shape[0])])
    if last not in axes:
        return total
    whole, length = source.shape[-1] // WIDTH * WIDTH, source.shape[-1]
    lanes = [total[..., n] for n in range(whole, length)]
    if whole:
        piece = fold([total[..., n : n + WIDTH] for n in range(0, whole, WIDTH)])
        lanes = [piece[..., n] for n in range(WIDTH)] + lanes
    return fold(lanes)


def _masked(name: str, mask: Vector | None, source: Vector) -> Vector:
    return mask.choose(source, identity(name, source)) if mask else source


@pattern("vector.reduction", "vector.multi_reduction")
def reduction(c: Converter, op: Operation, source: Vector, *initial: Vector) -> Vector:
    name = combiner(ir.get(op, "kind"), source.element)
    source = _masked(name, c.mask, source)
    total = reduce(name, source.reshape(source.shape or (1,)), ir.get(op, "reduction_dims", [0]))
    return compute(name, initial[0], total) if initial else total


@pattern("vector.scan")
def scan(c: Converter, op: Operation, source: Vector, initial: Vector) -> list[Vector]:
    name, axis = combiner(ir.get(op, "kind"), source.element), ir.get(op, "reduction_dim")
    rows = [source.with_lanes(row) for row in np.moveaxis(source.lanes, axis, 0)]
    first, *others = rows if ir.get(op, "inclusive") else [initial, *rows[:-1]]
    totals = [first]
    for row in others:
        totals.append(compute(name, totals[-1], row))
    return [source.with_lanes(np.stack([each.lanes for each in totals], axis)), totals[-1]]


def _accumulate(name: str, a: Vector, b: Vector, total: Vector, mask: Vector | None) -> Vector:
    updated = (
        compute("math.fma", a, b, total) if name == "arith.addf" else compute(name, total, a * b)
    )
    return mask.choose(updated, total) if mask else updated


@pattern("vector.outerproduct")
def outer_product(c: Converter, op: Operation, a: Vector, b: Vector, *total: Vector) -> Vector:
    column = a[:, None] if b.shape else a
    if not total:
        return column * b
    return _accumulate(combiner(ir.get(op, "kind", "add"), a.element), column, b, total[0], c.mask)


@pattern("vector.contract")
def contract(c: Converter, op: Operation, a: Vector, b: Vector, total: Vector) -> Vector:
    name = combiner(ir.get(op, "kind", "add"), total.element)
    of_a, of_b, kept = (ir.dimensions_of(each) for each in ir.get(op, "indexing_maps"))
    sizes = dict(zip(of_a + of_b, a.shape + b.shape, strict=True))
    reduced = [loop for loop in sizes if loop not in kept]
    space = [sizes[loop] for loop in reduced + kept]
    check_lanes(op, space)

    def spread(value: Vector, loops: Sequence[int | None]) -> Vector:
        """Return one row for each step of the reduction, each in the shape of the result."""
        order = [loops.index(loop) for loop in reduced + kept if loop in loops]
        line = [sizes[loop] if loop in loops else 1 for loop in reduced + kept]
        return value.transpose(order).reshape(line).broadcast(space).reshape([-1, *total.shape])

    a = spread(casts.convert(a, total.element), of_a)
    b = spread(casts.convert(b, total.element), of_b)
    mask = spread(c.mask, range(len(sizes))) if c.mask else None
    if not kept:
        return compute(name, total, reduce(name, _masked(name, mask, a * b), [0]))
    for step in range(a.shape[0]):
        total = _accumulate(name, a[step], b[step], total, mask[step] if mask else None)
    return total
