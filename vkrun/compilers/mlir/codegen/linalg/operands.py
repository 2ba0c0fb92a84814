"""Finding, reading and writing the elements of a linalg op's operands."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from xdsl.ir import Operation
from xdsl.ir import affine as af

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.codegen import memory
from vkrun.compilers.mlir.codegen.converter import Converter, Guard, pattern
from vkrun.compilers.mlir.codegen.core.vector import Vector, compute, index
from vkrun.compilers.mlir.dispatch.linalg.nests import PAD, PANEL, PANELS, Nest, NestAccess
from vkrun.compilers.mlir.ir import memrefs

_AFFINE = {
    af.AffineBinaryOpKind.Add: "arith.addi",
    af.AffineBinaryOpKind.Mul: "arith.muli",
    af.AffineBinaryOpKind.CeilDiv: "arith.ceildivsi",
}


class PaddedView(NamedTuple):
    """A memref with a border around it, which exists only for the linalg ops that read it."""

    source: memory.View
    lows: Sequence[int]
    sizes: Sequence[Vector]
    filler: Vector
    guards: Sequence[Guard]


@pattern(PAD)
def pad(c: Converter, op: Operation, source: memory.View, filler: Vector) -> PaddedView:
    sizes = [index(c, size) for size in ir.shape_of(op.results[0].type)]
    return PaddedView(source, ir.get(op, "lows"), sizes, filler, source.guards)


@dataclasses.dataclass(frozen=True)
class PanelView(memory.View):
    """A weight in panels along one axis. Its stride there holds only inside a panel."""

    axis: int = 0
    step: int = 0

    def address(self, indices: Sequence[Vector]) -> Vector:
        panel = compute("arith.shrsi", indices[self.axis], PANEL.bit_length() - 1)
        return super().address(indices) + panel * (self.step - PANEL)


@pattern(PANELS)
def panels(c: Converter, op: Operation, source: memory.View) -> PanelView:
    type_ = op.results[0].type
    sizes, strides = (
        [index(c, n or 0) for n in each]
        for each in (ir.shape_of(type_), memrefs.stated_strides(type_))
    )
    axis, step = ir.get(op, "axis"), ir.get(op, "step")
    return PanelView(source.buffer, source.offset, sizes, strides, axis=axis, step=step)


def extent_of(c: Converter, nest: Nest, loop: int) -> Vector:
    value, axis = nest.places[loop][0]
    size: Vector = c.values[value].sizes[axis]
    return size if nest.extents[loop] is None else index(c, nest.extents[loop])


def addresses_of(c: Converter, access: NestAccess, indices: Sequence[Vector]) -> Vector:
    view: memory.View = c.values[access.value]
    first = view.address([_evaluate(c, each, indices) for each in access.map.results])
    return (
        first + index(c, range(math.prod(view.inner))).reshape(view.inner) if view.inner else first
    )


def read(c: Converter, access: NestAccess, indices: Sequence[Vector]) -> Vector:
    """Return an operand's elements at these steps of the loops, which must all exist."""
    source: Vector | memory.View | PaddedView = c.values[access.value]
    if isinstance(source, Vector):
        return source
    if isinstance(source, memory.View):
        return memory.read(c, source.buffer, addresses_of(c, access, indices), is_in_bounds=True)
    view, inside = source.source, Vector.of(c, 1, "i1")
    pairs = zip(access.map.results, source.lows, strict=True)
    point = [_evaluate(c, each, indices) - low for each, low in pairs]
    for position, size, padded in zip(point, view.sizes, source.sizes, strict=True):
        if size.lane != padded.lane:
            inside &= compute("cmpi.ult", position, size)
    return inside.choose(memory.read(c, view.buffer, view.address(point), inside), source.filler)


def write(
    c: Converter, access: NestAccess, indices: Sequence[Vector], value: Vector, mask: Vector
) -> None:
    """Store an operand's elements at those of these steps whose mask is on."""
    buffer, addresses = c.values[access.value].buffer, addresses_of(c, access, indices)
    memory.write(c, buffer, addresses, value, mask, is_in_bounds=True)


def _evaluate(c: Converter, expression: af.AffineExpr, indices: Sequence[Vector]) -> Vector:
    if isinstance(expression, af.AffineDimExpr):
        return indices[expression.position]
    if isinstance(expression, af.AffineConstantExpr):
        return index(c, expression.value)
    assert isinstance(expression, af.AffineBinaryOpExpr)
    a, b = (_evaluate(c, side, indices) for side in (expression.lhs, expression.rhs))
    if expression.kind == af.AffineBinaryOpKind.Mod:
        return a - _floor_quotient(a, b) * b
    if expression.kind == af.AffineBinaryOpKind.FloorDiv:
        return _floor_quotient(a, b)
    return compute(_AFFINE[expression.kind], a, b)


def _floor_quotient(a: Vector, b: Vector) -> Vector:
    divisor = b.lanes.flat[0]
    if not b.shape and isinstance(divisor, int) and divisor > 0 and divisor.bit_count() == 1:
        return compute("arith.shrsi", a, divisor.bit_length() - 1)
    return compute("arith.floordivsi", a, b)
