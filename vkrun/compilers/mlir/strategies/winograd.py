"""The strategy that computes a 3x3 convolution by Winograd's F(2x2, 3x3).

Tiles of 4x4 pixels and the filters are transformed, so that 16 products of matrices take the place
of 36. A result then depends on the rounding of terms that should cancel, and an infinity may become
a NaN. So only `--fast-math` allows it.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from xdsl.dialects import builtin
from xdsl.ir import Operation, OpResult, SSAValue
from xdsl.ir.affine import AffineDimExpr, AffineExpr

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.dispatch import editing, partitioner
from vkrun.compilers.mlir.dispatch.builder import GraphBuilder
from vkrun.compilers.mlir.dispatch.graph import AtLoad
from vkrun.compilers.mlir.dispatch.linalg import nests
from vkrun.compilers.mlir.dispatch.linalg.nests import Nest, NestAccess
from vkrun.compilers.mlir.dispatch.regions import LinalgRegion
from vkrun.compilers.mlir.dispatch.roots import BufferRoot
from vkrun.compilers.mlir.strategies.registry import Candidate

# Each transformation applies its matrix along the rows, and then along the columns.
_Matrix = Sequence[Sequence[float]]
_OF_TILES: _Matrix = (1, 0, -1, 0), (0, 1, 1, 0), (0, -1, 1, 0), (0, 1, 0, -1)
_OF_FILTERS: _Matrix = (1, 0, 0), (0.5, 0.5, 0.5), (0.5, -0.5, 0.5), (0, 0, 1)
_OF_PRODUCTS: _Matrix = (1, 1, 1, 0), (0, 1, -1, -1)
_POINTS = 16
# With fewer channels or tiles, the transformations take what the products gain.
_FEWEST_CHANNELS, _MANY_CHANNELS, _MANY_TILES = 8, 128, 48


class _Convolution(NamedTuple):
    """An op, and the axis of each operand that has the rows. The next one has the columns."""

    nest: Nest
    image: NestAccess
    filters: NestAccess
    image_axis: int
    filter_axis: int
    output_axis: int


def candidates(region: LinalgRegion, graph: GraphBuilder) -> Sequence[Candidate]:
    """Return the method, if it is allowed and the region has such a convolution."""
    if not (graph.options.fast_math and (found := _convolution_of(region))):
        return []
    [output], image, filters = found.nest.outputs, found.image, found.filters

    def volume(loops: set[int]) -> int:
        return math.prod(found.nest.extents[loop] or 0 for loop in loops)

    depth = volume(filters.used_loops - output.used_loops) // 9
    channels = min(depth, volume(output.used_loops - image.used_loops))
    tiles = volume(output.used_loops - filters.used_loops) // 4
    nbytes = 4 * max(math.prod(each.shape) for each in found.nest.accesses) * image.element_bytes
    pays = graph.target.is_cpu and channels >= _MANY_CHANNELS and tiles >= _MANY_TILES
    fits = channels >= _FEWEST_CHANNELS and nbytes <= graph.target.max_buffer_bytes
    return [Winograd(pays)] * fits


def _convolution_of(region: LinalgRegion) -> _Convolution | None:
    """Return a region's one 3x3 convolution of f32, of static and even sizes and with stride 1."""
    looping = [member.nest for member in region.group if member.serial]
    if len(looping) != 1 or not (nest := looping[0]).is_a_sum_of_products:
        return None
    [output], (filters, image) = nest.outputs, sorted(nest.inputs, key=lambda x: None in x.loops)
    is_static = all(min(x.shape, default=0) > 0 for x in nest.accesses)
    is_single = all(ir.element_of(x.value.type) == "f32" for x in nest.accesses)
    if not (is_static and is_single) or None in (*filters.loops, *output.loops):
        return None
    sliding = [axis for axis, loop in enumerate(image.loops) if loop is None]
    places = []
    for axis, (n, window), (m, own) in itertools.product(
        sliding, enumerate(filters.map.results), enumerate(output.map.results)
    ):
        is_sum = image.map.results[axis] in (own + window, window + own)
        if is_sum and filters.shape[n] == 3 and output.shape[m] % 2 == 0:
            places.append((axis, n, m))
    if len(sliding) != 2 or len(places) != 2 or places[1] != tuple(n + 1 for n in places[0]):
        return None
    (_, n, m), uses = places[0], [x for each in nest.accesses for x in each.loops]
    own_loops = *filters.loops[n : n + 2], *output.loops[m : m + 2]
    if any(uses.count(loop) > 1 for loop in own_loops) or None in nest.extents:
        return None
    return _Convolution(nest, image, filters, *places[0])


