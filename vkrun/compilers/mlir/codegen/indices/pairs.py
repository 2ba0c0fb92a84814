"""Integers of 64 bits, computed in pairs of 32-bit words, so that they need no device feature.

They are wide indices, with the element `WIDE`, and every i64 on a device without Int64. Each lane
is a `Pair` or a constant. Every pattern works on them, because `vector.unroll` hands each of their
ops to `apply`.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from vkrun.base import integers
from vkrun.compilers.mlir.codegen.core import casts
from vkrun.compilers.mlir.codegen.core.builder import Lane
from vkrun.compilers.mlir.codegen.core.vector import Vector, compute, unroll
from vkrun.compilers.mlir.ir import WIDE, is_float

# A loop, as `Converter.repeat` emits one: from the first values, a test and a body.
Repeat = Callable[..., list[Any]]


@dataclass(frozen=True, slots=True)
class Pair:
    """One lane of a wide index."""

    low: Lane
    high: Lane


def split(value: Vector) -> tuple[Vector, Vector]:
    """Return the low and the high words of a wide index, as plain indices."""
    pairs = [
        x if isinstance(x, Pair) else Pair(integers.wrap(x, 32), x >> 32) for x in value.lanes.flat
    ]
    low, high = (
        Vector.of(value.builder, lanes, "index").reshape(value.shape)
        for lanes in ([x.low for x in pairs], [x.high for x in pairs])
    )
    return low, high


def join(low: Vector, high: Vector) -> Vector:
    """Return the wide index that has these words."""
    lows, highs = np.broadcast_arrays(low.lanes, high.lanes)
    lanes = [
        (b << 32) + a % (1 << 32) if isinstance(a, int) and isinstance(b, int) else Pair(a, b)
        for a, b in zip(lows.flat, highs.flat, strict=True)
    ]
    return Vector.of(low.builder, lanes, WIDE).reshape(lows.shape)


def apply(name: str, operands: Sequence[Vector], element: str, repeat: Repeat) -> Vector:
    """Emit an op that takes or gives pairs. Its result has the type `element`."""
    wide = [each.labelled(WIDE) if each.is_paired else each for each in operands]
    return _apply(name, wide, wide[0].builder.register_type(element), repeat).labelled(element)


def _apply(name: str, operands: Sequence[Vector], element: str, repeat: Repeat) -> Vector:
    first, last = operands[0], operands[-1]
    if is_float(element):
        return _to_float(last, element, is_signed=name == "arith.sitofp")
    if is_float(last.element):
        return _from_float(last)
    if name.startswith("cmpi."):
        return _compare(name.removeprefix("cmpi."), first, last)
    if last.element != element:
        return _widen(last, name != "arith.extui") if element == WIDE else _narrow(last, element)
    if name == "arith.select":
        return join(*map(first.choose, split(operands[1]), split(last)))
    if name == "math.absi":
        return (first < 0).choose(0 - first, first)
    name = name.removeprefix("arith.")
    if name in ("andi", "ori", "xori"):
        return join(*map(functools.partial(compute, f"arith.{name}"), split(first), split(last)))
    if name[:3] in ("min", "max"):
        order = name[3] + ("lt" if name[:3] == "min" else "gt")
        return _compare(order, first, last).choose(first, last)
    if name in ("shli", "shrui", "shrsi"):
        return _shift(name, first, split(last)[0])
    if name in _RING:
        return _RING[name](*split(first), *split(last))
    return _divide(name, first, last, repeat)


def high_product(a: Vector, b: Vector, bits: int) -> Vector:
    """Return the high half of the product of two unsigned integers that have this many bits."""
    half = bits // 2
    low = (1 << half) - 1
    middle = (a >> half) * (b & low) + ((a & low) * (b & low) >> half)
    carried = (a & low) * (b >> half) + (middle & low)
    return (a >> half) * (b >> half) + (middle >> half) + (carried >> half)


def _widen(value: Vector, is_signed: bool) -> Vector:
    low = casts.convert(value, "index", is_signed)
    if value.element == "i64":
        return join(low, casts.convert(value >> 32, "index"))
    return join(low, compute("arith.shrsi", low, 31) if is_signed else low.constant(0))


def _narrow(value: Vector, element: str) -> Vector:
    low, high = (casts.convert(word, element, signed=False) for word in split(value))
    return low | (high << 32) if element == "i64" else low


def _to_float(value: Vector, element: str, is_signed: bool) -> Vector:
    """Return the nearest float. An f32 comes from the top 32 bits, with a sticky last one."""
    size = compute("math.absi", value) if is_signed else value
    low, high = (word.labelled("i32") for word in split(size))
    if element == "f64":
        number = casts.convert(high, element, False) * 2**32 + casts.convert(low, element, False)
    else:
        dropped = compute("spirv.GL.FindUMsb", high) + 1
        amount = _widen(dropped, is_signed=False)
        top = size >> amount
        word = split(top)[0].labelled("i32")
        word = (top << amount).equals(size).choose(word, word | 1)
        scale = unroll("arith.bitcast", [(dropped + 127) << 23], "f32")
        number = casts.convert(casts.convert(word, "f32", False) * scale, element)
    return (value < 0).choose(compute("arith.negf", number), number) if is_signed else number


def _from_float(value: Vector) -> Vector:
    """Return a float's whole part. Each step is exact, since it only drops some of the bits."""
    value = value if value.element == "f64" else casts.convert(value, "f32")
    size = compute("math.absf", value)
    high = compute("math.floor", size * 2.0**-32)
    words = (casts.convert(x, "i32", signed=False) for x in (size - high * 2.0**32, high))
    whole = join(*words)
    return (value < 0).choose(0 - whole, whole)


