"""The elementary functions in double precision, which Vulkan lacks, and inverse trigonometry."""

import decimal
import math
from collections.abc import Callable, Sequence

from vkrun.compilers.mlir.codegen.core import casts
from vkrun.compilers.mlir.codegen.core.vector import Vector, compute

# The logarithm of 2 in two parts, the first of them so short that its multiples are exact.
_LN2_HIGH = math.floor(math.log(2) * 2**32) / 2**32
_LN2_LOW = float(decimal.Decimal(2).ln() - decimal.Decimal(_LN2_HIGH))


def polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    """Evaluate a polynomial by Horner's rule. The coefficients go from the constant term up."""
    total = x.constant(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _nearest(x: Vector) -> Vector:
    return compute("math.floor", x + 0.5)


def _sqrt(x: Vector) -> Vector:
    return compute("math.sqrt", x)


def _exp(x: Vector) -> Vector:
    x = (x > 710).choose(710, (x < -746).choose(-746, x))
    doublings = _nearest(x * (1 / math.log(2)))
    return _scaled_exp(x - doublings * _LN2_HIGH - doublings * _LN2_LOW, doublings)


def _exp2(x: Vector) -> Vector:
    x = (x > 1025).choose(1025, (x < -1076).choose(-1076, x))
    return _scaled_exp((x - _nearest(x)) * math.log(2), _nearest(x))


def _scaled_exp(small: Vector, doublings: Vector) -> Vector:
    """Return `exp(small)` times 2 to a whole power."""
    series = polynomial(small, [1 / math.factorial(n) for n in range(14)])
    # The power of two is applied in two halves, since the whole may not fit in a normal f64.
    doublings = doublings.equals(doublings).choose(doublings, 0)  # A NaN cannot be converted.
    first = _nearest(doublings * 0.5)
    for power in first, doublings - first:
        series *= casts.from_bits((casts.convert(power, "i64") + 1023) << 52, "f64")
    return series


def _logarithm(x: Vector, base: float) -> Vector:
    is_tiny = x < 1e-300  # A denormal has no exponent to read, so it is scaled up first.
    normal = is_tiny.choose(x * 2.0**64, x)
    # Split off a power of two, so that the rest lies between the roots of 1/2 and of 2.
    exponent = (casts.to_bits(normal * math.sqrt(2)) >> 52) - 1023
    rest = casts.from_bits(casts.to_bits(normal) - (exponent << 52), "f64")
    ratio = (rest - 1) / (rest + 1)
    series = ratio * polynomial(ratio * ratio, [2 / n / math.log(base) for n in range(1, 23, 2)])
    doublings = casts.convert(exponent, "f64") - is_tiny.choose(x.constant(64), 0)
    return logarithm_or_limit(x, series + doublings * math.log(2, base))


def logarithm_or_limit(x: Vector, result: Vector) -> Vector:
    """Return `result` where `x` is positive and finite, and elsewhere what any logarithm gives."""
    ends = x.equals(0).choose(-math.inf, (x < 0).choose(math.nan, x))
    return ((x > 0) & (x < math.inf)).choose(result, ends)


def _angle(sine: Vector, cosine: Vector) -> Vector:
    """Return the angle of a point on the right half of the unit circle, in f32 or in f64.

    It comes from the tangent of its eighth, which would underflow where the angle is its own sine.
    """
    tangent = sine / (cosine + 1)
    for _ in range(2):
        tangent = tangent / (_sqrt(tangent * tangent + 1) + 1)
    powers = range(12 if sine.element == "f64" else 5)
    angle = tangent * polynomial(tangent * tangent, [8 * (-1) ** n / (2 * n + 1) for n in powers])
    return (compute("math.absf", sine) < 1e-9).choose(sine, angle)


def _atan(x: Vector) -> Vector:
    x = (x > 1e18).choose(1e18, (x < -1e18).choose(-1e18, x))
    length = _sqrt(x * x + 1)
    return _angle(x / length, x.constant(1) / length)


def _within_one(x: Vector, angle: Vector) -> Vector:
    return (compute("math.absf", x) > 1).choose(math.nan, angle)


FUNCTIONS: dict[str, Callable[[Vector], Vector]] = {
    "exp": _exp,
    "log": lambda x: _logarithm(x, math.e),
    "spirv.GL.Exp2": _exp2,
    "spirv.GL.Log2": lambda x: _logarithm(x, 2),
    "asin": lambda x: _within_one(x, _angle(x, _sqrt((1 - x) * (x + 1)))),
    "acos": lambda x: _within_one(x, _angle(_sqrt((1 - x) * 0.5), _sqrt((x + 1) * 0.5)) * 2),
    "atan": _atan,
}
