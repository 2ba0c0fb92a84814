"""The compiled variants of each program: one for each way in which its arguments are placed."""

import itertools
import math
import os
from collections.abc import Sequence

from vkrun.backends.descriptors import DESCRIPTOR_KINDS
from vkrun.backends.protocol import Closable, Launcher, Shader, Slot
from vkrun.backends.target import Target
from vkrun.base.errors import UnsupportedError
from vkrun.base.integers import round_up
from vkrun.runtime.launch import checks
from vkrun.runtime.launch.placement import KernelPlacement, clamped_to_ranges
from vkrun.runtime.launch.program import Program
from vkrun.runtime.launch.sequence import KernelUse
from vkrun.spirv.analysis.facts import Analysis
from vkrun.spirv.interface import Binding
from vkrun.spirv.parsing import parse
from vkrun.spirv.passes.memory_model import (
    has_atomics,
    has_barriers,
    has_subgroup_barriers,
    has_unordered_barriers,
    with_ordering_barriers,
    with_relaxed_atomics,
    without_empty_orders,
    without_lone_fences,
    without_subgroup_barriers,
)
from vkrun.spirv.passes.normalization import normalize
from vkrun.spirv.passes.reconvergence import with_reconvergence

_MAX_VARIANTS_FOR_LEADS = 8  # Past this many pipelines for a kernel, copying beats compiling.
_MAX_VARIANTS_OF_CODE = 256
_WORTH_THREADS = 3  # So many pipelines are compiled on all cores.


