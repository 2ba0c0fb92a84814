"""Running a case with every launch under every check, and going on after a finding."""

from collections.abc import Iterator

from vkrun.cases.argument_names import find_argument
from vkrun.cases.prepared_case import PreparedCase
from vkrun.devtools.check.checker import Checker
from vkrun.devtools.check.unwritten import Coverage, is_appended_to
from vkrun.instruments.findings import Finding
from vkrun.instruments.protocol import Report
from vkrun.runtime.device.engine import Engine
from vkrun.runtime.launch.interception import Link
from vkrun.runtime.launch.sequence import LaunchSequence
from vkrun.spirv.interface import NO_SET
from vkrun.values.value import Value


class CheckedCase:
    """Runs a case under the sanitizer, and also finds the output that no launch has written."""

    def __init__(self, ready: PreparedCase, engine: Engine, seeks_nans: bool = False) -> None:
        self._ready, self._engine, self._step = ready, engine, ready.steps[0]
        self._checker = Checker(engine, seeks_nans)
        self._coverage = Coverage(list(self._allowed_unwritten()))
        self.findings: list[Finding] = []
        self.unchecked: list[str] = []

    def run(self) -> None:
        """Launch every step, and collect `findings` and `unchecked`."""
        mismatches = []
        self._engine.queue.intercept(self._intercept)
        try:
            for step in self._ready.steps:
                self._step = step
                step.launch()
                mismatches += step.verify()
        finally:
            self._engine.queue.stop_intercepting(self._intercept)
        if not self.findings:  # These would mostly be consequences of what has been found.
            self.findings += self._coverage.findings()
            self.findings += [Finding("mismatch", m.report(), m.to_json()) for m in mismatches]

    def _allowed_unwritten(self) -> Iterator[Value]:
        last = self._ready.steps[-1]
        for step in self._ready.steps:  # A result that updates an input keeps the rest of it.
            inputs = [x for x, use in zip(step.values, step.parameters, strict=True) if use.read]
            yield from (
                step.values[n] for n in step.written if any(step.values[n] is x for x in inputs)
            )
        for key in self._ready.case.allow_unwritten:
            if key.startswith("$"):
                yield self._ready.values.shared(key)
            else:
                yield last.values[find_argument(key, last.parameters)]

    def _intercept(self, sequence: LaunchSequence, proceed: Link) -> bool:
        is_clean = True
        for dispatch, report in self._checker.run(sequence, proceed):
            # A loop may launch one kernel many times.
            known = {(each.kind, each.file, each.line or each.message) for each in self.findings}
            self.findings += [
                x for x in report.findings if (x.kind, x.file, x.line or x.message) not in known
            ]
            self.unchecked += [each for each in report.unchecked if each not in self.unchecked]
            self._add_writes(dispatch, report)
            is_clean &= not report.findings
        return is_clean

    def _add_writes(self, dispatch: LaunchSequence, report: Report) -> None:
        """Add to the coverage what a dispatch has written of the user's arguments."""
        [use] = dispatch.uses
        analysis = use.program.analysis
        usage = analysis.usage(use.program.entry.function)
        for index, memory in enumerate(dispatch.arguments_of(use)):
            (position, name), binding = memory.label, memory.binding
            is_given = dispatch.labels is None or index in dispatch.labels
            if position is None or not (is_given and binding and binding.written):
                continue
            if binding.set == NO_SET:  # A pointer that was given as a number has no value.
                given = (n for n, x in enumerate(self._step.parameters) if x.binding == binding)
                if (position := next(given, None)) is None:
                    continue
            value, written = self._step.values[position], report.written.get(index)
            if binding.read or written is None or is_appended_to(analysis, usage, binding):
                self._coverage.exempt(value)
            else:
                self._coverage.add(name, value, binding.block, (written != 0).ravel())
