"""The list of strategies, and the rewrite of a graph that applies one to each linalg region."""

import dataclasses
import functools
from collections.abc import Sequence

from vkrun.compilers.mlir.dispatch import partitioner
from vkrun.compilers.mlir.dispatch.builder import GraphBuilder
from vkrun.compilers.mlir.dispatch.graph import DispatchGraph, RegionDispatch, Step, rewritten
from vkrun.compilers.mlir.dispatch.regions import LinalgRegion, Region, ScheduledRegion
from vkrun.compilers.mlir.strategies import (
    fused_attention,
    packed_weights,
    registry,
    single_kernel,
    split_argmax,
    split_reduction,
    transposed_operands,
    winograd,
)
from vkrun.compilers.mlir.strategies.registry import Candidate, Strategy
from vkrun.compilers.mlir.target import CompileTarget
from vkrun.compilers.options import Options

# The default for a region is the first preferred candidate. The last strategy always has one.
STRATEGIES: list[Strategy] = [
    winograd.candidates,
    packed_weights.candidates,
    transposed_operands.candidates,
    split_reduction.candidates,
    split_argmax.candidates,
    single_kernel.candidates,
]


def apply_strategies(
    graph: DispatchGraph, target: CompileTarget, options: Options
) -> DispatchGraph:
    """Return the graph with dispatches in the place of its linalg regions.

    Given a graph that has them already, it chooses again only where a dispatch assumes more than
    the options allow. That is how a function gets its fallback.
    """
    selector = _Selector(GraphBuilder(graph, target, options))
    selector.graph.add(*selector.rewrite(graph.steps, "", [*registry.strategies(), *STRATEGIES]))
    counts = {key: len(candidates) for key, candidates in selector.candidates.items()}
    return dataclasses.replace(selector.graph.finish(), candidate_counts=counts)


class _Selector:
    """Replaces regions. Those of one fingerprint share their candidates, and the choice of one."""

    def __init__(self, graph: GraphBuilder) -> None:
        self.graph = graph
        self.candidates: dict[str, list[tuple[Candidate, Strategy]]] = {}  # By the tuning key.

    def rewrite(self, steps: Sequence[Step], key: str, strategies: list[Strategy]) -> list[Step]:
        """Return the steps without linalg regions. They have replaced the region of this key."""
        return rewritten(steps, functools.partial(self._replacement, key, strategies))

    def _replacement(self, key: str, strategies: list[Strategy], step: Step) -> list[Step]:
        if isinstance(step, LinalgRegion):
            return self._choose(step, f"{key}/{step.fingerprint.digest}", strategies)
        if not isinstance(step, RegionDispatch):
            return [step]
        if region := self._ruled_out(step.region):
            with self.graph.collecting() as steps:
                partitioner.add_ops(self.graph, region.ops)
            return self.rewrite(steps, key, strategies)
        return [step._replace(tuning_key=step.tuning_key or key)]

    def _choose(self, region: LinalgRegion, key: str, strategies: list[Strategy]) -> list[Step]:
        if key not in self.candidates:
            asked: list[Strategy] = [fused_attention.candidates] if region.scores else strategies
            offered = [(x, each) for each in asked for x in each(region, self.graph)]
            self.candidates[key] = sorted(offered, key=lambda pair: not pair[0].is_preferred)
        candidate, strategy = self.candidates[key][self.graph.options.schedule_indices.get(key, 0)]
        with self.graph.collecting() as steps:
            candidate.apply(region, self.graph)
        # A strategy is not offered the regions that it has made, so the rewriting ends.
        return self.rewrite(steps, key, [each for each in strategies if each is not strategy])

    def _ruled_out(self, region: Region) -> LinalgRegion | None:
        """Return the ops of a region that counts on something which the options do not allow."""
        if not isinstance(region, ScheduledRegion):
            return None
        options = self.graph.options
        may_alias = region.linalg.no_alias_pairs and not options.fuses_arguments
        may_break = region.assumption != 1 and not options.makes_assumptions
        return region.linalg if may_alias or may_break else None
