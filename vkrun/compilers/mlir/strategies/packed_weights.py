"""The strategy that has a product's weights packed into panels at load, for a CPU.

A panel has all the terms of 32 neighbouring results, term by term. So a workgroup reads its weights
from start to end, which the processor fetches ahead best, and no lanes need to add up their sums.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from xdsl.dialects import builtin
from xdsl.ir import OpResult

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.dispatch import editing
from vkrun.compilers.mlir.dispatch.builder import GraphBuilder
from vkrun.compilers.mlir.dispatch.linalg import nests
from vkrun.compilers.mlir.dispatch.linalg.fusion import GroupMember
from vkrun.compilers.mlir.dispatch.linalg.nests import PANEL, NestAccess
from vkrun.compilers.mlir.dispatch.regions import LinalgRegion
from vkrun.compilers.mlir.strategies.registry import Candidate
from vkrun.compilers.mlir.strategies.replaced_inputs import add_with_inputs, is_own_weight
from vkrun.executable.function import Transposition

_LARGE_BYTES = 128 << 10  # A smaller matrix stays in a cache, in whatever order it is read.
_FEW_RESULTS, _MANY_TERMS = 8 * PANEL, 4096  # Such a product gains more by being split.


def candidates(region: LinalgRegion, graph: GraphBuilder) -> Sequence[Candidate]:
    """Return the packing, if the region has products with large weights."""
    return [PackedWeights()] if any(_weights_of(region, graph)) else []


@dataclass(frozen=True)
class PackedWeights:
    """Has the region read its weights in panels, and nothing read the originals."""

    is_preferred: bool = True

    def apply(self, region: LinalgRegion, graph: GraphBuilder) -> None:
        found = [*_weights_of(region, graph)]  # An equal region may have none.
        if changes := {x: _packed(member, x, axis, graph) for member, x, axis in found}:
            add_with_inputs(region, graph, changes)
        else:
            graph.add(region)


def _weights_of(
    region: LinalgRegion, graph: GraphBuilder
) -> Iterator[tuple[GroupMember, NestAccess, int]]:
    """Yield each weight that should be packed, with its op and the axis of its panels."""
    looping = [member for member in region.group if member.serial]
    if not (graph.target.has_vector_loads and all(map(_is_a_matrix_product, looping))):
        return
    for member in looping:
        for access in member.nest.inputs:
            shape, loops = access.shape, access.loops
            axes = [axis for axis, loop in enumerate(loops) if loop in member.shared]
            results, volume = math.prod(shape[axis] for axis in axes), math.prod(shape)
            is_large = volume * access.element_bytes >= _LARGE_BYTES
            is_deep = results < _FEW_RESULTS and volume > results * _MANY_TERMS
            is_plain = axes and shape[axes[-1]] % PANEL == 0 and len({*loops}) == len(loops)
            if is_plain and is_large and not is_deep and is_own_weight(access, graph):
                yield member, access, axes[-1]
                break


def _is_a_matrix_product(member: GroupMember) -> bool:
    return member.nest.is_a_sum_of_products and all(None not in x.loops for x in member.nest.inputs)


def _packed(member: GroupMember, access: NestAccess, axis: int, graph: GraphBuilder) -> NestAccess:
    """Add the packed weight to the graph, and return the access that reads it."""
    shape, place = [*access.shape, PANEL], member.nest.op
    shape[axis] //= PANEL
    order = sorted(range(len(access.shape)), key=lambda n: access.loops[n] not in member.shared)
    strides = [
        math.prod(shape[n] for n in order[order.index(own) + 1 :]) * PANEL
        for own in range(len(order))
    ]
    type_ = builtin.MemRefType(ir.attribute(ir.element_of(access.value.type)), [math.prod(shape)])
    value = ir.value_before(place, "memref.get_global", (), type_)
    assert isinstance(value, OpResult)
    split = [*shape[: axis + 1], PANEL, *shape[axis + 1 : -1]]
    layout = Transposition(tuple(split), (*(n + (n > axis) for n in order), axis + 1))
    graph.add_transposed(value, nests.root_of(access.value), layout)
    step, strides[axis] = strides[axis], 1
    view = editing.panels_before(place, value, access.shape, strides, axis, step)
    return NestAccess(view, access.map, True)
