"""Conversions between element types, native or emulated."""

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.codegen.core import vector
from vkrun.compilers.mlir.codegen.core.builder import Part
from vkrun.compilers.mlir.codegen.core.vector import Vector, compute, narrowed, unroll

_EXACT_BITS = {"f16": 11, "f32": 24, "f64": 53}  # Each float holds every integer of so many bits.


def convert(value: Vector, element: str, signed: bool = True) -> Vector:
    """Return the same number in another type. `signed` says how to read or write an integer."""
    if value.element == element:
        return value
    builder, register_type = value.builder, value.builder.register_type(element)
    if value.element == "i1":
        like = Vector.of(builder, 0, element)
        return value.choose(like.constant(-1 if signed else 1), 0)
    if element == "i1":
        return ((convert(value, "i32") if ir.is_float(value.element) else value) & 1).equals(1)
    if ir.is_float(value.element) and not ir.is_float(element) and ir.bits_of(element) < 32:
        # Exporters write a cast to uint8 as one to i8, and count on it to wrap, as on a CPU.
        return convert(convert(value, "i32"), element)
    if element in ir.NARROW_FLOATS and not builder.is_fast:
        value = _ready_to_round(value, element, signed)
    from_float, to_float = ir.is_float(value.element), ir.is_float(element)
    carried = (
        value.labelled(value.register_type) if signed or from_float else vector.zero_extended(value)
    )
    sign, widens = (
        "s" if signed else "u",
        ir.bits_of(register_type) > ir.bits_of(value.register_type),
    )
    if to_float and not from_float and not builder.is_fast:
        carried = _exactly_to_float(carried, register_type, signed or vector.is_emulated(value))
        if ir.bits_of(value.element) > _EXACT_BITS[register_type]:
            # Lavapipe 26 would skip the rounding, if the float went back to an integer.
            carried *= carried.with_lanes(Part(builder.hidden(1.0, register_type)))
    elif from_float != to_float:
        if any(isinstance(lane, int) for lane in carried.lanes.flat):
            carried = _hidden(carried)  # SwiftShader converts a negative constant as unsigned.
        name = f"arith.fpto{sign}i" if from_float else f"arith.{sign}itofp"
        carried = unroll(name, [carried], register_type)
    elif register_type != value.register_type:
        extend, truncate = ("extf", "truncf") if to_float else (f"ext{sign}i", "trunci")
        carried = unroll(f"arith.{extend if widens else truncate}", [carried], register_type)
        if register_type == "i64" and signed and builder.target.hides_extensions:
            carried = _hidden(carried)
    return narrowed(carried, element)


def _exactly_to_float(integer: Vector, register_type: str, signed: bool) -> Vector:
    if not signed and ir.bits_of(integer.element) == ir.bits_of(register_type):
        # SwiftShader rounds twice above the sign bit. Each half of the bits converts exactly.
        half = ir.bits_of(register_type) // 2
        high, low = (
            convert(x, register_type) for x in (integer >> half, integer & (1 << half) - 1)
        )
        return high * float(1 << half) + low
    # A driver would make a `trunc` of a float that has become this integer.
    return unroll(f"arith.{'s' if signed else 'u'}itofp", [_hidden(integer)], register_type)


def _ready_to_round(value: Vector, element: str, signed: bool) -> Vector:
    """Return an f32 that converts to a narrower float as `value` should, with one rounding."""
    if element == "bf16" and not ir.is_float(value.element):
        value = _with_sticky_bit(value, signed)
    single = _rounded_to_odd(value) if value.element == "f64" else convert(value, "f32", signed)
    if (
        value.builder.register_type(element) == "f16"
        and "RoundingModeRTE 16" not in value.builder.target.float_modes
    ):
        return vector.from_short(vector.to_short(single.labelled("f16")), "f16").labelled("f32")
    return single


def _rounded_to_odd(double: Vector) -> Vector:
    """Return an f32 whose last bit is 1 if it is inexact.

    Rounding that again gives the right result.
    """
    single = convert(double, "f32")
    sizes = [compute("math.absf", each) for each in (convert(single, "f64"), double)]
    bits = to_bits(single)
    odd = from_bits((sizes[0] > sizes[1]).choose(bits - 1, bits) | 1, "f32")
    return compute("cmpf.one", *sizes).choose(odd, single)


def _with_sticky_bit(integer: Vector, signed: bool) -> Vector:
    """Return the integer's top 24 bits, the last of which says if any were dropped."""
    result = integer
    for length in range(24, ir.bits_of(integer.element), 8):
        low, size = (
            (1 << length - 16) - 1,
            (integer < 0).choose(integer ^ -1, integer) if signed else integer,
        )
        sticky = (integer | ((integer & low) + low)) & ~low
        result = (size >> length).equals(0).choose(result, sticky)
    return result


def to_bits(value: Vector) -> Vector:
    """Return the integer with the same bits."""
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


def reinterpret(bits: Vector, element: str) -> Vector:
    """Do as `from_bits` does, but hide the bits from a driver that would fold a zero in them."""
    is_exact = ir.is_float(element) and not bits.builder.is_fast
    return from_bits(_hidden(bits) if is_exact else bits, element)


def _hidden(integer: Vector) -> Vector:
    """Return the same integer in a form that the driver cannot simplify."""
    zero = Vector.of(integer.builder, Part(integer.builder.hidden_zero()), "i32")
    return integer ^ convert(zero, integer.element, signed=False)


def _castable(value: Vector, integer: str) -> Vector:
    """Return a value that is to be bitcast, and require the native integer that this takes."""
    if value.builder.register_type(integer) != integer:
        value.builder.require(f"Int{ir.bits_of(integer)}")
    return value
