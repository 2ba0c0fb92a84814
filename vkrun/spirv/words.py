"""Unsigned 32-bit arithmetic in a module, written with Python's operators.

What is known while the module is built is worked out at once, and emits nothing.
"""

from collections.abc import Callable

from vkrun.spirv.analysis.constants import UNSIGNED_OPERATIONS
from vkrun.spirv.builder import ModuleBuilder
from vkrun.spirv.generated_grammar import Op, StorageClass

ALL_ONES = 0xFFFFFFFF
# The right operand with which each operation gives its left one.
_NEUTRAL = {Op.IMul: 1, Op.UDiv: 1, Op.BitwiseAnd: ALL_ONES} | dict.fromkeys(
    [Op.IAdd, Op.ISub, Op.BitwiseOr, Op.BitwiseXor, Op.ShiftLeftLogical, Op.ShiftRightLogical], 0
)


def _arithmetic(opcode: int) -> Callable[["Word", "Word | int"], "Word"]:
    def apply(left: "Word", other: "Word | int") -> "Word":
        code, right = left.code, as_word(left.code, other)
        if left.known is not None and right.known is not None:
            return Word(code, known=UNSIGNED_OPERATIONS[opcode](left.known, right.known))
        if right.known == _NEUTRAL.get(opcode, -1):
            return left
        return Word(code, code.emit_uint(opcode, left.id, right.id))

    return apply


def _comparison(opcode: int) -> Callable[["Word", "Word | int"], "Truth"]:
    def compare(left: "Word", other: "Word | int") -> "Truth":
        code, right = left.code, as_word(left.code, other)
        if left.known is not None and right.known is not None:
            return Truth(code, known=bool(UNSIGNED_OPERATIONS[opcode](left.known, right.known)))
        return Truth(code, code.emit_bool(opcode, left.id, right.id))

    return compare


class Word:
    """A number: the result of an instruction, or else one that is `known`."""

    def __init__(self, code: ModuleBuilder, result: int = 0, known: int | None = None) -> None:
        self.code, self._result = code, result
        self.known = None if known is None else known & ALL_ONES

    @property
    def id(self) -> int:
        return self._result if self.known is None else self.code.constant(self.known)

    __add__ = _arithmetic(Op.IAdd)
    __sub__ = _arithmetic(Op.ISub)
    __mul__ = _arithmetic(Op.IMul)
    __floordiv__ = _arithmetic(Op.UDiv)
    __mod__ = _arithmetic(Op.UMod)
    __lshift__ = _arithmetic(Op.ShiftLeftLogical)
    __rshift__ = _arithmetic(Op.ShiftRightLogical)
    __xor__ = _arithmetic(Op.BitwiseXor)
    __and__ = _arithmetic(Op.BitwiseAnd)
    __or__ = _arithmetic(Op.BitwiseOr)
    __lt__ = _comparison(Op.ULessThan)
    __gt__ = _comparison(Op.UGreaterThan)
    equals = _comparison(Op.IEqual)
    differs = _comparison(Op.INotEqual)

    def __invert__(self) -> "Word":
        return self ^ ALL_ONES

    def at_most(self, other: "Word | int") -> "Word":
        return (self < other).choose(self, other)

    def hashed(self) -> "Word":
        """Return a hash in which every bit depends on every other. Only 0 gives 0."""
        mixed = (self ^ self >> 16) * 0x9E3779B1
        mixed = (mixed ^ mixed >> 15) * 0x2C9277B5
        return mixed ^ mixed >> 16


class Truth:
    """A boolean: the result of an instruction, or else one that is `known`."""

    def __init__(self, code: ModuleBuilder, result: int = 0, known: bool | None = None) -> None:
        self._code, self.id, self.known = code, result, known

    @property
    def value(self) -> int:
        """Its id, which is that of a constant if it is known."""
        if self.known is None:
            return self.id
        opcode = Op.ConstantTrue if self.known else Op.ConstantFalse
        return self._code.declare(opcode, self._code.declare(Op.TypeBool))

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
        if first is second or (first.known is not None and first.known == second.known):
            return first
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
