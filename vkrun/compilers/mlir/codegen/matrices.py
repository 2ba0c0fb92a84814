"""`gpu.subgroup_mma_*` as cooperative matrices."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from xdsl.ir import Operation, SSAValue

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.codegen import memory, subgroups
from vkrun.compilers.mlir.codegen.converter import Converter, Matrix, pattern
from vkrun.compilers.mlir.codegen.interface import KernelBuffer
from vkrun.compilers.mlir.codegen.memory import View
from vkrun.compilers.mlir.codegen.vector import Vector, index

_USES = {"AOp": "MatrixA", "BOp": "MatrixB", "COp": "MatrixAcc"}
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


class _Shape(NamedTuple):
    """The type of one operand of a matrix product."""

    rows: int
    columns: int
    element: str  # As the device lists it: "f16", "i8", "u8".
    use: str

    @property
    def scalar(self) -> str:
        return {"i": "si", "u": "i"}.get(self.element[0], self.element[0]) + self.element[1:]


def _shape(value: SSAValue) -> _Shape:
    matrix: Any = value.type
    dimensions, use = matrix.value.data.split(",")
    rows, columns, element = dimensions.split("x")
    element = element.strip().replace("si", "i").replace("ui", "u")
    return _Shape(int(rows), int(columns), element, use.strip(' "'))


def _require(c: Converter, *shapes: _Shape) -> None:
    """Refuse unless one of the device's configurations has all of these operands."""
    c.interface.use_vulkan_memory_model()
    offered: Any = c.target.cooperative_matrices
    for m, n, k, a, b, total, result in offered or ():
        operands = {(m, k, a, "AOp"), (k, n, b, "BOp"), (m, n, total, "COp")}
        if operands.issuperset(shapes) and result == total:
            return
    if offered is not None:
        wanted = ", ".join(f"{x.use[0]} {x.rows}x{x.columns}x{x.element}" for x in shapes)
        listed = ", ".join(map(str, offered)) or "none"
        raise c.unsupported(
            f"needs a cooperative matrix ({wanted}) that this device lacks; it has {listed}"
        )


def _result(c: Converter, name: str, operands: Sequence[SSAValue], **attributes: str) -> Matrix:
    shape = _shape(c.op.results[0])
    _require(c, shape)
    matrix = f"{shape.rows}x{shape.columns}x{shape.scalar}, Subgroup, {_USES[shape.use]}"
    [value] = c.emit(f"spirv.{name}", operands, [f"!spirv.coopmatrix<{matrix}>"], (), **attributes)
    return Matrix(value)


