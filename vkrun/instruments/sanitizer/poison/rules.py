"""The operands for which SPIR-V, GLSL.std.450 or Vulkan leave a result undefined.

A function that the specifications define as NaN outside its domain, such as `sqrt`, is not here.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from vkrun.instruments.sanitizer.checked_code import CheckedCode
from vkrun.instruments.sanitizer.poison import lanes
from vkrun.instruments.sanitizer.poison.numbers import Number, numbers_of
from vkrun.spirv.generated_grammar import Decoration, Op
from vkrun.spirv.generated_grammar import GlslStd450 as Glsl
from vkrun.spirv.host_features import SIGNED_REMAINDERS
from vkrun.spirv.module import Instruction, make
from vkrun.spirv.words import Truth

_LARGEST_EXPONENT = {16: 16, 32: 128, 64: 1024}


class Rule(NamedTuple):
    """When one operation is undefined."""

    operation: str  # What a finding calls it, with a field for each operand.
    reason: str
    # It takes the width of the result and one lane of each operand. A few have code of their own.
    is_undefined: Callable[..., Truth] | None = None
    kind: str = "u"  # How integers are read.
    positions: tuple[int, ...] = (0, 1)  # The operands that matter.


class Verdict(NamedTuple):
    """Whether one lane of a result is undefined, and the operands that decide it."""

    is_undefined: Truth
    operands: list[Number]


def _is_zero(width: int, dividend: Number, divisor: Number) -> Truth:
    return divisor.equals(0)


def _overflows(width: int, dividend: Number, divisor: Number) -> Truth:
    return divisor.equals(0) | (divisor.equals(-1) & dividend.equals(-(1 << width - 1)))


def _has_a_negative(width: int, dividend: Number, divisor: Number) -> Truth:
    return (divisor < 1) | (dividend < 0)


def _is_oversized(width: int, value: Number, amount: Number) -> Truth:
    return amount >= width


def _leaves_its_word(width: int, offset: Number, count: Number) -> Truth:
    return (offset > width) | (count > width) | (offset.as_word() + count.as_word() > width)


def _does_not_fit(width: int, x: Number, *, is_signed: bool) -> Truth:
    """Emit whether a float, once it is rounded towards zero, lies outside an integer's range."""
    least, end = (-(2 ** (width - 1)), 2 ** (width - 1)) if is_signed else (0, 2**width)
    real = np.float64 if x.width == 64 else np.float32
    lowest: float = min(float(np.nextafter(real(least - 1), real(0))), least)
    return x.is_not_finite() | (x < lowest) | (x >= float(end))


def _is_too_large(width: int, x: Number, exponent: Number) -> Truth:
    code, largest = x.code, _LARGEST_EXPONENT[width]
    shift, bias = (20, 1023) if x.width == 64 else (23, 127)
    stored = (x.words()[-1] & 0x7FFFFFFF) >> shift
    is_normal = stored.differs(0) & ~x.is_not_finite()
    fits = stored + exponent.as_word() < code.word(bias + largest)
    return (exponent > largest) | (is_normal & (exponent > 0) & ~fits)


def _wraps(width: int, a: Number, b: Number, *, opcode: int) -> Truth:
    """Emit whether the exact sum, difference or product of two integers does not fit."""
    code, is_signed = a.code, a.kind == "i"
    least = -(1 << width - 1) if is_signed else 0

    def number(operation: int, *operands: int) -> Number:
        return Number(code, code.emit(operation, a.type, *operands), a.type, a.kind, None)

    result = number(opcode, a.id, b.id)
    if width < 32:
        return (result < least) | (result > least + (1 << width) - 1)
    if opcode == Op.IAdd:
        return ((b > 0) & (result < a)) | ((b < 0) & (result > a))
    if opcode == Op.ISub:
        return ((b > 0) & (result > a)) | ((b < 0) & (result < a))
    # A product fits if dividing it gives the other factor. Dividing by 0 or -1 could trap.
    negates = b.equals(-1) if is_signed else ~code.true
    can_divide = ~(b.equals(0) | negates)
    divisor = code.emit(Op.Select, b.type, can_divide.value, b.id, b.constant(1))
    factor = number(Op.SDiv if is_signed else Op.UDiv, result.id, divisor)
    return (can_divide & ~factor.equals(a)) | (negates & a.equals(least))


