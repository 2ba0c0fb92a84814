"""Passes that change nothing, and refuse what a later stage would get wrong or explain badly."""

from collections.abc import Iterable

from xdsl.dialects import builtin
from xdsl.ir import Operation

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.ir import launches
from vkrun.compilers.mlir.passes.manager import BufferizationError, CompilationUnit

# The dialects that may work on tensors.
_TENSOR_DIALECTS = {
    *("arith", "bufferization", "builtin", "cf", "func", "linalg", "math", "scf", "tensor", "ub"),
    *("ml_program", "vector"),
}


def verify_matrix_transposes(unit: CompilationUnit) -> None:
    """Refuse a matrix product with a transpose flag that its operand's load does not have.

    The flags only repeat those of the loads. Where they disagree, so do MLIR's own lowerings.
    """
    for product in ir.find(unit.module, "gpu.subgroup_mma_compute"):
        for flag, matrix in zip(("a_transpose", "b_transpose"), product.operands, strict=False):
            if (
                ir.get(product, flag)
                and isinstance(load := matrix.owner, Operation)
                and ir.name_of(load).endswith("load_matrix")
                and not ir.get(load, "transpose")
            ):
                reason = f"with {flag}, the op that loads the matrix needs `transpose`"
                raise ir.refusal(product, reason)


def verify_gpu_ops(unit: CompilationUnit) -> None:
    """Refuse ids and barriers outside a launch, and a launch's local memory made outside it."""
    launches.refuse_ids_outside_launches(unit.entry_point())


def verify_tensor_ops(unit: CompilationUnit) -> None:
    """Refuse an op that the entry point reaches and MLIR cannot bufferise.

    Bufferisation itself says only that some op was left over, without naming it.
    """
    _verify_bufferizable(ir.reached(unit.entry_point()))


def verify_host_tensor_ops(unit: CompilationUnit) -> None:
    """Refuse such an op in any function, since a host program keeps them all."""
    _verify_bufferizable(op for each in ir.find(unit.module, "func.func") for op in each.walk())


def _verify_bufferizable(ops: Iterable[Operation]) -> None:
    for op in ops:
        name, types = ir.name_of(op), (*op.operand_types, *op.result_types)
        on_tensors = any(isinstance(each, builtin.TensorType) for each in types)
        if on_tensors and name.partition(".")[0] not in _TENSOR_DIALECTS:
            raise ir.refusal(op, "convert its dialect to linalg first, as --pipeline can")
        if any("sparse_tensor" in str(getattr(each, "encoding", "")) for each in types):
            raise ir.refusal(op, "sparse tensors are not supported")


def verify_no_carried_memrefs(unit: CompilationUnit) -> None:
    """Refuse a loop or a branch that chooses a memref at run time, as no dispatch can."""
    for op in ir.find(unit.entry_point(), *ir.CONTROL_FLOW):
        if any(map(ir.is_memref, (*op.results, *op.operands))):
            raise BufferizationError(f"{ir.where(op)}: {ir.name_of(op)} carries a memref")
