"""Definitions of the vector and float ops that MLIR cannot lower to LLVM, or lowers inexactly."""

import math
from collections.abc import Sequence
from typing import Any

from xdsl.ir import Operation
from xdsl.rewriter import Rewriter

from vkrun.compilers.mlir import ir
from vkrun.compilers.reference.writing import Definition, Definitions, FunctionWriter, Term, spelled

_NARROW_FLOATS = "f16", "bf16"


def combine(f: FunctionWriter, kind: str, a: Term, b: Term) -> Term:
    """`kind` is a combining kind of the vector or the gpu dialect."""
    if kind in ("add", "mul", "and", "or", "xor"):
        kind += "f" if ir.is_float(a.element) else "i"
    return f.arith(kind, a, b)


def _moved(f: FunctionWriter, start: Sequence[Term], steps: Sequence[Term]) -> list[Term]:
    """The indices `start`, with the steps added to the last of them."""
    indices = list(start)
    for axis in range(1, min(len(indices), len(steps)) + 1):
        indices[-axis] = f.arith("addi", indices[-axis], steps[-axis])
    return indices


def _access(f: FunctionWriter, op: Operation, *operands: Term) -> Term | None:
    """Every load and store of a vector but the transfers, one element at a time."""
    name, values = ir.name_of(op).removeprefix("vector."), list(operands)
    outer_mask = f.spill(values.pop()) if ir.get(op, "vkrun.masked") else None
    given = None if name == "load" else values.pop(0 if name == "store" else -1)
    memref, vector = values.pop(0), given or Term("", spelled(op.results[0].type))
    if "vector<" in memref.type:
        if given is None:
            return f.load(memref, values)
        f.store(given, memref, values)
        return None
    mask = None if name in ("load", "store") else f.spill(values.pop())
    offsets = f.spill(values.pop()) if name in ("gather", "scatter") else None
    lanes = f.spill(given) if given else f.variable(vector.element, vector.shape)
    count = f.spill(f.constant(0))
    with (
        f.loops(vector.shape) as at,
        f.only_if(mask and f.load(mask, at)),
        f.only_if(outer_mask and f.load(outer_mask, at)),
    ):
        steps = [f.cast("index_cast", f.load(offsets, at), "index")] if offsets else at
        if name in ("expandload", "compressstore"):
            steps = [f.load(count)]
            f.store(f.arith("addi", f.load(count), 1), count)
        if op.results:
            f.store(f.load(memref, _moved(f, values, steps)), lanes, at)
        else:
            f.store(f.load(lanes, at), memref, _moved(f, values, steps))
    return f.unspill(lanes, vector.type) if op.results else None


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


def _narrow_fma(f: FunctionWriter, op: Operation, *operands: Term) -> Term:
    """LLVM would round it twice, first to f32."""

    def fused(*scalars: Term) -> Term:
        a, b, c = (f.cast("extf", x, "f64") for x in scalars)
        total = f.call("vkrun_sum_to_odd", [f.arith("mulf", a, b), c], "f64")
        return f.cast("truncf", total, operands[0].element)

    return f.lanewise(operands, operands[0].type, fused)


def _integer_to_bf16(f: FunctionWriter, op: Operation, value: Term) -> Term:
    """LLVM would round it twice, first to f32. Each half of an integer is exact in f64."""
    sign = "s" if ir.name_of(op) == "arith.sitofp" else "u"

    def converted(scalar: Term) -> Term:
        wide = f.cast(f"ext{sign}i", scalar, "i64")
        halves = (f.arith("andi", wide, mask) for mask in (-1 << 32, (1 << 32) - 1))
        exact = [f.cast(f"{sign}itofp", half, "f64") for half in halves]
        return f.cast("truncf", f.call("vkrun_sum_to_odd", exact, "f64"), "bf16")

    return f.lanewise([value], value.like("bf16"), converted)


_DEFINITIONS: dict[str, Definition] = {
    **dict.fromkeys(["vector.load", "vector.maskedload", "vector.expandload"], _access),
    **dict.fromkeys(["vector.store", "vector.maskedstore", "vector.compressstore"], _access),
    **dict.fromkeys(["vector.gather", "vector.scatter"], _access),
    **dict.fromkeys(["vector.reduction", "vector.multi_reduction"], _reduce),
    "vector.contract": _contract,
    "vector.outerproduct": _outer_product,
    "vector.scan": _scan,
}


def _definition_of(op: Operation) -> Definition | None:
    name = ir.name_of(op)
    if any(ir.is_tensor(value) for value in op.operands):
        return None
    if name in ("math.fma", "vector.fma") and ir.element_of(op.results[0].type) in _NARROW_FLOATS:
        return _narrow_fma
    if name in ("arith.sitofp", "arith.uitofp") and ir.element_of(op.results[0].type) == "bf16":
        return _integer_to_bf16
    return _DEFINITIONS.get(name)


def define(module: Operation, definitions: Definitions) -> None:
    for op in ir.find(module, "vector.mask"):
        _unmask(op)
    for op in ir.find(module, "vector.type_cast"):
        shape = ir.shape_of(op.operands[0].type)
        if math.prod(shape[-1:]).bit_count() > 1:
            raise ir.refusal(op, "the CPU pads a vector whose length is no power of two")
    for op in list(module.walk()):
        if definition := _definition_of(op):
            definitions.replace(op, definition)


def _unmask(mask: Operation) -> None:
    """Take the op out of its `vector.mask`, and give it the mask as a last operand."""
    op, *_ = ir.children_of(mask)
    if not _definition_of(op):
        return
    on, *passed = mask.operands
    ir.insert_before(mask, ir.body_of(mask).detach_op(op))
    op.operands = [*op.operands, on]
    op.attributes["vkrun.masked"] = ir.attribute("unit")
    chosen = [ir.create("arith.select", [on, *op.results, x], op.result_types) for x in passed]
    Rewriter.replace_op(mask, chosen, None if chosen else op.results)
