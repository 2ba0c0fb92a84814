"""`gpu.subgroup_mma_*`. All those of one kernel are lowered in the same one of two ways."""

from typing import Any

from xdsl.ir import Operation

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.codegen.converter import Converter, pattern
from vkrun.compilers.mlir.codegen.matrices import emulated_matrices, native_matrices
from vkrun.compilers.mlir.codegen.matrices.matrix_types import PREFIX

NAMES = [PREFIX + name for name in emulated_matrices.LOWERINGS]


@pattern(*NAMES)
def lower(c: Converter, op: Operation, *operands: Any) -> object:
    way = emulated_matrices if c.subgroups.emulated_size else native_matrices
    return way.LOWERINGS[ir.name_of(op).removeprefix(PREFIX)](c, op, *operands)
