"""A value of any shape as an array of lanes, and elementwise arithmetic on it.

A scalar has the shape (). A type that the device lacks is carried in 32 bits, and brought back to
its own precision after each op.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xdsl.ir import SSAValue

from vkrun.base import integers
from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.codegen.core import folding
from vkrun.compilers.mlir.codegen.core.builder import Builder, Lane, Part, parts_of, type_of
from vkrun.compilers.mlir.target import WIDTH

PREDICATES = {
    "cmpi": [*ir.INTEGER_PREDICATES],
    "cmpf": [
        *("false", "oeq", "ogt", "oge", "olt", "ole", "one", "ord", "ueq", "ugt", "uge", "ult"),
        *("ule", "une", "uno", "true"),
    ],
}
_LOGICAL = {"arith.andi", "arith.ori", "arith.xori", "arith.select"}
# The result of these always fits the type of their operands, so it needs no narrowing.
_EXACT = ("arith.min", "arith.max", "arith.negf", "math.absf", *_LOGICAL)
# A driver may reorder or fuse these unless they are decorated, which only SPIR-V's own ops can be.
_ROUNDING = {
    "arith.addf": "FAdd",
    "arith.subf": "FSub",
    "arith.mulf": "FMul",
    "arith.divf": "FDiv",
    "arith.negf": "FNegate",
    "arith.extf": "FConvert",
    "arith.truncf": "FConvert",
}
_F32_INFINITY = 0x7F800000
_UNSIGNED = {"arith.divui", "arith.remui", "arith.ceildivui", "arith.shrui"}


class _ShortFloat(NamedTuple):
    """How a float of 16 bits or fewer is encoded. Its top bit is the sign."""

    fraction_bits: int
    bias: int
    overflow: int  # The code after the largest number: infinity if there is one, and else NaN.
    nan: int

    @property
    def rebias(self) -> int:
        """The difference between its exponents and those of an f32, as the bits of an f32."""
        return (127 - self.bias) << 23


_FORMATS = {
    "f16": _ShortFloat(10, 15, 0x7C00, 0x7E00),
    "f8E5M2": _ShortFloat(2, 15, 0x7C, 0x7E),
    "f8E4M3FN": _ShortFloat(3, 7, 0x7F, 0x7F),
    # In these, NaN has the code that -0.0 would have.
    "f8E5M2FNUZ": _ShortFloat(2, 16, 0x80, 0x80),
    "f8E4M3FNUZ": _ShortFloat(3, 8, 0x80, 0x80),
    "f8E4M3B11FNUZ": _ShortFloat(3, 11, 0x80, 0x80),
}


@dataclass(frozen=True, eq=False)
class Vector:
    """Lanes of one element type. Its operators emit code, and broadcast as NumPy's do."""

    builder: Builder
    lanes: NDArray[Any]
    element: str

    @staticmethod
    def of(builder: Builder, lanes: object, element: str) -> "Vector":
        return Vector(builder, np.array(lanes, dtype=object), element)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.lanes.shape

    @property
    def lane(self) -> Lane:
        """The only lane."""
        lane: Lane = self.lanes.item()
        return lane

    @property
    def register_type(self) -> str:
        return self.builder.register_type(self.element)

    @property
    def is_paired(self) -> bool:
        """Whether each lane is two words: it is a wide index, or an i64 on a device without any."""
        return self.register_type == ir.WIDE

    @property
    def piece_width(self) -> int:
        return 1 if self.element == "index" else WIDTH  # Indices end up in scalar addresses.

    def with_lanes(self, lanes: object) -> "Vector":
        return Vector(self.builder, np.asarray(lanes, dtype=object), self.element)

    def labelled(self, element: str) -> "Vector":
        """Return the same lanes, as another type that has the same register type."""
        return Vector(self.builder, self.lanes, element)

    def constant(self, number: float) -> "Vector":
        if ir.is_float(self.element):
            return self.with_lanes(float(number))
        return self.with_lanes(integers.wrap(int(number), ir.bits_of(self.element)))

    def broadcast(self, shape: Sequence[int]) -> "Vector":
        return self.with_lanes(np.broadcast_to(self.lanes, shape))

    def reshape(self, shape: Sequence[int]) -> "Vector":
        return self.with_lanes(self.lanes.reshape(shape))

    def transpose(self, axes: Sequence[int]) -> "Vector":
        return self.with_lanes(self.lanes.transpose(axes))

    def __getitem__(self, key: Any) -> "Vector":
        return self.with_lanes(self.lanes[key])

    def pieces(self, width: int) -> Iterator[list[Lane]]:
        """Yield the lanes row by row, at most `width` at a time."""
        for row in self.lanes.reshape(-1, self.shape[-1] if self.shape else 1).tolist():
            for start in range(0, len(row), width):
                yield row[start : start + width]

    def _binary(self, on_floats: str, on_integers: str, other: "Operand") -> "Vector":
        return compute(on_floats if ir.is_float(self.element) else on_integers, self, other)

    def __add__(self, other: "Operand") -> "Vector":
        return self._binary("arith.addf", "arith.addi", other)

    def __sub__(self, other: "Operand") -> "Vector":
        return self._binary("arith.subf", "arith.subi", other)

    def __rsub__(self, other: float) -> "Vector":
        return self.constant(other) - self

    def __mul__(self, other: "Operand") -> "Vector":
        return self._binary("arith.mulf", "arith.muli", other)

    def __truediv__(self, other: "Operand") -> "Vector":
        return compute("arith.divf", self, other)

    def __floordiv__(self, other: "Operand") -> "Vector":
        return compute("arith.divui", self, other)

    def __mod__(self, other: "Operand") -> "Vector":
        return compute("arith.remui", self, other)

    def __and__(self, other: "Operand") -> "Vector":
        return compute("arith.andi", self, other)

    def __or__(self, other: "Operand") -> "Vector":
        return compute("arith.ori", self, other)

    def __xor__(self, other: "Operand") -> "Vector":
        return compute("arith.xori", self, other)

    def __lshift__(self, other: "Operand") -> "Vector":
        return compute("arith.shli", self, other)

    def __rshift__(self, other: "Operand") -> "Vector":
        return compute("arith.shrui", self, other)

    def __lt__(self, other: "Operand") -> "Vector":
        return self._binary("cmpf.olt", "cmpi.slt", other)

    def __gt__(self, other: "Operand") -> "Vector":
        return self._binary("cmpf.ogt", "cmpi.sgt", other)

    def equals(self, other: "Operand") -> "Vector":
        return self._binary("cmpf.oeq", "cmpi.eq", other)

    def choose(self, if_true: "Operand", if_false: "Operand") -> "Vector":
        like = if_true if isinstance(if_true, Vector) else if_false
        assert isinstance(like, Vector)
        choices = [x if isinstance(x, Vector) else like.constant(x) for x in (if_true, if_false)]
        return unroll("arith.select", [self, *choices], like.element)


