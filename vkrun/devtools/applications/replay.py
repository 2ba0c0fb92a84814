"""Running one captured dispatch again, in a child process: checked, traced or compared."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from vkrun.cases import casefile
from vkrun.cases.case import Case
from vkrun.cases.prepared_case import PreparedCase
from vkrun.devtools.check.checker import Checker
from vkrun.devtools.process.isolation import on_the_device
from vkrun.instruments.footprint import Footprint
from vkrun.instruments.protocol import Report, merge_reports
from vkrun.runtime.device.engine import Engine
from vkrun.runtime.kernels.kernel import Kernel
from vkrun.runtime.launch.interception import Link
from vkrun.runtime.launch.sequence import LaunchSequence
from vkrun.values.comparison import DEFAULT_TOLERANCES, Mismatch, Tolerance

Prepare = Callable[[Case, int], PreparedCase]  # Loads a case on the device with this index.
# By the keys of `SavedDispatch.places`, each with what to call its memory.
Footprints = dict[int | str, tuple[str, Footprint]]


class ReplayTask(NamedTuple):
    """What a child is to do with a case file."""

    action: str  # The name of a method of `Replayer`.
    number: int
    path: str
    device: int


class Replayer:
    """The work of a child. It keeps what it has compiled, so each kernel is compiled once."""

    def __init__(
        self, prepare: Prepare, timeout: float, seeks_nans: bool = False, tolerance: Any = None
    ) -> None:
        self._prepare, self._timeout = prepare, timeout
        self._seeks_nans, self._tolerance = seeks_nans, tolerance or Tolerance()
        self._checkers: dict[int, tuple[weakref.ref[Engine], Checker]] = {}

    def __call__(self, task: ReplayTask) -> Any:
        [case] = casefile.read_cases(task.path)
        if task.action != "compare":  # Only a comparison needs the results, which may be large.
            case = case.with_settings(expect=())
        ready = self._prepare(case, task.device)
        with on_the_device(self._timeout):
            return getattr(self, task.action)(ready, task.device)

    def compare(self, ready: PreparedCase, device: int) -> list[Mismatch]:
        """Return how the results differ from those that the application got."""
        [step] = ready.steps
        step.tolerance = self._tolerance
        if (
            self._tolerance == Tolerance()
            and "Float16" in _kernel_of(ready).program.reflection.capabilities
        ):
            # A result is no more exact than the narrowest float that has gone into it.
            step.tolerance = Tolerance(*DEFAULT_TOLERANCES["f16"])
        return ready.run()

    def check(self, ready: PreparedCase, device: int) -> Report:
        """Return the sanitizer's findings, and what it could not check."""
        checker = self._checker(ready, device)
        report = _launch(
            ready, lambda sequence, proceed: (x for _, x in checker.run(sequence, proceed))
        )
        return Report(report.findings, report.unchecked)

    def trace(self, ready: PreparedCase, device: int) -> tuple[Footprints, list[str]]:
        """Return the bytes that the dispatch touches, and what could not be traced."""
        checker, [step], footprints = self._checker(ready, device), ready.steps, Footprints()

        def run(sequence: LaunchSequence, proceed: Link) -> Iterator[Report]:
            for report in checker.trace(sequence, proceed):
                shared = step.relocation.buffers if step.relocation else {}
                names = {buffer.span.storage: name for name, buffer in shared.items()}
                for row, (memory, footprint) in enumerate(report.touched):
                    key = row if memory.binding else names.get(memory.storage)  # type: ignore[call-overload]
                    if key is not None and footprint.runs:
                        what = memory.label.text if memory.binding else f"buffer {key}"
                        footprints[key] = what, footprint
                yield report

        return footprints, list(_launch(ready, run).unchecked)

    def _checker(self, ready: PreparedCase, device: int) -> Checker:
        engine = _kernel_of(ready).engine
        if device not in self._checkers or self._checkers[device][0]() is not engine:
            self._checkers[device] = (
                weakref.ref(engine),
                Checker(engine, self._seeks_nans, shows_progress=False),
            )
        return self._checkers[device][1]


def _kernel_of(ready: PreparedCase) -> Kernel:
    kernel = ready.steps[0].kernel
    assert isinstance(kernel, Kernel)
    return kernel


def _launch(ready: PreparedCase, run: Callable[[LaunchSequence, Link], Iterator[Report]]) -> Report:
    """Launch a case through `run`, and return all that this reports."""
    reports, queue = list[Report](), _kernel_of(ready).engine.queue

    def intercept(sequence: LaunchSequence, proceed: Link) -> bool:
        reports.extend(run(sequence, proceed))
        return True

    queue.intercept(intercept)
    try:
        ready.steps[0].launch()
    finally:
        queue.stop_intercepting(intercept)
    return merge_reports(reports)
