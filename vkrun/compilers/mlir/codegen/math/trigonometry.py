"""Sine, cosine and tangent of any finite angle.

Vulkan bounds their error only between -pi and pi, and there only to 2^-11. So the angle is reduced
here to a number of quarter turns and a rest of at most an eighth of a turn, for a short series.
"""

import functools
import itertools
import math
from collections.abc import Callable

from xdsl.ir import Operation

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.codegen.converter import Converter, pattern
from vkrun.compilers.mlir.codegen.core import casts
from vkrun.compilers.mlir.codegen.core.vector import Vector, compute, unroll
from vkrun.compilers.mlir.codegen.math.floats import FRACTION_BITS

_PLACES = 1400  # Bits behind the point, which are enough to reduce the largest double.
_ACCURATE_UP_TO = 1 << 20  # The angles that a driver with an accurate sine is trusted with.
_TERMS = {"f32": 5, "f64": 9}


def _arccot(n: int) -> int:
    """Return the arctangent of 1/n, in fixed point."""
    return sum(
        (-1) ** k * ((1 << _PLACES) // ((2 * k + 1) * n ** (2 * k + 1)))
        for k in range(int(_PLACES / math.log2(n * n)) + 1)
    )


_HALF_PI = 8 * _arccot(5) - 2 * _arccot(239)  # By Machin's formula.
_TURNS_PER_RADIAN = (1 << 2 * _PLACES) // (4 * _HALF_PI)


@pattern("math.sin", "math.cos", "math.tan", "math.sincos")
def lower(c: Converter, op: Operation, x: Vector) -> list[Vector]:
    name = ir.name_of(op).removeprefix("math.")
    wanted = ["sin", "cos"] if name == "sincos" else [name]
    wide = x if x.element in FRACTION_BITS else casts.convert(x, "f32")
    if c.is_fast and wide.element == "f32":
        results = [compute(f"math.{each}", wide) for each in wanted]
    elif c.target.has_accurate_sine and wide.element == "f32":
        [angle] = _by_size(c, wide, _ACCURATE_UP_TO, [wide], _within_a_turn)
        results = [compute(f"math.{each}", angle) for each in wanted]
    else:
        limit = 1 << _half_precision(wide)
        turns, rest = _by_size(c, wide, limit, _reduce_small(wide), _reduce_large)
        results = [_of_reduced(each, turns, rest) for each in wanted]
    return [casts.convert(each, x.element) for each in results]


def _of_reduced(name: str, turns: Vector, rest: Vector) -> Vector:
    if name == "tan":
        return _of_reduced("sin", turns, rest) / _of_reduced("cos", turns, rest)
    if name == "cos":
        turns += 1
    size = (turns & 1).equals(0).choose(rest * _series(rest, 1), _series(rest, 0))
    return (turns & 2).equals(0).choose(size, compute("arith.negf", size))


def _series(x: Vector, first_power: int) -> Vector:
    """Return Taylor's series of the cosine from the power 0, or from 1 that of the sine over x."""
    powers = range(_TERMS[x.element])
    *others, last = ((-1) ** n / math.factorial(2 * n + first_power) for n in powers)
    total = x.constant(last)
    for coefficient in reversed(others):
        total = compute("math.fma", total, x * x, coefficient)
    return total


def _half_precision(x: Vector) -> int:
    """Return half the precision, so that the product of two such numbers is exact."""
    return (FRACTION_BITS[x.element] + 1) // 2


def _by_size(
    c: Converter,
    x: Vector,
    limit: int,
    small: list[Vector],
    large: Callable[[Vector], list[Vector]],
) -> list[Vector]:
    """Return `small` in the lanes where x is below the limit, and `large(x)` in the rare others."""
    is_small = compute("math.absf", x) < limit
    flags = is_small.reshape([-1])
    are_small = functools.reduce(Vector.__and__, (flags[n] for n in range(flags.shape[0])))

    def with_large() -> list[Vector]:
        return [is_small.choose(*pair) for pair in zip(small, large(x), strict=True)]

    return c.branch(are_small, lambda: small, with_large)


def _reduce_small(x: Vector) -> list[Vector]:
    """Return the number of quarter turns, of which two bits count, and the rest of the angle.

    Cody and Waite's method subtracts pi/2 in pieces so short that each product is exact.
    """
    turns, remaining = compute("math.floor", x * (2 / math.pi) + 0.5), _HALF_PI
    for bits in *[_half_precision(x)] * 3, 2 * _half_precision(x):
        dropped = remaining.bit_length() - bits
        piece = remaining >> dropped << dropped
        x, remaining = x - turns * (piece / (1 << _PLACES)), remaining - piece
    return [unroll("arith.fptosi", [turns], "i32"), x]


def _within_a_turn(x: Vector) -> list[Vector]:
    turns, rest = _reduce_large(x)
    return [_real(((turns + 1) & 3) - 1, x) * (math.pi / 2) + rest]


def _reduce_large(x: Vector) -> list[Vector]:
    """Divide by a whole turn in integers, which drop the whole turns as they overflow.

    This is Payne and Hanek's method. The fraction of a turn has as many bits as the float's word.
    """
    width, fraction, bits = ir.bits_of(x.element), FRACTION_BITS[x.element], casts.to_bits(x)
    top = (1 << width - 1 - fraction) - 1  # The exponent field of infinity.
    exponent, least = (bits >> fraction) & top, (top >> 1) + _half_precision(x)
    significand = (bits & (1 << fraction) - 1) | 1 << fraction
    high, low = _turns_in_last_place(exponent - least, fraction - _half_precision(x), top - least)
    significand_low = _real(significand, x) * _real(low >> 1, x) * 2.0 ** (1 - width)
    phase = significand * high + unroll("arith.fptosi", [significand_low], bits.element)
    phase = (bits < 0).choose(0 - phase, phase)
    turns = casts.convert(((phase >> width - 3) + 1) >> 1, "i32")
    rest = _real(phase << 2, x) * (math.pi / 2 * 2.0**-width)
    return [turns, exponent.equals(top).choose(math.nan, rest)]


def _real(integer: Vector, like: Vector) -> Vector:
    return unroll("arith.sitofp", [integer], like.element)


def _turns_in_last_place(doublings: Vector, halvings: int, most: int) -> list[Vector]:
    """Return the first two words behind the point of `2^(doublings - halvings) / 2pi`.

    Selections find them in the table, since a GPU would keep an indexed array in memory.
    """
    width = ir.bits_of(doublings.element)
    table = [
        doublings.constant(_TURNS_PER_RADIAN >> _PLACES + halvings - width * (n + 1))
        for n in range(most // width + 3)
    ]
    for step in (1 << n for n in reversed(range((most // width).bit_length()))):
        stays = (doublings & step * width).equals(0)
        table = [stays.choose(*pair) for pair in zip(table, table[step:], strict=False)]
    shift = doublings & width - 1
    return [(a << shift) | (b >> 1 >> width - 1 - shift) for a, b in itertools.pairwise(table)]
