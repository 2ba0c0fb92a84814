"""Running a case with every launch under every check, and going on after a finding."""

from collections.abc import Iterator

from vkrun.backends import host
from vkrun.cases.argument_names import find_argument
from vkrun.cases.prepared_case import PreparedCase
from vkrun.devtools.check.checker import Outcome, Sanitizer, own_name
from vkrun.devtools.check.unwritten import Coverage, is_appended_to
from vkrun.instruments.findings import Finding
from vkrun.runtime.arguments.parameters import parameters_for
from vkrun.runtime.device.engine import Engine
from vkrun.runtime.launch.interception import Launch, Link
from vkrun.values.value import Value


class CheckedCase:
    """Knows the user's names for the arguments, and what the whole case is meant to write."""

    def __init__(self, ready: PreparedCase, engine: Engine, seeks_nans: bool = False) -> None:
        self._ready, self._engine, self._step = ready, engine, ready.steps[0]
        self._sanitizer = Sanitizer(engine, seeks_nans, self._name)
        self._coverage = Coverage(list(self._allowed_unwritten()))
        self.findings: list[Finding] = []
        self.unchecked: list[str] = []

    def run(self) -> None:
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

    def _intercept(self, launch: Launch, proceed: Link) -> bool:
        outcome = self._sanitizer.run(launch, proceed)
        # A loop may launch one kernel many times.
        known = {(each.kind, each.file, each.line or each.message) for each in self.findings}
        self.findings += [
            x for x in outcome.findings if (x.kind, x.file, x.line or x.message) not in known
        ]
        self.unchecked += [each for each in outcome.unchecked if each not in self.unchecked]
        self._cover(launch, outcome)
        return not outcome.findings

    def _cover(self, launch: Launch, outcome: Outcome) -> None:
        program = launch.program
        usage = program.analysis.usage(program.entry.function)
        parameters = parameters_for(program.name, program.parameters, len(launch.spans))
        for index, parameter in enumerate(parameters):
            own, binding = self._users_index(launch, index), parameter.binding
            if own is None or not (parameter.written and binding and binding.block):
                continue
            value = self._step.values[own]
            is_followed = index in outcome.written and outcome.saw_every_write
            if (
                parameter.read
                or not is_followed
                or is_appended_to(program.analysis, usage, binding)
            ):
                self._coverage.spare(value)
            else:
                written = (outcome.written[index] != 0).ravel()
                self._coverage.add(self._step.labels[own], value, binding.block, written)

    def _users_index(self, launch: Launch, index: int) -> int | None:
        """Which of the user's arguments this one is. Lowering may reorder them, or add some."""
        span = launch.spans[index]
        matches = [
            number
            for number, value in enumerate(self._step.values)
            if span.storage is None and host.address_of(value.raw) == span.start
        ]
        return index if index in matches else next(iter(matches), None)

    def _name(self, launch: Launch, index: int) -> tuple[int, str]:
        own = self._users_index(launch, index)
        if own is None:
            return index, f"{own_name(launch, index)[1]} of {launch.program.title}"
        return own, self._step.labels[own]
