"""`gpu.subgroup_mma_*` as cooperative matrices."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from xdsl.ir import Operation, SSAValue

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.codegen import memory
from vkrun.compilers.mlir.codegen.converter import Converter, Matrix, pattern
from vkrun.compilers.mlir.codegen.memory import View
from vkrun.compilers.mlir.codegen.vector import Vector

_USES = {"AOp": "MatrixA", "BOp": "MatrixB", "COp": "MatrixAcc"}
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


def _place(
    c: Converter, op: Operation, view: View, indices: Sequence[Vector]
) -> tuple[SSAValue, SSAValue, dict[str, str]]:
    place = memory.pointer(c, view.buffer, view.address(indices))
    if view.inner or view.buffer.stored(c) != (view.buffer.element, 1):
        raise c.refusal(
            "a cooperative matrix needs a memref of scalars that the device has natively"
        )
    order = "ColumnMajor" if ir.get(op, "transpose") else "RowMajor"
    attributes = {
        "matrix_layout": f"#spirv.coop_matrix_layout_khr<{order}>",
        "memory_operand": "#spirv.memory_access<NonPrivatePointer>",
    }
    return place, c.scalar(ir.get(op, "leadDimension")), attributes


@pattern("gpu.subgroup_mma_load_matrix")
def load(c: Converter, op: Operation, view: View, *indices: Vector) -> Matrix:
    _require(c, _shape(op.results[0]))
    place, stride, attributes = _place(c, op, view, indices)
    return _result(c, "KHR.CooperativeMatrixLoad", [place, stride], **attributes)


@pattern("gpu.subgroup_mma_store_matrix")
def store(c: Converter, op: Operation, matrix: Matrix, view: View, *indices: Vector) -> None:
    place, stride, attributes = _place(c, op, view, indices)
    c.emit("spirv.KHR.CooperativeMatrixStore", [place, matrix.value, stride], (), (), **attributes)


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
