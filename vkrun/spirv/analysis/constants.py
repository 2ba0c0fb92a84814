"""The values of a module's constants, specialization expressions included."""

import operator
import struct
from collections.abc import Callable

from vkrun.base.integers import truncating_division
from vkrun.spirv.generated_grammar import Op
from vkrun.spirv.module import Instruction, Module, malformed

FLOAT_CODES = {"f16": "<e", "f32": "<f", "f64": "<d"}  # For `struct`.
# Bits of a scalar, or the ids of a composite's parts.
_Value = int | tuple[int, ...]


UNSIGNED_OPERATIONS: dict[int, Callable[..., int]] = {
    Op.IAdd: operator.add,
    Op.ISub: operator.sub,
    Op.IMul: operator.mul,
    Op.UDiv: operator.floordiv,
    Op.UMod: operator.mod,
    Op.SNegate: operator.neg,
    Op.Not: operator.invert,
    Op.UConvert: operator.pos,
    Op.ShiftLeftLogical: lambda a, b: a << min(b, 64),
    Op.ShiftRightLogical: operator.rshift,
    Op.BitwiseOr: operator.or_,
    Op.BitwiseXor: operator.xor,
    Op.BitwiseAnd: operator.and_,
    Op.LogicalOr: operator.or_,
    Op.LogicalAnd: operator.and_,
    Op.LogicalNot: operator.not_,
    Op.LogicalEqual: operator.eq,
    Op.LogicalNotEqual: operator.ne,
    Op.IEqual: operator.eq,
    Op.INotEqual: operator.ne,
    Op.ULessThan: operator.lt,
    Op.UGreaterThan: operator.gt,
    Op.ULessThanEqual: operator.le,
    Op.UGreaterThanEqual: operator.ge,
    Op.Select: lambda condition, a, b: a if condition else b,
}
SIGNED_OPERATIONS: dict[int, Callable[..., int]] = {
    Op.SDiv: truncating_division,
    Op.SRem: lambda a, b: a - b * truncating_division(a, b),
    Op.SMod: operator.mod,
    Op.SConvert: operator.pos,
    Op.ShiftRightArithmetic: operator.rshift,
    Op.SLessThan: operator.lt,
    Op.SGreaterThan: operator.gt,
    Op.SLessThanEqual: operator.le,
    Op.SGreaterThanEqual: operator.ge,
}
_SHIFTS = Op.ShiftLeftLogical, Op.ShiftRightLogical, Op.ShiftRightArithmetic


def signed(bits: int, width: int) -> int:
    return bits - (bits >> (width - 1) << width)


def decode(bits: int, type_name: str) -> bool | int | float:
    """Return the number that the bits of a scalar stand for."""
    if type_name == "bool":
        return bool(bits)
    if type_name == "bf16":
        return decode(bits << 16, "f32")
    if code := FLOAT_CODES.get(type_name):
        return float(struct.unpack_from(code, bits.to_bytes(8, "little"))[0])
    return signed(bits, int(type_name[1:])) if type_name[0] == "i" else bits


class Constants:
    """The value of each constant in a module, where that is defined."""

    def __init__(self, module: Module) -> None:
        self._module = module
        self._values: dict[int, _Value] = {}
        for instruction in module.instructions:
            if instruction.opcode == Op.Function:
                break
            value = self._evaluate(instruction)
            if isinstance(value, int):
                value &= (1 << self.width(instruction.result)) - 1
            if value is not None:
                self._values[instruction.result] = value

    def bits(self, target: int) -> int | None:
        """Return the value of a scalar constant, unsigned; None for any other id."""
        value = self._values.get(target)
        return value if isinstance(value, int) else None

    def integer(self, target: int) -> int:
        value = self.bits(target)
        if value is None:
            raise malformed(f"%{target} should be an integer constant with a defined value")
        return value

    def parts(self, target: int) -> list[int]:
        """Return the integers in a composite constant, or an empty list for any other id."""
        value = self._values.get(target)
        return [self.integer(part) for part in value] if isinstance(value, tuple) else []

    def width(self, target: int) -> int:
        kind = self._module.type_of(target)
        return min(max(kind.width, 1), 64) if kind.opcode in (Op.TypeInt, Op.TypeFloat) else 1

    def _evaluate(self, instruction: Instruction) -> _Value | None:
        match instruction.opcode:
            case Op.Constant | Op.SpecConstant:
                low, high, *_ = *instruction.operands, 0
                return high << 32 | low
            case Op.ConstantTrue | Op.SpecConstantTrue:
                return 1
            case Op.ConstantFalse | Op.SpecConstantFalse | Op.ConstantNull:
                return 0
            case Op.ConstantComposite | Op.SpecConstantComposite:
                return instruction.constituents
            case Op.SpecConstantOp if instruction.parameters:
                return self._operation(instruction.operation, instruction.parameters)
        return None

    def _operation(self, opcode: int, operands: tuple[int, ...]) -> _Value | None:
        first, *others = operands
        if opcode == Op.CompositeExtract:
            value = self._values.get(first)
            for index in others:
                if not isinstance(value, tuple) or index >= len(value):
                    return None
                value = self._values.get(value[index])
            return value
        function = UNSIGNED_OPERATIONS.get(opcode) or SIGNED_OPERATIONS.get(opcode)
        if function is None or any(self.bits(operand) is None for operand in operands):
            return None
        values = [self.integer(operand) for operand in operands]
        if opcode in _SHIFTS and values[-1] >= self.width(first):
            return None  # The result is undefined, so a driver may get any value.
        if opcode in SIGNED_OPERATIONS:
            values = [signed(v, self.width(o)) for v, o in zip(values, operands, strict=True)]
        try:
            return int(function(*values))
        except (ArithmeticError, TypeError, ValueError):  # Undefined, or the wrong operand count.
            return None
