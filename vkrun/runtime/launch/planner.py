"""From a sequence of launches to a plan that runs it, which is built only if none is kept."""

from collections.abc import Callable
from typing import NamedTuple

from vkrun.backends.protocol import IndirectGrid, Launcher, Plan, Region, Stage
from vkrun.base.errors import OutOfMemoryError, UnsupportedError
from vkrun.runtime.launch import checks
from vkrun.runtime.launch.loop_guard import GuardedPlan, LoopGuard
from vkrun.runtime.launch.pipelines import Pipelines
from vkrun.runtime.launch.placement import Group, group_overlaps, place
from vkrun.runtime.launch.plan_cache import PlanCache
from vkrun.runtime.launch.program import Program
from vkrun.runtime.launch.recent import Recent
from vkrun.runtime.launch.sequence import KernelUse, LaunchSequence

_BYTES_WORTH_A_PROOF = 8 << 10


class _PlanKey(NamedTuple):
    """All that a plan depends on. Host addresses count only by how they overlap and align."""

    uses: tuple[KernelUse, ...]
    span_keys: tuple[object, ...]  # Each span, without its storage and its start.
    groups: tuple[Group, ...]
    stays_in_bounds: tuple[bool, ...]  # For each use.


class Planner:
    """Owns everything that is cached for one launcher."""

    def __init__(
        self, launcher: Launcher, loop_guard: LoopGuard | None, make_room: Callable[[], None]
    ) -> None:
        self._make_room = make_room
        self.launcher, self.loop_guard = launcher, loop_guard
        self.recent = Recent(launcher.import_threshold, launcher.target.offset_alignment)
        self.plans = PlanCache(self.recent)
        self.pipelines = Pipelines(launcher)

    def prepare(
        self, sequence: LaunchSequence, own_plans: dict[object, Plan] | None = None
    ) -> Plan:
        """If `own_plans` is given, the plan is kept there instead, and the caller must close it."""
        launcher, (uses, spans, _) = self.launcher, sequence
        checks.check_grids(sequence, launcher.target, launcher.title)
        checks.check_pointers(sequence)
        groups = _groups_of(sequence)
        span_keys = tuple([span[2:] for span in spans])
        shapes = tuple([group if group.storage else self._shape(group) for group in groups])
        key = _PlanKey(uses, span_keys, shapes, self._proofs(sequence))
        plan = self.plans.get(key) if own_plans is None else own_plans.get(key)
        if plan is None:
            for use in uses:
                self.pipelines.admit(use.program)
            checks.check_arguments(sequence, launcher.target, launcher.title)
            self.plans.make_room()
            plan = self._build_guarded(sequence, groups, key.stays_in_bounds)
            if own_plans is None:
                storages = [span.storage for span in spans if span.storage]
                self.plans.add(key, plan, [*(use.program for use in uses), *storages])
            else:
                own_plans[key] = plan
        return plan

    def forget(self, program: Program) -> None:
        self.plans.forget(program)
        self.pipelines.forget(program)
        for stand_in in self.loop_guard.forget(program) if self.loop_guard else ():
            self.pipelines.forget(stand_in)

    def close(self) -> None:
        self.plans.clear()
        self.pipelines.close()

    def _shape(self, group: Group) -> Group:
        """A group of host memory, with no more of its address than a plan depends on."""
        is_imported = group.size >= self.launcher.import_threshold
        start = group.start % self.launcher.target.offset_alignment if is_imported else 0
        return Group(group.members, None, start, group.size)

    def _proofs(self, sequence: LaunchSequence) -> tuple[bool, ...]:
        """For each use, whether all its dispatches are known to stay inside their buffers."""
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

    def _build_guarded(
        self, sequence: LaunchSequence, groups: list[Group], proofs: tuple[bool, ...]
    ) -> Plan:
        guard = self.loop_guard
        if not (guard and (guarded := guard.applied(sequence))):
            return self._build(sequence, groups, proofs)
        for use in guarded.uses:
            self.pipelines.admit(use.program)
        return GuardedPlan(self._build(guarded, _groups_of(guarded), proofs), guard)

    def _build(
        self, sequence: LaunchSequence, groups: list[Group], proofs: tuple[bool, ...]
    ) -> Plan:
        def lay_out(allow_leads: bool) -> tuple[list[Region], list[Stage]]:
            regions, fits = place(sequence, groups, self.launcher, allow_leads)
            return regions, [
                Stage(self.pipelines.get(use, fit, proven), fit.ranges)
                for use, fit, proven in zip(sequence.uses, fits, proofs, strict=True)
            ]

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