Operand = Vector | float


def index(builder: Builder, numbers: object) -> Vector:
    return Vector.of(builder, numbers, "index")


def iota(builder: Builder, shape: Sequence[int], axis: int) -> Vector:
    """Return each lane's position along `axis`, ready to broadcast to `shape`."""
    line = [size if each == axis else 1 for each, size in enumerate(shape)]
    return index(builder, range(shape[axis])).reshape(line)


def unroll(name: str, operands: Sequence[Vector], element: str) -> Vector:
    """Emit an op as it is on each piece of its operands, which broadcast as in NumPy."""
    builder, last = operands[0].builder, operands[-1]
    if ir.WIDE in (last.register_type, builder.register_type(element)):
        wide: Vector = builder.in_pairs(name, operands, element)
        return wide
    shape = np.broadcast_shapes(*(each.shape for each in operands))
    register_types, register_type = (
        [each.register_type for each in operands],
        builder.register_type(element),
    )
    indices = last.element == "index" or (last.element == "i32" and not shape)
    family, _, predicate = name.partition(".")
    op, attributes = name, {}
    if family in PREDICATES:
        op, attributes = f"arith.{family}", {"predicate": str(PREDICATES[family].index(predicate))}
    is_exact = ir.is_float(last.element) and not builder.is_fast
    builder.requirements.exact_floats |= is_exact and name not in ("arith.select", "arith.bitcast")
    if is_exact and name in _ROUNDING:
        op, attributes = f"spirv.{_ROUNDING[name]}", {"no_contraction": "unit"}
    # Without this mode a driver may assume that no value is NaN, infinite or -0.0.
    mode = f"SignedZeroInfNanPreserve {ir.bits_of(register_types[-1])}"
    hides = (
        is_exact
        and (name in _ROUNDING or family == "cmpf")
        and mode not in builder.target.float_modes
    )

    def lower(pieces: Sequence[Sequence[Lane]]) -> list[Lane]:
        width = len(pieces[0])
        folded = [folding.fold(name, lanes, last.element) for lanes in zip(*pieces, strict=True)]
        if None not in folded:
            return [lane for lane in folded if lane is not None]
        firsts = [piece[0] for piece in pieces]
        if width > 1 and all(folding.same(x, piece[0]) for piece in pieces for x in piece):
            return lower([[lane] for lane in firsts]) * width
        if indices:
            if (lane := folding.fold_index(builder, name, firsts)) is not None:
                return [lane]
            pieces = [[lane] for lane in folding.aligned_comparison(builder, name, firsts)]
        packed = [builder.pack(*each) for each in zip(pieces, register_types, strict=True)]
        # From constants alone the driver could work out a zero, and then fold `x * 0.0`.
        is_constant = any(
            all(isinstance(x, float) for x in each) for each in zip(*pieces, strict=True)
        )
        if hides or (is_exact and is_constant):
            packed[-1] = _hidden(builder, packed[-1], register_types[-1], width)
        result = builder.pure(op, packed, type_of(register_type, width), **attributes)
        if indices:
            folding.note_alignment(builder, name, firsts, Part(result))
        return parts_of(result, width)

    columns = [each.broadcast(shape).pieces(last.piece_width) for each in operands]
    lanes = [lane for pieces in zip(*columns, strict=True) for lane in lower(pieces)]
    return Vector.of(builder, lanes, element).reshape(shape)


