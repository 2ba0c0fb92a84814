"""Pads that may crop, which MLIR 22 gets wrong.

A negative amount of padding removes elements. MLIR lowers every pad to an insertion, which cannot
do that, and it deletes a pad whose result has the type of its source, although that pad may shift.
"""

from xdsl.ir import Operation

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.ir.writer import FunctionWriter, Term, listed
from vkrun.compilers.mlir.passes.decomposition import regions


def may_crop(op: Operation) -> bool:
    """Return whether one of a pad's amounts is negative, or is known only at run time."""
    amounts = [x for x in ir.get(op, "static_low") + ir.get(op, "static_high") if x != ir.DYNAMIC]
    amounts += map(ir.constant_of, op.operands[1:])
    return any(each is None or each < 0 for each in amounts)


def pad(f: FunctionWriter, op: Operation, source: Term, *dynamic: Term) -> list[Term]:
    """Write a pad as a gather, in which each element comes from the source or from the region."""
    remaining = iter(dynamic)
    lows, highs = (f.terms(*ir.mixed(op, key, remaining)) for key in ("static_low", "static_high"))
    sizes = [f.size(source, axis) for axis in range(len(lows))]
    result = Term("", str(op.results[0].type))
    padded = [
        f.arith("addi", f.arith("addi", low, size), high)
        for low, size, high, stated in zip(lows, sizes, highs, result.shape, strict=True)
        if stated == ir.DYNAMIC
    ]

    def element(point: list[Term]) -> Term:
        filler = regions.placeholder(f, point, source.item)
        if 0 in source.shape:
            return filler
        at = [f.arith("subi", *each) for each in zip(point, lows, strict=True)]
        inside = f.constant(1, "i1")
        for position, size in zip(at, sizes, strict=True):
            inside = f.arith("andi", inside, f.compare("ult", position, size))
        if ir.DYNAMIC in source.shape:  # It may be empty, and then no element is safe to read.
            return f.branch(inside, lambda: f.load(source, at), filler)
        nearest = [
            f.arith("minui", position, size - 1)
            for position, size in zip(at, source.shape, strict=True)
        ]
        return f.select(inside, f.load(source, nearest), filler)

    empty = f.let(f"tensor.empty({listed(padded)}) : {result.type}", result.type)
    return [f.generate(empty, element)]
