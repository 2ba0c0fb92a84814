"""Division of floats whose result is exact wherever it can be, and else rounded to nearest.

Vulkan allows an error of 2.5 ulp, and GPUs multiply by a reciprocal. Then `n / n` can be less than
1, and its floor 0. So there the device's quotient is only a guess, which its remainder corrects.
"""

import numpy as np
from xdsl.ir import Operation

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.codegen.converter import Converter, pattern
from vkrun.compilers.mlir.codegen.core import casts
from vkrun.compilers.mlir.codegen.core.vector import Vector, compute
from vkrun.compilers.mlir.codegen.math.floats import FRACTION_BITS


@pattern("arith.divf")
def divide(c: Converter, op: Operation, a: Vector, b: Vector) -> Vector:
    if c.target.is_cpu or c.is_fast or "arcp" in ir.get(op, "fastmath", ""):
        return a / b
    if a.element in FRACTION_BITS:
        return _corrected(a, b)
    # An f32 has so many more bits that rounding its quotient again gives the right result.
    wide = _corrected(casts.convert(a, "f32"), casts.convert(b, "f32"))
    return casts.convert(wide, a.element)


def _corrected(a: Vector, b: Vector) -> Vector:
    """Return the quotient after one step of Newton's method, whose remainder is exact."""
    precision, limits = FRACTION_BITS[a.element] + 1, np.finfo(ir.dtype_of(a.element))
    least = float(limits.tiny) * 2.0**precision  # The low bits of smaller numbers may be flushed.
    size = compute("math.absf", b)
    up = 2.0 ** (precision + 8)  # The scale keeps the divisor's reciprocal and halves normal.
    scale = (size < least).choose(up, (size > 1 / least).choose(1 / up, b.constant(1)))
    a, b = a * scale, b * scale
    reciprocal = b.constant(1) / b
    guess, remainder = a * reciprocal, a
    for part in _halves(guess):
        for other in _halves(b):
            remainder -= part * other
    step = remainder * reciprocal
    sizes = [compute("math.absf", each) for each in (a, guess, step)]
    is_sound = (sizes[0] > least) & (sizes[1] > least) & (sizes[2] < float(limits.max))
    return is_sound.choose(guess + step, guess)


def _halves(x: Vector) -> tuple[Vector, Vector]:
    """Return two numbers that add up to x, and are so short that their products are exact."""
    spread = x * float((1 << FRACTION_BITS[x.element] // 2 + 1) + 1)
    high = spread - (spread - x)
    return high, x - high
