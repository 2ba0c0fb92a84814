"""Printing and assertions.

MLIR's SPIR-V dialect has no instruction for them. So each stores its arguments, and then the number
of its message, to marked variables, and `serialise.py` turns those stores into one instruction.
"""

from collections.abc import Sequence

import numpy as np
from xdsl.ir import Operation

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.codegen import casts, reductions
from vkrun.compilers.mlir.codegen.converter import Converter, pattern
from vkrun.compilers.mlir.codegen.vector import Vector, index
from vkrun.spirv.passes.printing import FAIL, PRINT_AS_IS

ARGUMENT_MARK, MESSAGE_MARK = 1 << 30, 1 << 29  # The locations that mark those variables.
_PUNCTUATION = {"no_punctuation": "", "newline": "\n", "comma": ", ", "open": "( ", "close": " )"}
_MOST_ARGUMENTS = 256  # A longer vector is printed in parts.


def _store(c: Converter, value: Vector, mark: int) -> None:
    variable = c.declare(
        "spirv.Variable",
        f"!spirv.ptr<{value.carrier}, Function>",
        storage_class="#spirv.storage_class<Function>",
        location=f"{mark} : i32",
    )
    c.emit("spirv.Store", [variable, c.scalar(value.lane, value.carrier)])


def _promoted(c: Converter, value: Vector) -> Vector:
    """As C passes it to printf."""
    if value.element == "index" and "Int64" in c.target.capabilities:
        return casts.convert(value, "i64")
    if ir.bits_of(value.element) >= 32:
        return value
    wide = "f32" if ir.is_float(value.element) else "i32"
    return casts.convert(value, wide, signed=value.element != "i1")


def _say(c: Converter, instruction: int, text: str, values: Sequence[Vector] = ()) -> None:
    for value in [_promoted(c, each) for each in values]:
        _store(c, value, ARGUMENT_MARK)
    _store(c, index(c, len(c.interface.messages)), MESSAGE_MARK)
    c.interface.messages.append((instruction, text.partition("\0")[0]))


def require(c: Converter, condition: Vector, message: str) -> None:
    c.where(condition ^ 1, lambda: _say(c, FAIL, message))


@pattern("cf.assert")
def assertion(c: Converter, op: Operation, condition: Vector) -> None:
    lanes = condition.reshape([-1])  # In a tile of a linalg op, it has one for each point.
    require(c, reductions.reduce("arith.andi", lanes, [0]), ir.get(op, "msg"))


@pattern("gpu.printf")
def printf(c: Converter, op: Operation, *values: Vector) -> None:
    if not all(isinstance(each, Vector) and not each.shape for each in values):
        raise c.refusal("it takes only scalars: vector.print prints a vector")
    c.where(None, lambda: _say(c, PRINT_AS_IS, ir.get(op, "format"), values))


@pattern("vector.print")
def print_vector(c: Converter, op: Operation, *given: Vector) -> None:
    def layout(shape: Sequence[int]) -> str:
        return f"( {', '.join([layout(shape[1:])] * shape[0])} )" if shape else "\0"

    def say() -> None:
        literal, ending = ir.get(op, "stringLiteral"), ir.get(op, "punctuation", "newline")
        if not given:
            text = _PUNCTUATION[ending] if literal is None else literal.replace("%", "%%")
            _say(c, PRINT_AS_IS, text)
            return
        [value], is_vector = given, "vector" in str(op.operands[0].type)
        specifier = (
            "%g" if ir.is_float(value.element) else "%u" if value.element == "index" else "%d"
        )
        gaps = (layout(value.shape or (1,) * is_vector) + _PUNCTUATION[ending]).split("\0")
        lanes = np.ravel(value.lanes)
        for start in range(0, len(lanes), _MOST_ARGUMENTS):
            end = min(start + _MOST_ARGUMENTS, len(lanes))
            text = gaps[0] * (start == 0) + "".join(
                specifier + x for x in gaps[start + 1 : end + 1]
            )
            _say(c, PRINT_AS_IS, text, [*map(value.with_lanes, lanes[start:end])])

    c.where(None, say)
