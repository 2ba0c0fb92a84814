"""Finding the plan that runs a sequence of launches in the cache, or else building it."""

from collections.abc import Callable
from typing import NamedTuple

from vkrun.backends.protocol import IndirectGrid, Launcher, Plan, Region, Stage
from vkrun.base.errors import OutOfMemoryError, UnsupportedError
from vkrun.base.overlaps import OverlapGroup, group_overlaps
from vkrun.runtime.launch import checks
from vkrun.runtime.launch.instrumentation import PlanInstruments
from vkrun.runtime.launch.pipelines import Pipelines
from vkrun.runtime.launch.placement import Group, place
from vkrun.runtime.launch.plan_cache import PlanCache
from vkrun.runtime.launch.program import Program
from vkrun.runtime.launch.recent import RecentLaunches
from vkrun.runtime.launch.sequence import KernelUse, LaunchSequence

_BYTES_WORTH_A_PROOF = 8 << 10


class _PlanKey(NamedTuple):
    """All that a plan depends on. Host addresses count only by how they overlap and align."""

    uses: tuple[KernelUse, ...]
    span_keys: tuple[object, ...]  # Each span, without its storage and its start.
    groups: tuple[Group, ...]
    stays_in_bounds: tuple[bool, ...]  # For each use.


class Planner:
    """Builds the plans of one launcher, and owns its caches of plans and pipelines."""

    def __init__(
        self, launcher: Launcher, instruments: PlanInstruments, make_room: Callable[[], None]
    ) -> None:
        self._make_room = make_room
        self.launcher, self.instruments = launcher, instruments
        self.recent = RecentLaunches(launcher.import_threshold, launcher.target.offset_alignment)
        self.plans = PlanCache(self.recent)
        self.pipelines = Pipelines(launcher)

    def prepare(
        self, sequence: LaunchSequence, own_plans: dict[object, Plan] | None = None
    ) -> Plan:
        """Check a sequence, and return a plan for it from the cache, building it if need be.

        If `own_plans` is given, that serves as the cache, and the caller must close its plans.
        """
        launcher, uses, spans = self.launcher, sequence.uses, sequence.spans
        checks.check_grids(sequence, launcher.target, launcher.title)
        checks.check_pointers(sequence)
        span_keys = tuple([span[2:] for span in spans])
        shapes = tuple(
            [group if group.storage else self._shape(group) for group in _groups_of(sequence)]
        )
        key = _PlanKey(uses, span_keys, shapes, self._proofs(sequence))
        plan = self.plans.get(key) if own_plans is None else own_plans.get(key)
        if plan is None:
            plan = self.instruments.plan(sequence, lambda x: self._build(x, key.stays_in_bounds))
            if own_plans is None:
                storages = [span.storage for span in spans if span.storage]
                self.plans.add(key, plan, [*(use.program for use in uses), *storages])
            else:
                own_plans[key] = plan
        return plan

    def forget(self, program: Program) -> None:
        """Close the plans and the pipelines of a program, and those of its rewrites."""
        self.plans.forget(program)
        self.pipelines.forget(program)
        for rewritten in list(program.rewrites.values()):
            self.forget(rewritten)

    def close(self) -> None:
        self.plans.clear()
        self.pipelines.close()

    def _shape(self, group: Group) -> Group:
        """Return a group of host memory with no more of its address than a plan depends on."""
        is_imported = group.size >= self.launcher.import_threshold
        start = group.start % self.launcher.target.offset_alignment if is_imported else 0
        return OverlapGroup(group.members, None, start, group.size)

    def _proofs(self, sequence: LaunchSequence) -> tuple[bool, ...]:
        """Return for each use whether all its dispatches are known to stay inside their buffers."""
        if not self.launcher.gains_from_proofs:
            return (False,) * len(sequence.uses)
        sizes = [[span.size for span in sequence.spans_of(use)] for use in sequence.uses]
        proven = [sum(each) >= _BYTES_WORTH_A_PROOF for each in sizes]
        for stage, grid, _ in sequence.work:
            program = sequence.uses[stage].program
            is_plain = all(
                each.block and each.variables
                for each in (*program.entry.bindings, *program.entry.pointers)
            )
            if isinstance(grid, IndirectGrid) or not is_plain:
                proven[stage] = False
            else:
                proven[stage] = proven[stage] and program.bounds.hold(grid, sizes[stage])
        return tuple(proven)

    def _build(self, sequence: LaunchSequence, proofs: tuple[bool, ...]) -> Plan:
        for use in sequence.uses:
            self.pipelines.admit(use.program)
        checks.check_arguments(sequence, self.launcher.target, self.launcher.title)
        self.plans.make_room()
        groups = _groups_of(sequence)

        def lay_out(allow_leads: bool) -> tuple[list[Region], list[Stage]]:
            regions, placements = place(sequence, groups, self.launcher, allow_leads)
            pipelines = self.pipelines.get([*zip(sequence.uses, placements, proofs, strict=True)])
            pairs = zip(pipelines, placements, strict=True)
            return regions, [Stage(pipeline, placement.ranges) for pipeline, placement in pairs]

        try:
            regions, stages = lay_out(allow_leads=True)
        except UnsupportedError:  # A copy is aligned, so it may work where the original does not.
            regions, stages = lay_out(allow_leads=False)
        try:
            return self.launcher.prepare(regions, stages)
        except OutOfMemoryError:
            self._make_room()
            return self.launcher.prepare(regions, stages)


def _groups_of(sequence: LaunchSequence) -> list[Group]:
    written = [False] * len(sequence.spans)
    for index, parameter in sequence.parameters():
        written[index] |= parameter.written
    return group_overlaps(sequence.spans, written)
