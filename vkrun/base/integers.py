"""Fixed-width integer arithmetic on Python integers, with the operations named as in MLIR."""

import operator
from collections.abc import Callable


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def truncating_division(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


_ORDERS = {"lt": operator.lt, "le": operator.le, "gt": operator.gt, "ge": operator.ge}
_SIGNED: dict[str, Callable[..., int]] = {
    "arith.addi": operator.add,
    "arith.subi": operator.sub,
    "arith.muli": operator.mul,
    "arith.andi": operator.and_,
    "arith.ori": operator.or_,
    "arith.xori": operator.xor,
    "arith.shli": lambda a, b: a << (b & 63),
    "arith.shrsi": lambda a, b: a >> (b & 63),
    "arith.divsi": truncating_division,
    "arith.remsi": lambda a, b: a - b * truncating_division(a, b),
    "math.absi": abs,
    "arith.floordivsi": operator.floordiv,
    "arith.ceildivsi": lambda a, b: -(-a // b),
    "arith.minsi": min,
    "arith.maxsi": max,
    "arith.select": lambda condition, a, b: a if condition else b,
    "cmpi.eq": operator.eq,
    "cmpi.ne": operator.ne,
    **{f"cmpi.s{name}": order for name, order in _ORDERS.items()},
}
UNSIGNED: dict[str, Callable[..., int]] = {
    "arith.shrui": _SIGNED["arith.shrsi"],
    "arith.divui": operator.floordiv,
    "arith.remui": operator.mod,
    "arith.ceildivui": _SIGNED["arith.ceildivsi"],
    "arith.minui": min,
    "arith.maxui": max,
    **{f"cmpi.u{name}": order for name, order in _ORDERS.items()},
}
OPERATIONS = _SIGNED.keys() | UNSIGNED.keys()


def wrap(value: int, bits: int) -> int:
    """Return the signed value that has these low bits. A single bit is 0 or 1."""
    half = 1 << (bits - 1)
    return value & 1 if bits == 1 else (value + half) % (2 * half) - half


def evaluate(name: str, operands: list[int], bits: int) -> int:
    """Return the result of the operation `name` on integers of this many bits."""
    if name in UNSIGNED:
        return wrap(UNSIGNED[name](*(value % (1 << bits) for value in operands)), bits)
    return wrap(_SIGNED[name](*operands), bits)
