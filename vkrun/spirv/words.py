"""Unsigned 32-bit arithmetic in a module, written with Python's operators.

What is known while the module is built is worked out at once, and emits nothing.
"""

from vkrun.spirv.analysis.constants import UNSIGNED_OPERATIONS
from vkrun.spirv.builder import ModuleBuilder
from vkrun.spirv.generated_grammar import Op, StorageClass

ALL_ONES = 0xFFFFFFFF
# The right operand with which each operation gives its left one.
_NEUTRAL = {Op.IMul: 1, Op.UDiv: 1, Op.BitwiseAnd: ALL_ONES} | dict.fromkeys(
    [Op.IAdd, Op.ISub, Op.BitwiseOr, Op.BitwiseXor, Op.ShiftLeftLogical, Op.ShiftRightLogical], 0
)


class Word:
    """A number: the result of an instruction, or else one that is `known`."""

    def __init__(self, code: ModuleBuilder, result: int = 0, known: int | None = None) -> None:
        self._code, self._result = code, result
        self.known = None if known is None else known & ALL_ONES

    @property
    def id(self) -> int:
        return self._result if self.known is None else self._code.constant(self.known)

    def _apply(self, opcode: int, right: "Word | int") -> "Word":
        other = as_word(self._code, right)
        if self.known is not None and other.known is not None:
            return Word(self._code, known=UNSIGNED_OPERATIONS[opcode](self.known, other.known))
        if other.known == _NEUTRAL.get(opcode, -1):
            return self
        return Word(self._code, self._code.emit_uint(opcode, self.id, other.id))

    def _compare(self, opcode: int, right: "Word | int") -> "Truth":
        other = as_word(self._code, right)
        if self.known is not None and other.known is not None:
            return Truth(
                self._code, known=bool(UNSIGNED_OPERATIONS[opcode](self.known, other.known))
            )
        return Truth(self._code, self._code.emit_bool(opcode, self.id, other.id))

    def __add__(self, other: "Word | int") -> "Word":
        return self._apply(Op.IAdd, other)

    def __sub__(self, other: "Word | int") -> "Word":
        return self._apply(Op.ISub, other)

    def __mul__(self, other: "Word | int") -> "Word":
        return self._apply(Op.IMul, other)

    def __floordiv__(self, other: "Word | int") -> "Word":
        return self._apply(Op.UDiv, other)

    def __mod__(self, other: "Word | int") -> "Word":
        return self._apply(Op.UMod, other)

    def __lshift__(self, other: "Word | int") -> "Word":
        return self._apply(Op.ShiftLeftLogical, other)

    def __rshift__(self, other: "Word | int") -> "Word":
        return self._apply(Op.ShiftRightLogical, other)

    def __xor__(self, other: "Word | int") -> "Word":
        return self._apply(Op.BitwiseXor, other)

    def __and__(self, other: "Word | int") -> "Word":
        return self._apply(Op.BitwiseAnd, other)

    def __or__(self, other: "Word | int") -> "Word":
        return self._apply(Op.BitwiseOr, other)

    def __lt__(self, other: "Word | int") -> "Truth":
        return self._compare(Op.ULessThan, other)

    def __gt__(self, other: "Word | int") -> "Truth":
        return self._compare(Op.UGreaterThan, other)

    def equals(self, other: "Word | int") -> "Truth":
        return self._compare(Op.IEqual, other)

    def differs(self, other: "Word | int") -> "Truth":
        return self._compare(Op.INotEqual, other)

    def __invert__(self) -> "Word":
        return self ^ ALL_ONES

    def at_most(self, other: "Word | int") -> "Word":
        return (self < other).choose(self, other)

    def scrambled(self) -> "Word":
        """A hash in which every bit depends on every other. Only 0 gives 0."""
        mixed = (self ^ self >> 16) * 0x9E3779B1
        mixed = (mixed ^ mixed >> 15) * 0x2C9277B5
        return mixed ^ mixed >> 16


class Truth:
    """A boolean: the result of an instruction, or else one that is `known`."""

    def __init__(self, code: ModuleBuilder, result: int = 0, known: bool | None = None) -> None:
        self._code, self.id, self.known = code, result, known

    def __and__(self, other: "Truth") -> "Truth":
        if self.known is False or other.known:
            return self
        if self.known or other.known is False:
            return other
        return Truth(self._code, self._code.emit_bool(Op.LogicalAnd, self.id, other.id))

    def __or__(self, other: "Truth") -> "Truth":
        if self.known or other.known is False:
            return self
        if self.known is False or other.known:
            return other
        return Truth(self._code, self._code.emit_bool(Op.LogicalOr, self.id, other.id))

    def __invert__(self) -> "Truth":
        if self.known is not None:
            return Truth(self._code, known=not self.known)
        return Truth(self._code, self._code.emit_bool(Op.LogicalNot, self.id))

    def choose(self, if_true: Word | int, if_false: Word | int) -> Word:
        first, second = as_word(self._code, if_true), as_word(self._code, if_false)
        if self.known is not None:
            return first if self.known else second
        return Word(self._code, self._code.emit_uint(Op.Select, self.id, first.id, second.id))


class Register:
    """A word that each invocation keeps to itself, across blocks and functions. It starts at 0."""

    def __init__(self, code: ModuleBuilder) -> None:
        self._code = code
        self._variable = code.variable(StorageClass.Private, code.uint, code.constant(0))

    @property
    def value(self) -> Word:
        return Word(self._code, self._code.emit_uint(Op.Load, self._variable))

    def store(self, value: Word | int) -> None:
        self._code.add(Op.Store, self._variable, as_word(self._code, value).id)


def as_word(code: ModuleBuilder, value: Word | int) -> Word:
    return value if isinstance(value, Word) else Word(code, known=value)
