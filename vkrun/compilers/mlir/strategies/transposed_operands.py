"""The strategy that has an operand of a product transposed, so that it is read in order.

A weight is transposed once, when it is loaded. Its layout depends on the weight and the op alone,
so functions that share a weight still do. Any other operand gets a dispatch, which pays only if
the product reads it many times.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from xdsl.dialects import builtin
from xdsl.ir import OpResult
from xdsl.ir.affine import AffineMap

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.dispatch import editing, partitioner
from vkrun.compilers.mlir.dispatch.builder import GraphBuilder
from vkrun.compilers.mlir.dispatch.linalg import nests
from vkrun.compilers.mlir.dispatch.linalg.fusion import GroupMember
from vkrun.compilers.mlir.dispatch.linalg.nests import NestAccess
from vkrun.compilers.mlir.dispatch.regions import LinalgRegion
from vkrun.compilers.mlir.strategies.registry import Candidate
from vkrun.compilers.mlir.strategies.replaced_inputs import add_with_inputs, is_own_weight
from vkrun.executable.function import Transposition

_LARGE_BYTES = 512 << 10  # A smaller matrix stays in a cache, in whatever order it is read.
# With few terms, lanes that share them spend their time on adding up what each has found.
_FEW_TERMS, _MANY_READS = 256, 128


class _Weight(NamedTuple):
    """An operand that can be transposed: the axes from `cut` on are moved to the front."""

    member: GroupMember
    access: NestAccess
    cut: int
    pays: bool


def candidates(region: LinalgRegion, graph: GraphBuilder) -> Sequence[Candidate]:
    """Return the transposition, if the region is a product with an operand that may gain by one."""
    if weight := _weight_of(region, graph):
        return [TransposedWeight(weight.pays)]
    return [TransposedCopy()] if _columns_of(region, graph) else []


@dataclass(frozen=True)
class TransposedWeight:
    """Has the region read a transposed copy of its weight, and nothing read the original."""

    is_preferred: bool

    def apply(self, region: LinalgRegion, graph: GraphBuilder) -> None:
        if (weight := _weight_of(region, graph)) is None:  # An equal region may have no weight.
            graph.add(region)
            return
        member, access, cut, _ = weight
        place, shape, results = member.nest.op, access.shape, access.map.results
        type_ = builtin.MemRefType(
            ir.attribute(ir.element_of(access.value.type)), shape[cut:] + shape[:cut]
        )
        value = ir.value_before(place, "memref.get_global", (), type_)
        assert isinstance(value, OpResult)
        layout = Transposition((math.prod(shape[:cut]), math.prod(shape[cut:])), (1, 0))
        graph.add_transposed(value, nests.root_of(access.value), layout)
        turned = NestAccess(
            value, AffineMap(access.map.num_dims, 0, results[cut:] + results[:cut]), True
        )
        add_with_inputs(region, graph, {access: turned})


@dataclass(frozen=True)
class TransposedCopy:
    """Copies an operand into a temporary in which neighbouring results find their terms."""

    is_preferred: bool = True

    def apply(self, region: LinalgRegion, graph: GraphBuilder) -> None:
        if (found := _columns_of(region, graph)) is None:
            graph.add(region)
            return
        (access, axis), place = found, region.ops[-1]
        rank, element = len(access.shape), ir.attribute(ir.element_of(access.value.type))
        order, identity = [*(n for n in range(rank) if n != axis), axis], AffineMap.identity(rank)

        def reordered(map_: AffineMap) -> AffineMap:
            return AffineMap(map_.num_dims, 0, tuple(map_.results[n] for n in order))

        with ir.collecting_before(place) as ops:
            temporary = ir.allocate_before(place, element, [access.shape[n] for n in order])
            copies = (access.value, identity.results), (temporary, reordered(identity).results)
            editing.generic_before(place, copies[:1], copies[1:], lambda _, x: x[:1])
        partitioner.add_ops(graph, ops)
        add_with_inputs(region, graph, {access: NestAccess(temporary, reordered(access.map), True)})


def _product_of(region: LinalgRegion) -> GroupMember | None:
    looping = [member for member in region.group if member.serial]
    return looping[0] if len(looping) == 1 and looping[0].nest.is_a_sum_of_products else None


def _columns_of(region: LinalgRegion, graph: GraphBuilder) -> tuple[NestAccess, int] | None:
    """Return an operand that has a row for each column of the result, and that axis of it."""
    member = _product_of(region)
    if not (graph.target.has_vector_loads and member and member.shared):
        return None
    extents, last = [n or 0 for n in member.nest.extents], member.shared[-1]
    written = {x.base for each in region.group for x in each.nest.outputs}
    if not all(extents) or math.prod(extents[x] for x in member.serial) > _FEW_TERMS:
        return None
    for access in member.nest.inputs if extents[last] >= graph.target.subgroup_size else ():
        reads = math.prod(extents[x] for x in member.shared if x not in access.strides)
        is_plain = None not in access.loops and not access.is_padded and access.base not in written
        if is_plain and access.strides.get(last, 1) != 1 and reads >= _MANY_READS:
            return access, access.loops.index(last)
    return None


def _weight_of(region: LinalgRegion, graph: GraphBuilder) -> _Weight | None:
    target, member = graph.target, _product_of(region)
    if member is None or (target.is_cpu and not target.has_vector_loads):
        return None
    for access in member.nest.inputs:
        if not is_own_weight(access, graph):
            continue
        is_summed = [loop in member.nest.reduced for loop in access.loops]
        cut = is_summed.index(not is_summed[0]) if len({*is_summed}) > 1 else 0
        if not cut or is_summed[0] in is_summed[cut:]:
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
