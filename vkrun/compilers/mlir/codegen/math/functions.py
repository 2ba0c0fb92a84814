"""The `math` dialect. What Vulkan has no accurate instruction for is built from what it has."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from xdsl.ir import Operation

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.codegen.converter import Converter, pattern
from vkrun.compilers.mlir.codegen.core import casts
from vkrun.compilers.mlir.codegen.core.vector import Vector, compute, unroll
from vkrun.compilers.mlir.codegen.math import doubles
from vkrun.compilers.mlir.codegen.math.doubles import polynomial

# MLIR lowers these to one instruction. Only the first group exists in double precision.
_ANY_PRECISION = ["absf", "absi", "ceil", "floor", "sqrt", "rsqrt"]
_SINGLE_PRECISION = ["exp", "log", "asin", "acos", "atan"]
# Minimax fits to 5e-8: in x squared up to 1, and in x from there to 4, where erf rounds to 1.
_ERF_OVER_X = 1.12837912, -0.376123265, 0.112801829, -0.0267113922, 0.00491764769, -0.000563182153
_LOG2_OF_ERFC = (
    *(-0.00116579634, -1.62326956, -0.925327295, -0.144633515),
    *(0.0295117663, -0.00374966229, 0.000217329905),
)

_DOMAINS: dict[str, Callable[[Vector], Vector]] = {
    **dict.fromkeys(["exp", "spirv.GL.Exp2", "atan"], lambda x: _is("nan", x) ^ 1),
    **dict.fromkeys(["asin", "acos"], lambda x: compute("cmpf.ole", _call("absf", x), 1)),
}


def _call(name: str, x: Vector) -> Vector:
    # Vulkan allows its inverse trigonometry an error of 4,096 ULP, and lavapipe's comes near that.
    is_loose = name in ("asin", "acos", "atan") and not x.builder.is_fast
    if is_loose or (x.element == "f64" and name not in _ANY_PRECISION):
        return doubles.FUNCTIONS[name](x)
    result = compute(name if "." in name else f"math.{name}", x)
    # Outside its domain Vulkan leaves a function undefined, and SwiftShader's is finite there.
    if name in ("log", "spirv.GL.Log2"):
        if not x.builder.is_fast:  # Near 1, Vulkan bounds only the absolute error.
            scale = 1 if name == "log" else 1 / math.log(2)
            series = (x - 1) * _fused_polynomial(
                x - 1, [scale * (-1) ** n / (n + 1) for n in range(8)]
            )
            result = _near_zero(x - 1, 0.125, series, result)
        return doubles.logarithm_or_limit(x, result)
    if name in _DOMAINS:
        return _DOMAINS[name](x).choose(result, math.nan)
    return result


def exponential(x: Vector) -> Vector:
    return _call("exp", x)


def _terms(x: Vector, single: int, double: int) -> range:
    return range(double if x.element == "f64" else single)


def _is(test: str, x: Vector) -> Vector:
    return unroll(f"math.is{test}", [x], "i1")


def _is_negative(x: Vector) -> Vector:
    return casts.to_bits(x) < 0


def _copysign(x: Vector, sign: Vector) -> Vector:
    magnitude = (1 << ir.bits_of(x.element) - 1) - 1
    bits = (casts.to_bits(x) & magnitude) | (casts.to_bits(sign) & ~magnitude)
    return casts.from_bits(bits, x.element)


def _trunc(x: Vector) -> Vector:
    return _copysign(_call("floor", _call("absf", x)), x)


def _round(x: Vector) -> Vector:
    size = _call("absf", x)
    below = _call("floor", size)
    return _copysign((size - below < 0.5).choose(below, below + 1), x)


def _roundeven(x: Vector) -> Vector:
    if x.element != "f64":
        return compute("math.roundeven", x)
    # lavapipe 22.3 rounds a double's halves towards zero.
    is_half = (x - _call("floor", x)).equals(0.5)
    return _round(is_half.choose(x * 0.5, x)) * is_half.choose(x.constant(2), 1)


def _near_zero(x: Vector, radius: float, series: Vector, elsewhere: Vector) -> Vector:
    return (_call("absf", x) < radius).choose(series, elsewhere)


def _expm1(x: Vector) -> Vector:
    series = x * polynomial(x, [1 / math.factorial(n + 1) for n in _terms(x, 8, 15)])
    return _near_zero(x, 0.5, series, _call("exp", x) - 1)


def _log1p(x: Vector) -> Vector:
    ratio = x / (x + 2)  # log(1 + x) is 2 atanh(ratio).
    series = ratio * polynomial(ratio * ratio, [2 / (2 * n + 1) for n in _terms(x, 7, 17)])
    return _near_zero(x, 0.5, series, _call("log", x + 1))


def _tanh(x: Vector) -> Vector:
    # A driver's own tanh can overflow to NaN.
    below_one = _expm1(_call("absf", x) * -2)
    return _copysign(below_one / (below_one + 2), x)


def _sinh(x: Vector) -> Vector:
    size = _call("absf", x)
    grown = _expm1(size)
    return _copysign((size > 20).choose(_half_exp(size), (grown + grown / (grown + 1)) * 0.5), x)


def _cosh(x: Vector) -> Vector:
    half = _half_exp(_call("absf", x))
    return x.equals(0).choose(1, half + x.constant(0.25) / half)


def _half_exp(x: Vector) -> Vector:
    """Return half of `exp(x)`, also where the whole would overflow."""
    root = _call("exp", x * 0.5)
    return root * 0.5 * root


def _acosh(x: Vector) -> Vector:
    excess = x - 1
    small = _log1p(excess + _call("sqrt", excess * (x + 1)))
    return (x < 1).choose(math.nan, (x < 1e8).choose(small, _call("log", x) + math.log(2)))


def _asinh(x: Vector) -> Vector:
    size = _call("absf", x)
    small = _log1p(size + size * size / (_call("sqrt", size * size + 1) + 1))
    return _copysign((size < 1e8).choose(small, _call("log", size) + math.log(2)), x)


def _erf_radius(x: Vector) -> float:
    return 1.5 if x.element == "f64" else 1


def _erf_series(x: Vector) -> Vector:
    terms = [(-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in _terms(x, 11, 24)]
    return x * polynomial(x * x, terms) * (2 / math.sqrt(math.pi))


def _erfc_tail(size: Vector) -> Vector:
    """Return erfc of a large number, from the even form of Laplace's continued fraction."""
    size = (size > 28).choose(28, size)
    square, depth = size * size, len(_terms(size, 20, 42))
    fraction = square + (2 * depth + 0.5)
    for n in range(depth, 0, -1):
        fraction = square + (2 * n - 1.5) - size.constant(n * (n - 0.5)) / fraction
    return size * _call("exp", square * -1) / (fraction * math.sqrt(math.pi))


