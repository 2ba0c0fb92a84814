"""Float ops for which Vulkan has no instruction with IEEE 754's result."""

import math

from xdsl.ir import Operation, OpResult

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.codegen.converter import Converter, pattern
from vkrun.compilers.mlir.codegen.core import casts
from vkrun.compilers.mlir.codegen.core.vector import Vector, compute

FRACTION_BITS = {"f32": 23, "f64": 52}


@pattern("arith.addf")
def add(c: Converter, op: Operation, a: Vector, b: Vector) -> Vector:
    """Lower an addition. It is fused with a product only if the flags of both allow that."""
    for value, other in zip(op.operands, (b, a), strict=True):
        is_product = isinstance(value, OpResult) and ir.name_of(value.op) == "arith.mulf"
        if is_product and all("contract" in ir.get(x, "fastmath", "") for x in (op, value.owner)):  # type: ignore[arg-type]
            factors = [c.values[each] for each in value.owner.operands]  # type: ignore[union-attr]
            return compute("math.fma", *factors, other)
    return a + b


@pattern("math.fma")
def multiply_add(c: Converter, op: Operation, a: Vector, b: Vector, total: Vector) -> Vector:
    """Lower an fma with one rounding.

    Vulkan's may round twice, as on SwiftShader and lavapipe 22.
    """
    if c.is_fast:
        return compute("math.fma", a, b, total)
    if a.element in FRACTION_BITS:
        return _fused(a, b, total)
    x, y, z = (casts.convert(each, "f32") for each in (a, b, total))
    # The product is exact in f32. Halving it keeps one of bf16 from overflowing before the sum.
    overflows = (_size(x * y) > 1e38) & (_size(z) > 1)
    scale = overflows.choose(x.constant(0.5), 1)
    result = _sum_to_odd(x * scale * y, z * scale) / scale
    absorbs = _size(z).equals(math.inf) & (_size(x) < math.inf) & (_size(y) < math.inf)
    return casts.convert(absorbs.choose(z, result), a.element)


def _size(x: Vector) -> Vector:
    return compute("math.absf", x)


def _two_sum(a: Vector, b: Vector) -> tuple[Vector, Vector]:
    """Return the rounded sum, and its exact error."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def _sum_to_odd(a: Vector, b: Vector) -> Vector:
    """Return the sum, with a last bit of 1 if it is inexact, so that it can be rounded again."""
    total, error = _two_sum(a, b)
    bits = casts.to_bits(total)
    towards_zero = bits - ((casts.to_bits(error) ^ bits) < 0).choose(bits.constant(1), 0)
    return (_size(error) > 0).choose(casts.from_bits(towards_zero | 1, a.element), total)


def _fused(a: Vector, b: Vector, c: Vector) -> Vector:
    """Return `a * b + c` with one rounding, by Boldo and Melquiond's emulation.

    It works on significands, so that no step overflows or underflows.
    """
    element, fraction = a.element, FRACTION_BITS[a.element]
    top = (1 << ir.bits_of(element) - 1 - fraction) - 1  # The exponent field of infinity.
    bias, words = top >> 1, [casts.to_bits(each) for each in (a, b, c)]
    of_a, of_b, of_c = ((word >> fraction) & top for word in words)

    def scaled(word: Vector, exponent: Vector) -> Vector:
        return casts.from_bits(
            (word & ~(top << fraction)) | ((exponent + bias) << fraction), element
        )

    def halves(x: Vector) -> tuple[Vector, Vector]:
        dropped = 1 << fraction // 2 + 1
        high = casts.from_bits((casts.to_bits(x) + dropped // 2) & -dropped, element)
        return high, x - high

    zero, exponent = of_a.constant(0), of_a + of_b - 2 * bias
    gap, far = of_c - bias - exponent, fraction + 4
    x, y = scaled(words[0], zero), scaled(words[1], zero)
    z = scaled(words[2], compute("arith.minsi", compute("arith.maxsi", gap, -2 * far), far))
    (x_high, x_low), (y_high, y_low), product = halves(x), halves(y), x * y
    lost = x_high * y_high - product + x_high * y_low + x_low * y_high + x_low * y_low
    total, error = _two_sum(z, product)
    result = total + _sum_to_odd(error, lost)
    half = compute("arith.shrsi", exponent, 1)
    result = result * scaled(zero, half) * scaled(zero, exponent - half)
    result = (of_c.equals(top) | (gap > far - 1)).choose(c, result)
    are_normal = (of_a > 0) & (of_a < top) & (of_b > 0) & (of_b < top)
    plain = a * b
    return are_normal.choose(
        of_c.equals(0).choose(c.equals(0).choose(plain, plain + c), result), plain + c
    )