class _Lines(NamedTuple):
    """A matrix in memory: its rows, or its columns if it is transposed."""

    buffer: KernelBuffer
    start: Vector
    stride: int
    number: int
    length: int

    def is_aligned(self, c: Converter) -> bool:
        """Vulkan wants the start and the stride aligned to a line, or to at most 16 bytes."""
        needed = min(self.length, 128 // ir.bits_of(self.buffer.element))
        return math.gcd(c.alignment(self.start.lane), self.stride) % needed == 0


def _lines(
    c: Converter, op: Operation, shape: _Shape, view: View, indices: Sequence[Vector]
) -> _Lines:
    _require(c, shape)
    if view.inner or view.buffer.stored(c) != (view.buffer.element, 1):
        raise c.refusal(
            "a cooperative matrix needs a memref of scalars that the device has natively"
        )
    sizes = (shape.columns, shape.rows) if ir.get(op, "transpose") else (shape.rows, shape.columns)
    return _Lines(view.buffer, view.address(indices), ir.get(op, "leadDimension"), *sizes)


def _aligned_twin(c: Converter, op: Operation, lines: _Lines) -> _Lines:
    """Room for the same matrix in workgroup memory, one for each subgroup."""
    size = lines.number * lines.length
    lanes = _FEWEST_LANES if c.target.cooperative_matrices is None else c.target.subgroup_size
    count = size * -(-math.prod(c.interface.local_size) // lanes)
    buffer = c.interface.buffer(op, "matrix", lines.buffer.element, count, "Workgroup")
    start = subgroups.subgroup_id(c, "SubgroupId") * size
    return lines._replace(buffer=buffer, start=start, stride=lines.length)


def _copy(c: Converter, to: _Lines, origin: _Lines) -> None:
    """The lanes of a subgroup share the elements."""

    def copy_one(position: Vector, _: list[Any]) -> list[Any]:
        line, place = position // to.length, position % to.length
        value = memory.read(c, origin.buffer, origin.start + line * origin.stride + place)
        memory.write(c, to.buffer, to.start + line * to.stride + place, value)
        return []

    first, step = (
        subgroups.subgroup_id(c, x) for x in ("SubgroupLocalInvocationId", "SubgroupSize")
    )
    c.barrier(scope="Subgroup")
    c.count([first, index(c, to.number * to.length), step], [], copy_one)
    c.barrier(scope="Subgroup")


def _place(c: Converter, op: Operation, lines: _Lines) -> tuple[SSAValue, SSAValue, dict[str, str]]:
    order = "ColumnMajor" if ir.get(op, "transpose") else "RowMajor"
    attributes = {
        "matrix_layout": f"#spirv.coop_matrix_layout_khr<{order}>",
        "memory_operand": "#spirv.memory_access<NonPrivatePointer>",
    }
    return memory.pointer(c, lines.buffer, lines.start), c.scalar(lines.stride), attributes


@pattern("gpu.subgroup_mma_load_matrix")
def load(c: Converter, op: Operation, view: View, *indices: Vector) -> Matrix:
    lines = _lines(c, op, _shape(op.results[0]), view, indices)
    if not lines.is_aligned(c):
        _copy(c, twin := _aligned_twin(c, op, lines), lines)
        lines = twin
    place, stride, attributes = _place(c, op, lines)
    return _result(c, "KHR.CooperativeMatrixLoad", [place, stride], **attributes)


@pattern("gpu.subgroup_mma_store_matrix")
def store(c: Converter, op: Operation, matrix: Matrix, view: View, *indices: Vector) -> None:
    lines = _lines(c, op, _shape(op.operands[0]), view, indices)
    aligned = lines if lines.is_aligned(c) else _aligned_twin(c, op, lines)
    place, stride, attributes = _place(c, op, aligned)
    c.emit("spirv.KHR.CooperativeMatrixStore", [place, matrix.value, stride], (), (), **attributes)
    if aligned is not lines:
        _copy(c, lines, aligned)


@pattern("gpu.subgroup_mma_constant_matrix")
def constant(c: Converter, op: Operation, value: Vector) -> Matrix:
    shape = _shape(op.results[0])
    _require(c, shape)
    scalar = c.scalar(value.lane, value.carrier)
    if shape.scalar != value.carrier:
        scalar = c.pure("spirv.Bitcast", [scalar], shape.scalar)
    return _result(c, "CompositeConstruct", [scalar])


@pattern("gpu.subgroup_mma_compute")
def multiply_add(c: Converter, op: Operation, *matrices: Matrix) -> Matrix:
    shapes = [_shape(operand) for operand in op.operands]
    _require(c, *shapes)
    if ir.get(op, "a_transpose") or ir.get(op, "b_transpose"):
        raise c.refusal("put `transpose` on the op that loads the matrix")
    operands = zip(["A", "B", "C", "Result"], [*shapes, shapes[-1]], strict=True)
    signed = "|".join(f"{name}Signed" for name, shape in operands if shape.element[0] == "i")
    flags = (
        {"matrix_operands": f"#spirv.cooperative_matrix_operands_khr<{signed}>"} if signed else {}
    )
    return _result(c, "KHR.CooperativeMatrixMulAdd", [each.value for each in matrices], **flags)


@pattern("gpu.subgroup_mma_elementwise")
def elementwise(c: Converter, op: Operation, *matrices: Matrix) -> Matrix:
    kind = ir.get(op, "opType")
    if kind not in _ELEMENTWISE:
        raise c.refusal(f"cooperative matrices have no {kind}")
    return _result(c, _ELEMENTWISE[kind], [each.value for each in matrices])