def _fused_polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    total = x.constant(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = compute("math.fma", total, x, coefficient)
    return total


def _erf(x: Vector) -> Vector:
    if x.element == "f32":
        size = _call("absf", x)
        exponent = _fused_polynomial((size > 4).choose(4, size), _LOG2_OF_ERFC)
        outside = _copysign(1 - compute("spirv.GL.Exp2", exponent), x)
        return (size > 1).choose(outside, x * _fused_polynomial(x * x, _ERF_OVER_X))
    return _near_zero(
        x, _erf_radius(x), _erf_series(x), _copysign(1 - _erfc_tail(_call("absf", x)), x)
    )


def _erfc(x: Vector) -> Vector:
    tail = _erfc_tail(_call("absf", x))
    return _near_zero(x, _erf_radius(x), 1 - _erf_series(x), (x < 0).choose(2 - tail, tail))


def _powf(x: Vector, y: Vector) -> Vector:
    size = _call("absf", x)
    power = _call("spirv.GL.Exp2", _call("spirv.GL.Log2", size) * y)
    power = size.equals(0).choose((y < 0).choose(math.inf, size), power)
    whole = _call("floor", y).equals(y)
    odd = whole & (_call("floor", y * 0.5) < y * 0.5)
    power = (odd | size.equals(1)).choose(
        odd.choose(_copysign(size.equals(1).choose(size, power), x), size), power
    )
    undefined = (x < 0) & (x > -math.inf) & (whole ^ 1) | _is("nan", x) | _is("nan", y)
    return (y.equals(0) | x.equals(1)).choose(1, undefined.choose(math.nan, power))


def _cbrt(x: Vector) -> Vector:
    size = _call("absf", x)
    root = _call("spirv.GL.Exp2", _call("spirv.GL.Log2", size) / 3)
    refined = (root * 2 + size / (root * root)) / 3
    return ((size > 0) & (size < math.inf)).choose(_copysign(refined, x), x)


def _atan2(y: Vector, x: Vector) -> Vector:
    rise, run = _call("absf", y), _call("absf", x)
    steep = rise > run
    ratio = steep.choose(run, rise) / steep.choose(rise, run)
    angle = _call("atan", rise.equals(run).choose((run > 0).choose(run.constant(1), 0), ratio))
    angle = steep.choose(math.pi / 2 - angle, angle)
    return _copysign(_is_negative(x).choose(math.pi - angle, angle), y)


def _raised(base: Vector, exponent: Vector) -> Vector:
    """Raise `base` to the magnitude of an integer, by squaring."""
    count, result = compute("math.absi", exponent), base.constant(1)
    known = [lane for lane in exponent.lanes.flat if isinstance(lane, int)]
    steps = ir.bits_of(exponent.element)
    if len(known) == exponent.lanes.size:
        count = exponent.with_lanes([abs(each) for each in known]).reshape(exponent.shape)
        steps = max(abs(each).bit_length() for each in known)
    for bit in range(max(steps, 1)):
        result = ((count >> bit) & 1).equals(1).choose(result * base, result)
        base = base * base
    return result


def _fpowi(x: Vector, exponent: Vector) -> Vector:
    """Raise a float to an integer. A small base is inverted first, as its power may be flushed."""
    is_small, one = _call("absf", x) < 1, x.constant(1)
    power = _raised(((exponent < 0) & is_small).choose(one / x, x), exponent)
    return ((exponent < 0) & (is_small ^ 1)).choose(one / power, power)


def _ipowi(x: Vector, exponent: Vector) -> Vector:
    vanishes = (exponent < 0) & (compute("math.absi", x).equals(1) ^ 1)
    return vanishes.choose(0, _raised(x, exponent))


def _ctpop(x: Vector) -> Vector:
    # Vulkan counts the bits of 32-bit integers only.
    shifts = range(0, ir.bits_of(x.element), 32)
    words = [casts.convert(x >> shift, "i32", signed=False) for shift in shifts]
    counts = [compute("spirv.BitCount", word) for word in words]
    return casts.convert(sum(counts[1:], counts[0]), x.element)


def _ctlz(x: Vector) -> Vector:
    for power in range((ir.bits_of(x.element) - 1).bit_length()):
        x |= x >> (1 << power)
    return _ctpop(x ^ -1)


_BUILT: dict[str, Callable[..., Any]] = {
    "copysign": _copysign,
    "trunc": _trunc,
    "round": _round,
    "roundeven": _roundeven,
    "exp2": lambda x: _call("spirv.GL.Exp2", x),
    "log2": lambda x: _call("spirv.GL.Log2", x),
    "log10": lambda x: _call("spirv.GL.Log2", x) * math.log10(2),
    "expm1": _expm1,
    "log1p": _log1p,
    "tanh": _tanh,
    "sinh": _sinh,
    "cosh": _cosh,
    "asinh": _asinh,
    "acosh": _acosh,
    "atanh": lambda x: (_log1p(x) - _log1p(x * -1)) * 0.5,
    "erf": _erf,
    "erfc": _erfc,
    "powf": _powf,
    "cbrt": _cbrt,
    "atan2": _atan2,
    "fpowi": _fpowi,
    "ipowi": _ipowi,
    "clampf": lambda x, low, high: (x < low).choose(low, (x > high).choose(high, x)),
    "ctpop": _ctpop,
    "ctlz": _ctlz,
    "cttz": lambda x: _ctpop((x ^ -1) & (x - 1)),
    "isnan": lambda x: _is("nan", x),
    "isinf": lambda x: _is("inf", x),
    "isfinite": lambda x: (_is("nan", x) | _is("inf", x)) ^ 1,
}


@pattern("vector.fma", *(f"math.{name}" for name in _ANY_PRECISION))
def exact(c: Converter, op: Operation, *operands: Vector) -> Vector:
    return compute(ir.name_of(op).replace("vector.", "math."), *operands)


@pattern(*(f"math.{name}" for name in (*_SINGLE_PRECISION, *_BUILT)))
def function(c: Converter, op: Operation, *operands: Vector) -> Vector:
    name = ir.name_of(op).removeprefix("math.")
    wide = [casts.convert(x, "f32") if x.element in ir.NARROW_FLOATS else x for x in operands]
    if name == "exp" and wide[0].element == "f32" and c.is_fast:
        result = compute("math.exp", *wide)  # It needs no test for NaN.
    else:
        result = _BUILT[name](*wide) if name in _BUILT else _call(name, *wide)
    return casts.convert(result, ir.element_of(op.results[0].type))
