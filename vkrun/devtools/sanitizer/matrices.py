"""Which memory a load or a store of a cooperative matrix covers."""

from typing import NamedTuple

from vkrun.spirv.generated_grammar import Op
from vkrun.spirv.module import Instruction
from vkrun.spirv.passes.instrument import Instrumenter

MATRIX_ACCESSES = Op.CooperativeMatrixLoadKHR, Op.CooperativeMatrixStoreKHR


class MatrixLines(NamedTuple):
    """The rows of a matrix in memory, or its columns if it is column-major."""

    number: int
    nbytes: int  # In each line.
    stride: int  # The id of the distance between two lines, in elements of the buffer.


def lines_of(code: Instrumenter, access: Instruction) -> MatrixLines:
    analysis, constants = code.analysis, code.analysis.constants
    value = access.result or access.object
    matrix = analysis.module.type_of(value, Op.TypeCooperativeMatrixKHR)
    shape = constants.integer(matrix.rows), constants.integer(matrix.columns)
    number, length = reversed(shape) if constants.integer(access.memory_layout) else shape
    stride = code.as_uint(access.stride) if access.stride else code.constant(0)
    return MatrixLines(number, length * analysis.layouts.scalar(matrix.component_type).size, stride)
