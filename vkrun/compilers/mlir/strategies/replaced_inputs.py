"""Having a region read some of its inputs from elsewhere, such as a copy in a better layout."""

from collections.abc import Mapping

from xdsl.ir import OpResult, SSAValue

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.dispatch import editing, partitioner
from vkrun.compilers.mlir.dispatch.builder import GraphBuilder
from vkrun.compilers.mlir.dispatch.linalg import fusion, nests
from vkrun.compilers.mlir.dispatch.linalg.nests import NestAccess
from vkrun.compilers.mlir.dispatch.regions import LinalgRegion


def is_own_weight(access: NestAccess, graph: GraphBuilder) -> bool:
    """Return whether an input is a whole weight, indexed directly, that no other op reads."""
    value = editing.reshaped(access.value)
    return (
        graph.is_weight(value) and None not in access.loops and len([*editing.users_of(value)]) < 2
    )


def add_with_inputs(
    region: LinalgRegion, graph: GraphBuilder, changes: Mapping[NestAccess, NestAccess]
) -> None:
    """Add a copy of a region's ops, in which some inputs are others."""
    with ir.collecting_before(last := region.ops[-1]) as ops:
        copies: dict[SSAValue, SSAValue] = {}
        for nest, _ in region.group:
            for operand in filter(ir.is_memref, nest.op.operands):
                _copy_private(region, operand, copies)
            copy = editing.copy_before(last, nest.op, copies)
            if any(x in changes for x in nest.inputs):
                own = nests.nest_of(copy)
                inputs = [*map(changes.get, nest.inputs, own.inputs)]
                editing.set_operands(copy, inputs, own.outputs)
    partitioner.add_ops(graph, ops)


def _copy_private(region: LinalgRegion, value: SSAValue, copies: dict[SSAValue, SSAValue]) -> None:
    """Insert a private temporary or its view again, so that the new ops alone use it."""
    root = nests.root_of(value)
    is_private = any(x.base is root for member in region.group for x in member.nest.outputs)
    if value not in copies and is_private and fusion.is_private(region.group, root):
        assert isinstance(value, OpResult)
        for operand in filter(ir.is_memref, value.op.operands):
            _copy_private(region, operand, copies)
        editing.copy_before(region.ops[-1], value.op, copies)
