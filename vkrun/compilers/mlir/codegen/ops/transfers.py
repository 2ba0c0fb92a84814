"""Loads and stores of every kind. Each one only works out its addresses and its mask."""

import math
from collections.abc import Sequence
from typing import Any

from xdsl.ir import Operation

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.codegen import memory
from vkrun.compilers.mlir.codegen.converter import Converter, pattern
from vkrun.compilers.mlir.codegen.core import casts
from vkrun.compilers.mlir.codegen.core.vector import Vector, compute, index, iota
from vkrun.compilers.mlir.codegen.memory import View


def _block(
    c: Converter,
    view: View,
    indices: Sequence[Vector],
    shape: Sequence[int],
    mask: Vector | None = None,
) -> Vector:
    """Return the addresses of a block of `shape` over the memref's last dimensions."""
    if view.inner:
        if tuple(shape) != view.inner:
            raise c.refusal("a memref of vectors can be accessed only by whole elements")
        return view.checked_address(c, indices) + index(c, range(math.prod(shape))).reshape(shape)
    positions = list(indices)
    for axis in range(1, min(len(shape), len(positions)) + 1):
        positions[-axis] += iota(c, shape, len(shape) - axis)
    addresses = view.checked_address(c, positions, mask)
    return addresses.broadcast(shape) if shape else addresses


@pattern("memref.load", "vector.load")
def load(c: Converter, op: Operation, view: View, *indices: Vector) -> Vector:
    return memory.read(c, view.buffer, _block(c, view, indices, ir.shape_of(op.results[0].type)))


@pattern("memref.store", "vector.store")
def store(c: Converter, op: Operation, value: Vector, view: View, *indices: Vector) -> None:
    c.indices.check_fit(value)
    memory.write(c, view.buffer, _block(c, view, indices, ir.shape_of(op.operands[0].type)), value)


def _addresses(
    c: Converter, op: Operation, view: View, indices: Sequence[Vector], mask: Vector
) -> Vector:
    """Return the addresses of a masked op: consecutive, or so among the lanes that are on."""
    if ir.name_of(op) in ("vector.maskedload", "vector.maskedstore"):
        return _block(c, view, indices, mask.shape, mask)
    ranks = [index(c, 0)]
    for on in mask.lanes.ravel()[:-1]:
        ranks.append(ranks[-1] + casts.convert(mask.with_lanes(on), "index", signed=False))
    offsets = index(c, [rank.lane for rank in ranks]).reshape(mask.shape)
    return view.checked_address(c, [*indices[:-1], indices[-1] + offsets], mask)


@pattern("vector.maskedload", "vector.expandload")
def masked_load(c: Converter, op: Operation, view: View, *operands: Vector) -> Vector:
    *indices, mask, others = operands
    c.indices.check_fit(others, "mixed with loaded ones")
    addresses = _addresses(c, op, view, indices, mask)
    return mask.choose(memory.read(c, view.buffer, addresses, mask), others)


@pattern("vector.maskedstore", "vector.compressstore")
def masked_store(c: Converter, op: Operation, view: View, *operands: Vector) -> None:
    *indices, mask, value = operands
    c.indices.check_fit(value)
    memory.write(c, view.buffer, _addresses(c, op, view, indices, mask), value, mask)


@pattern("vector.gather", "vector.scatter")
def gather_or_scatter(c: Converter, op: Operation, view: View, *operands: Vector) -> Vector | None:
    *indices, offsets, mask, value = operands
    c.indices.check_fit(value, "mixed with loaded ones" if op.results else "stored")
    mask = mask & c.mask if c.mask else mask
    addresses = view.address([*indices[:-1], indices[-1] + casts.convert(offsets, "index")])
    if op.results:
        return mask.choose(memory.read(c, view.buffer, addresses, mask), value)
    memory.write(c, view.buffer, addresses, value, mask)
    return None


