"""Exact remainders, which have the sign of the dividend."""

import functools

from xdsl.ir import Operation

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.codegen.converter import Converter, pattern
from vkrun.compilers.mlir.codegen.core import casts
from vkrun.compilers.mlir.codegen.core.vector import Vector, compute
from vkrun.compilers.mlir.codegen.math.floats import FRACTION_BITS


@pattern("arith.remsi", "index.rems")
def of_integers(c: Converter, op: Operation, a: Vector, b: Vector) -> Vector:
    """Lower a signed remainder. MLIR's own lowering gets the sign wrong for the least integer."""
    size = (a < 0).choose(0 - a, a) % (b < 0).choose(0 - b, b)
    return (a < 0).choose(0 - size, size)


@pattern("arith.remf")
def of_floats(c: Converter, op: Operation, a: Vector, b: Vector) -> Vector:
    """Lower a remainder exactly, by long division. A driver may round `a - b * trunc(a / b)`."""
    wide = a.element if a.element in FRACTION_BITS else "f32"
    width, fraction = ir.bits_of(wide), FRACTION_BITS[wide]
    sign, hidden = 1 << width - 1, 1 << fraction
    infinity = sign - hidden
    bits, other = (casts.to_bits(casts.convert(x, wide)) for x in (a, b))
    size, limit = bits & (sign - 1), other & (sign - 1)

    def split(magnitude: Vector) -> tuple[Vector, Vector]:
        exponent = compute("arith.maxsi", magnitude >> fraction, 1)
        return magnitude - ((exponent - 1) << fraction), exponent

    (dividend, high), (divisor, low) = split(size), split(limit)
    divisor = compute("arith.maxsi", divisor, 1)

    def unfinished(state: list[Vector]) -> Vector:
        gaps = state[1].reshape([-1])
        return functools.reduce(Vector.__or__, (gaps[n] for n in range(gaps.shape[0]))) > 0

    def step(state: list[Vector]) -> list[Vector]:
        rest, gap = state
        shift = compute("arith.minsi", gap, width - fraction - 1)
        return [(rest << shift) % divisor, gap - shift]

    rest, _ = c.repeat(step([dividend, compute("arith.maxsi", high - low, 0)]), unfinished, step)
    # Scaled as bits, because a multiplication may flush a subnormal to zero.
    normalised = casts.to_bits(casts.convert(rest, wide))
    scale = low - ((infinity >> fraction + 1) + fraction)
    is_normal = (rest > 0) & ((normalised >> fraction) + scale > 0)
    subnormal = rest << compute("arith.minsi", low - 1, fraction)
    found = is_normal.choose(normalised + (scale << fraction), subnormal) | (bits & sign)
    undefined = limit.equals(0) | (limit > infinity) | (size > infinity - 1)
    found = undefined.choose(infinity | hidden >> 1, (size < limit).choose(bits, found))
    return casts.convert(casts.from_bits(found, wide), a.element)
