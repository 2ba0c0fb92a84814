"""Which of a kernel's buffers must hold integer words in place of their own elements."""

from xdsl.ir import Operation, OpResult, SSAValue

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.codegen.analysis.dataflow import DataFlow
from vkrun.compilers.mlir.codegen.core.spec import BufferUses
from vkrun.compilers.mlir.codegen.ops import atomics, views
from vkrun.compilers.mlir.target import CompileTarget


def find_buffer_uses(flow: DataFlow, target: CompileTarget) -> BufferUses:
    """Trace each view of bytes, and each atomic that is no one instruction, back to its memory."""
    viewed = [op.operands[0] for op in flow.find("memref.view")]
    viewed += (op.results[0] for op in flow.find("gpu.dynamic_shared_memory"))
    swapped = {
        views.key_of(value)
        for op in flow.find("memref.atomic_rmw", "memref.generic_atomic_rmw")
        for value in flow.aliases(next(filter(ir.is_memref, op.operands)))
        if not atomics.instruction_for(op, target, in_workgroup=_is_allocated_in(flow, value))
    }
    return BufferUses({views.key_of(x) for each in viewed for x in flow.aliases(each)}, swapped)


def _is_allocated_in(flow: DataFlow, memref: SSAValue) -> bool:
    """Return whether a memref is the kernel's own memory, and so no storage buffer."""
    if isinstance(memref, OpResult):
        return memref.op in flow.ops and not any(map(ir.is_memref, memref.op.operands))
    kernel: Operation | None = memref.owner.parent_op()
    if kernel is None or ir.name_of(kernel) != "gpu.func":
        return kernel is not None and ir.name_of(kernel) == "gpu.launch"
    return memref in ir.body_of(kernel).args[len(ir.get(kernel, "function_type").inputs) :]