class Pipelines:
    """Owns the pipelines of one launcher."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._variants: dict[Program, dict[object, Closable]] = {}

    def admit(self, program: Program) -> None:
        """Refuse a program that the launcher cannot run."""
        if program not in self._variants:
            checks.check_program(program, self._launcher.target, self._launcher.title)
            self._variants[program] = {}

    def get(self, requests: Sequence[tuple[KernelUse, KernelPlacement, bool]]) -> list[Closable]:
        """Return the pipeline of each use, given whether it is proven to stay in bounds."""
        keys, missing = [], {}
        for use, placement, proven in requests:
            self._check_ranges(use, placement)
            variants = self._variants[use.program]
            if not proven and (clamped := self._clamped(use.program, placement)):
                placement, proven = clamped, True
            addressed = self._addressed_bindings(use.program, placement)
            keys.append(key := (placement.adjustments, len(placement.ranges), proven, addressed))
            if key not in variants:
                if placement.has_lead and len(variants) >= _MAX_VARIANTS_FOR_LEADS:
                    raise UnsupportedError("too many variants")
                if self._launcher.binds_whole and len(variants) >= _MAX_VARIANTS_OF_CODE:
                    variants.clear()  # Kompute's variants hold no driver object to close.
                missing[use.program, key] = use.program, placement, proven, addressed
        shaders = ((*place, self._shader(*each)) for place, each in missing.items())
        if len(missing) < _WORTH_THREADS:
            [*itertools.starmap(self._compile, shaders)]
        else:
            from concurrent.futures import ThreadPoolExecutor

            with ThreadPoolExecutor(os.cpu_count()) as pool:  # The driver's compiler needs no GIL.
                for future in [pool.submit(self._compile, *each) for each in shaders]:
                    future.result()
        return [
            self._variants[use.program][key] for (use, *_), key in zip(requests, keys, strict=True)
        ]

    def _compile(self, program: Program, key: object, shader: Shader) -> None:
        self._variants[program][key] = self._launcher.compile(shader)

    def forget(self, program: Program) -> None:
        for pipeline in self._variants.pop(program, {}).values():
            pipeline.close()

    def close(self) -> None:
        for program in list(self._variants):
            self.forget(program)

    def _clamped(self, program: Program, placement: KernelPlacement) -> KernelPlacement | None:
        """Return the placement with every index clamped, if that beats the driver's own checks.

        A kernel from linalg stays inside its buffers, so the two ways cannot differ in its result.
        """
        launcher = self._launcher
        gains = launcher.gains_from_proofs and not launcher.gains_from_vector_loads
        return clamped_to_ranges(program, placement) if gains and program.is_from_linalg else None

    def _addressed_bindings(self, program: Program, placement: KernelPlacement) -> tuple[int, ...]:
        """Return the bindings that `lane_accesses` reaches by address, if it can serve."""
        entry, target = program.entry, self._launcher.target
        is_one_subgroup = entry.local_size == (target.subgroup_size, 1, 1)
        if not (
            self._launcher.gains_from_vector_loads and program.is_from_linalg and is_one_subgroup
        ):
            return ()
        lengths = program.lane_addresses.least_lengths
        numbers = {each.variables[0]: number for number, each in enumerate(entry.bindings)}
        for variable, length in lengths.items():
            number = numbers[variable]
            change, nbytes = placement.adjustments[number], length * entry.bindings[number].stride
            if placement.ranges[number].size - change.shift < nbytes or change.limit is not None:
                return ()
        fits = round_up(entry.push_constant_bytes, 8) + 8 * len(lengths) <= target.max_push_bytes
        return tuple(numbers[variable] for variable in lengths if fits)

    def _shader(
        self, program: Program, placement: KernelPlacement, proven: bool, addressed: tuple[int, ...]
    ) -> Shader:
        entry = program.entry
        for binding, change in zip(entry.bindings, placement.adjustments, strict=True):
            if change.shift:
                self._check_shift(program, binding, change.shift)
        surplus = len(placement.ranges) - len(program.parameters)
        slots = [
            Slot(
                DESCRIPTOR_KINDS[b.kind],
                b.array_size or 1 + surplus,
                program.samplers.get((b.set, b.binding)),
            )
            for b in entry.bindings
        ]
        code = normalize(program.analysis, entry, placement.adjustments)
        push_bytes = round_up(entry.push_constant_bytes, 4)
        if addressed:
            from vkrun.spirv.passes.lane_accesses import with_lane_accesses

            code = with_lane_accesses(parse(code), program.lane_addresses, push_bytes)
            push_bytes = round_up(push_bytes, 8) + 8 * len(addressed)
        if checks.emulates_float_addition(program, self._launcher.target):
            from vkrun.spirv.passes.float_atomics import without_float_additions

            code = without_float_additions(Analysis(parse(code)))
        if program.widens_accesses and "Int64" in self._launcher.target.capabilities:
            from vkrun.spirv.passes.wide_accesses import with_wide_accesses

            code = with_wide_accesses(Analysis(parse(code)))
        if self._launcher.target.waits_at_fences and has_atomics(program.analysis.module):
            code = with_relaxed_atomics(code)
        elif program.from_mlir and has_atomics(program.analysis.module):
            code = without_empty_orders(code)
        if self._launcher.target.widens_subgroup_barriers and has_subgroup_barriers(
            program.analysis
        ):
            code = without_subgroup_barriers(code)
        if self._launcher.target.waits_at_fences and has_barriers(program.analysis.module):
            if has_unordered_barriers(program.analysis):
                code = with_ordering_barriers(code)
            code = without_lone_fences(code)
        if program.requests.reconverges and program.uses_subgroups:
            code = with_reconvergence(code, self._launcher.target.features)
        return Shader(
            code,
            tuple(slots),
            push_bytes,
            program.uses_subgroups,
            *subgroups_of(program, self._launcher.target),
            proven,
            program.uses_addresses,
            addressed,
        )

    def _check_ranges(self, use: KernelUse, placement: KernelPlacement) -> None:
        for parameter, bound in zip(use.parameters, placement.ranges, strict=True):
            binding = parameter.binding
            assert binding is not None
            limit = DESCRIPTOR_KINDS[binding.kind].max_bytes(self._launcher.target)
            if bound.size > limit:
                raise UnsupportedError(
                    f"set {binding.set} binding {binding.binding} of {use.program.title} takes "
                    f"{bound.size:,} bytes with its padding; the limit is {limit:,}"
                )

    def _check_shift(self, program: Program, binding: Binding, shift: int) -> None:
        layouts = [program.analysis.block_layout(variable) for variable in binding.variables]
        if "scalarBlockLayout" in self._launcher.target.features:
            needed = max((each.size for layout in layouts for each in layout.scalars), default=1)
        else:
            alignment = max(layout.alignment for layout in layouts)
            needed = DESCRIPTOR_KINDS[binding.kind].block_alignment(alignment)
        if program.uses_matrices:
            needed = max(needed, 16)
        if shift % needed:
            raise UnsupportedError(
                f"set {binding.set} binding {binding.binding} of {program.title} overlaps another "
                f"argument at an offset that is no multiple of {needed} bytes; pass a copy of one"
            )


def subgroups_of(program: Program, target: Target) -> tuple[int | None, bool]:
    """Return the subgroup size to require, and whether to require full subgroups.

    A driver may otherwise use smaller subgroups than it reports, or not fill them.
    """
    local_size = program.entry.local_size
    if not program.uses_subgroups:
        return None, False
    size = program.subgroup_size or target.subgroup_size
    is_sized = math.prod(local_size) <= size * target.max_sized_subgroups
    can_be_full = "computeFullSubgroups" in target.features and local_size[0] % size == 0
    return size if is_sized else None, can_be_full
