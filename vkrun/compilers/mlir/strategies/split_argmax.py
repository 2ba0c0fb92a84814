"""The strategy for a long argmax or argmin with few results, as of a decoder's logits.

One dispatch finds the best element of each of some parts, and a second the best of those. Both run
the op's own body and keep the order, so the first of equal elements still wins.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.ir import Operation, OpResult, SSAValue
from xdsl.ir.affine import AffineDimExpr, AffineMap

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.dispatch import editing, partitioner
from vkrun.compilers.mlir.dispatch.builder import GraphBuilder
from vkrun.compilers.mlir.dispatch.linalg import nests
from vkrun.compilers.mlir.dispatch.linalg.fusion import GroupMember
from vkrun.compilers.mlir.dispatch.linalg.nests import Nest, NestAccess
from vkrun.compilers.mlir.dispatch.regions import LinalgRegion
from vkrun.compilers.mlir.strategies import occupancy
from vkrun.compilers.mlir.strategies.registry import Candidate

_LONG_ON_A_GPU, _LONG_ON_A_CPU = 1 << 10, 1 << 15
_FEW_ON_A_GPU = occupancy.GPU_INVOCATIONS // 16
# The strict comparisons by their numbers in MLIR, each with the op that keeps the better element.
_COMPARISONS = {
    ("arith.cmpf", 2): "arith.maximumf",
    ("arith.cmpf", 4): "arith.minimumf",
    ("arith.cmpi", 4): "arith.maxsi",
    ("arith.cmpi", 2): "arith.minsi",
    ("arith.cmpi", 8): "arith.maxui",
    ("arith.cmpi", 6): "arith.minui",
}
_ORDERED, _STRICT_OR_UNORDERED = 7, (9, 11)  # TOSA combines these, so that the first NaN wins.


def candidates(region: LinalgRegion, graph: GraphBuilder) -> Sequence[Candidate]:
    """Return the split, if the region's one loop is such a search."""
    looping, target = [member for member in region.group if member.serial], graph.target
    if len(looping) != 1 or target.loop_budget or not _is_a_search(member := looping[0]):
        return []
    [length] = (member.nest.extents[loop] or 0 for loop in member.serial)
    results = math.prod(member.nest.extents[loop] or 0 for loop in member.shared)
    long, few = (
        (_LONG_ON_A_CPU, target.subgroup_size) if target.is_cpu else (_LONG_ON_A_GPU, _FEW_ON_A_GPU)
    )
    if length < long or not 0 < results < few:
        return []
    return [SplitArgmax(min(math.isqrt(length), occupancy.GPU_INVOCATIONS // results))]


def _is_a_search(member: GroupMember) -> bool:
    """Return whether an op keeps the best element of one input so far, and the index of that."""
    nest = member.nest
    if not (nest.body and member.accumulates and (len(nest.inputs), len(nest.outputs)) == (1, 2)):
        return False
    [source], positions = nest.inputs, ir.find(nest.op, "linalg.index")
    is_plain = sorted(x for x in source.loops if x is not None) == [*range(len(nest.extents))]
    if not is_plain or source.is_padded or [ir.get(x, "dim") for x in positions] != member.serial:
        return False
    if any(ir.element_of(x.value.type) == "index" for x in nest.outputs):
        return False  # It does not fit in a temporary.
    element, *olds = nest.body.args
    results = [*zip(olds, ir.terminator_of(nest.op).operands, strict=True)]
    return any(
        _keeps_the_best(element, *best, *index, positions[0])
        for best, index in (results, results[::-1])
    )


def _keeps_the_best(
    element: SSAValue,
    best: SSAValue,
    new_best: SSAValue,
    index: SSAValue,
    new_index: SSAValue,
    position: Operation,
) -> bool:
    if element.type != best.type:
        return False
    match _spelled(new_index):
        case ("arith.select", None, SSAValue() as is_better, SSAValue() as own, old) if (
            old is index
        ):
            pass
        case _:
            return False
    if _spelled(own) != ("arith.index_cast", None, position.results[0]):
        return False
    chosen, test = ("arith.select", None, is_better, element, best), _spelled(is_better)
    for comparison, keeper in _COMPARISONS.items():
        if test == (*comparison, element, best):
            kept = (keeper, None, element, best), (keeper, None, best, element)
            return _spelled(new_best) in (chosen, *kept)
    sides = [_spelled(each) for each in test[2:] if isinstance(each, SSAValue)]
    is_ordered = "arith.cmpf", _ORDERED, best, best
    forms: list[object] = [
        [("arith.cmpf", x, element, best), is_ordered] for x in _STRICT_OR_UNORDERED
    ]
    return test[0] == "arith.andi" and sides in forms and _spelled(new_best) == chosen


def _spelled(value: SSAValue) -> tuple[object, ...]:
    """Return the name, the predicate and the operands of the op that gives a value."""
    if not isinstance(value, OpResult):
        return "", None
    return ir.name_of(value.op), ir.get(value.op, "predicate"), *value.op.operands


@dataclass(frozen=True)
class SplitArgmax:
    """Searches so many parts of equal length, then their results, and then what they leave."""

    parts: int
    is_preferred: bool = True

    def apply(self, region: LinalgRegion, graph: GraphBuilder) -> None:
        for member in region.group:
            with ir.collecting_before(member.nest.op) as made:
                if member.serial:
                    _split(member.nest, member.serial[0], self.parts)
            partitioner.add_ops(graph, made or [member.nest.op])


def _split(nest: Nest, loop: int, parts: int) -> None:
    op, [source], count = nest.op, nest.inputs, len(nest.extents)
    axis, extent = source.loops.index(loop), nest.extents[loop] or 0
    length, every = extent // parts, [*map(AffineDimExpr, range(count + 1))]
    # The results of the parts lie as the input does, with the parts in the place of the loop.
    shape = [parts if n == loop else size or 0 for n, size in enumerate(nest.extents)]
    partials = [
        ir.allocate_before(op, ir.attribute(ir.element_of(x.value.type)), shape)
        for x in nest.outputs
    ]
    starts = [(x.value, x.map.results) for x in nest.outputs]
    editing.generic_before(op, starts, [(x, every[:count]) for x in partials], lambda _, x: x[:2])

    whole = editing.slice_before(op, source.value, axis, 0, parts * length)
    indices = *source.map.results[:axis], every[count], *source.map.results[axis:]
    in_parts = NestAccess(
        editing.split_before(op, whole, axis, parts, length), AffineMap(count + 1, 0, indices), True
    )
    of_a_part = AffineMap(count + 1, 0, (*every[:loop], every[count], *every[loop + 1 : count]))

    [position] = ir.find(first := editing.copy_before(op, op, {}), "linalg.index")
    part = ir.value_before(position, "linalg.index", (), "index", {"dim": f"{count} : i64"})
    editing.offset_index(position, ir.arith_before(position, "muli", part, length))
    editing.set_operands(first, [in_parts], [NestAccess(x, of_a_part, True) for x in partials])
    editing.set_reductions(first, [n in nest.reduced for n in range(count + 1)])

    _search_the_parts(nest, partials)
    if rest := extent - parts * length:
        left = editing.slice_before(op, source.value, axis, parts * length, rest)
        [position] = ir.find(last := editing.copy_before(op, op, {}), "linalg.index")
        editing.offset_index(position, parts * length)
        editing.set_operands(last, [NestAccess(left, source.map, True)], nest.outputs)


def _search_the_parts(nest: Nest, partials: Sequence[SSAValue]) -> None:
    """Insert a copy of a search that reads each part's best element, and its index with it."""
    copy = nests.nest_of(editing.copy_before(nest.op, nest.op, {}))
    [position] = ir.find(copy.op, "linalg.index")
    results = (x for x in ir.terminator_of(copy.op).operands if isinstance(x, OpResult))
    casts = [x.op.operands[1] if x.op.operands[2:] else None for x in results]
    number = next(n for n, x in enumerate(casts) if x and position.results[0] in _spelled(x))
    cast = casts[number]
    assert copy.body and cast
    cast.replace_all_uses_with(copy.body.insert_arg(cast.type, 1))
    identity = AffineMap.identity(len(nest.extents))
    inputs = [NestAccess(partials[n], identity, True) for n in (1 - number, number)]
    editing.set_operands(copy.op, inputs, nest.outputs)
