"""The strategy for long reductions with few results, which would leave most cores idle.

One dispatch reduces each of some parts into a temporary, and a second reduces those. The parts
depend on sizes alone, and no atomic is involved, so equal calls give equal results.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.ir import Block, Operation, SSAValue
from xdsl.ir.affine import AffineDimExpr, AffineExpr, AffineMap

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.dispatch import editing, partitioner
from vkrun.compilers.mlir.dispatch.builder import GraphBuilder
from vkrun.compilers.mlir.dispatch.editing import Number
from vkrun.compilers.mlir.dispatch.linalg.fusion import GroupMember
from vkrun.compilers.mlir.dispatch.linalg.nests import Nest, NestAccess
from vkrun.compilers.mlir.dispatch.regions import LinalgRegion
from vkrun.compilers.mlir.ir import combiners
from vkrun.compilers.mlir.strategies import occupancy, schedules
from vkrun.compilers.mlir.strategies.registry import Candidate
from vkrun.compilers.mlir.target import WIDTH

# How many terms an invocation must have for a second dispatch to pay, and how many it should keep.
_LONG_ON_A_GPU, _SHORTEST_ON_A_GPU, _SHORTEST_IN_BLOCKS = 256, 16, 128
_LONG_ON_A_CPU, _SHORTEST_ON_A_CPU = 1 << 15, 1 << 12
_MANY_RESULTS_ON_A_CPU = 1 << 13  # Any schedule has enough workgroups for these.
_DYNAMIC_LENGTH = 1 << 20  # What a dynamic loop is taken to have.


def candidates(region: LinalgRegion, graph: GraphBuilder) -> Sequence[Candidate]:
    """Return some numbers of parts, if the region has long loops and would launch too little."""
    group, target = region.group, graph.target
    reducing = [member for member in group if member.serial and member.accumulates]
    if target.loop_budget or not (reducing and all(map(_can_split, reducing))):
        return []
    is_dynamic = any(None in member.nest.extents for member in reducing)
    if not all(x.nest.vectorises for x in group) or (is_dynamic and target.is_cpu):
        return []
    results = math.prod(group[0].nest.extents[loop] or 1 for loop in group[0].shared)
    if target.is_cpu and results > _MANY_RESULTS_ON_A_CPU:
        return []
    schedule = schedules.candidates(group, target)[0]
    workgroups = occupancy.workgroups_of(group, schedule)
    if workgroups is None or not 0 < workgroups < occupancy.enough_workgroups(target):
        return []
    terms = max(math.prod(_length(x.nest, loop) for loop in x.serial) for x in reducing)
    if schedule.shared_by:  # A CPU runs a workgroup's subgroups one after another.
        terms //= target.subgroup_size if target.is_cpu else schedule.workgroup
    if target.is_cpu:
        long, shortest, wanted = _LONG_ON_A_CPU, _SHORTEST_ON_A_CPU, occupancy.CPU_WORKGROUPS
        terms *= math.prod(schedule.block if schedule.shared_by else schedule.tile)
    else:
        long, wanted = _LONG_ON_A_GPU, occupancy.GPU_INVOCATIONS // schedule.workgroup
        shortest = _SHORTEST_IN_BLOCKS if schedule.blocking else _SHORTEST_ON_A_GPU
    parts = min(-(-wanted // workgroups), terms // shortest)
    if terms < long or parts < 2:
        return []
    return [SplitReduction(parts), *[SplitReduction(parts // 4, False)] * (parts >= 8)]


@dataclass(frozen=True)
class SplitReduction:
    """Splits each reduction of a region into about so many parts."""

    parts: int
    is_preferred: bool = True

    def apply(self, region: LinalgRegion, graph: GraphBuilder) -> None:
        ops = list[Operation]()
        for member in region.group:
            if member.serial and member.accumulates:
                with ir.collecting_before(member.nest.op) as made:
                    _split(member, self.parts)
                ops += made
                continue
            if member.serial:  # Fused with the sum of the parts, it would have its few workgroups.
                partitioner.add_ops(graph, ops)
                ops = []
            ops.append(member.nest.op)
        partitioner.add_ops(graph, ops)


def _length(nest: Nest, loop: int) -> int:
    return _DYNAMIC_LENGTH if (extent := nest.extents[loop]) is None else extent


def _loops_to_split(member: GroupMember) -> list[int]:
    """Return the serial loops that index their operands directly, and that no body asks about."""
    nest = member.nest
    asked = {ir.get(op, "dim") for op in ir.find(nest.op, "linalg.index")}
    return [
        loop
        for loop in member.serial
        if loop not in asked
        and all(
            x.loops[axis] == loop
            and x.loops.count(loop) == 1
            and not editing.has_border(x.value, axis)
            for x in nest.accesses
            for axis, factors in enumerate(x.factors)
            if loop in factors
        )
    ]


def _result_loops(member: GroupMember) -> list[int]:
    """Return the loops that index a part's results. One of a single step may have no other size."""
    nest = member.nest
    placed = {*member.shared, *(loop for x in nest.inputs for loop in x.loops)}
    return [*(x for x in range(len(nest.extents)) if x not in placed), *member.shared]


