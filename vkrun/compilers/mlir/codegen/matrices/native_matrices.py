"""`gpu.subgroup_mma_*` as cooperative matrices, where the device has every one that is needed."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from xdsl.ir import Operation

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.codegen import memory
from vkrun.compilers.mlir.codegen.converter import Converter, Matrix
from vkrun.compilers.mlir.codegen.core.builder import is_native
from vkrun.compilers.mlir.codegen.core.spec import KernelSpec
from vkrun.compilers.mlir.codegen.core.vector import Vector, index
from vkrun.compilers.mlir.codegen.matrices import matrix_types
from vkrun.compilers.mlir.codegen.matrices.matrix_types import MatrixPlace, MatrixShape, shape_of
from vkrun.compilers.mlir.codegen.memory import View
from vkrun.compilers.mlir.codegen.subgroups import collectives
from vkrun.compilers.mlir.target import CompileTarget

_FEWEST_LANES = 8  # No device with cooperative matrices has smaller subgroups.
_ELEMENTWISE = {
    "addf": "FAdd",
    "subf": "FSub",
    "mulf": "FMul",
    "divf": "FDiv",
    "negatef": "FNegate",
    "addi": "IAdd",
    "subi": "ISub",
    "muli": "IMul",
    "negates": "SNegate",
    "divs": "SDiv",
    "divu": "UDiv",
    "extf": "FConvert",
    "truncf": "FConvert",
}


def can_lower(op: Operation, spec: KernelSpec, target: CompileTarget) -> bool:
    """Return whether the device has the cooperative matrices for an op, and for its memory."""
    name = ir.name_of(op).removeprefix(matrix_types.PREFIX)
    if name not in LOWERINGS or ir.get(op, "opType", "addf") not in _ELEMENTWISE:
        return False
    for memref in filter(ir.is_memref, op.operands):
        if ir.lanes_of(memref.type) or not is_native(ir.element_of(memref.type), target):
            return False
    if target.cooperative_matrices is None:
        return spec.has_static_size
    shapes = [shape_of(x) for x in (*op.operands, *op.results) if "mma_matrix" in str(x.type)]
    together = [shapes] if name == "compute" else [[each] for each in shapes]
    offered = matrix_types.offered_by(target, spec)
    return all(any(set(each) <= set(product) for product in offered) for each in together)


def _lines(place: MatrixPlace, shape: MatrixShape) -> tuple[int, int]:
    """Return how many rows a matrix has, or columns if it is transposed, and their length."""
    return (shape.columns, shape.rows) if place.is_transposed else (shape.rows, shape.columns)


def _aligned(c: Converter, op: Operation, place: MatrixPlace, shape: MatrixShape) -> MatrixPlace:
    """Return the place if it is surely aligned, or else room for the matrix in workgroup memory.

    Vulkan wants the start and the stride aligned to a line, or to at most 16 bytes.
    """
    number, length = _lines(place, shape)
    needed = min(length, 128 // ir.bits_of(place.buffer.element))
    if math.gcd(c.alignment(place.start.lane), place.stride) % needed == 0:
        return place
    lanes = _FEWEST_LANES if c.target.cooperative_matrices is None else c.target.subgroup_size
    count = number * length * -(-c.spec.most_invocations // lanes)
    buffer = c.interface.buffer(op, "matrix", place.buffer.element, count, "Workgroup")
    start = collectives.of_hardware(c, "SubgroupId") * (number * length)
    return place._replace(buffer=buffer, start=start, stride=length)


def _copy(c: Converter, to: MatrixPlace, origin: MatrixPlace, shape: MatrixShape) -> None:
    """Copy a matrix in memory, with its elements shared among the lanes of a subgroup."""
    number, length = _lines(to, shape)

    def copy_one(position: Vector, _: list[Any]) -> list[Any]:
        line, place = position // length, position % length
        value = memory.read(c, origin.buffer, origin.start + line * origin.stride + place)
        memory.write(c, to.buffer, to.start + line * to.stride + place, value)
        return []

    first, step = (
        collectives.of_hardware(c, x) for x in ("SubgroupLocalInvocationId", "SubgroupSize")
    )
    c.barrier(scope="Subgroup")
    c.count([first, index(c, number * length), step], [], copy_one)
    c.barrier(scope="Subgroup")


def _place(op: Operation, view: View, indices: Sequence[Vector]) -> MatrixPlace:
    stride, is_transposed = ir.get(op, "leadDimension"), bool(ir.get(op, "transpose"))
    return MatrixPlace(view.buffer, view.address(indices), stride, is_transposed)


def _load(c: Converter, op: Operation, view: View, *indices: Vector) -> Matrix:
    place, shape = _place(op, view, indices), shape_of(op.results[0])
    if (aligned := _aligned(c, op, place, shape)) is not place:
        _copy(c, aligned, place, shape)
    return aligned.load(c, shape)


def _store(c: Converter, op: Operation, matrix: Matrix, view: View, *indices: Vector) -> None:
    place, shape = _place(op, view, indices), shape_of(op.operands[0])
    (aligned := _aligned(c, op, place, shape)).store(c, matrix)
    if aligned is not place:
        _copy(c, place, aligned, shape)


def _constant(c: Converter, op: Operation, value: Vector) -> Matrix:
    shape, scalar = shape_of(op.results[0]), c.scalar(value.lane, value.register_type)
    if shape.scalar != value.register_type:
        scalar = c.pure("spirv.Bitcast", [scalar], shape.scalar)
    return matrix_types.emit(c, "CompositeConstruct", shape, [scalar])


def _multiply_add(c: Converter, op: Operation, *matrices: Matrix) -> Matrix:
    shapes = [*map(shape_of, op.operands)]
    matrix_types.note(c, shapes, "one of cooperative matrices")
    return matrix_types.multiply_add(c, shapes, matrices)


def _elementwise(c: Converter, op: Operation, *matrices: Matrix) -> Matrix:
    name, values = _ELEMENTWISE[ir.get(op, "opType")], [each.value for each in matrices]
    return matrix_types.emit(c, name, shape_of(op.results[0]), values)


LOWERINGS: dict[str, Callable[..., object]] = {
    "load_matrix": _load,
    "store_matrix": _store,
    "constant_matrix": _constant,
    "compute": _multiply_add,
    "elementwise": _elementwise,
}
