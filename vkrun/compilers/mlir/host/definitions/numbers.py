"""Definitions of the elementwise ops that MLIR cannot lower to LLVM, or lowers inexactly."""

import math

from xdsl.ir import Operation

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.host.definitions.functions import Definition, spelled
from vkrun.compilers.mlir.ir.writer import FunctionWriter, Term, listed, shaped

_ONE_DIMENSIONAL = (
    *("math.ctlz", "math.cttz", "math.absi", "math.isnan", "math.isfinite", "math.sincos"),
    *("arith.addui_extended", "arith.mului_extended", "arith.mulsi_extended"),
)


def _sum_to_odd(f: FunctionWriter, a: Term, b: Term) -> Term:
    """Add two f64, and set the last bit if that is inexact. A second rounding is then correct."""
    total = f.arith("addf", a, b)
    from_b = f.arith("subf", total, a)
    of_a, of_b = f.arith("subf", a, f.arith("subf", total, from_b)), f.arith("subf", b, from_b)
    error = f.arith("addf", of_a, of_b)
    bits = f.cast("bitcast", total, "i64")
    is_too_large = f.compare("slt", f.arith("xori", f.cast("bitcast", error, "i64"), bits), 0)
    odd = f.arith("ori", f.arith("subi", bits, f.cast("extui", is_too_large, "i64")), 1)
    is_inexact = f.let(f"arith.cmpf one, {error}, {f.constant(0.0, 'f64')} : f64", "i1")
    return f.select(is_inexact, f.cast("bitcast", odd, "f64"), total)


def _narrow_fma(f: FunctionWriter, op: Operation, *operands: Term) -> Term:
    """Define an fma of 16-bit floats. LLVM would round it twice, first to f32."""

    def fused(*scalars: Term) -> Term:
        a, b, c = (f.cast("extf", x, "f64") for x in scalars)
        total = _sum_to_odd(f, f.arith("mulf", a, b), c)
        return f.cast("truncf", total, operands[0].element)

    return f.lanewise(operands, operands[0].type, fused)


def _expm1(f: FunctionWriter, op: Operation, value: Term) -> Term:
    """Define expm1 by the C library's. MLIR's `exp(x) - 1` loses every digit near zero."""

    def precise(x: Term) -> Term:
        return f.cast("truncf", f.call("expm1", [f.cast("extf", x, "f64")], "f64"), x.element)

    return f.lanewise([value], value.type, precise)


def _integer_to_bf16(f: FunctionWriter, op: Operation, value: Term) -> Term:
    """Define this conversion through f64, in which each half is exact.

    LLVM would round it twice.
    """
    sign = "s" if ir.name_of(op) == "arith.sitofp" else "u"

    def converted(scalar: Term) -> Term:
        wide = f.cast(f"ext{sign}i", scalar, "i64")
        halves = (f.arith("andi", wide, mask) for mask in (-1 << 32, (1 << 32) - 1))
        exact = [f.cast(f"{sign}itofp", half, "f64") for half in halves]
        return f.cast("truncf", _sum_to_odd(f, *exact), "bf16")

    return f.lanewise([value], value.like("bf16"), converted)


def _flattened(f: FunctionWriter, op: Operation, *operands: Term) -> list[Term]:
    """Define an op on a flattened vector. MLIR lowers some only on scalars and in one dimension."""
    size = math.prod(operands[0].shape)

    def reshaped(value: Term, type_: str) -> Term:
        return f.let(f"vector.shape_cast {value} : {value.type} to {type_}", type_)

    rows = [reshaped(x, shaped("vector", [size], x.element)) for x in operands]
    results = [f.fresh(shaped("vector", [size], ir.element_of(x))) for x in op.result_types]
    types = f"({listed([x.type for x in rows])}) -> ({listed([x.type for x in results])})"
    f.do(f'{listed(results)} = "{ir.name_of(op)}"({listed(rows)}) : {types}')
    return [reshaped(x, spelled(type_)) for x, type_ in zip(results, op.result_types, strict=True)]


def _is_infinite(f: FunctionWriter, op: Operation, x: Term) -> Term:
    def test(lane: Term) -> Term:
        tests = (f.let(f"math.is{kind} {lane} : {lane.type}", "i1") for kind in ("finite", "nan"))
        return f.compare("eq", *tests)

    return f.lanewise([x], x.like("i1"), test)


def definition_of(op: Operation) -> Definition | None:
    name, element = ir.name_of(op), op.results and ir.element_of(op.results[0].type)
    if name in ("math.fma", "vector.fma") and element in ("f16", "bf16"):
        return _narrow_fma
    if name in ("arith.sitofp", "arith.uitofp") and element == "bf16":
        return _integer_to_bf16
    if name in _ONE_DIMENSIONAL and len(ir.shape_of(op.results[0].type)) > 1:
        return _flattened
    return {"math.expm1": _expm1, "math.isinf": _is_infinite}.get(name)