def _transfer(
    c: Converter,
    op: Operation,
    view: View,
    indices: Sequence[Vector],
    masks: Sequence[Vector],
    shape: Sequence[int],
) -> tuple[Vector, Vector]:
    """Return the addresses of a transfer, and which of them it touches."""
    if view.inner:
        raise c.refusal("use vector.load or vector.store on a memref of vectors")
    dimensions = ir.dimensions_of(ir.get(op, "permutation_map"))
    positions, on = list(indices), Vector.of(c, 1, "i1")
    for axis, (dimension, inside) in enumerate(
        zip(dimensions, ir.get(op, "in_bounds"), strict=True)
    ):
        if dimension is not None:
            start = indices[dimension] if inside else c.indices.saturated(indices[dimension])
            positions[dimension] = start + iota(c, shape, axis)
            if not inside:
                on &= compute("cmpi.ult", positions[dimension], view.sizes[dimension])
    # A mask has the memref's order of dimensions, and none for a broadcast.
    moved = [each for each in dimensions if each is not None]
    line = [1 if each is None else size for each, size in zip(dimensions, shape, strict=True)]
    for mask in [*masks, *([c.mask] if c.mask else [])]:
        in_order = mask.transpose([sorted(moved).index(each) for each in moved]) if moved else mask
        on &= in_order.reshape(line)
    return view.checked_address(c, positions, on).broadcast(shape), on


@pattern("vector.transfer_read")
def transfer_read(c: Converter, op: Operation, *operands: Any) -> Vector:
    [view], indices, [padding], masks = ir.segments(op, operands)
    c.indices.check_fit(padding, "mixed with loaded ones")
    addresses, on = _transfer(c, op, view, indices, masks, ir.shape_of(op.results[0].type))
    return on.choose(memory.read(c, view.buffer, addresses, on), padding)


@pattern("vector.transfer_write")
def transfer_write(c: Converter, op: Operation, *operands: Any) -> None:
    [value], [view], indices, masks = ir.segments(op, operands)
    c.indices.check_fit(value)
    addresses, on = _transfer(c, op, view, indices, masks, value.shape)
    memory.write(c, view.buffer, addresses, value, on)


@pattern("amdgpu.raw_buffer_load", "amdgpu.raw_buffer_store")
def raw_buffer(c: Converter, op: Operation, *operands: Any) -> Vector | None:
    """Lower a raw buffer access. Past the memref's end, a load gives 0 and a store does nothing."""
    *given, [view], indices, offsets = ir.segments(op, operands)
    type_ = op.results[0].type if op.results else op.operands[0].type
    if view.inner or ir.element_of(type_) != view.buffer.element or len(view.sizes) > 1:
        raise c.refusal("it needs a memref of rank 1 that holds the type of its value")
    shape, start = ir.shape_of(type_), view.address([x.labelled("index") for x in indices])
    steps = index(c, range(math.prod(shape))).reshape(shape) + ir.get(op, "indexOffset", 0)
    end = view.address(view.sizes) if view.sizes else view.offset + 1
    inside = compute("cmpi.ult", start + steps - view.offset, end - view.offset)
    addresses = sum((each.labelled("index") for each in offsets), start + steps)
    if op.results:
        return inside.choose(memory.read(c, view.buffer, addresses, inside), 0)
    memory.write(c, view.buffer, addresses, given[0][0], inside)
    return None


@pattern("vector.mask")
def masked(c: Converter, op: Operation, mask: Vector, *others: Vector) -> list[Vector]:
    c.mask = mask
    results = c.run(ir.body_of(op))
    c.mask = None
    for value in [*results, *others] if others else ():
        c.indices.check_fit(value, "masked")
    return [mask.choose(results[0], others[0])] if others else results


@pattern("vector.create_mask", "vector.constant_mask")
def create_mask(c: Converter, op: Operation, *limits: Vector) -> Vector:
    shape = ir.shape_of(op.results[0].type)
    mask = Vector.of(c, 1, "i1")
    for axis, limit in enumerate(limits or [index(c, x) for x in ir.get(op, "mask_dim_sizes")]):
        mask &= iota(c, shape or (1,), axis) < c.indices.saturated(limit)
    return mask.reshape(shape)
