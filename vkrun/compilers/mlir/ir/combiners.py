"""The ops that fold terms into a total in any order, and the value that each starts from."""

import math

from xdsl.dialects import builtin
from xdsl.ir import Attribute

from vkrun.compilers.mlir.ir.parser import attribute
from vkrun.compilers.mlir.ir.types import bits_of, is_float

_IDENTITIES = {
    **dict.fromkeys(["arith.addi", "arith.ori", "arith.xori", "arith.maxui"], 0),
    **dict.fromkeys(["arith.andi", "arith.minui"], -1),
    **dict.fromkeys(["arith.muli", "arith.mulf"], 1),
    **dict.fromkeys(["arith.minnumf", "arith.maxnumf"], math.nan),
    "arith.addf": -0.0,
    "arith.minimumf": math.inf,
    "arith.maximumf": -math.inf,
}
NAMES = frozenset([*_IDENTITIES, "arith.minsi", "arith.maxsi"])


def identity(name: str, element: str) -> float:
    """Return the number that changes no other that it is combined with."""
    lowest = -(1 << bits_of(element) - 1)
    return {"arith.minsi": ~lowest, "arith.maxsi": lowest, **_IDENTITIES}[name]


def identity_attribute(name: str, element: str) -> Attribute:
    """Return that number as the value of an `arith.constant`."""
    number = identity(name, element)
    if is_float(element):
        return builtin.FloatAttr(float(number), attribute(element))  # type: ignore[call-overload,no-any-return]
    return attribute(f"{int(number)} : {element}")
