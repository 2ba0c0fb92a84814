"""Printing and assertions."""

from collections.abc import Sequence

import numpy as np
from xdsl.ir import Operation

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.codegen.converter import Converter, pattern
from vkrun.compilers.mlir.codegen.core import casts
from vkrun.compilers.mlir.codegen.core.vector import Vector
from vkrun.compilers.mlir.ir import assertions
from vkrun.spirv.messages import PRINT_AS_IS

_PUNCTUATION = {"no_punctuation": "", "newline": "\n", "comma": ", ", "open": "( ", "close": " )"}
_MOST_ARGUMENTS = 256  # A longer vector is printed in parts.


def _promoted(c: Converter, value: Vector) -> Vector:
    """Return a value as C passes it to printf."""
    if value.element == "index" and "Int64" in c.target.capabilities:
        return casts.convert(c.indices.facts.widened(value), "i64")
    c.indices.check_fit(value, "printed without Int64")
    if value.is_paired:
        c.require("Int64")
    if ir.bits_of(value.element) >= 32:
        return value
    wide = "f32" if ir.is_float(value.element) else "i32"
    return casts.convert(value, wide, signed=value.element != "i1")


def _print(c: Converter, text: str, values: Sequence[Vector] = ()) -> None:
    c.say(PRINT_AS_IS, text, values)


@pattern("cf.assert")
def assertion(c: Converter, op: Operation, condition: Vector) -> None:
    if not (ir.get(op, assertions.MARK) and c.indices.prover.holds(op.operands[0])):
        c.check(condition, ir.get(op, "msg"))


@pattern("gpu.printf")
def printf(c: Converter, op: Operation, *values: Vector) -> None:
    if not all(isinstance(each, Vector) and not each.shape for each in values):
        raise c.refusal("it takes only scalars: vector.print prints a vector")
    c.where(None, lambda: _print(c, ir.get(op, "format"), [_promoted(c, x) for x in values]))


@pattern("vector.print")
def print_vector(c: Converter, op: Operation, *given: Vector) -> None:
    def layout(shape: Sequence[int]) -> str:
        return f"( {', '.join([layout(shape[1:])] * shape[0])} )" if shape else "\0"

    def say() -> None:
        literal, ending = ir.get(op, "stringLiteral"), ir.get(op, "punctuation", "newline")
        if not given:
            text = _PUNCTUATION[ending] if literal is None else literal.replace("%", "%%")
            _print(c, text)
            return
        [value], is_vector = given, "vector" in str(op.operands[0].type)
        specifier = (
            "%g" if ir.is_float(value.element) else "%u" if value.element == "index" else "%d"
        )
        value = _promoted(c, value)
        if value.element == "index":
            c.check(value > -1, "a negative index cannot be printed without Int64")
        gaps = (layout(value.shape or (1,) * is_vector) + _PUNCTUATION[ending]).split("\0")
        lanes = np.ravel(value.lanes)
        for start in range(0, len(lanes), _MOST_ARGUMENTS):
            end = min(start + _MOST_ARGUMENTS, len(lanes))
            text = gaps[0] * (start == 0) + "".join(
                specifier + x for x in gaps[start + 1 : end + 1]
            )
            _print(c, text, [*map(value.with_lanes, lanes[start:end])])

    c.where(None, say)
