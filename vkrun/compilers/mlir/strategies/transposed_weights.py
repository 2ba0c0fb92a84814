"""The strategy that has a weight transposed once, when it is loaded.

A product streams its weights, so each invocation should find its own side by side. The layout
depends on the weight and the op alone, so functions that share a weight still do.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from xdsl.dialects import builtin
from xdsl.ir import OpResult, SSAValue
from xdsl.ir.affine import AffineMap

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.dispatch import editing, partitioner
from vkrun.compilers.mlir.dispatch.builder import GraphBuilder
from vkrun.compilers.mlir.dispatch.linalg import fusion, nests
from vkrun.compilers.mlir.dispatch.linalg.fusion import GroupMember
from vkrun.compilers.mlir.dispatch.linalg.nests import NestAccess
from vkrun.compilers.mlir.dispatch.regions import LinalgRegion
from vkrun.compilers.mlir.strategies.registry import Candidate

_LARGE_BYTES = 512 << 10  # A smaller matrix stays in a cache, in whatever order it is read.
_RESHAPES = "memref.expand_shape", "memref.collapse_shape"


class _Weight(NamedTuple):
    """An operand that can be transposed: the axes from `cut` on are moved to the front."""

    member: GroupMember
    access: NestAccess
    cut: int
    pays: bool


def candidates(region: LinalgRegion, graph: GraphBuilder) -> Sequence[Candidate]:
    """Return the transposition, if the region is a product with a weight that may gain by one."""
    weight = _weight_of(region, graph)
    return [TransposedWeight(weight.pays)] if weight else []


@dataclass(frozen=True)
class TransposedWeight:
    """Has the region read a transposed copy of its weight, and nothing read the original."""

    is_preferred: bool

    def apply(self, region: LinalgRegion, graph: GraphBuilder) -> None:
        if (weight := _weight_of(region, graph)) is None:  # An equal region may have no weight.
            graph.add(region)
            return
        (nest, _), access, cut, _ = weight
        place, shape, results = nest.op, access.shape, access.map.results
        type_ = builtin.MemRefType(
            ir.attribute(ir.element_of(access.value.type)), shape[cut:] + shape[:cut]
        )
        value = ir.value_before(place, "memref.get_global", (), type_)
        assert isinstance(value, OpResult)
        graph.add_transposed(
            value, nests.root_of(access.value), math.prod(shape[:cut]), math.prod(shape[cut:])
        )
        turned = NestAccess(
            value, AffineMap(access.map.num_dims, 0, results[cut:] + results[:cut]), True
        )
        with ir.collecting_before(last := region.ops[-1]) as ops:
            copies: dict[SSAValue, SSAValue] = {}
            for member in region.group:
                for operand in filter(ir.is_memref, member.nest.op.operands):
                    _copy_private(region, operand, copies)
                copy = editing.copy_before(last, member.nest.op, copies)
                if member is weight.member:
                    own = nests.nest_of(copy)
                    inputs = [
                        turned if old is access else new
                        for old, new in zip(nest.inputs, own.inputs, strict=True)
                    ]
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


def _weight_of(region: LinalgRegion, graph: GraphBuilder) -> _Weight | None:
    target, looping = graph.target, [member for member in region.group if member.serial]
    if len(looping) != 1 or (target.is_cpu and not target.has_vector_loads):
        return None
    [member] = looping
    for access in member.nest.inputs if member.nest.is_a_sum_of_products else ():
        value = access.value
        while isinstance(value, OpResult) and ir.name_of(value.op) in _RESHAPES:
            value = value.op.operands[0]
        if not graph.is_weight(value) or None in access.loops:
            continue
        is_summed = [loop in member.nest.reduced for loop in access.loops]
        cut = is_summed.index(not is_summed[0]) if len({*is_summed}) > 1 else 0
        if not cut or is_summed[0] in is_summed[cut:] or len([*editing.users_of(value)]) > 1:
            continue
        if is_summed[0]:  # It has a row for each term, and each result reads a column.
            is_large = math.prod(access.shape) * access.element_bytes >= _LARGE_BYTES
            return _Weight(member, access, cut, is_large)
        if target.is_cpu and (
            image := next((x for x in member.nest.inputs if None in x.loops), None)
        ):
            # With the filters last, lanes can lie along those, where the image offers no long runs.
            last = member.shared[-1]
            has_runs = (
                image.strides.get(last) == 1
                and (member.nest.extents[last] or math.inf) >= target.subgroup_size
            )
            return _Weight(member, access, cut, not has_runs)
    return None
