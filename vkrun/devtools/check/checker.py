"""Running a launch with every check added to its kernel."""

import contextlib
import weakref
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np

from vkrun.backends import host
from vkrun.base.collector import collector_paused
from vkrun.base.errors import CheckError, LoopLimitError, UncheckedError, counted
from vkrun.base.integers import round_up
from vkrun.devtools.check.validity import verdict_on
from vkrun.instruments.findings import Finding, report
from vkrun.instruments.loop_limit.check import LoopCheck
from vkrun.instruments.sanitizer.check import Check, Inspection, Namer
from vkrun.instruments.sanitizer.checks.addresses import AddressCheck
from vkrun.instruments.sanitizer.checks.barriers import BarrierCheck
from vkrun.instruments.sanitizer.checks.bounds import BoundsCheck
from vkrun.instruments.sanitizer.checks.local_variables import LocalCheck
from vkrun.instruments.sanitizer.checks.nans import NanCheck
from vkrun.instruments.sanitizer.checks.races import RaceCheck
from vkrun.instruments.sanitizer.checks.texels import TexelCheck
from vkrun.instruments.sanitizer.code import ROW, CheckedCode
from vkrun.instruments.sanitizer.shadow.memory import Shadows, Sharing, groups_of, sharing_of
from vkrun.runtime.arguments.memref import Span
from vkrun.runtime.arguments.parameters import label, parameters_for
from vkrun.runtime.device.engine import Engine
from vkrun.runtime.launch.checks import usable_size
from vkrun.runtime.launch.interception import Launch, Link
from vkrun.runtime.launch.program import Program
from vkrun.values.dtypes import Array

_MOST_LOG_BYTES, _SLABS_BYTES = 1 << 30, 32 << 20
_SPARE_BYTES = 1 << 20  # Where an access through a stray address goes. A matrix may reach far.


class _Twin(NamedTuple):
    """A kernel with the checks added."""

    program: Program
    code: CheckedCode
    checks: list[Check]
    shadows: Shadows


class Outcome(NamedTuple):
    """What the checks make of one launch."""

    findings: list[Finding]
    unchecked: list[str]  # What they could not check.
    written: dict[
        int, Array
    ]  # For the arguments that are only written, nonzero for each byte that was.
    saw_every_write: bool = False


def attach(engine: Engine, seeks_nans: bool) -> None:
    """Make every launch on the device raise its findings, or else what could not be checked."""
    sanitizer = Sanitizer(engine, seeks_nans)

    def intercept(launch: Launch, proceed: Link) -> bool:
        findings, unchecked, *_ = sanitizer.run(launch, proceed)
        if findings:
            found = f"{launch.program.title} has {counted(len(findings), 'finding')}"
            raise CheckError(f"{found}:\n{report(findings)}", findings)
        if unchecked:
            raise UncheckedError(f"not all was checked: {'; '.join(unchecked)}")
        return True

    engine.queue.intercept(intercept)


def own_name(launch: Launch, index: int) -> tuple[int, str]:
    program = launch.program
    parameters = parameters_for(program.name, program.parameters, len(launch.spans))
    return index, label(index, parameters[index])


