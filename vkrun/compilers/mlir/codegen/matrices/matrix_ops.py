"""`gpu.subgroup_mma_*`. All those of one kernel are lowered in the same one of two ways."""

from typing import Any

from xdsl.ir import Operation

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.codegen.converter import Converter, pattern
from vkrun.compilers.mlir.codegen.matrices import native_matrices, spread_matrices
from vkrun.compilers.mlir.codegen.subgroups import emulation, subgroup_sizes

_PREFIX = "gpu.subgroup_mma_"


@pattern(*(_PREFIX + name for name in spread_matrices.LOWERINGS))
def lower(c: Converter, op: Operation, *operands: Any) -> object:
    name = ir.name_of(op).removeprefix(_PREFIX)
    subgroup_sizes.narrow_to_warps(c)
    if not c.interface.emulated_lanes and native_matrices.can_lower(c, op, operands):
        return native_matrices.LOWERINGS[name](c, op, *operands)
    emulation.begin(c, emulation.for_matrices(c))
    return spread_matrices.LOWERINGS[name](c, op, *operands)
