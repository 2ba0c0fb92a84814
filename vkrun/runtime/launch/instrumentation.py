"""Applying instruments to sequences of launches.

`_instrument` is the one place that swaps a kernel for its rewrite and binds its log. It is used in
two ways. `PlanInstruments` builds printf and the loop guard into a plan, whose logs serve every
repeat. `instrumented_submits` gives each dispatch logs of its own, for one launch.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from vkrun.backends.protocol import Backend, Plan, Pointer, Work
from vkrun.instruments.protocol import Instrument, LogLayout, Report, merge_reports
from vkrun.instruments.settings import NO_ADDRESSES, AddressSpace, DispatchSettings
from vkrun.runtime.arguments.memref import split
from vkrun.runtime.launch.logs import Log, raise_findings, show_output
from vkrun.runtime.launch.sequence import KernelUse, LaunchSequence, concatenate

T = TypeVar("T")
MAX_LOG_BYTES_PER_SUBMIT = 256 << 20  # Only one dispatch on its own may have more.


def printf_for(sequence: LaunchSequence) -> list[Instrument]:
    """Return a list with the printf instrument, or an empty one if no kernel needs it."""
    if not any(use.program.has_messages for use in sequence.uses):
        return []
    from vkrun.instruments.printf.instrument import PRINTF

    return [PRINTF]


def _instrument(
    sequence: LaunchSequence,
    instruments: Sequence[Instrument],
    settings: DispatchSettings,
    log_for: Callable[[LogLayout], Log],
) -> LaunchSequence:
    """Return the same work with rewritten kernels, and with their logs after the other spans."""
    for instrument in instruments:
        uses, positions = list(sequence.uses), dict[Log, int]()
        for stage, use in enumerate(sequence.uses):
            program, arguments = use
            settings = settings._replace(arguments=sequence.arguments_of(use))
            if instrumented := instrument.instrument(program, settings):
                rewritten, log = program.rewritten(instrumented[0]), log_for(instrumented[1])
                if len(rewritten.parameters) > len(program.parameters):  # Or it uses an address.
                    position = positions.setdefault(log, len(sequence.spans) + len(positions))
                    arguments = program.with_log(arguments, position)
                uses[stage] = KernelUse(rewritten, arguments)
        spans = *sequence.spans, *(log.span for log in positions)
        sequence = sequence._replace(uses=tuple(uses), spans=spans)
    return sequence


class PlanInstruments:
    """The instruments that are built into the plans of one launcher, and their shared logs."""

    def __init__(self, backend: Backend | None) -> None:
        self._backend = backend
        self.always: list[Instrument] = []  # Those that see every kernel.
        self._shared: dict[LogLayout, Log] = {}

    def plan(self, sequence: LaunchSequence, build: Callable[[LaunchSequence], Plan]) -> Plan:
        """Return the plan that `build` makes of the instrumented sequence, with its logs.

        A plan runs on any grid, and each use has one log however often it is dispatched.
        """
        own: list[Log] = []

        def log_for(layout: LogLayout) -> Log:
            if layout.is_shared:
                return self._shared_log(layout)
            own.append(Log(layout, self._backend))
            return own[-1]

        instruments = printf_for(sequence) + self.always
        try:
            instrumented = _instrument(sequence, instruments, DispatchSettings(), log_for)
            plan = build(instrumented)
        except BaseException:
            for log in own:
                log.close()
            raise
        if instrumented.uses == sequence.uses:
            return plan
        _, pointers = split(instrumented.spans[len(sequence.spans) :])
        return InstrumentedPlan(plan, self, own, [] if self._backend else pointers)

    def address_of(self, layout: LogLayout) -> int | None:
        """Return the device address of a shared log, or None if there is no device memory."""
        if self._backend is None:
            return None
        return self._backend.address_of(self._shared_log(layout).span.storage)

    def _shared_log(self, layout: LogLayout) -> Log:
        if layout not in self._shared:
            self._shared[layout] = log = Log(layout, self._backend)
            layout.prepare(log.words, 0)
        return self._shared[layout]

    def raise_shared(self) -> None:
        """Raise what a shared log says about the work that has ended since the last call."""
        for layout, log in self._shared.items():
            if log.words[0] and (error := layout.decode(log.words).error):
                layout.prepare(log.words, 0)
                raise error

    def run(self, work: Callable[[], T], logs: Sequence[Log], prints: bool = True) -> T:
        """Call `work`, wait, and show what it has logged up to the first failed assertion."""
        for log in logs:
            log.layout.prepare(log.words, 0)
        result = work()
        if self._backend:
            self._backend.finish()
        self.raise_shared()
        for log in logs:
            report = log.layout.decode(log.words)
            if prints:
                show_output(report)
            raise_findings(report)
        return result


class InstrumentedPlan:
    """A `Plan` that also passes its logs to the backend's plan, and reads them after each run."""

    def __init__(
        self, inner: Plan, instruments: PlanInstruments, logs: list[Log], pointers: list[Pointer]
    ) -> None:
        """Wrap a plan. `pointers` are those of its logs, if they are host memory."""
        self.inner, self.logs = inner, logs
        self._instruments, self._pointers = instruments, pointers
        self.footprint = inner.footprint + sum(log.layout.nbytes for log in logs)

    def run(self, pointers: Sequence[Pointer], work: Work) -> None:
        if self._pointers:
            pointers = [*pointers, *self._pointers]
        if self.logs:
            self._instruments.run(functools.partial(self.inner.run, pointers, work), self.logs)
        else:
            self.inner.run(pointers, work)
            self._instruments.raise_shared()

    def close(self) -> None:
        self.inner.close()
        for log in self.logs:
            log.close()