class Sanitizer:
    """Runs the kernel once, on the caller's own memory, in the place of the plain launch."""

    def __init__(self, engine: Engine, seeks_nans: bool, namer: Namer = own_name) -> None:
        self._engine, self._seeks_nans, self._namer = engine, seeks_nans, namer
        self._twins = weakref.WeakKeyDictionary[Program, dict[Hashable, _Twin]]()
        self._verdicts = weakref.WeakKeyDictionary[Program, tuple[list[Finding], list[str]]]()

    def run(self, launch: Launch, proceed: Link) -> Outcome:
        program, engine = launch.program, self._engine
        if program not in self._verdicts:
            self._verdicts[program] = verdict_on(program.analysis.module.to_bytes(), program.title)
        invalid, notes = self._verdicts[program]
        if invalid:
            return Outcome(invalid, [], {})
        engine.queue.check(launch)
        if 0 in launch.grid:
            return Outcome([], notes, {})
        others = self._other_buffers() if program.uses_addresses else {}
        spans = [*launch.spans, *others.values()]
        groups = groups_of(launch, spans)
        twin = self._twin(launch, sharing_of(launch, groups), len(others))
        most_words = min(engine.selection.target.max_storage_bytes, _MOST_LOG_BYTES) // 4
        inspection = Inspection(twin.code, launch, spans, self._namer, most_words)
        halves = [divmod(address, 1 << 32) for address in others]
        inspection.rows[len(launch.spans) :, [ROW.high, ROW.low]] = np.reshape(halves, (-1, 2))
        inspection.settings["last row"] = len(spans) - 1
        for check in twin.checks:
            check.prepare(inspection)
        slabs = self._reserve_slabs(twin, inspection)
        twin.shadows.lay_out(inspection, groups)
        try:
            with self._spare_memory(inspection):
                findings = list(self._run_batches(twin, inspection, slabs, proceed))
        except LoopLimitError:  # Any other finding may only follow from it.
            loops = [each for each in twin.checks if isinstance(each, LoopCheck)]
            if findings := [found for check in loops for found in check.read(inspection)]:
                return Outcome(findings, [], {})
            raise
        checks = [each for each in twin.checks if not isinstance(each, LoopCheck)]
        findings += (found for check in checks for found in check.read(inspection))
        written = dict(_written(twin.shadows, inspection))
        findings += _past_the_end(twin.shadows, inspection)
        notes = notes + [f"{program.title} {x}" for x in inspection.notes]
        return Outcome(_distinct(findings), notes, written, not twin.code.misses_writes)

    def _other_buffers(self) -> dict[int, Span]:
        """All the memory on the device, in the order of its addresses."""
        with self._engine.context.using_backend() as backend:
            storages = {backend.address_of(each): each for each in self._engine.memory.storages}
        return {address: Span(x, 0, x.size) for address, x in sorted(storages.items()) if x.size}

    def _twin(self, launch: Launch, sharing: Sharing, other_buffers: int) -> _Twin:
        program, engine = launch.program, self._engine
        search_steps = round_up(other_buffers.bit_length(), 4)
        twins, key = self._twins.setdefault(program, {}), (len(launch.spans), sharing, search_steps)
        if key not in twins:
            parameters = parameters_for(program.name, program.parameters, len(launch.spans))
            counts = [sum(p.binding is each for p in parameters) for each in program.entry.bindings]
            with collector_paused():
                code = CheckedCode(program.analysis, program.entry, counts)
                # The driver that cannot take them runs on the CPU, whose atomics are in order.
                code.needs_fences = not engine.quirks.waits_at_fences
                shadows = Shadows(code, sharing)
                subgroup_size = program.subgroup_size or engine.selection.target.subgroup_size
                # The first three come first, since they say where an access goes and if it counts.
                checks = [BoundsCheck(code), TexelCheck(code), AddressCheck(code, search_steps)]
                checks += (
                    RaceCheck(code, shadows, subgroup_size),
                    BarrierCheck(code),
                    LocalCheck(code),
                )
                if engine.quirks.may_stop_loops:
                    checks.append(LoopCheck(code, engine.info.name))
                if self._seeks_nans:
                    checks.append(NanCheck(code))
                checked = program.derived(code.run(checks))
            checked.prints = program.prints
            weakref.finalize(program, engine.queue.forget, checked).atexit = False
            twins[key] = _Twin(checked, code, checks, shadows)
        return twins[key]

    @staticmethod
    def _reserve_slabs(twin: _Twin, inspection: Inspection) -> slice:
        words, settings = twin.code.slab_words, inspection.settings
        batch = max(_SLABS_BYTES // 4 // words, 1) if words else inspection.workgroups
        settings["batch"], settings["slab words"] = min(batch, inspection.workgroups), words
        settings["slabs"] = start = inspection.extend(settings["batch"] * words)
        return slice(start, start + settings["batch"] * words)

    @contextlib.contextmanager
    def _spare_memory(self, inspection: Inspection) -> Iterator[None]:
        if not inspection.launch.program.uses_addresses:
            yield
            return
        spare = self._engine.memory.allocate(_SPARE_BYTES, _SPARE_BYTES)
        try:
            with self._engine.context.using_backend() as backend:
                high, low = divmod(backend.address_of(spare), 1 << 32)
            inspection.settings |= {"spare high": high, "spare low": low}
            yield
        finally:
            self._engine.memory.free(spare)

    @staticmethod
    def _run_batches(
        twin: _Twin, inspection: Inspection, slabs: slice, proceed: Link
    ) -> Iterator[Finding]:
        inspection.open_log()
        launch, log, batch = inspection.launch, inspection.log, inspection.settings["batch"]
        spans = launch.program.with_log(launch.spans, Span(None, host.address_of(log), log.nbytes))
        for first in range(0, inspection.workgroups, batch):
            inspection.settings["first workgroup"] = first
            inspection.write_settings()
            if first:
                log[slabs] = 0
            try:
                proceed(launch._replace(program=twin.program, spans=spans))
            except CheckError as failed_assertions:
                yield from failed_assertions.findings
            for check in twin.checks if twin.code.slab_words else ():
                yield from check.read_slabs(inspection, log[slabs].reshape(batch, -1), first)


def _write_stamps(shadows: Shadows, inspection: Inspection, row: int) -> Array | None:
    """One for each cell, from the argument's start to the end of all that overlaps it."""
    shadow, (start, cells, *_) = shadows.of_row(row), inspection.rows[row].tolist()
    if shadow is None or "write" not in shadow.words or shadow.space == "image" or not cells:
        return None
    return inspection.log[start : start + cells * shadow.cell_words : shadow.cell_words]


def _written(shadows: Shadows, inspection: Inspection) -> Iterator[tuple[int, Array]]:
    for row, span in enumerate(inspection.launch.spans):
        stamps, shadow = _write_stamps(shadows, inspection, row), shadows.of_row(row)
        if stamps is not None and shadow and len(stamps) * shadow.granule >= span.size:
            yield row, np.broadcast_to(stamps[:, None], (len(stamps), shadow.granule))


def _past_the_end(shadows: Shadows, inspection: Inspection) -> Iterator[Finding]:
    """An array's length counts a last element of which only a part is there."""
    program, spans = inspection.launch.program, inspection.launch.spans
    for row, parameter in enumerate(parameters_for(program.name, program.parameters, len(spans))):
        stamps, shadow = _write_stamps(shadows, inspection, row), shadows.of_row(row)
        if stamps is not None and shadow and parameter.binding and parameter.written:
            last, rest = divmod(usable_size(parameter.binding, spans[row].size), shadow.granule)
            if rest and stamps[last : last + 1].any():
                argument, what = inspection.argument(row)
                text = f"out-of-bounds write of {what}: it ends inside an element"
                yield inspection.finding(
                    "out_of_bounds", None, text, access="write", argument=argument
                )


def _distinct(findings: list[Finding]) -> list[Finding]:
    """After a divergent barrier, the invocations no longer agree on what came before what."""
    barriers = {(x.file, x.line): x for x in reversed(findings) if x.kind == "divergent_barrier"}
    consequences = ("divergent_barrier", "race", "uninitialised") if barriers else ()
    return [*barriers.values(), *(each for each in findings if each.kind not in consequences)]
