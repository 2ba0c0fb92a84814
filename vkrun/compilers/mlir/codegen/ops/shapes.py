"""Ops that only move elements. They rearrange the array of lanes, and emit nothing."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from xdsl.ir import Operation

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.codegen.converter import Converter, pattern
from vkrun.compilers.mlir.codegen.core import casts
from vkrun.compilers.mlir.codegen.core.vector import Vector, iota
from vkrun.compilers.mlir.codegen.ops import views


def _shape(op: Operation) -> tuple[int, ...]:
    return ir.shape_of(op.results[0].type)


@pattern("vector.from_elements")
def from_elements(c: Converter, op: Operation, *elements: Vector) -> Vector:
    return elements[0].with_lanes([each.lane for each in elements]).reshape(_shape(op))


@pattern("vector.to_elements")
def to_elements(c: Converter, op: Operation, source: Vector) -> list[Vector]:
    return [source.with_lanes(lane) for lane in source.lanes.flat]


@pattern("vector.broadcast", "vector.splat")
def broadcast(c: Converter, op: Operation, source: Vector) -> Vector:
    return source.broadcast(_shape(op))


@pattern("vector.shape_cast")
def shape_cast(c: Converter, op: Operation, source: Vector) -> Vector:
    return source.reshape(_shape(op))


@pattern("vector.transpose")
def transpose(c: Converter, op: Operation, source: Vector) -> Vector:
    return source.transpose(ir.get(op, "permutation"))


@pattern("vector.step")
def step(c: Converter, op: Operation) -> Vector:
    return iota(c, _shape(op), 0)


@pattern("vector.shuffle")
def shuffle(c: Converter, op: Operation, first: Vector, second: Vector) -> Vector:
    rows = np.concatenate([np.atleast_1d(first.lanes), np.atleast_1d(second.lanes)])
    return first.with_lanes(rows[ir.get(op, "mask")])


@pattern("vector.interleave")
def interleave(c: Converter, op: Operation, even: Vector, odd: Vector) -> Vector:
    return even.with_lanes(np.stack([even.lanes, odd.lanes], -1)).reshape(_shape(op))


@pattern("vector.deinterleave")
def deinterleave(c: Converter, op: Operation, source: Vector) -> list[Vector]:
    return [source[..., 0::2], source[..., 1::2]]


def _window(offsets: Sequence[int], sizes: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(start, start + size) for start, size in zip(offsets, sizes, strict=True))


def _replaced(target: Vector, key: Any, value: Vector) -> Vector:
    lanes = target.lanes.copy()
    lanes[key] = value.lanes if value.shape else value.lane
    return target.with_lanes(lanes)


@pattern("vector.extract_strided_slice")
def extract_slice(c: Converter, op: Operation, source: Vector) -> Vector:
    return source[_window(ir.get(op, "offsets"), ir.get(op, "sizes"))]


@pattern("vector.insert_strided_slice")
def insert_slice(c: Converter, op: Operation, value: Vector, target: Vector) -> Vector:
    sizes = (1,) * (len(target.shape) - len(value.shape)) + value.shape
    return _replaced(target, _window(ir.get(op, "offsets"), sizes), value)


@pattern("vector.extract")
def extract(c: Converter, op: Operation, source: Vector, *dynamic: Vector) -> Vector:
    for position in views.mixed(c, ir.get(op, "static_position"), dynamic):
        if isinstance(position.lane, int):
            # MLIR leaves a position out of range undefined, so wrapping it is allowed.
            source = source[position.lane % source.shape[0]]
            continue
        chosen = source[0]
        for number in range(1, source.shape[0]):
            chosen = position.equals(number).choose(source[number], chosen)
        source = chosen
    return source.reshape(_shape(op))


@pattern("vector.insert")
def insert(c: Converter, op: Operation, value: Vector, target: Vector, *dynamic: Vector) -> Vector:
    positions = views.mixed(c, ir.get(op, "static_position"), dynamic)
    if not dynamic:
        return _replaced(target, tuple(ir.get(op, "static_position")), value)
    here = Vector.of(c, 1, "i1")
    for axis, position in enumerate(positions):
        here &= iota(c, target.shape, axis).equals(position)
    return here.choose(value, target)


@pattern("vector.bitcast")
def bitcast(c: Converter, op: Operation, source: Vector) -> Vector:
    element = ir.element_of(op.results[0].type)
    c.register_type(element)
    old, new = ir.bits_of(source.element), ir.bits_of(element)
    if max(old, new) % min(old, new):
        raise c.refusal(f"neither of {source.element} and {element} divides the other")
    bits, integer = casts.to_bits(source), f"i{new}"
    if new > old:
        parts = [
            casts.convert(bits[..., n :: new // old], integer, signed=False) << n * old
            for n in range(new // old)
        ]
        bits = sum(parts[1:], parts[0])
    elif new < old:
        parts = [casts.convert(bits >> n * new, integer) for n in range(old // new)]
        bits = parts[0].with_lanes(np.stack([part.lanes for part in parts], -1))
    return casts.reinterpret(bits, element).reshape(_shape(op))