def _compare(predicate: str, a: Vector, b: Vector) -> Vector:
    (a_low, a_high), (b_low, b_high) = split(a), split(b)
    of_lows = predicate if predicate in ("eq", "ne") else f"u{predicate[1:]}"
    return a_high.equals(b_high).choose(
        compute(f"cmpi.{of_lows}", a_low, b_low), compute(f"cmpi.{predicate}", a_high, b_high)
    )


def _is_below(a: Vector, b: Vector) -> Vector:
    """Return 1 where `a` is less than `b` without a sign, and 0 elsewhere."""
    return compute("cmpi.ult", a, b).choose(a.constant(1), 0)


def _add(a: Vector, a_high: Vector, b: Vector, b_high: Vector) -> Vector:
    return join(a + b, a_high + b_high + _is_below(a + b, a))


def _subtract(a: Vector, a_high: Vector, b: Vector, b_high: Vector) -> Vector:
    return join(a - b, a_high - b_high - _is_below(a, b))


def _multiply(a: Vector, a_high: Vector, b: Vector, b_high: Vector) -> Vector:
    return join(a * b, high_product(a, b, 32) + a * b_high + a_high * b)


_RING = {"addi": _add, "subi": _subtract, "muli": _multiply}


def _shift(name: str, value: Vector, amount: Vector) -> Vector:
    (low, high), within = split(value), amount & 31
    is_near = (amount & 32).equals(0)
    # The bits that cross between the words move in two steps, since a shift by 32 is undefined.
    if name == "shli":
        moved, mixed = low << within, (high << within) | (low >> 1 >> (31 - within))
        return join(is_near.choose(moved, 0), is_near.choose(mixed, moved))
    moved = compute(f"arith.{name}", high, within)
    mixed = (low >> within) | (high << 1 << (31 - within))
    fill = compute("arith.shrsi", high, 31) if name == "shrsi" else high.constant(0)
    return join(is_near.choose(mixed, moved), is_near.choose(moved, fill))


def _divide(name: str, a: Vector, b: Vector, repeat: Repeat) -> Vector:
    """Emit any kind of division, or an unsigned remainder."""
    is_signed = name.endswith("si")
    sizes = [compute("math.absi", each) if is_signed else each for each in (a, b)]
    quotient, rest = _divide_unsigned(sizes[0], sizes[1], repeat)
    if name == "remui":
        return rest
    is_negative = (a ^ b) < 0 if is_signed else Vector.of(a.builder, 0, "i1")
    if name.startswith(("ceil", "floor")):
        rounds_away = is_negative if name.startswith("floor") else is_negative ^ 1
        quotient += (rounds_away & (rest.equals(0) ^ 1)).choose(quotient.constant(1), 0)
    return is_negative.choose(0 - quotient, quotient)


def _divide_unsigned(a: Vector, b: Vector, repeat: Repeat) -> tuple[Vector, Vector]:
    """Return the quotient and the remainder."""
    divisors, target = set(b.lanes.flat), a.builder.target
    if len(divisors) == 1 and isinstance(n := divisors.pop(), int) and n > 0 and n.bit_count() == 1:
        return a >> (n.bit_length() - 1), a & (n - 1)
    if "Int64" in target.capabilities and target.is_a_device:
        quotient = _widen(_narrow(a, "i64") // _narrow(b, "i64"), is_signed=False)
        return quotient, a - quotient * b
    return _long_division(a, b, repeat)


def _long_division(a: Vector, b: Vector, repeat: Repeat) -> tuple[Vector, Vector]:
    """Divide one bit at a time. The loop makes no step if all the numbers fit in one word."""
    (a_low, a_high), (b_low, b_high) = split(a), split(b)
    highs = (a_high | b_high).reshape([-1])
    is_short = functools.reduce(operator.or_, (highs[n] for n in range(highs.shape[0]))).equals(0)
    divisor = compute("arith.maxui", b_low, 1)
    short = [_widen(each, is_signed=False) for each in (a_low // divisor, a_low % divisor)]

    def step(state: list[Vector]) -> list[Vector]:
        """Divide one bit.

        The dividend's bits move into the remainder, and make room for the quotient.
        """
        steps, quotient, rest = state
        doubled = (rest << 1) | (quotient >> 63)
        goes_in = (rest < 0) | compute("cmpi.uge", doubled, b)
        quotient = (quotient << 1) | goes_in.choose(quotient.constant(1), 0)
        return [steps - 1, quotient, goes_in.choose(doubled - b, doubled)]

    steps = is_short.choose(0, a_low.constant(64))
    first = [steps, is_short.choose(short[0], a), is_short.choose(short[1], 0)]
    _, quotient, rest = repeat(
        [first[0], *(each.broadcast(short[0].shape) for each in first[1:])],
        lambda state: state[0] > 0,
        step,
    )
    return quotient, rest
