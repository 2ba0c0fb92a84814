"""Definitions of the vector ops that combine lanes."""

from collections.abc import Sequence
from typing import Any

from xdsl.ir import Operation

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.host.definitions.functions import Definition, spelled
from vkrun.compilers.mlir.ir.writer import FunctionWriter, Term


def combine(f: FunctionWriter, kind: str, a: Term, b: Term) -> Term:
    """Combine two values. `kind` is a combining kind of the vector or the gpu dialect."""
    if kind in ("add", "mul", "and", "or", "xor"):
        kind += "f" if ir.is_float(a.element) else "i"
    return f.arith(kind, a, b)


def fold_into(
    f: FunctionWriter,
    kind: str,
    factors: Sequence[tuple[Term, Sequence[Any]]],
    total: tuple[Term, Sequence[Any]],
    mask: Term | None = None,
) -> Term:
    """Combine the product of the factors into a total, at each point of their loops.

    Each value comes with the loop that indexes each of its dimensions.
    """
    sizes = {n: size for x, loops in factors for n, size in zip(loops, x.shape, strict=True)}
    inputs = [(f.spill(value), loops) for value, loops in factors]
    (start, kept), on = total, mask and f.spill(mask)
    result, extend = f.spill(start), "extf" if ir.is_float(start.element) else "extsi"
    with f.loops([sizes[n] for n in sorted(sizes)]) as at, f.only_if(on and f.load(on, at)):
        term, *others = (
            f.cast(extend, f.load(memory, [at[n] for n in loops]), start.element)
            for memory, loops in inputs
        )
        term = combine(f, "mul", term, *others) if others else term
        place = [at[n] for n in kept]
        f.store(combine(f, kind, f.load(result, place), term), result, place)
    return f.unspill(result, start.type)


def _contract(f: FunctionWriter, op: Operation, a: Term, b: Term, total: Term, *mask: Term) -> Term:
    of_a, of_b, kept = map(ir.dimensions_of, ir.get(op, "indexing_maps"))
    return fold_into(f, ir.get(op, "kind", "add"), [(a, of_a), (b, of_b)], (total, kept), *mask)


def _outer_product(f: FunctionWriter, op: Operation, a: Term, b: Term, *rest: Term) -> Term:
    of_b, kind = [1] if b.shape else [], ir.get(op, "kind", "add")
    if len(rest) > bool(ir.get(op, "vkrun.masked")):
        return fold_into(f, kind, [(a, [0]), (b, of_b)], (rest[0], [0, *of_b]), *rest[1:])
    return fold_into(f, "mul", [(a, [0]), (b, of_b)], (_filled(f, op, "1"), [0, *of_b]))


def _filled(f: FunctionWriter, op: Operation, number: str) -> Term:
    type_ = spelled(op.results[0].type)
    number += ".0" * ir.is_float(ir.element_of(op.results[0].type))
    return f.constant(f"dense<{number}>", type_)


def _reduce(f: FunctionWriter, op: Operation, source: Term, *rest: Term) -> Term:
    loops, kind = range(len(source.shape)), ir.get(op, "kind")
    kept = [n for n in loops if n not in ir.get(op, "reduction_dims", [0])]
    if len(rest) == bool(ir.get(op, "vkrun.masked")):
        rest = _neutral(f, kind, source.element), *rest
    return fold_into(f, kind, [(source, loops)], (rest[0], kept), *rest[1:])


def _neutral(f: FunctionWriter, kind: str, element: str) -> Term:
    if ir.is_float(element):
        bits = {"add": 1 << 31, "mul": 0x3F800000, "minimumf": 0x7F800000, "maximumf": 0xFF800000}
        single = f.constant(f"0x{bits.get(kind, 0x7FC00000):08X}", "f32")
        return f.cast("extf" if element == "f64" else "truncf", single, element)
    least = -1 << (64 if element == "index" else ir.bits_of(element)) - 1
    numbers = {"mul": 1, "and": -1, "minui": -1, "minsi": ~least, "maxsi": least}
    return f.constant(numbers.get(kind, 0), element)


def _scan(f: FunctionWriter, op: Operation, source: Term, initial: Term) -> list[Term]:
    axis, kind = ir.get(op, "reduction_dim"), ir.get(op, "kind")
    lanes, totals = f.spill(source), f.spill(initial)
    result = f.variable(source.element, source.shape)
    with f.loops(source.shape) as at:
        row, is_first = at[:axis] + at[axis + 1 :], f.compare("eq", at[axis], 0)
        if ir.get(op, "inclusive"):
            term = first = f.load(lanes, at)
        else:
            before = f.arith("subi", f.arith("maxui", at[axis], 1), 1)
            term, first = f.load(lanes, [*at[:axis], before, *at[axis + 1 :]]), f.load(totals, row)
        total = f.select(is_first, first, combine(f, kind, f.load(totals, row), term))
        f.store(total, totals, row)
        f.store(total, result, at)
    return [f.unspill(result, source.type), f.unspill(totals, initial.type)]


DEFINITIONS: dict[str, Definition] = {
    **dict.fromkeys(["vector.reduction", "vector.multi_reduction"], _reduce),
    "vector.contract": _contract,
    "vector.outerproduct": _outer_product,
    "vector.scan": _scan,
}
