"""The ops of the tensor dialect that MLIR cannot bufferise into anything that a kernel can do."""

from collections.abc import Callable

from xdsl.ir import Operation

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.ir.writer import FunctionWriter, Term, listed


def _empty(f: FunctionWriter, op: Operation, size_of: Callable[[int], Term]) -> Term:
    like = Term("", str(op.results[0].type))
    if not ir.is_tensor(op.results[0]) or not ir.is_tensor(op.operands[0]):
        raise ir.refusal(op, "its tensors need a rank")
    sizes = [size_of(axis) for axis, size in enumerate(like.shape) if size == ir.DYNAMIC]
    return f.let(f"tensor.empty({listed(sizes)}) : {like.type}", like.type)


def _as_index(f: FunctionWriter, tensor: Term, at: list[Term]) -> Term:
    return f.cast("index_cast", f.load(tensor, at), "index")


def bitcast(f: FunctionWriter, op: Operation, source: Term) -> list[Term]:
    result = _empty(f, op, lambda axis: f.size(source, axis))
    return [f.generate(result, lambda at: f.cast("bitcast", f.load(source, at), result.element))]


def reshape(f: FunctionWriter, op: Operation, source: Term, shape: Term) -> list[Term]:
    result = _empty(f, op, lambda axis: _as_index(f, shape, [f.constant(axis)]))
    old, new = ([f.size(each, x) for x in range(len(each.shape))] for each in (source, result))
    if ir.DYNAMIC in (*source.shape, *result.shape):
        totals = (
            f.flat_index([f.constant(1), *[f.constant(0)] * len(x)], [1, *x]) for x in (old, new)
        )
        f.require(f.compare("eq", *totals), "a reshape cannot change the number of elements")

    return [f.generate(result, lambda at: f.load(source, f.point_of(f.flat_index(at, new), old)))]


def _address_of(
    f: FunctionWriter, indices: Term, axes: list[int], point: list[Term], large: Term
) -> list[Term]:
    """Return where a point of the slices, which may leave out `axes`, lies in the large tensor."""
    outer, rank = len(indices.shape) - 1, len(large.shape)
    inner = point[outer:]
    others = iter(x for n, x in enumerate(inner) if len(inner) < rank or n not in axes)
    at = [
        _as_index(f, indices, [*point[:outer], f.constant(axes.index(axis))])
        if axis in axes
        else next(others)
        for axis in range(rank)
    ]
    for axis in axes:
        is_inside = f.compare("ult", at[axis], f.size(large, axis))
        f.require(is_inside, f"an index leaves dimension {axis} of its tensor")
    return at


def gather(f: FunctionWriter, op: Operation, source: Term, indices: Term) -> list[Term]:
    axes, rank, outer = ir.get(op, "gather_dims"), len(source.shape), len(indices.shape) - 1
    keeps_all = len(ir.shape_of(op.results[0].type)) == outer + rank
    origins = [(indices, axis) for axis in range(outer)]
    origins += [(source, axis) for axis in range(rank) if keeps_all or axis not in axes]
    result = _empty(f, op, lambda axis: f.size(*origins[axis]))
    return [
        f.generate(result, lambda at: f.load(source, _address_of(f, indices, axes, at, source)))
    ]


def scatter(
    f: FunctionWriter, op: Operation, slices: Term, into: Term, indices: Term
) -> list[Term]:
    sizes = [f.size(slices, axis) for axis in range(len(slices.shape))]

    def insert(number: Term, carried: list[Term]) -> list[Term]:
        point = f.point_of(number, sizes)
        at = _address_of(f, indices, ir.get(op, "scatter_dims"), point, into)
        return [f.insert(f.load(slices, point), carried[0], at)]

    return f.fold(f.product(sizes), 1, [into], insert)
