"""Working out single lanes at compile time: constants, masks, and sums of indices."""

from collections.abc import Sequence

from vkrun.base import integers
from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.codegen.core.builder import ALIGNMENT, Builder, Lane, Part, Sum
from vkrun.compilers.mlir.target import WIDTH

_MOST_TERMS = 8  # Longer sums are emitted, so that a chain of additions takes linear time.


def same(a: Lane, b: Lane) -> bool:
    return a is b or (not isinstance(a, float) and a == b)  # 0.0 equals -0.0, but is not the same.


def fold(name: str, lanes: Sequence[Lane], element: str) -> Lane | None:
    """Return the result of an op on one lane of each operand, if it takes no instruction."""
    first, last = lanes[0], lanes[-1]
    if name == "arith.select":
        if isinstance(first, int):
            return lanes[1] if first else last
        return last if same(lanes[1], last) else None
    numbers = [lane for lane in lanes if isinstance(lane, int)]
    if len(numbers) == len(lanes) and name in integers.OPERATIONS:
        try:
            return integers.evaluate(name, numbers, ir.bits_of(element))
        except ZeroDivisionError:
            return None
    if element == "i1" and numbers and name in ("arith.andi", "arith.ori"):
        other = last if isinstance(first, int) else first
        return other if numbers[0] == (name == "arith.andi") else numbers[0]
    return None


def as_sum(builder: Builder, lane: Lane) -> Sum:
    if isinstance(lane, int | float):
        return Sum((), int(lane))
    if isinstance(lane, Sum) and len(lane.terms) < _MOST_TERMS:
        return lane
    return Sum(((builder.scalar(lane), 1),), 0)


def _combine(*scaled: tuple[Sum, int]) -> Lane:
    factors = {value: 0 for each, _ in scaled for value, _ in each.terms}
    for each, scale in scaled:
        for value, factor in each.terms:
            factors[value] = integers.wrap(factors[value] + factor * scale, 32)
    terms = tuple((value, factor) for value, factor in factors.items() if factor)
    constant = integers.wrap(sum(each.constant * scale for each, scale in scaled), 32)
    return Sum(terms, constant) if terms else constant


def fold_index(builder: Builder, name: str, lanes: Sequence[Lane]) -> Lane | None:
    """Fold 32-bit index arithmetic, which stays symbolic for as long as it is linear."""
    if name == "arith.shli" and isinstance(lanes[1], int):
        name, lanes = "arith.muli", [lanes[0], 1 << (lanes[1] & 31)]
    if name in ("arith.addi", "arith.subi"):
        a, b = (as_sum(builder, lane) for lane in lanes)
        return _combine((a, 1), (b, 1 if name == "arith.addi" else -1))
    if name == "arith.muli":
        a, b = (as_sum(builder, lane) for lane in lanes)
        # Multiplying out leaves one product for all of `(row + 0..3) * stride`.
        varying = [Sum(a.terms, 0), Sum(b.terms, 0)]
        addends = [(a, b.constant), (varying[1], a.constant)]
        if a.terms and b.terms:
            product = builder.pure("arith.muli", [builder.scalar(x) for x in varying], "i32")
            alignment = builder.alignment(varying[0]) * builder.alignment(varying[1])
            builder.alignments[product] = min(alignment, ALIGNMENT)
            addends.append((Sum(((product, 1),), 0), 1))
        return _combine(*addends)
    if name in ("arith.divui", "arith.divsi", "arith.ceildivsi") and lanes[1] == 1:
        return lanes[0]
    if name == "arith.remui" and lanes[1] == 1:
        return 0
    return None


def aligned_comparison(builder: Builder, name: str, lanes: Sequence[Lane]) -> Sequence[Lane]:
    """Return the operands of a comparison, with an index rounded down to a multiple of four.

    Four aligned indices lie on one side of an aligned bound, so they can share one comparison.
    """
    if name not in ("cmpi.slt", "cmpi.ult") or builder.alignment(lanes[1]) < WIDTH:
        return lanes
    index = lanes[0]
    if isinstance(index, int):
        return [index - index % WIDTH, lanes[1]]
    if isinstance(index, Sum) and builder.alignment(Sum(index.terms, 0)) >= WIDTH:
        return [Sum(index.terms, index.constant - index.constant % WIDTH), lanes[1]]
    return lanes


def note_alignment(builder: Builder, name: str, lanes: Sequence[Lane], result: Part) -> None:
    """Record what is known of an emitted index that is not a sum."""
    if name.startswith(("arith.min", "arith.max", "arith.rem", "arith.select", "arith.ori")):
        builder.alignments[result.value] = min(map(builder.alignment, lanes[-2:]))
    elif name == "arith.andi":
        builder.alignments[result.value] = max(map(builder.alignment, lanes))