def _hidden(builder: Builder, value: SSAValue, register_type: str, width: int) -> SSAValue:
    """Return the same floats in a form that the driver cannot simplify."""
    ones = builder.pack([Part(builder.hidden(1.0, register_type))] * width, register_type)
    return builder.pure(
        "spirv.FMul", [value, ones], type_of(register_type, width), no_contraction="unit"
    )


def _extreme(name: str, a: Vector, b: Vector) -> Vector:
    """Emit maximumf or minimumf. They order the two zeros, which differ only in one bit."""
    if a.register_type == "f16":
        wide = [unroll("arith.extf", [each], "f32") for each in (a, b)]
        return unroll("arith.truncf", [_extreme(name, *wide)], "f16")
    bits = [unroll("arith.bitcast", [each], f"i{ir.bits_of(a.register_type)}") for each in (a, b)]
    merged = compute("arith.andi" if name == "arith.maximumf" else "arith.ori", *bits)
    equal = unroll("arith.bitcast", [merged], a.register_type).labelled(a.element)
    return a.equals(b).choose(equal, unroll(name, [a, b], a.element))


def compute(name: str, first: Vector, *rest: Operand) -> Vector:
    """Emit an op whose operands are of one type. Comparisons are named like "cmpi.slt"."""
    operands = [first, *(x if isinstance(x, Vector) else first.constant(x) for x in rest)]
    element, compares = first.element, name.startswith("cmp")
    if element == "i1" and name not in _LOGICAL:
        # SPIR-V has no arithmetic on booleans.
        wide = [each.choose(index(first.builder, -1).labelled("i32"), 0) for each in operands]
        result = compute(name, *([each & 1 for each in wide] if name in _UNSIGNED else wide))
        return result if compares else (result & 1).equals(1)
    if compares:
        return unroll(name, operands, "i1")
    if name in ("arith.maximumf", "arith.minimumf") and not first.builder.is_fast:
        return _extreme(name, *operands)
    if not is_emulated(first) or name.startswith(_EXACT):
        return unroll(name, operands, element)
    carried = [
        zero_extended(x) if name in _UNSIGNED else x.labelled(x.register_type) for x in operands
    ]
    return narrowed(unroll(name, carried, first.register_type), element)


