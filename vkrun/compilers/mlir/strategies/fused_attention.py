"""The strategy that runs an attention on a GPU as one kernel, which stores no scores."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.dispatch import partitioner
from vkrun.compilers.mlir.dispatch.builder import GraphBuilder
from vkrun.compilers.mlir.dispatch.linalg.fusion import GroupMember
from vkrun.compilers.mlir.dispatch.linalg.schedule import Blocking, Schedule
from vkrun.compilers.mlir.dispatch.linalg.scores import Scores
from vkrun.compilers.mlir.dispatch.regions import LinalgRegion
from vkrun.compilers.mlir.strategies import gpu, occupancy
from vkrun.compilers.mlir.strategies.registry import Candidate
from vkrun.compilers.mlir.strategies.single_kernel import OneDispatch
from vkrun.compilers.mlir.target import CompileTarget

_THREADS = (16, 8), (8, 16)  # How a workgroup's invocations lie along the queries and the keys.
_QUERIES, _COLUMNS, _KEYS, _DEPTH = (64, 32, 16), (128, 64, 32), 32, 16
_MOST_TOTALS, _MOST_TOTALS_IN_FEW_REGISTERS = 64, 16  # For one invocation.
_MOST_CANDIDATES = 4
_MOST_STORED_SCORES = 1 << 23


def candidates(region: LinalgRegion, graph: GraphBuilder) -> Sequence[Candidate]:
    """Return some sizes of blocks, and for tuning also the ops apart, if their scores are few."""
    assert region.scores
    [product] = (member for member in region.group if member.serial)
    columns = gpu.size_along(product, region.scores.columns)

    def rank(schedule: Schedule) -> tuple[object, ...]:
        assert schedule.blocking and schedule.scores
        queries, width = schedule.blocking.block
        count = occupancy.workgroups_of(region.group, schedule)
        fills = queries < _QUERIES[0] if count is None else count >= occupancy.GPU_WORKGROUPS
        repeats = -(-columns // width)  # Each block of columns computes the scores again.
        matrices = bool(schedule.blocking.matrix) + bool(schedule.scores.matrix)
        return repeats, -matrices, not fills, -queries if fills else queries, width

    fused = sorted(_schedules(product, region.scores, graph.target), key=rank)[:_MOST_CANDIDATES]
    first = region.scores.product.member
    is_small = gpu.size_along(first, range(len(first.shared))) <= _MOST_STORED_SCORES
    return [*map(OneDispatch, fused), *[Apart()] * (is_small or not fused)]


@dataclass(frozen=True)
class Apart:
    """Runs the two products and the ops between them in dispatches of their own."""

    is_preferred: bool = False

    def apply(self, region: LinalgRegion, graph: GraphBuilder) -> None:
        partitioner.add_ops(graph, region.ops)


def _schedules(product: GroupMember, scores: Scores, target: CompileTarget) -> Iterator[Schedule]:
    first = scores.product.member
    rows = tuple(n - sum(x < n for x in scores.columns) for n in scores.queries)
    most = _MOST_TOTALS_IN_FEW_REGISTERS if gpu.has_few_registers(target) else _MOST_TOTALS
    outputs = (x for op in scores.ops if op.reduces for x in op.member.nest.outputs)
    totals = {ir.element_of(x.value.type): max(x.element_bytes, 4) for x in outputs}
    for threads, queries, columns in itertools.product(_THREADS, _QUERIES, _COLUMNS):
        own, width = queries // threads[0], columns // threads[1]
        if own * width > most:
            continue
        of_scores = Blocking(
            rows, (len(first.shared) - 1,), threads, (own, _KEYS // threads[1]), _DEPTH
        )
        of_values = Blocking(scores.queries, scores.columns, threads, (own, width), _KEYS)
        room = target.max_workgroup_bytes - sum(totals.values()) * queries * threads[1]
        for a, b in itertools.product(
            gpu.variants(first, target, of_scores), gpu.variants(product, target, of_values)
        ):
            nbytes = gpu.workgroup_bytes(first, target, a) + gpu.workgroup_bytes(product, target, b)
            if nbytes <= room and b.depth == _KEYS:
                yield Schedule((1,) * len(product.shared), math.prod(threads), blocking=b, scores=a)