_BY_ZERO = "the divisor is 0"
_NO_QUOTIENT = "the divisor is 0, or the quotient does not fit"
_SHIFTS = {Op.ShiftLeftLogical: "<<", Op.ShiftRightLogical: ">>", Op.ShiftRightArithmetic: ">>"}
_FIELDS = {Op.BitFieldInsert: (2, 3), Op.BitFieldSExtract: (1, 2), Op.BitFieldUExtract: (1, 2)}
_SIGNED_REMAINDER = Rule("{} % {}", _NO_QUOTIENT, _overflows, "i")
_RULES = {
    Op.UDiv: Rule("{} / {}", _BY_ZERO, _is_zero),
    Op.SDiv: Rule("{} / {}", _NO_QUOTIENT, _overflows, "i"),
    **dict.fromkeys([Op.UMod, Op.FRem, Op.FMod], Rule("{} % {}", _BY_ZERO, _is_zero)),
    **dict.fromkeys(
        [Op.SRem, Op.SMod],
        Rule("{} % {}", "an operand is negative, or the divisor is 0", _has_a_negative, "i"),
    ),
    **{
        opcode: Rule(f"{{}} {sign} {{}}", "it shifts by the whole width or more", _is_oversized)
        for opcode, sign in _SHIFTS.items()
    },
    **{
        opcode: Rule(
            "a bit field from bit {} with {} bits",
            "it leaves its integer",
            _leaves_its_word,
            "u",
            at,
        )
        for opcode, at in _FIELDS.items()
    },
    **{
        opcode: Rule(
            f"converting {{}} to {what} integer",
            "it is out of range",
            functools.partial(_does_not_fit, is_signed=opcode == Op.ConvertFToS),
            positions=(0,),
        )
        for opcode, what in ((Op.ConvertFToS, "a signed"), (Op.ConvertFToU, "an unsigned"))
    },
}
_CLAMP = Rule(
    "clamp({}, {}, {})",
    "the minimum is above the maximum",
    lambda _, x, a, b: a > b,
    "u",
    (0, 1, 2),
)
_FREXP = Rule("frexp({})", "it is not finite", lambda _, x: x.is_not_finite(), positions=(0,))
_FUNCTIONS = {
    Glsl.Pow: Rule(
        "pow({}, {})",
        "the base is negative, or is 0 with an exponent that is not positive",
        lambda _, x, y: (x < 0) | (x.equals(0) & ~(y > 0)),
    ),
    Glsl.Atan2: Rule("atan({}, {})", "both are 0", lambda _, y, x: y.equals(0) & x.equals(0)),
    **dict.fromkeys([Glsl.FClamp, Glsl.NClamp, Glsl.UClamp], _CLAMP),
    Glsl.SClamp: _CLAMP._replace(kind="i"),
    Glsl.SmoothStep: Rule(
        "smoothstep({}, {}, {})",
        "the first edge is not below the second",
        lambda _, a, b, x: a >= b,
        positions=(0, 1, 2),
    ),
    Glsl.Ldexp: Rule(
        "ldexp({}, {})", "the exponent or the result is too large", _is_too_large, "i"
    ),
    **dict.fromkeys([Glsl.Frexp, Glsl.FrexpStruct], _FREXP),
}
_INDEXED = Rule("component {} of a vector", "it has fewer")
_SINGULAR = Rule("the inverse of a matrix with the determinant {}", "it is singular")
_ARITHMETIC = {Op.IAdd: "+", Op.ISub: "-", Op.IMul: "*"}
_PROMISES = {Decoration.NoSignedWrap: "i", Decoration.NoUnsignedWrap: "u"}


