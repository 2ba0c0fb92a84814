"""The `arith`, `index` and `ub` dialects."""

from typing import Any

import numpy as np
from xdsl.ir import Operation

from vkrun.base import integers
from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.codegen.converter import Converter, pattern
from vkrun.compilers.mlir.codegen.core import casts
from vkrun.compilers.mlir.codegen.core.vector import PREDICATES, Vector, compute
from vkrun.compilers.mlir.codegen.indices import pairs

_ELEMENTWISE = [
    *("addi", "subi", "muli", "divsi", "divui", "ceildivsi", "ceildivui", "floordivsi"),
    *("remui", "andi", "ori", "xori", "shli", "shrsi", "shrui", "minsi", "minui", "maxsi"),
    *("maxui", "subf", "mulf", "negf", "minimumf", "maximumf", "minnumf", "maxnumf"),
]
# The index dialect spells the integer ops without their last letter.
_SPELLINGS = {f"arith.{name}": f"arith.{name}" for name in _ELEMENTWISE}
_SPELLINGS |= {f"index.{name[:-1]}": f"arith.{name}" for name in _ELEMENTWISE if name[-1] == "i"}
_SIGNED_CASTS = ["extf", "truncf", "extsi", "trunci", "sitofp", "fptosi", "index_cast"]
_UNSIGNED_CASTS = [
    *("arith.extui", "arith.uitofp", "arith.fptoui", "arith.index_castui", "index.castu"),
]


def literal(c: Converter, numbers: Any, element: str) -> Vector:
    c.register_type(element)
    array = np.asarray(numbers)
    if ir.is_float(element):
        return Vector.of(c, array.astype(float).tolist(), element)
    values = [int(number) for number in array.flat]
    if element == "index" and not all(-(2**31) <= value < 2**31 for value in values):
        raise c.refusal("an index in memory has 32 bits with a sign, and this does not fit")
    wrapped = [integers.wrap(value, ir.bits_of(element)) for value in values]
    return Vector.of(c, wrapped, element).reshape(array.shape)


@pattern("arith.constant", "index.constant", "index.bool.constant")
def constant(c: Converter, op: Operation) -> Vector:
    value, element = ir.get(op, "value"), ir.element_of(op.results[0].type)
    c.register_type(element)
    if not isinstance(value, ir.Dense | int | float):
        raise c.refusal("write its value as dense<...>")
    return literal(c, value.values() if isinstance(value, ir.Dense) else value, element)


@pattern("index.sizeof")
def index_bits(c: Converter, op: Operation) -> Vector:
    return literal(c, 64, "index")


@pattern("ub.poison")
def poison(c: Converter, op: Operation) -> Vector:
    result = op.results[0].type
    if ir.is_array(op.results[0]):
        raise c.refusal("a memref cannot be chosen or carried at run time")
    return literal(c, np.zeros(ir.shape_of(result)), ir.element_of(result))


@pattern(*_SPELLINGS)
def elementwise(c: Converter, op: Operation, *operands: Vector) -> Vector:
    return compute(_SPELLINGS[ir.name_of(op)], *operands)


@pattern("arith.cmpi", "arith.cmpf")
def compare(c: Converter, op: Operation, a: Vector, b: Vector) -> Vector:
    family = ir.name_of(op).removeprefix("arith.")
    predicate = PREDICATES[family][ir.get(op, "predicate")]
    if predicate in ("true", "false"):
        return Vector.of(c, int(predicate == "true"), "i1").broadcast(a.shape)
    return compute(f"{family}.{predicate}", a, b)


@pattern("index.cmp")
def compare_indices(c: Converter, op: Operation, a: Vector, b: Vector) -> Vector:
    return compute(f"cmpi.{ir.get(op, 'pred')}", a, b)


@pattern("arith.select")
def select(c: Converter, op: Operation, condition: Vector, a: Any, b: Any) -> Any:
    if isinstance(a, Vector):
        return condition.choose(a, b)
    return c.branch(condition, lambda: [a], lambda: [b])


@pattern(*(f"arith.{name}" for name in _SIGNED_CASTS), "index.casts", *_UNSIGNED_CASTS)
def cast(c: Converter, op: Operation, value: Vector) -> Vector:
    if ir.get(op, "roundingmode"):  # The mode 0 is to nearest even, as with none.
        raise c.refusal("Vulkan cannot choose a rounding mode for one op")
    signed = ir.name_of(op) not in _UNSIGNED_CASTS
    return casts.convert(value, ir.element_of(op.results[0].type), signed)


@pattern("arith.bitcast")
def bitcast(c: Converter, op: Operation, value: Vector) -> Vector:
    return casts.reinterpret(casts.to_bits(value), ir.element_of(op.results[0].type))


@pattern("arith.addui_extended")
def add_with_carry(c: Converter, op: Operation, a: Vector, b: Vector) -> list[Vector]:
    return [a + b, compute("cmpi.ult", a + b, a)]


@pattern("arith.mului_extended", "arith.mulsi_extended")
def multiply_extended(c: Converter, op: Operation, a: Vector, b: Vector) -> list[Vector]:
    if ir.bits_of(a.element) % 2:
        raise c.refusal(f"{a.element} has an odd width")
    high = pairs.high_product(a, b, ir.bits_of(a.element))
    if ir.name_of(op) == "arith.mulsi_extended":
        high = high - (a < 0).choose(b, 0) - (b < 0).choose(a, 0)
    return [a * b, high]