@dataclass(frozen=True)
class Winograd:
    """Replaces the convolution by three transformations and a batch of products."""

    is_preferred: bool

    def apply(self, region: LinalgRegion, graph: GraphBuilder) -> None:
        found = _convolution_of(region)
        assert found
        position = region.ops.index(place := found.nest.op)
        weights = _transformed_filters(found, graph)
        with ir.collecting_before(place) as ops:
            result = _transformed_back(found, _products(found, _transformed_tiles(found), weights))
        with ir.collecting_before(place) as last:
            [output] = found.nest.outputs
            whole = [*map(AffineDimExpr, range(len(output.shape)))]
            editing.generic_before(place, [(result, whole)], [(output.value, whole)], _add)
        partitioner.add_ops(graph, ops)
        partitioner.add_ops(graph, [*region.ops[:position], *last, *region.ops[position + 1 :]])


def _transformed_filters(found: _Convolution, graph: GraphBuilder) -> SSAValue:
    """Add the steps that transform the filters: once at load, if they are a weight."""
    place, filters, axis = found.nest.op, found.filters, found.filter_axis
    shape = [*filters.shape[:axis], *filters.shape[axis + 2 :]]
    whole = [*map(AffineDimExpr, range(len(shape)))]
    image = graph.roots.get(nests.root_of(found.image.value))
    is_all_at_load = (
        isinstance(image, BufferRoot) and image.name == "constant"
    )  # The whole region is.
    runs_at_load = graph.is_weight(nests.root_of(filters.value)) and not is_all_at_load
    runs_at_load &= filters.value is nests.root_of(filters.value)
    if runs_at_load:
        type_ = builtin.MemRefType(builtin.f32, [_POINTS, *shape])
        result = ir.value_before(place, "memref.get_global", (), type_)
        assert isinstance(result, OpResult)
        graph.add_global(result.op)
    with ir.collecting_before(place) as ops:
        if not runs_at_load:
            result = ir.allocate_before(place, builtin.f32, [_POINTS, *shape])
        taps = itertools.product(map(AffineExpr.constant, range(3)), repeat=2)
        inputs = [(filters.value, [*whole[:axis], *tap, *whole[axis:]]) for tap in taps]
        _transform(place, _OF_FILTERS, inputs, _point_views(place, result, shape))
    with graph.collecting() as steps:
        partitioner.add_ops(graph, ops)
    graph.add(*[AtLoad(steps)] if runs_at_load else steps)
    return result