def judge(code: CheckedCode, instruction: Instruction) -> tuple[Rule, list[Verdict]] | None:
    """Emit the test of an instruction, and return its rule and a verdict for each lane.

    One verdict stands for all the lanes. It returns None if no operands can make it undefined.
    """
    if instruction.opcode == Op.SpecConstantOp:
        return judge(
            code,
            make(
                instruction.operation,
                instruction.result_type,
                instruction.result,
                *instruction.parameters,
            ),
        )
    opcode, operands, module = instruction.opcode, instruction.operands, code.module
    if opcode in lanes.READERS or opcode in lanes.BALLOT_READERS:
        operation, reason, is_undefined, shown = lanes.judge(code, instruction)
        numbers = [Number(code, each.id, code.uint, "i", None) for each in shown]
        return Rule(operation, reason), [Verdict(is_undefined, numbers)]
    if opcode in (Op.VectorExtractDynamic, Op.VectorInsertDynamic):
        [index], length = numbers_of(code, operands[-1], "u"), module.type_of(operands[0])
        return _INDEXED, [Verdict(index >= length.component_count, [index])]
    rule = _RULES.get(opcode)
    if opcode == Op.ExtInst and instruction.set in code.usage.glsl_sets:
        rule, operands = _FUNCTIONS.get(instruction.instruction), instruction.arguments
        if instruction.instruction == Glsl.MatrixInverse:
            element = module.define(module.type_of(*operands).column_type).component_type
            value = code.emit(Op.ExtInst, element, instruction.set, Glsl.Determinant, *operands)
            determinant = Number(code, value, element, "f", None)
            return _SINGULAR, [Verdict(determinant.equals(0), [determinant])]
    elif opcode in (Op.SRem, Op.SMod) and SIGNED_REMAINDERS in code.host_features:
        rule = _SIGNED_REMAINDER
    elif opcode in _ARITHMETIC:
        return _judge_promises(code, instruction)
    return (rule, _verdicts(code, instruction, rule, operands)) if rule else None


def _judge_promises(
    code: CheckedCode, instruction: Instruction
) -> tuple[Rule, list[Verdict]] | None:
    """Emit the test of an operation that is marked as not wrapping, in one way or in both."""
    opcode, judged = instruction.opcode, None
    reason = "it overflows, and the module promises that it does not"
    for kind in (y for x, y in _PROMISES.items() if code.module.has(instruction.result, x)):
        wraps = functools.partial(_wraps, opcode=opcode)
        rule = Rule(f"{{}} {_ARITHMETIC[opcode]} {{}}", reason, wraps, kind)
        verdicts = _verdicts(code, instruction, rule, instruction.operands)
        if judged:
            pairs = zip(judged[1], verdicts, strict=True)
            verdicts = [Verdict(x.is_undefined | y.is_undefined, y.operands) for x, y in pairs]
        judged = rule, verdicts
    return judged


def _verdicts(
    code: CheckedCode, instruction: Instruction, rule: Rule, operands: Sequence[int]
) -> list[Verdict]:
    """Emit a rule's test of each lane. A cooperative matrix gets none."""
    module, test = code.module, rule.is_undefined
    if test is None or module.type_of(operands[0]).opcode == Op.TypeCooperativeMatrixKHR:
        return []
    columns = [numbers_of(code, operands[position], rule.kind) for position in rule.positions]
    sized = module.type_of(operands[0] if instruction.opcode == Op.ExtInst else instruction.result)
    width = (module.define(sized.component_type) if sized.opcode == Op.TypeVector else sized).width
    return [Verdict(test(width, *row), [*row]) for row in zip(*columns, strict=True)]


def shown(value: float) -> str:
    """Return an operand as a finding shows it."""
    if isinstance(value, float) and math.isfinite(value):
        return f"{value:.9g}"
    return str(value)
