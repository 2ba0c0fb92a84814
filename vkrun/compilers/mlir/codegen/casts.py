"""Conversions between element types, native or emulated."""

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.codegen import vector
from vkrun.compilers.mlir.codegen.vector import Vector, narrowed, unroll


def convert(value: Vector, element: str, signed: bool = True) -> Vector:
    """The same number in another type. `signed` says how to read or write an integer."""
    if value.element == element:
        return value
    builder, carrier = value.builder, value.builder.carrier(element)
    if value.element == "i1":
        like = Vector.of(builder, 0, element)
        return value.choose(like.constant(-1 if signed else 1), 0)
    from_float, to_float = ir.is_float(value.element), ir.is_float(element)
    if element == "i1":
        return ((convert(value, "i32") if from_float else value) & 1).equals(1)
    carried = value.labelled(value.carrier) if signed or from_float else vector.zero_extended(value)
    sign, widens = "s" if signed else "u", ir.bits_of(carrier) > ir.bits_of(value.carrier)
    if from_float != to_float:
        carried = unroll(
            f"arith.fpto{sign}i" if from_float else f"arith.{sign}itofp", [carried], carrier
        )
    elif carrier != value.carrier:
        extend, truncate = ("extf", "truncf") if to_float else (f"ext{sign}i", "trunci")
        carried = unroll(f"arith.{extend if widens else truncate}", [carried], carrier)
    return narrowed(carried, element)


def to_bits(value: Vector) -> Vector:
    """The integer with the same bits."""
    if not ir.is_float(value.element):
        return value
    integer = f"i{ir.bits_of(value.element)}"
    if vector.is_emulated(value):
        return convert(vector.to_short(value), integer)
    return unroll("arith.bitcast", [_castable(value, integer)], integer)


def from_bits(bits: Vector, element: str) -> Vector:
    if not ir.is_float(element):
        return bits.labelled(element)
    if vector.is_emulated(bits.labelled(element)):
        return vector.from_short(convert(bits, "i32"), element)
    return unroll("arith.bitcast", [_castable(bits, bits.element)], element)


def _castable(value: Vector, integer: str) -> Vector:
    """The bits of a native f16 can be had only as a native i16."""
    if value.builder.carrier(integer) != integer:
        value.builder.require("Int16")
    return value