def is_emulated(value: Vector) -> bool:
    """Return whether a value is held in a register that is wider than its own type."""
    return value.register_type not in (value.element, ir.WIDE) and value.element != "index"


def zero_extended(value: Vector) -> Vector:
    """Return an integer with zeros above it. In registers, emulated ones are sign-extended."""
    carried = value.labelled(value.register_type)
    return carried & ((1 << ir.bits_of(value.element)) - 1) if is_emulated(value) else carried


def narrowed(carried: Vector, element: str) -> Vector:
    """Round or wrap a value in the register type of `element` to that type's precision."""
    if not is_emulated(carried.labelled(element)):
        return carried.labelled(element)
    if ir.is_float(element):
        return from_short(to_short(carried.labelled(element)), element)
    spare = 32 - ir.bits_of(element)
    return compute("arith.shrsi", carried << spare, spare).labelled(element)


def to_short(value: Vector) -> Vector:
    """Return the bits of an emulated float, rounded to nearest even, in an i32."""
    single = value.labelled("f32")
    bits = unroll("arith.bitcast", [single], "i32")
    size = bits & 0x7FFFFFFF

    def rounded(word: Vector, dropped: int) -> Vector:
        return (word + ((1 << dropped - 1) - 1) + ((word >> dropped) & 1)) >> dropped

    if value.element == "bf16":
        return (size > _F32_INFINITY).choose((bits >> 16) | 0x40, rounded(bits, 16))
    # PackHalf2x16 and its inverse would be shorter, but on SwiftShader infinity comes back as NaN.
    form, width = _FORMATS[value.element], ir.bits_of(value.element)
    normal = rounded(size - form.rebias, 23 - form.fraction_bits)
    normal = compute("arith.minsi", normal, form.overflow)
    per_unit = 2 ** (form.bias - 1 + form.fraction_bits)
    steps = compute("math.roundeven", compute("math.absf", single) * per_unit)
    finite = (size < form.rebias + (1 << 23)).choose(unroll("arith.fptosi", [steps], "i32"), normal)
    code, sign = (size > _F32_INFINITY).choose(form.nan, finite), 1 << width - 1
    signed = code | ((bits >> 32 - width) & sign)
    return code.equals(0).choose(code, signed) if form.nan == sign else signed


def from_short(bits: Vector, element: str) -> Vector:
    """Return the emulated float in the low bits of an i32."""
    width = ir.bits_of(element)
    word = bits << 32 - width
    if form := _FORMATS.get(element):
        sign, unit = 1 << width - 1, 2.0 ** (1 - form.bias - form.fraction_bits)
        size = bits & sign - 1
        subnormal = unroll("arith.bitcast", [unroll("arith.sitofp", [size], "f32") * unit], "i32")
        moved = size << 23 - form.fraction_bits
        normal = (size < form.overflow).choose(moved + form.rebias, moved | _F32_INFINITY)
        number = (size < 1 << form.fraction_bits).choose(subnormal, normal) | (word & (1 << 31))
        word = word.equals(1 << 31).choose(-1, number) if form.nan == sign else number
    return unroll("arith.bitcast", [word], "f32").labelled(element)