def _can_split(member: GroupMember) -> bool:
    nest = member.nest
    # An index does not fit in a temporary, and some floats of 8 bits lack the identities.
    elements = (ir.element_of(x.value.type) for x in nest.outputs)
    has_numbers = not any(each.startswith(("index", "f8")) for each in elements)
    can_be_sliced = all(x.panel_loop is None for x in nest.inputs) and 0 not in nest.extents
    return bool(nest.combiners and _loops_to_split(member)) and has_numbers and can_be_sliced


def _split(member: GroupMember, wanted: int) -> None:
    """Insert the ops that take the place of one reduction."""
    nest, op, loops = member.nest, member.nest.op, _loops_to_split(member)
    loop = max(loops, key=lambda x: min(_length(nest, x), wanted))
    extent = editing.size_before(op, *nest.places[loop][0])
    parts, length = _cut(op, nest.extents[loop] or extent, wanted)
    rest: Number
    if isinstance(length, int):
        whole: Number = parts * length
        rest = _length(nest, loop) - parts * length
    else:
        whole = ir.arith_before(op, "muli", length, parts)
        rest = ir.arith_before(op, "subi", extent, whole)
    count = len(nest.extents)  # The new loop, over the parts, gets this number.
    of_parts = (AffineDimExpr(count), *map(AffineDimExpr, _result_loops(member)))

    def sliced(access: NestAccess, start: Number, size: Number) -> NestAccess:
        if loop not in access.loops or rest == 0:
            return access
        view = editing.slice_before(op, access.value, access.loops.index(loop), start, size)
        return NestAccess(view, access.map, access.reads)

    def in_parts(access: NestAccess) -> NestAccess:
        value, results = sliced(access, 0, whole).value, [*access.map.results]
        if loop in access.loops:
            results.insert(axis := access.loops.index(loop), of_parts[0])
            value = editing.split_before(op, value, axis, parts, length)
        return NestAccess(value, AffineMap(count + 1, 0, tuple(results)), access.reads)

    partials = [
        NestAccess(_neutral(member, name, x, parts), AffineMap(count + 1, 0, of_parts), True)
        for name, x in zip(nest.combiners or [], nest.outputs, strict=True)
    ]
    inputs, first = [*map(in_parts, nest.inputs)], editing.copy_before(op, op, {})
    editing.set_operands(first, inputs, partials)
    editing.set_reductions(first, [loop in nest.reduced for loop in range(count + 1)])
    if rest != 0:
        inputs = [sliced(x, whole, rest) for x in nest.inputs]
        editing.set_operands(editing.copy_before(op, op, {}), inputs, nest.outputs)
    _combine(member, [x.value for x in partials])


def _cut(place: Operation, extent: Number, wanted: int) -> tuple[int, Number]:
    """Return the number of parts and their length. If it can, it leaves no steps over."""
    if not isinstance(extent, int):
        vectors = ir.arith_before(place, "divsi", extent, wanted * WIDTH)
        return wanted, ir.arith_before(place, "muli", vectors, WIDTH)
    wanted = min(wanted, extent)
    even = [n for n in range(max(wanted // 2, 2), 2 * wanted) if extent % n == 0]
    parts = min(
        even, key=lambda n: (extent // n % WIDTH != 0, abs(math.log(n / wanted))), default=0
    )
    if parts:
        return parts, extent // parts
    length = extent // wanted
    length -= length % WIDTH if length > WIDTH else 0
    return extent // length, length


def _neutral(member: GroupMember, combiner: str, output: NestAccess, parts: int) -> SSAValue:
    """Insert a temporary with a result for each part, which holds the combiner's identity."""
    nest, op, element = member.nest, member.nest.op, ir.element_of(output.value.type)
    loops = _result_loops(member)
    sizes = [nest.extents[x] or editing.size_before(op, *nest.places[x][0]) for x in loops]
    temporary = ir.allocate_before(op, ir.attribute(element), [parts, *sizes])
    number = {"value": combiners.identity_attribute(combiner, element)}
    identity = ir.value_before(op, "arith.constant", (), element, number)
    ir.insert_before(op, ir.create("gpu.memset", [temporary, identity]))
    return temporary


def _combine(member: GroupMember, partials: Sequence[SSAValue]) -> None:
    """Insert the op that folds the results of the parts into those of the reduction."""
    nest, loops = member.nest, _result_loops(member)
    rank = len(loops)
    elements = [ir.attribute(ir.element_of(x.type)) for x in partials]
    body = Block(arg_types=elements * 2)
    terms, totals = body.args[: len(partials)], body.args[len(partials) :]
    for name, total, term in zip(nest.combiners or [], totals, terms, strict=True):
        body.add_op(ir.create(name, [total, term], [total.type], location=nest.op.location))
    results = [op.results[0] for op in body.ops]
    body.add_op(ir.create("linalg.yield", results, location=nest.op.location))
    ir.insert_before(nest.op, last := ir.create("linalg.generic", blocks=[body]))
    editing.set_reductions(last, [False] * rank + [True])
    whole = AffineMap(rank + 1, 0, tuple(map(AffineDimExpr, [rank, *range(rank)])))
    renumbered = [
        AffineDimExpr(loops.index(n)) if n in loops else AffineExpr.constant(0)
        for n in range(len(nest.extents))
    ]
    outputs = [
        NestAccess(x.value, x.map.replace_dims_and_symbols(renumbered, (), rank + 1, 0), True)
        for x in nest.outputs
    ]
    editing.set_operands(last, [NestAccess(x, whole, True) for x in partials], outputs)
