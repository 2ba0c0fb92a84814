"""`gpu.subgroup_mma_*` on any device. Each lane of an emulated subgroup holds a run of elements.

For a product the lanes put their runs in workgroup memory. From there it is taken in tiles of the
device's cooperative matrices, or else with plain arithmetic.
"""

from collections.abc import Callable, Sequence
from typing import Any

from xdsl.ir import Operation

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.codegen import memory
from vkrun.compilers.mlir.codegen.converter import Converter
from vkrun.compilers.mlir.codegen.core import casts
from vkrun.compilers.mlir.codegen.core.vector import Vector, compute, index
from vkrun.compilers.mlir.codegen.matrices import matrix_types
from vkrun.compilers.mlir.codegen.matrices.matrix_types import MatrixPlace, MatrixShape, shape_of
from vkrun.compilers.mlir.codegen.memory import View
from vkrun.compilers.mlir.codegen.subgroups import collectives, emulation

_SPELLINGS = {
    "divs": "divsi",
    "divu": "divui",
    "maxf": "maxnumf",
    "minf": "minnumf",
    "negatef": "negf",
}


class _HeldRun:
    """The elements of a matrix that this lane holds."""

    def __init__(self, c: Converter, shape: MatrixShape) -> None:
        lanes, size = c.lanes, shape.rows * shape.columns
        holders = min(lanes, c.spec.most_invocations)
        self.length = -(-size // holders)
        first = emulation.built_in(c, "SubgroupLocalInvocationId") * self.length
        steps = index(c, range(self.length))
        self.exists: Vector | None = None
        if size % holders == 0 and shape.columns % self.length == 0:
            # The run lies in one row, and is aligned there.
            column = first // self.length % (shape.columns // self.length) * self.length
            self.rows, self.columns = first // shape.columns, column + steps
            return
        self.exists = first + steps < size
        flat = compute("arith.minsi", first + steps, size - 1)
        self.rows, self.columns = flat // shape.columns, flat % shape.columns

    def addresses(self, place: MatrixPlace) -> Vector:
        lines, along = (self.rows, self.columns)[:: -1 if place.is_transposed else 1]
        return place.start + lines * place.stride + along


def _place(c: Converter, op: Operation, view: View, indices: Sequence[Vector]) -> MatrixPlace:
    if view.inner:
        raise c.refusal("it needs a memref of scalars")
    stride, is_transposed = ir.get(op, "leadDimension"), bool(ir.get(op, "transpose"))
    return MatrixPlace(view.buffer, view.address(indices), stride, is_transposed)


def _load(c: Converter, op: Operation, view: View, *indices: Vector) -> Vector:
    run = _HeldRun(c, shape_of(op.results[0]))
    return memory.read(c, view.buffer, run.addresses(_place(c, op, view, indices)))


def _store(c: Converter, op: Operation, matrix: Vector, view: View, *indices: Vector) -> None:
    run, place = _HeldRun(c, shape_of(op.operands[0])), _place(c, op, view, indices)
    c.barrier()  # In hardware, no lane stores before all have loaded, or the reverse.
    c.where(None, lambda: memory.write(c, view.buffer, run.addresses(place), matrix, run.exists))
    c.barrier()


def _constant(c: Converter, op: Operation, value: Vector) -> Vector:
    return value.broadcast([_HeldRun(c, shape_of(op.results[0])).length])


def _elementwise(c: Converter, op: Operation, first: Vector, *rest: Vector) -> Vector:
    kind = ir.get(op, "opType")
    if kind in ("extf", "truncf"):
        return casts.convert(first, shape_of(op.results[0]).element)
    if kind == "negates":
        return 0 - first
    return compute(f"arith.{_SPELLINGS.get(kind, kind)}", first, *rest)


def _is_at(c: Converter, matrix: Vector, indices: Sequence[Vector]) -> Vector:
    if len(indices) != 1:
        raise c.refusal("it takes one index, into the elements that a lane holds")
    return index(c, range(matrix.shape[0])).equals(indices[0])


def _extract(c: Converter, op: Operation, matrix: Vector, *indices: Vector) -> Vector:
    found, is_at = matrix[0], _is_at(c, matrix, indices)
    for position in range(1, matrix.shape[0]):
        found = is_at[position].choose(matrix[position], found)
    return found


def _insert(c: Converter, op: Operation, value: Vector, matrix: Vector, *indices: Vector) -> Vector:
    return _is_at(c, matrix, indices).choose(value, matrix)


def _shown(c: Converter, shape: MatrixShape, matrix: Vector) -> MatrixPlace:
    """Put a matrix in workgroup memory. Those of all the subgroups lie one after another."""
    size, run = shape.rows * shape.columns, _HeldRun(c, shape)
    count = size * emulation.count_of(c, c.lanes)
    buffer = emulation.scratch(c, shape.use, shape.signless, count)
    place = MatrixPlace(buffer, emulation.built_in(c, "SubgroupId") * size, shape.columns)
    memory.write(c, buffer, run.addresses(place), matrix, run.exists)
    return place


def _multiply_add(c: Converter, op: Operation, *matrices: Vector) -> Vector:
    shapes = [*map(shape_of, op.operands)]
    offered = matrix_types.offered_by(c.target, c.spec)
    tiles = next((each for each in offered if _divides(c, each, shapes)), None)
    places = [_shown(c, *pair) for pair in zip(shapes, matrices[: 3 if tiles else 2], strict=False)]
    c.barrier(orders_buffers=False)
    if tiles:
        m, n, k = tiles[0].rows, tiles[1].columns, tiles[0].columns
        matrix_types.note(c, shapes, f"tiled from cooperative matrices of {m}x{n}x{k}")
        _in_tiles(c, shapes, tiles, places)
        c.barrier(orders_buffers=False)
        total = memory.read(c, places[2].buffer, _HeldRun(c, shapes[2]).addresses(places[2]))
    else:
        matrix_types.note(c, shapes, "plain arithmetic")
        total = _plainly(c, shapes, places, matrices[2])
    c.barrier(orders_buffers=False)
    return total


def _divides(c: Converter, tiles: Sequence[MatrixShape], shapes: Sequence[MatrixShape]) -> bool:
    return c.spec.has_static_size and all(
        tile.element == shape.element
        and shape.rows % tile.rows == shape.columns % tile.columns == 0
        and c.register_type(shape.signless) == shape.signless
        for tile, shape in zip(tiles, shapes, strict=True)
    )


def _in_tiles(
    c: Converter,
    shapes: Sequence[MatrixShape],
    tiles: Sequence[MatrixShape],
    places: Sequence[MatrixPlace],
) -> None:
    """Emit a product as the device's own cooperative matrices, which its subgroups share out."""
    down, across = shapes[2].rows // tiles[2].rows, shapes[2].columns // tiles[2].columns

    def one_tile(number: Vector, _: list[Any]) -> list[Any]:
        owner, row, column = number // (down * across), number // across % down, number % across

        def place(operand: int, row: Vector, column: Vector) -> MatrixPlace:
            shape, tile = shapes[operand], tiles[operand]
            start = (owner * shape.rows + row * tile.rows) * shape.columns + column * tile.columns
            return places[operand]._replace(start=start)

        total = place(2, row, column).load(c, tiles[2])
        for step in (index(c, x) for x in range(shapes[0].columns // tiles[0].columns)):
            a, b = place(0, row, step).load(c, tiles[0]), place(1, step, column).load(c, tiles[1])
            total = matrix_types.multiply_add(c, tiles, [a, b, total])
        place(2, row, column).store(c, total)
        return []

    count = index(c, down * across * emulation.count_of(c, c.lanes))
    first, stride = (collectives.of_hardware(c, name) for name in ("SubgroupId", "NumSubgroups"))
    c.count([first, count, stride], [], one_tile)


def _plainly(
    c: Converter, shapes: Sequence[MatrixShape], places: Sequence[MatrixPlace], total: Vector
) -> Vector:
    run, (a, b) = _HeldRun(c, shapes[2]), places
    wide = "f32" if total.element in ("f16", "bf16") else total.element

    def step(k: Vector, carried: list[Any]) -> list[Vector]:
        addresses = a.start + run.rows * a.stride + k, b.start + k * b.stride + run.columns
        x, y = (
            casts.convert(memory.read(c, place.buffer, at), wide, signed=shape.element[0] != "u")
            for place, at, shape in zip(places, addresses, shapes, strict=False)
        )
        return [compute("math.fma", x, y, *carried) if ir.is_float(wide) else x * y + carried[0]]

    bounds = [index(c, each) for each in (0, shapes[0].columns, 1)]
    [summed] = c.count(bounds, [casts.convert(total, wide)], step)
    return casts.convert(summed, total.element)


LOWERINGS: dict[str, Callable[..., object]] = {
    "load_matrix": _load,
    "store_matrix": _store,
    "constant_matrix": _constant,
    "compute": _multiply_add,
    "elementwise": _elementwise,
    "extract_thread_local": _extract,
    "insert_thread_local": _insert,
}
