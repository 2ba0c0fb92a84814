"""Running the launches of a device under the sanitizer."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator

from vkrun.base import external
from vkrun.base.errors import CheckError, LoopLimitError, UncheckedError, counted
from vkrun.base.progress import Progress
from vkrun.devtools import launch_memory
from vkrun.devtools.check.validity import validate_module
from vkrun.instruments.findings import format_findings
from vkrun.instruments.loop_limit.check import LoopCheck, confirm_cuts
from vkrun.instruments.protocol import Report, merge_reports
from vkrun.instruments.sanitizer.check import Check
from vkrun.instruments.sanitizer.checked_code import CheckedCode
from vkrun.instruments.sanitizer.checks.nans import NanCheck
from vkrun.instruments.sanitizer.instrument import Sanitizer, SanitizerOptions
from vkrun.instruments.sanitizer.tracer import Tracer
from vkrun.instruments.settings import NO_ADDRESSES, AddressSpace, ArgumentLabel, KernelMemory
from vkrun.runtime.device.engine import Engine
from vkrun.runtime.launch.instrumentation import InstrumentedSubmit, instrumented_submits
from vkrun.runtime.launch.interception import Link
from vkrun.runtime.launch.logs import show_output
from vkrun.runtime.launch.program import Program
from vkrun.runtime.launch.sequence import LaunchSequence

_SCRATCH_BYTES = 1 << 20  # An invalid access of a cooperative matrix may reach far.


def attach(engine: Engine, seeks_nans: bool) -> None:
    """Run every launch on the device under the sanitizer. A finding or a gap in a check raises."""
    checker = Checker(engine, seeks_nans)

    def intercept(sequence: LaunchSequence, proceed: Link) -> bool:
        for dispatch, (findings, unchecked, *_) in checker.run(sequence, proceed):
            if findings:  # Those of later dispatches may only follow from these.
                title, count = dispatch.uses[0].program.title, counted(len(findings), "finding")
                raise CheckError(f"{title} has {count}:\n{format_findings(findings)}", findings)
            if unchecked:
                raise UncheckedError(f"not all was checked: {'; '.join(unchecked)}")
        return True

    engine.queue.intercept(intercept)


class Checker:
    """Runs checked kernels in the place of the plain ones, once, on the caller's own memory."""

    def __init__(self, engine: Engine, seeks_nans: bool, shows_progress: bool = True) -> None:
        self._shows_progress = shows_progress
        self._engine, target = engine, engine.selection.target
        extra: list[Callable[[CheckedCode], Check]] = [NanCheck] if seeks_nans else []
        if engine.quirks.may_stop_loops:
            # It comes last, and so is logged first, even if the driver then ends that loop too.
            extra.append(functools.partial(LoopCheck, device=engine.info.name))
        options = SanitizerOptions(
            subgroup_size=target.subgroup_size,
            max_buffer_bytes=target.max_storage_bytes,
            # The driver that cannot take fences runs on the CPU, whose atomics are in order.
            needs_fences=not engine.quirks.waits_at_fences,
            may_add_iterations=not engine.quirks.may_stop_loops,
            extra_checks=extra,
        )
        self._sanitizer, self._tracer = Sanitizer(options), Tracer(options)
        self._validity = weakref.WeakKeyDictionary[Program, Report]()

    def run(
        self, sequence: LaunchSequence, proceed: Link
    ) -> Iterator[tuple[LaunchSequence, Report]]:
        """Run a sequence, and yield each dispatch with its report. An invalid module stops it."""
        for dispatch in sequence.dispatches():
            if (validity := self._validity_of(dispatch)).findings:
                yield dispatch, validity
                return
        self._engine.queue.validate(sequence)
        with self._address_space(sequence) as space:
            for submit in instrumented_submits(sequence, [self._sanitizer], space):
                try:
                    self._run_passes(submit, proceed, space)
                    reports = confirm_cuts(submit.reports(), None)
                except LoopLimitError as cut:
                    reports = confirm_cuts(submit.reports(), cut)
                for dispatch, report in zip(submit.dispatches, reports, strict=True):
                    show_output(report)
                    yield dispatch, merge_reports([self._validity_of(dispatch), report])

    def _run_passes(self, submit: InstrumentedSubmit, proceed: Link, space: AddressSpace) -> None:
        if submit.passes > 1:
            [dispatch] = submit.dispatches
            memory = [*dispatch.settings().arguments, *space.buffers.values()]
            restore = launch_memory.save(self._engine, (x for x in memory if x.is_written))
        text = f"compiling and checking {counted(len(submit.dispatches), 'kernel')}"
        with Progress().waiting(text) if self._shows_progress else contextlib.nullcontext():
            for number in range(submit.passes):
                if number:
                    restore()
                submit.run(proceed, number)

    def trace(self, sequence: LaunchSequence, proceed: Link) -> Iterator[Report]:
        """Run a sequence, and yield for each dispatch a report of the bytes that it has touched."""
        self._engine.queue.validate(sequence)
        with self._address_space(sequence) as space:
            for submit in instrumented_submits(sequence, [self._tracer], space):
                submit.run(proceed)
                yield from submit.reports()

    def _validity_of(self, dispatch: LaunchSequence) -> Report:
        [(program, _)] = dispatch.uses
        if program.is_validated and not external.find("spirv-val"):
            return Report()  # A model file is checked where there is no compiler.
        if program not in self._validity:
            code = program.analysis.module.to_bytes()
            self._validity[program] = validate_module(code, program.title)
        return self._validity[program]

    @contextlib.contextmanager
    def _address_space(self, sequence: LaunchSequence) -> Iterator[AddressSpace]:
        """Yield all the memory of the device and some scratch, if a kernel uses addresses."""
        if not any(use.program.uses_addresses for use in sequence.uses):
            yield NO_ADDRESSES
            return
        memory = self._engine.memory
        scratch = memory.allocate(_SCRATCH_BYTES, _SCRATCH_BYTES)
        try:
            with self._engine.context.using_backend() as backend:
                buffers = {
                    backend.address_of(each): KernelMemory(
                        each, 0, each.size, ArgumentLabel(None, f"a Buffer of {each.size:,} bytes")
                    )
                    for each in memory.storages - {scratch}
                    if each.size
                }
                space = AddressSpace(buffers, backend.address_of(scratch))
            yield space
        finally:
            memory.free(scratch)
