"""The types of `gpu.subgroup_mma_*`, and the cooperative matrices that stand for them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from xdsl.ir import SSAValue

from vkrun.compilers.mlir.codegen import memory
from vkrun.compilers.mlir.codegen.converter import Converter, Matrix
from vkrun.compilers.mlir.codegen.core.interface import KernelBuffer
from vkrun.compilers.mlir.codegen.core.spec import KernelSpec
from vkrun.compilers.mlir.codegen.core.vector import Vector
from vkrun.compilers.mlir.target import CompileTarget

PREFIX = "gpu.subgroup_mma_"
_USES = {"AOp": "MatrixA", "BOp": "MatrixB", "COp": "MatrixAcc"}


class MatrixShape(NamedTuple):
    """The type of one operand of a matrix product."""

    rows: int
    columns: int
    element: str  # As the device lists it: "f16", "i8", "u8".
    use: str

    @property
    def scalar(self) -> str:
        return {"i": "si", "u": "i"}.get(self.element[0], self.element[0]) + self.element[1:]

    @property
    def signless(self) -> str:
        return self.element.replace("u", "i")


def shape_of(value: SSAValue) -> MatrixShape:
    matrix: Any = value.type
    dimensions, use = matrix.value.data.split(",")
    rows, columns, element = dimensions.split("x")
    element = element.strip().replace("si", "i").replace("ui", "u")
    return MatrixShape(int(rows), int(columns), element, use.strip(' "'))


def offered_by(
    target: CompileTarget, spec: KernelSpec
) -> list[tuple[MatrixShape, MatrixShape, MatrixShape]]:
    """Return the operand shapes of each product that the device offers to this kernel."""
    listed: Any = target.cooperative_matrices or ()
    return [
        (MatrixShape(m, k, a, "AOp"), MatrixShape(k, n, b, "BOp"), MatrixShape(m, n, total, "COp"))
        for m, n, k, a, b, total, result in listed
        if result == total and spec.is_whole_subgroups(target.subgroup_size)
    ]


def emit(
    c: Converter, name: str, shape: MatrixShape, operands: Sequence[SSAValue], **attributes: str
) -> Matrix:
    c.requirements.has_matrices = True
    matrix = f"{shape.rows}x{shape.columns}x{shape.scalar}, Subgroup, {_USES[shape.use]}"
    [value] = c.emit(f"spirv.{name}", operands, [f"!spirv.coopmatrix<{matrix}>"], (), **attributes)
    return Matrix(value)


class MatrixPlace(NamedTuple):
    """Where a matrix lies in memory. The stride is that of its rows, or else of its columns."""

    buffer: KernelBuffer
    start: Vector
    stride: int
    is_transposed: bool = False

    def load(self, c: Converter, shape: MatrixShape) -> Matrix:
        operands = [memory.pointer(c, self.buffer, self.start), c.scalar(self.stride)]
        return emit(c, "KHR.CooperativeMatrixLoad", shape, operands, **self._attributes())

    def store(self, c: Converter, matrix: Matrix) -> None:
        operands = [memory.pointer(c, self.buffer, self.start), matrix.value, c.scalar(self.stride)]
        c.emit("spirv.KHR.CooperativeMatrixStore", operands, (), (), **self._attributes())

    def _attributes(self) -> dict[str, str]:
        order = "ColumnMajor" if self.is_transposed else "RowMajor"
        return {
            "matrix_layout": f"#spirv.coop_matrix_layout_khr<{order}>",
            "memory_operand": "#spirv.memory_access<NonPrivatePointer>",
        }


def multiply_add(c: Converter, shapes: Sequence[MatrixShape], matrices: Sequence[Matrix]) -> Matrix:
    operands = zip(["A", "B", "C", "Result"], [*shapes, shapes[-1]], strict=True)
    signed = "|".join(f"{name}Signed" for name, shape in operands if shape.element[0] == "i")
    flags = (
        {"matrix_operands": f"#spirv.cooperative_matrix_operands_khr<{signed}>"} if signed else {}
    )
    values = [each.value for each in matrices]
    return emit(c, "KHR.CooperativeMatrixMulAdd", shapes[-1], values, **flags)


def note(c: Converter, shapes: Sequence[MatrixShape], how: str) -> None:
    a, b, _ = shapes
    c.notes.append(f"the {a.rows}x{b.columns}x{a.columns} product of {a.element} is {how}")
