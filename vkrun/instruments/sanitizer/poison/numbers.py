"""The scalars of an operand, of any type, with the comparisons that the rules need."""

import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any

from vkrun.instruments.sanitizer.checked_code import CheckedCode
from vkrun.spirv.analysis.constants import decode
from vkrun.spirv.generated_grammar import Op
from vkrun.spirv.words import Truth, Word

_FLOAT_CODES = {32: "<f", 64: "<d"}


def _comparison(
    function: Callable[[Any, Any], bool], **opcodes: int
) -> Callable[["Number", "Number | float"], Truth]:
    def compare(left: "Number", other: "Number | float") -> Truth:
        code, known = left.code, other.known if isinstance(other, Number) else other
        if left.known is not None and known is not None:
            return Truth(code, known=function(left.known, known))
        right = other.id if isinstance(other, Number) else left.constant(other)
        return Truth(code, code.emit_bool(opcodes[left.kind], left.id, right))

    return compare


class Number:
    """One scalar, in at least 32 bits. `kind` is "f", or "i" or "u" for how to read an integer."""

    def __init__(
        self, code: CheckedCode, value: int, type_id: int, kind: str, bits: int | None
    ) -> None:
        """Widen a scalar of the module. `bits` is its value, if it is a constant."""
        scalar = code.analysis.layouts.scalar(type_id)
        self.code, self.id, self.type, self.kind = code, value, type_id, kind
        self.width = 8 * scalar.size  # That of the original.
        name = scalar.name if kind == "f" else f"{kind}{self.width}"
        self.known = None if bits is None or name.startswith("f8") else decode(bits, name)
        if self.width < 32:
            self.type = code.declare(Op.TypeFloat, 32) if kind == "f" else code.uint
            conversion = {"f": Op.FConvert, "i": Op.SConvert, "u": Op.UConvert}[kind]
            self.id = code.emit(conversion, self.type, value)
        elif kind == "u" and scalar.name[0] == "i":
            self.type = code.declare(Op.TypeInt, self.width, 0)
            self.id = code.emit(Op.Bitcast, self.type, value)

    __lt__ = _comparison(operator.lt, f=Op.FOrdLessThan, i=Op.SLessThan, u=Op.ULessThan)
    __gt__ = _comparison(operator.gt, f=Op.FOrdGreaterThan, i=Op.SGreaterThan, u=Op.UGreaterThan)
    __ge__ = _comparison(
        operator.ge, f=Op.FOrdGreaterThanEqual, i=Op.SGreaterThanEqual, u=Op.UGreaterThanEqual
    )
    equals = _comparison(operator.eq, f=Op.FOrdEqual, i=Op.IEqual, u=Op.IEqual)

    @property
    def wide_type(self) -> str:
        """The name of the type that its `words` have, such as "i32"."""
        return f"{self.kind}{max(self.width, 32)}"

    def constant(self, value: float) -> int:
        """Return the id of a constant with which it can be compared."""
        width = max(self.width, 32)
        if self.kind == "f":
            value = int.from_bytes(struct.pack(_FLOAT_CODES[width], value), "little")
        words = (int(value) >> shift & 0xFFFFFFFF for shift in range(0, width, 32))
        return self.code.declare(Op.Constant, self.type, *words)

    def words(self) -> list[Word]:
        """Emit its bits, the low word first."""
        code = self.code
        if self.width == 64:
            pair = code.declare(Op.TypeVector, code.uint, 2)
            return code.parts(code.emit(Op.Bitcast, pair, self.id), 2)
        is_word = self.type == code.uint
        return [Word(code, self.id if is_word else code.emit_uint(Op.Bitcast, self.id))]

    def as_word(self) -> Word:
        """Emit an integer as a word. One that does not fit becomes the largest."""
        if self.known is not None:
            return self.code.word(min(int(self.known), 0xFFFFFFFF))
        low, *high = self.words()
        return high[0].equals(0).choose(low, 0xFFFFFFFF) if high else low

    def is_not_finite(self) -> Truth:
        """Emit whether it is infinite or NaN. It goes by bits, as a driver may assume neither."""
        exponent = 0x7FF00000 if self.width == 64 else 0x7F800000
        return (self.words()[-1] & exponent).equals(exponent)


def numbers_of(code: CheckedCode, value: int, kind: str) -> list[Number]:
    """Emit the lanes of a scalar or a vector. `kind` says how to read integers."""
    declared, constants = code.module.type_of(value), code.analysis.constants
    is_vector = declared.opcode == Op.TypeVector
    element = declared.component_type if is_vector else declared.result
    kind = "f" if code.module.define(element).opcode == Op.TypeFloat else kind
    if not is_vector:
        return [Number(code, value, element, kind, constants.bits(value))]
    source = code.module.define(value)
    if source.opcode in (Op.ConstantComposite, Op.SpecConstantComposite, Op.CompositeConstruct):
        return [lane for part in source.constituents for lane in numbers_of(code, part, kind)]
    lanes = range(declared.component_count)
    parts = (code.emit(Op.CompositeExtract, element, value, lane) for lane in lanes)
    return [Number(code, part, element, kind, constants.bits(value)) for part in parts]


def values_in(words: Sequence[int], types: Sequence[str]) -> list[float]:
    """Return the numbers whose `words` follow each other, given the `wide_type` of each."""
    rest, values = iter(words), list[float]()
    for name in types:
        bits = sum(next(rest) << shift for shift in range(0, int(name[1:]), 32))
        values.append(decode(bits, name))
    return values
