"""Proving that some slices, perhaps written in loops, cover all of a tensor of static shape."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

from xdsl.ir import BlockArgument, Operation, OpResult, SSAValue

from vkrun.base import integers
from vkrun.compilers.mlir import ir

# These write a part of their second operand.
UPDATES = (
    "tensor.insert",
    "tensor.insert_slice",
    "tensor.parallel_insert_slice",
    "vector.transfer_write",
)
# For each dimension, some ranges of indices. It stands for every combination of those indices.
Box = list[list[range]]
_Index = SSAValue | int
_MOST_STEPS = 1 << 16  # The steps along one dimension are tried one by one.


class _UnknownIndexError(Exception):
    """An index depends on more than constants and the counters of the loops."""


def box_of(update: Operation, loops: Sequence[Operation]) -> Box | None:
    """Return what an update surely writes over all steps of the loops around it, or else None."""
    try:
        counters = dict(itertools.chain.from_iterable(map(_counters_of, loops)))
        box, taken = [], set[SSAValue]()
        for offset, size in _extents_of(update):
            inputs = _dependencies(offset) | _dependencies(size)
            own: list[SSAValue] = [x for x in inputs if isinstance(x, BlockArgument)]
            if not taken.isdisjoint(own) or not counters.keys() >= {*own}:
                return None  # A counter that moves along two dimensions covers only a diagonal.
            if math.prod(len(counters[each]) for each in own) > _MOST_STEPS:
                return None
            taken.update(own)
            steps = itertools.product(*(counters[each] for each in own))
            points = (dict(zip(own, step, strict=True)) for step in steps)
            box.append([range(x := _value(offset, at), x + _value(size, at)) for at in points])
    except (_UnknownIndexError, ZeroDivisionError):
        return None
    return box if all(counters.values()) else None


def is_complete(boxes: Sequence[Box], shape: Sequence[int]) -> bool:
    """Return whether the boxes cover the shape, alone or side by side along one dimension."""
    if ir.DYNAMIC in shape:
        return False
    gaps = [{n for n, size in enumerate(shape) if not _covers(box[n], size)} for box in boxes]
    return set() in gaps or any(
        _covers(
            [x for box, gap in zip(boxes, gaps, strict=True) if gap == {axis} for x in box[axis]],
            size,
        )
        for axis, size in enumerate(shape)
    )


def _covers(ranges: Sequence[range], size: int) -> bool:
    end = 0
    for each in sorted(ranges, key=lambda each: each.start):
        if each.start <= end:
            end = max(end, each.stop)
    return end >= size


def _extents_of(update: Operation) -> list[tuple[_Index, _Index]]:
    """Return the offset and the size of an update along each dimension."""
    name = ir.name_of(update)
    if name == "tensor.insert":
        return [(index, 1) for index in update.operands[2:]]
    if name == "vector.transfer_write":
        [vector], _, indices, mask = ir.segments(update, update.operands)
        axes, parent = ir.dimensions_of(ir.get(update, "permutation_map")), update.parent_op()
        if mask or (parent and ir.name_of(parent) == "vector.mask"):
            raise _UnknownIndexError
        sizes = dict(zip(axes, ir.shape_of(vector.type), strict=False))
        return [(index, sizes.get(axis, 1)) for axis, index in enumerate(indices)]
    keys = "static_offsets", "static_sizes", "static_strides"
    offsets, lengths, strides = _mixed(update, keys, ir.segments(update, update.operands)[2:])
    if any(_value(stride, {}) != 1 for stride in strides):
        raise _UnknownIndexError
    return [*zip(offsets, lengths, strict=True)]


def _counters_of(loop: Operation) -> Iterator[tuple[SSAValue, range]]:
    bounds: Sequence[Sequence[_Index]] = [[each] for each in loop.operands[:3]]
    if ir.name_of(loop) == "scf.forall":
        keys = "staticLowerBound", "staticUpperBound", "staticStep"
        bounds = _mixed(loop, keys, ir.segments(loop, loop.operands))
    for counter, *ends in zip(ir.body_of(loop).args, *bounds, strict=False):
        lower, upper, step = (_value(each, {}) for each in ends)
        if step < 1:
            raise _UnknownIndexError
        yield counter, range(lower, upper, step)


def _mixed(
    op: Operation, keys: Sequence[str], operands: Sequence[Sequence[SSAValue]]
) -> list[list[_Index]]:
    return [ir.mixed(op, key, dynamic) for key, dynamic in zip(keys, operands, strict=False)]


def _dependencies(index: _Index) -> dict[SSAValue, Sequence[SSAValue]]:
    """Return each value that integer ops compute an index from, after its own operands."""
    found: dict[SSAValue, Sequence[SSAValue]] = {}
    waiting = [] if isinstance(index, int) else [index]
    while waiting:
        op = waiting[-1].owner
        operands: Sequence[SSAValue] = ()
        if isinstance(op, Operation) and ir.name_of(op) in integers.OPERATIONS:
            operands = op.operands
        if missing := [each for each in operands if each not in found]:
            waiting += missing
        else:
            found[waiting.pop()] = operands
    return found


def _value(index: _Index, counters: Mapping[SSAValue, int]) -> int:
    known = dict(counters)
    for value, operands in _dependencies(index).items():
        if ir.spelled(value.type) != "index":
            raise _UnknownIndexError
        if isinstance(value, OpResult) and operands:
            known[value] = integers.evaluate(ir.name_of(value.op), [known[x] for x in operands], 64)
        elif isinstance(constant := ir.constant_of(value), int):
            known[value] = constant
        elif value not in counters:
            raise _UnknownIndexError
    return index if isinstance(index, int) else known[index]
