"""The first instruction of each invocation that makes a NaN from numbers."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from vkrun.instruments.findings import Finding
from vkrun.instruments.sanitizer.check import Check, Inspection
from vkrun.instruments.sanitizer.code import CheckedCode
from vkrun.instruments.sanitizer.counters import Tallies
from vkrun.spirv.analysis.accesses import Located, SourceLine
from vkrun.spirv.generated_grammar import Op
from vkrun.spirv.module import Instruction, op_name
from vkrun.spirv.words import Register, Truth, Word
from vkrun.values.formatter import format_number

_BY_LANE = Op.FAdd, Op.FSub, Op.FMul, Op.FDiv, Op.FRem, Op.FMod, Op.VectorTimesScalar
_ACROSS_LANES = (
    *(Op.Dot, Op.OuterProduct, Op.MatrixTimesScalar, Op.MatrixTimesVector),
    *(Op.VectorTimesMatrix, Op.MatrixTimesMatrix),
)
_ACROSS_INVOCATIONS = Op.GroupNonUniformFAdd, Op.GroupNonUniformFMul, Op.CooperativeMatrixMulAddKHR
# The functions of GLSL.std.450 that can make one, by their numbers.
_FUNCTIONS_BY_LANE = {10: "fract", 13: "sin", 14: "cos", 15: "tan", 16: "asin", 17: "acos"}
_FUNCTIONS_BY_LANE |= {19: "sinh", 20: "cosh", 21: "tanh", 22: "asinh", 23: "acosh", 24: "atanh"}
_FUNCTIONS_BY_LANE |= {25: "atan", 26: "pow", 27: "exp", 28: "log", 29: "exp2", 30: "log2"}
_FUNCTIONS_BY_LANE |= {31: "sqrt", 32: "inversesqrt", 46: "mix", 49: "smoothstep", 50: "fma"}
_FUNCTIONS = {33: "determinant", 34: "inverse", 66: "length", 67: "distance", 68: "cross"}
_FUNCTIONS |= {69: "normalize", 71: "reflect", 72: "refract"} | _FUNCTIONS_BY_LANE
_MOST_SHOWN = 8
_INFINITY = 0x7F800000


class _Operation(NamedTuple):
    """One site."""

    source: SourceLine
    name: str
    operands: int  # How many numbers are shown.


class NanCheck(Check):
    """It looks at bits, since a driver may take it for granted that there are no NaNs."""

    def __init__(self, code: CheckedCode) -> None:
        self._code, self._tallies, self._has_made_one = (
            code,
            Tallies[_Operation](code),
            Register(code),
        )
        imports = code.module.find(Op.ExtInstImport)
        self._sets = {each.result for each in imports if each.name == "GLSL.std.450"}

    def after(self, place: Located) -> None:
        code, instruction, opcode = self._code, place.instruction, place.instruction.opcode
        if opcode == Op.ExtInst and instruction.set in self._sets:
            name, operands = _FUNCTIONS.get(instruction.instruction), instruction.arguments
            is_by_lane = instruction.instruction in _FUNCTIONS_BY_LANE
        else:
            name = op_name(opcode) if opcode in _BY_LANE + _ACROSS_LANES else None
            operands, is_by_lane = instruction.operands, opcode in _BY_LANE
        is_matrix = (
            name and code.module.type_of(instruction.result).opcode == Op.TypeCooperativeMatrixKHR
        )
        if opcode in _ACROSS_INVOCATIONS or is_matrix:
            code.notes["computes across a subgroup, where a new NaN is not seen"] = None
        if not name or is_matrix:
            return
        results, *inputs = (
            self._lanes(x, code.module.type_of(x)) for x in (instruction.result, *operands)
        )
        if is_by_lane:
            for lane, result in enumerate(results):
                self._test(place, name, [result], [each[lane % len(each)] for each in inputs])
        else:
            self._test(place, name, results, [lane for each in inputs for lane in each])

    def _test(self, place: Located, name: str, results: list[Word], operands: list[Word]) -> None:
        def has_nan(words: list[Word]) -> Truth:
            return functools.reduce(Truth.__or__, (word & 0x7FFFFFFF > _INFINITY for word in words))

        earlier, shown = self._has_made_one.value, operands[:_MOST_SHOWN]
        is_new = has_nan(results) & ~has_nan(operands) & earlier.equals(0)
        self._has_made_one.store(is_new.choose(1, earlier))
        site = _Operation(place.source, name, len(shown))
        self._tallies.add(site, site, is_new, *shown)

    def _lanes(self, value: int, kind: Instruction) -> list[Word]:
        """Each as the bits of an f32."""
        code, module = self._code, self._code.module
        if kind.opcode in (Op.TypeMatrix, Op.TypeVector):
            inner, count = kind.operands
            parts = (code.emit(Op.CompositeExtract, inner, value, n) for n in range(count))
            return [lane for part in parts for lane in self._lanes(part, module.define(inner))]
        if kind.width != 32:
            value = code.emit(Op.FConvert, code.declare(Op.TypeFloat, 32), value)
        return [Word(code, code.emit_uint(Op.Bitcast, value))]

    def at_end(self) -> None:
        self._tallies.flush()

    def read(self, inspection: Inspection) -> Iterator[Finding]:
        for (source, name, _), failure in self._tallies.failures(inspection):
            operands = np.array(failure.details, np.uint32).view(np.float32)
            listed = ", ".join(map(format_number, operands))
            yield inspection.finding(
                "nan",
                source,
                f"a NaN is made by {name} of {listed}, {failure}",
                operation=name,
                operands=operands.tolist(),
                invocation=failure.invocation,
            )