def _tiles_shape(found: _Convolution, shape: Sequence[int], axis: int) -> list[int]:
    """Return a shape with tiles in the place of its rows and columns."""
    sides = found.nest.outputs[0].shape[found.output_axis :][:2]
    return [*shape[:axis], *(side // 2 for side in sides), *shape[axis + 2 :]]


def _allocated(found: _Convolution, shape: Sequence[int], axis: int) -> SSAValue:
    """Insert a temporary for each point of each tile. All tiles lie along one axis."""
    flat = [*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :]]
    return ir.allocate_before(found.nest.op, builtin.f32, [_POINTS, *flat])


def _transformed_tiles(found: _Convolution) -> SSAValue:
    place, axis = found.nest.op, found.image_axis
    shape = _tiles_shape(found, found.image.shape, axis)
    result, whole = _allocated(found, shape, axis), [*map(AffineDimExpr, range(len(shape)))]
    pixels = ((whole[axis] * 2 + y, whole[axis + 1] * 2 + x) for y in range(4) for x in range(4))
    inputs = [(found.image.value, [*whole[:axis], *at, *whole[axis + 2 :]]) for at in pixels]
    _transform(place, _OF_TILES, inputs, _point_views(place, result, shape))
    return result


def _products(found: _Convolution, tiles: SSAValue, weights: SSAValue) -> SSAValue:
    place, [output], axis = found.nest.op, found.nest.outputs, found.output_axis
    result = _allocated(found, _tiles_shape(found, output.shape, axis), axis)
    zero = ir.value_before(place, "arith.constant", (), "f32", {"value": "0.0 : f32"})
    ir.insert_before(place, ir.create("gpu.memset", [result, zero]))

    def loops_of(access: NestAccess, axis: int, *between: str) -> list[object]:
        return ["point", *access.loops[:axis], *between, *access.loops[axis + 2 :]]

    named = [
        loops_of(found.filters, found.filter_axis),
        loops_of(found.image, found.image_axis, "tile"),
        loops_of(output, axis, "tile"),
    ]
    loops = [*dict.fromkeys(loop for each in reversed(named) for loop in each)]
    first, second, total = ([AffineDimExpr(loops.index(x)) for x in each] for each in named)
    editing.generic_before(
        place, [(weights, first), (tiles, second)], [(result, total)], _multiply_add
    )
    return result


def _transformed_back(found: _Convolution, products: SSAValue) -> SSAValue:
    place, [output], axis = found.nest.op, found.nest.outputs, found.output_axis
    shape, strides = _tiles_shape(found, output.shape, axis), _strides_of(output.shape)
    result, (row, column) = ir.allocate_before(place, builtin.f32, output.shape), strides[axis:][:2]
    strides[axis : axis + 2] = 2 * row, 2 * column
    corners = [
        editing.strided_before(place, result, y * row + x * column, shape, strides)
        for y, x in itertools.product(range(2), repeat=2)
    ]
    whole = [*map(AffineDimExpr, range(len(shape)))]
    _transform(
        place, _OF_PRODUCTS, [(x, whole) for x in _point_views(place, products, shape)], corners
    )
    return result


def _strides_of(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _point_views(place: Operation, memref: SSAValue, shape: Sequence[int]) -> list[SSAValue]:
    """Insert a view of each point's part of a temporary."""
    starts = range(0, _POINTS * math.prod(shape), math.prod(shape))
    return [editing.strided_before(place, memref, x, shape, _strides_of(shape)) for x in starts]


def _transform(
    place: Operation,
    matrix: _Matrix,
    inputs: Sequence[editing.Operand],
    outputs: Sequence[SSAValue],
) -> None:
    """Insert an op that multiplies the square of its inputs by a matrix, from both sides."""

    def body(end: Operation, elements: Sequence[SSAValue]) -> Sequence[SSAValue]:
        side = len(matrix[0])
        rows = [
            [_combination(end, factors, elements[start : start + side]) for factors in matrix]
            for start in range(0, side * side, side)
        ]
        return [_combination(end, x, column) for x in matrix for column in zip(*rows, strict=True)]

    whole = [*map(AffineDimExpr, range(len(ir.shape_of(outputs[0].type))))]
    editing.generic_before(place, inputs, [(each, whole) for each in outputs], body)


def _combination(end: Operation, factors: Sequence[float], terms: Sequence[SSAValue]) -> SSAValue:
    """Insert the sum of some terms, whose factors are 0 or of one size."""
    (size, total), *others = sorted(zip(factors, terms, strict=True), key=lambda pair: -pair[0])
    for factor, term in others:
        total = _arith(end, "addf" if factor > 0 else "subf", total, term) if factor else total
    if size == 1:
        return total
    scale = ir.value_before(end, "arith.constant", (), "f32", {"value": f"{size} : f32"})
    return _arith(end, "mulf", total, scale)


def _arith(end: Operation, name: str, *operands: SSAValue) -> SSAValue:
    flags = {"fastmath": "#arith.fastmath<contract>"}
    return ir.value_before(end, f"arith.{name}", operands, "f32", flags)


def _add(end: Operation, elements: Sequence[SSAValue]) -> Sequence[SSAValue]:
    return [_arith(end, "addf", *elements)]


def _multiply_add(end: Operation, elements: Sequence[SSAValue]) -> Sequence[SSAValue]:
    return [_arith(end, "addf", elements[2], _arith(end, "mulf", *elements[:2]))]
