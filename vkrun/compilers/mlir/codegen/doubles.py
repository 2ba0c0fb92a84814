"""The elementary functions in double precision, which Vulkan has no instructions for."""

import math
from collections.abc import Callable, Sequence

from vkrun.compilers.mlir.codegen import casts
from vkrun.compilers.mlir.codegen.vector import Vector, compute


def polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    """The coefficients go from the constant term up."""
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
    series = polynomial(x - doublings * math.log(2), [1 / math.factorial(n) for n in range(14)])
    # The power of two is applied in two halves, since the whole may not fit in a normal f64.
    first = _nearest(doublings * 0.5)
    for power in first, doublings - first:
        series *= casts.from_bits((casts.convert(power, "i64") + 1023) << 52, "f64")
    return series


def _log(x: Vector) -> Vector:
    bits = casts.to_bits(x)
    # Split off a power of two, so that the rest lies between the roots of 1/2 and of 2.
    exponent = (casts.to_bits(x * math.sqrt(2)) >> 52) - 1023
    rest = casts.from_bits(bits - (exponent << 52), "f64")
    ratio = (rest - 1) / (rest + 1)
    series = ratio * polynomial(ratio * ratio, [2 / n for n in range(1, 23, 2)])
    return logarithm_or_limit(x, series + casts.convert(exponent, "f64") * math.log(2))


def logarithm_or_limit(x: Vector, result: Vector) -> Vector:
    """`result` where `x` is positive and finite, and elsewhere what any logarithm gives."""
    ends = x.equals(0).choose(-math.inf, (x < 0).choose(math.nan, x))
    return ((x > 0) & (x < math.inf)).choose(result, ends)


def _angle(sine: Vector, cosine: Vector) -> Vector:
    """The angle of a point on the right half of the unit circle, from the tangent of its eighth."""
    tangent = sine / (cosine + 1)
    for _ in range(2):
        tangent = tangent / (_sqrt(tangent * tangent + 1) + 1)
    return tangent * polynomial(tangent * tangent, [8 * (-1) ** n / (2 * n + 1) for n in range(12)])


def _atan(x: Vector) -> Vector:
    x = (x > 1e100).choose(1e100, (x < -1e100).choose(-1e100, x))
    length = _sqrt(x * x + 1)
    return _angle(x / length, x.constant(1) / length)


FUNCTIONS: dict[str, Callable[[Vector], Vector]] = {
    "exp": _exp,
    "log": _log,
    "spirv.GL.Exp2": lambda x: _exp(x * math.log(2)),
    "spirv.GL.Log2": lambda x: _log(x) / math.log(2),
    "asin": lambda x: _angle(x, _sqrt((1 - x) * (x + 1))),
    "acos": lambda x: _angle(_sqrt((1 - x) * 0.5), _sqrt((x + 1) * 0.5)) * 2,
    "atan": _atan,
    "cosh": lambda x: (_exp(x) + _exp(x * -1)) * 0.5,
    "acosh": lambda x: _log(x + _sqrt(x - 1) * _sqrt(x + 1)),
}
