"""The least and the greatest value that an integer operation can give."""

import operator
from collections.abc import Callable

from vkrun.base.integers import truncating_division

Interval = tuple[int, int]  # Both ends are included.


def _corners(function: Callable[[int, int], int]) -> Callable[[Interval, Interval], Interval]:
    """Return the interval form of an operation that is monotonic in each operand."""

    def bound(a: Interval, b: Interval) -> Interval:
        values = [function(x, y) for x in a for y in b]
        return min(values), max(values)

    return bound


def _quotient(function: Callable[[int, int], int]) -> Callable[[Interval, Interval], Interval]:
    """Return the interval form of a division, whose divisor may change sign."""

    def bound(a: Interval, b: Interval) -> Interval:
        size = max(map(abs, a))
        return _corners(function)(a, b) if min(b) > 0 or max(b) < 0 else (-size, size)

    return bound


def _modulo(a: Interval, b: Interval) -> Interval:
    (low, high), size = a, max(map(abs, b))
    if min(b) == max(b) > 0 and low // size == high // size:
        return low % size, high % size
    return 0, max(size - 1, 0)


def _remainder(a: Interval, b: Interval) -> Interval:
    largest = max(max(map(abs, b)) - 1, 0)
    return max(min(min(a), 0), -largest), min(max(max(a), 0), largest)


def _any_bits(a: Interval, b: Interval) -> Interval:
    power = 1 << max(abs(end).bit_length() for end in (*a, *b))
    return 0 if min(*a, *b) >= 0 else -power, power - 1


def _common_bits(a: Interval, b: Interval) -> Interval:
    highs = [high for low, high in (a, b) if low >= 0]
    return (0, min(highs)) if highs else _any_bits(a, b)


OPERATIONS: dict[str, Callable[[Interval, Interval], Interval]] = {
    "add": _corners(operator.add),
    "sub": _corners(operator.sub),
    "mul": _corners(operator.mul),
    "shl": _corners(lambda a, b: a << min(max(b, 0), 63)),
    "shr": _corners(lambda a, b: a >> min(max(b, 0), 63)),
    "min": _corners(min),
    "max": _corners(max),
    "floordiv": _quotient(operator.floordiv),
    "ceildiv": _quotient(lambda a, b: -(-a // b)),
    "div": _quotient(truncating_division),
    "mod": _modulo,
    "rem": _remainder,
    "and": _common_bits,
    "or": _any_bits,
    "either": lambda a, b: (min(*a, *b), max(*a, *b)),
    # The counter of a loop from `a` up to `b`, exclusive. Any bounds will do if it never runs.
    "counter": lambda a, b: (a[0], max(a[0], b[1] - 1)),
}


def of_bits(bits: int) -> Interval:
    """Return the range of a signed integer type."""
    return -(1 << bits - 1), (1 << bits - 1) - 1


I64 = of_bits(64)


def contains(outer: Interval, inner: Interval) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


def apply(operation: str, a: Interval, b: Interval) -> Interval:
    """Return the bounds of an operation in 64 bits. One that overflows may give anything."""
    result = OPERATIONS[operation](a, b)
    return result if contains(I64, result) else I64
