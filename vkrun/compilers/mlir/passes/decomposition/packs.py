"""`linalg.pack` and `linalg.unpack` as gathers. MLIR's own lowering needs constant tiles."""

from collections.abc import Sequence

from xdsl.ir import Operation

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.ir.writer import FunctionWriter, Term


def pack(f: FunctionWriter, op: Operation, unpacked: Term, packed: Term, *rest: Term) -> list[Term]:
    _, _, padding, dynamic = ir.segments(op, [unpacked, packed, *rest])
    order, tiles = _layout(f, op, unpacked, packed, dynamic, must_divide=not padding)

    def element(point: list[Term]) -> Term:
        at, inside = [point[order.index(axis)] for axis in range(len(order))], f.constant(1, "i1")
        for (axis, tile), within in zip(tiles.items(), point[len(order) :], strict=True):
            at[axis] = f.arith("addi", f.arith("muli", at[axis], tile), within)
            if padding:
                inside = f.arith("andi", inside, f.compare("slt", at[axis], f.size(unpacked, axis)))
                at[axis] = f.arith("minsi", at[axis], f.arith("subi", f.size(unpacked, axis), 1))
        return f.select(inside, f.load(unpacked, at), *padding) if padding else f.load(unpacked, at)

    return [f.generate(packed, element)]


def unpack(
    f: FunctionWriter, op: Operation, packed: Term, unpacked: Term, *rest: Term
) -> list[Term]:
    order, tiles = _layout(f, op, unpacked, packed, rest, must_divide=False)

    def element(point: list[Term]) -> Term:
        outer = [f.arith("divui", point[x], tiles[x]) if x in tiles else point[x] for x in order]
        inner = [f.arith("remui", point[axis], tile) for axis, tile in tiles.items()]
        return f.load(packed, outer + inner)

    return [f.generate(unpacked, element)]


def _layout(
    f: FunctionWriter,
    op: Operation,
    unpacked: Term,
    packed: Term,
    dynamic: Sequence[Term],
    must_divide: bool,
) -> tuple[list[int], dict[int, Term]]:
    """Check the sizes, and return the unpacked axis of each outer one, and each axis's tile."""
    order = ir.get(op, "outer_dims_perm") or list(range(len(unpacked.shape)))
    sizes = ir.get(op, "static_inner_tiles")
    terms = f.terms(*ir.mixed(op, "static_inner_tiles", dynamic))
    tiles = dict(zip(ir.get(op, "inner_dims_pos"), terms, strict=True))
    if ir.DYNAMIC in (*unpacked.shape, *packed.shape, *sizes):
        for axis, tile in tiles.items():
            f.require(f.compare("sgt", tile, 0), "a tile must have a size above 0")
            if must_divide:
                is_whole = f.compare("eq", f.arith("remsi", f.size(unpacked, axis), tile), 0)
                f.require(is_whole, f"with no padding value, the tile must divide dimension {axis}")
        counts = [
            f.arith("ceildivsi", f.size(unpacked, x), tiles[x])
            if x in tiles
            else f.size(unpacked, x)
            for x in order
        ]
        for axis, size in enumerate([*counts, *tiles.values()]):
            agrees = f.compare("eq", f.size(packed, axis), size)
            f.require(agrees, f"dimension {axis} of the packed tensor does not suit the tiles")
    return order, tiles
