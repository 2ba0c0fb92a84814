"""The first instruction of each invocation that makes a NaN from numbers."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from vkrun.instruments.findings import Finding
from vkrun.instruments.sanitizer.check import Check, CheckedDispatch, LogWords
from vkrun.instruments.sanitizer.checked_code import CheckedCode
from vkrun.instruments.sanitizer.counters import FailureCounters
from vkrun.spirv.analysis.accesses import Located, SourceLine
from vkrun.spirv.generated_grammar import GlslStd450 as Glsl
from vkrun.spirv.generated_grammar import Op
from vkrun.spirv.module import Instruction, names_of, op_name
from vkrun.spirv.words import Register, Truth, Word

_BY_LANE = Op.FAdd, Op.FSub, Op.FMul, Op.FDiv, Op.FRem, Op.FMod, Op.VectorTimesScalar
_ACROSS_LANES = (
    *(Op.Dot, Op.OuterProduct, Op.MatrixTimesScalar, Op.MatrixTimesVector),
    *(Op.VectorTimesMatrix, Op.MatrixTimesMatrix),
)
_ACROSS_INVOCATIONS = Op.GroupNonUniformFAdd, Op.GroupNonUniformFMul, Op.CooperativeMatrixMulAddKHR
# The functions of GLSL.std.450 that can make a NaN.
_FUNCTIONS_BY_LANE = (
    *(Glsl.Fract, Glsl.Sin, Glsl.Cos, Glsl.Tan, Glsl.Asin, Glsl.Acos, Glsl.Atan2, Glsl.Sinh),
    *(Glsl.Cosh, Glsl.Tanh, Glsl.Asinh, Glsl.Acosh, Glsl.Atanh, Glsl.Pow, Glsl.Exp, Glsl.Log),
    *(Glsl.Exp2, Glsl.Log2, Glsl.Sqrt, Glsl.InverseSqrt, Glsl.FMix, Glsl.SmoothStep, Glsl.Fma),
)
_FUNCTIONS_ACROSS_LANES = (
    *(Glsl.Determinant, Glsl.MatrixInverse, Glsl.Length, Glsl.Distance, Glsl.Cross),
    *(Glsl.Normalize, Glsl.Reflect, Glsl.Refract),
)
_FUNCTIONS = {x: names_of(Glsl)[x].lower() for x in _FUNCTIONS_BY_LANE + _FUNCTIONS_ACROSS_LANES}
_FUNCTIONS |= {Glsl.Atan2: "atan", Glsl.FMix: "mix", Glsl.MatrixInverse: "inverse"}  # As in GLSL.
_MAX_SHOWN = 8
_INFINITY = 0x7F800000


class _NanSite(NamedTuple):
    """One operation in the code that can make a NaN."""

    source: SourceLine
    name: str
    operands: int  # How many numbers are shown.


class NanCheck(Check):
    """Reports where a NaN is first made. It compares bits, as a driver may assume there is none."""

    def __init__(self, code: CheckedCode) -> None:
        self._code, self._counters = code, FailureCounters[_NanSite](code)
        self._has_made_one = Register(code)

    def after(self, place: Located) -> None:
        code, instruction, opcode = self._code, place.instruction, place.instruction.opcode
        if opcode == Op.ExtInst and instruction.set in code.usage.glsl_sets:
            name, operands = _FUNCTIONS.get(instruction.instruction), instruction.arguments
            is_by_lane = instruction.instruction in _FUNCTIONS_BY_LANE
        else:
            name = op_name(opcode) if opcode in _BY_LANE + _ACROSS_LANES else None
            operands, is_by_lane = instruction.operands, opcode in _BY_LANE
        is_matrix = (
            name and code.module.type_of(instruction.result).opcode == Op.TypeCooperativeMatrixKHR
        )
        if opcode in _ACROSS_INVOCATIONS or is_matrix:
            code.note_unchecked("computes across a subgroup, where a new NaN is not seen")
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

        earlier, shown = self._has_made_one.value, operands[:_MAX_SHOWN]
        is_new = has_nan(results) & ~has_nan(operands) & earlier.equals(0)
        self._has_made_one.store(is_new.choose(1, earlier))
        site = _NanSite(place.source, name, len(shown))
        self._counters.add(site, site, is_new, *shown)

    def _lanes(self, value: int, kind: Instruction) -> list[Word]:
        """Emit each number of a value as the bits of an f32."""
        code, module = self._code, self._code.module
        if kind.opcode in (Op.TypeMatrix, Op.TypeVector):
            inner, count = kind.operands
            parts = (code.emit(Op.CompositeExtract, inner, value, n) for n in range(count))
            return [lane for part in parts for lane in self._lanes(part, module.define(inner))]
        if kind.width != 32:
            value = code.emit(Op.FConvert, code.declare(Op.TypeFloat, 32), value)
        return [Word(code, code.emit_uint(Op.Bitcast, value))]

    def decode(self, dispatch: CheckedDispatch, log: LogWords) -> Iterator[Finding]:
        for (source, name, _), failure in self._counters.failures(dispatch, log):
            operands = np.array(failure.details, np.uint32).view(np.float32)
            listed = ", ".join(str(each).removesuffix(".0") for each in operands)
            yield dispatch.finding(
                "nan",
                source,
                f"a NaN is made by {name} of {listed}, {failure}",
                operation=name,
                operands=operands.tolist(),
                invocation=failure.invocation,
            )
