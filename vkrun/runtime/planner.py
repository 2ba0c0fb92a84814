"""From a launch to a backend's plan, by way of caches: what was done once is not done again."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from vkrun.backends.protocol import Backend, Plan, Resource, Shader, Slot, Triple
from vkrun.backends.vulkan.api import OutOfMemoryError
from vkrun.base.errors import InputError, UnsupportedError
from vkrun.base.integers import round_up
from vkrun.runtime import checks
from vkrun.runtime.launchable import label, parameters_for
from vkrun.runtime.memref import Span
from vkrun.runtime.placement import Group, Placement, group_overlaps, place
from vkrun.runtime.program import Program
from vkrun.runtime.recent import Recent
from vkrun.spirv.interface import Binding
from vkrun.spirv.passes import normalize

MAX_PLANS = 256
MAX_SCRATCH_BYTES = 512 << 20  # Beside that of the newest plan.
_BYTES_WORTH_A_PROOF = 8 << 10
_MAX_VARIANTS_FOR_LEADS = 8  # Past this many pipelines for a kernel, copying beats compiling.


class _Key(NamedTuple):
    """All that a plan depends on. Host addresses count only by how they overlap and align."""

    program: Program
    forms: tuple[tuple[int, str, bool], ...]
    groups: tuple[tuple[Any, ...], ...]
    stays_in_bounds: bool


class Planner:
    def __init__(self, backend: Backend, device_name: str) -> None:
        self.backend = backend
        self.device_name = device_name
        self._import_threshold = backend.import_threshold
        self._alignment = backend.target.offset_alignment
        self.recent = Recent(self._import_threshold, self._alignment)
        self._plans: dict[Any, Plan] = {}
        self._pipelines: dict[Program, dict[object, Resource]] = {}

    def admit(self, program: Program) -> None:
        if program not in self._pipelines:
            checks.check_program(program, self.backend.target, self.device_name)
            self._pipelines[program] = {}

    def prepare(
        self,
        program: Program,
        spans: tuple[Span, ...],
        grid: Triple,
        own_plans: dict[Any, Any] | None,
    ) -> Plan:
        """The plan is cached in `own_plans` if that is given, and then never closed from here."""
        backend, parameters = self.backend, program.parameters
        if len(spans) != len(parameters):
            parameters = parameters_for(program.name, parameters, len(spans))
        checks.check_grid(program, grid, backend.target, self.device_name)
        groups = group_overlaps(spans, [parameter.written for parameter in parameters])
        shapes: list[tuple[object, ...]] = []
        for members, storage, start, size in groups:
            if storage is None:
                if size and not start:
                    what = label(members[0][0], parameters[members[0][0]])
                    raise InputError(f"{what} of {program.title} is a null pointer")
                imports = size >= self._import_threshold
                shapes.append((members, None, start % self._alignment * imports))
            else:
                shapes.append((members, storage, start))
        sizes = [span[2] for span in spans]
        is_worth_proving = backend.gains_from_proofs and sum(sizes) >= _BYTES_WORTH_A_PROOF
        proven = is_worth_proving and program.bounds.hold(grid, sizes)
        key = _Key(program, tuple([span[2:] for span in spans]), tuple(shapes), proven)
        plans = self._plans if own_plans is None else own_plans
        plan: Plan | None = plans.get(key)
        if plan is None:
            self.admit(program)
            checks.check_arguments(program, parameters, spans, backend.target, self.device_name)
            bindings = [parameter.binding for parameter in parameters if parameter.binding]
            self._trim()
            plan = plans[key] = self._build(program, bindings, sizes, groups, proven)
        return plan

    def forget(self, owner: object) -> None:
        """Close what depends on a program or a storage that is going away."""
        self._drop(
            lambda key: key.program is owner or any(group[1] is owner for group in key.groups)
        )
        if isinstance(owner, Program):
            for pipeline in self._pipelines.pop(owner, {}).values():
                pipeline.close()

    def drop_plans(self) -> None:
        self._drop(lambda key: True)

    def close(self) -> None:
        self.drop_plans()
        for program in list(self._pipelines):
            self.forget(program)
        self.backend.close()

    def _drop(self, is_stale: Callable[[_Key], bool]) -> None:
        for key in [key for key in self._plans if is_stale(key)]:
            self.recent.clear()
            self._plans.pop(key).close()

    def _trim(self) -> None:
        scratch = sum(plan.scratch_bytes for plan in self._plans.values())
        while len(self._plans) >= MAX_PLANS or scratch > MAX_SCRATCH_BYTES:
            self.recent.clear()
            oldest = self._plans.pop(next(iter(self._plans)))
            scratch -= oldest.scratch_bytes
            oldest.close()

    def _build(
        self,
        program: Program,
        bindings: list[Binding],
        sizes: list[int],
        groups: list[Group],
        proven: bool,
    ) -> Plan:
        try:
            placement = place(bindings, sizes, groups, self.backend, allow_leads=True)
            pipeline = self._pipeline(program, bindings, placement, proven)
        except UnsupportedError:
            placement = place(bindings, sizes, groups, self.backend, allow_leads=False)
            pipeline = self._pipeline(program, bindings, placement, proven)
        try:
            return self.backend.prepare(pipeline, placement.regions, placement.views)
        except OutOfMemoryError:
            self.drop_plans()
            return self.backend.prepare(pipeline, placement.regions, placement.views)

    def _pipeline(
        self, program: Program, bindings: Sequence[Binding], placement: Placement, proven: bool
    ) -> Resource:
        target, entry = self.backend.target, program.entry
        for binding, view in zip(bindings, placement.views, strict=True):
            limit = target.max_bytes(binding.kind)
            if view.size > limit:
                raise UnsupportedError(
                    f"set {binding.set} binding {binding.binding} of {program.title} takes "
                    f"{view.size:,} bytes with its padding; the limit is {limit:,}"
                )
        pipelines, key = self._pipelines[program], (placement.adjustments, len(bindings), proven)
        if key in pipelines:
            return pipelines[key]
        if len(pipelines) >= _MAX_VARIANTS_FOR_LEADS and any(r.lead for r in placement.regions):
            raise UnsupportedError("too many variants")
        if self.backend.binds_whole and len(pipelines) >= MAX_PLANS:
            pipelines.clear()  # There, a plan owns its pipeline, and these are only code.
        for binding, change in zip(entry.bindings, placement.adjustments, strict=True):
            if change.shift:
                self._check_shift(program, binding, change.shift)
        surplus = len(bindings) - len(program.parameters)
        slots = tuple(
            Slot(b.kind == "uniform", b.array_size or 1 + surplus) for b in entry.bindings
        )
        code = normalize.normalize(program.analysis, entry, placement.adjustments)
        # SPIR-V 1.6 implies them; cooperative matrices in an older module must ask.
        full_subgroups = program.uses_matrices and program.reflection.version < (1, 6)
        shader = Shader(code, slots, round_up(entry.push_constant_bytes, 4), full_subgroups, proven)
        pipelines[key] = self.backend.compile(shader)
        return pipelines[key]

    def _check_shift(self, program: Program, binding: Binding, shift: int) -> None:
        layouts = [program.analysis.block_layout(variable) for variable in binding.variables]
        if "scalarBlockLayout" in self.backend.target.features:
            needed = max(
                (scalar.size for layout in layouts for scalar in layout.scalars), default=1
            )
        else:
            needed = (
                16 if binding.kind == "uniform" else max(layout.alignment for layout in layouts)
            )
        if program.uses_matrices:
            needed = max(needed, 16)
        if shift % needed:
            raise UnsupportedError(
                f"set {binding.set} binding {binding.binding} of {program.title} overlaps another "
                f"argument at an offset that is no multiple of {needed} bytes; pass a copy of one"
            )