def backend_plan(plan: Plan) -> Plan:
    """Return the part of a plan that a backend can record and time."""
    return plan.inner if isinstance(plan, InstrumentedPlan) else plan


class InstrumentedSubmit:
    """Consecutive dispatches that run as one sequence, each with logs of its own on the host."""

    def __init__(self) -> None:
        self.dispatches: list[LaunchSequence] = []  # As they were before they were instrumented.
        self._instrumented: list[LaunchSequence] = []
        self._logs: list[list[Log]] = []
        self._nbytes, self._runs, self.passes = 0, 1, 1

    def add(self, dispatch: LaunchSequence, instrumented: LaunchSequence, logs: list[Log]) -> bool:
        """Add a dispatch and return True, unless it must start a submit of its own."""
        nbytes = self._nbytes + sum(log.layout.nbytes for log in logs)
        runs = max([self._runs, *(log.layout.runs for log in logs)])
        passes = max([self.passes, *(log.layout.passes for log in logs)])
        if self.dispatches and (runs * passes > 1 or nbytes > MAX_LOG_BYTES_PER_SUBMIT):
            return False
        self._nbytes, self._runs, self.passes = nbytes, runs, passes
        self.dispatches.append(dispatch)
        self._instrumented.append(instrumented)
        self._logs.append(logs)
        return True

    def run(self, proceed: Callable[[LaunchSequence], object], number: int = 0) -> None:
        """Run one pass. For any but the first, the caller has put the memory back as it was."""
        sequence = concatenate(self._instrumented)._replace(on_timing=self.dispatches[0].on_timing)
        for run in range(self._runs):
            for log in (log for logs in self._logs for log in logs if run < log.layout.runs):
                log.layout.prepare(log.words, run + number % log.layout.passes * log.layout.runs)
            proceed(sequence)

    def reports(self) -> list[Report]:
        """Return the report of each dispatch, once `run` has returned."""
        return [merge_reports(x.layout.decode(x.words) for x in logs[::-1]) for logs in self._logs]


def instrumented_submits(
    sequence: LaunchSequence,
    instruments: Sequence[Instrument] = (),
    address_space: AddressSpace = NO_ADDRESSES,
) -> Iterator[InstrumentedSubmit]:
    """Apply these instruments and printf to a sequence, and yield it as one submit if possible.

    It is cut where the logs would take too much memory, and around a dispatch of several runs.
    """
    instruments, submit = [*instruments, *printf_for(sequence)], InstrumentedSubmit()
    logs: list[Log] = []

    def log_for(layout: LogLayout) -> Log:
        logs.append(Log(layout))
        return logs[-1]

    for dispatch in sequence.dispatches():
        logs, settings = [], dispatch.settings()._replace(address_space=address_space)
        needed = instruments if all(settings.grid) else ()
        instrumented = _instrument(dispatch, needed, settings, log_for)
        while not submit.add(dispatch, instrumented, logs):
            yield submit
            submit = InstrumentedSubmit()
    yield submit
