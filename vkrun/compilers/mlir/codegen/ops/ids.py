"""Where an invocation stands in its workgroup, its cluster and the grid."""

from xdsl.ir import Operation

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.codegen.converter import Converter, pattern
from vkrun.compilers.mlir.codegen.core.vector import Vector

_BUILT_INS = {
    "gpu.thread_id": "LocalInvocationId",
    "gpu.block_id": "WorkgroupId",
    "gpu.grid_dim": "NumWorkgroups",
    "gpu.global_id": "GlobalInvocationId",
}


def _axis(op: Operation) -> int:
    return "xyz".index(ir.get(op, "dimension"))


@pattern(*_BUILT_INS)
def built_in(c: Converter, op: Operation) -> Vector:
    return c.built_in(_BUILT_INS[ir.name_of(op)], _axis(op))


@pattern("gpu.block_dim")
def workgroup_size(c: Converter, op: Operation) -> Vector:
    return c.from_host(c.spec.local_size[_axis(op)], f"block_size{_axis(op)}")


@pattern("gpu.cluster_id", "gpu.cluster_dim", "gpu.cluster_block_id", "gpu.cluster_dim_blocks")
def of_cluster(c: Converter, op: Operation) -> Vector:
    """Lower a cluster's ids and sizes, from the workgroup's. Vulkan itself has no clusters."""
    name, axis = ir.name_of(op), _axis(op)
    size = c.from_host(c.spec.cluster[axis], f"cluster_size{axis}")
    if name == "gpu.cluster_dim_blocks":
        return size
    groups = c.built_in("NumWorkgroups" if name == "gpu.cluster_dim" else "WorkgroupId", axis)
    return groups % size if name == "gpu.cluster_block_id" else groups // size
