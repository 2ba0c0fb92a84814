"""Running a case with every launch under every check."""

from collections.abc import Iterator

from vkrun.backends import host
from vkrun.base.errors import counted
from vkrun.cases.naming import find_argument
from vkrun.cases.running import ReadyCase
from vkrun.devtools.sanitizer.check import Check, Finding, Inspection
from vkrun.devtools.sanitizer.loop_limit import LoopCheck
from vkrun.devtools.sanitizer.out_of_bounds import BoundsCheck
from vkrun.devtools.sanitizer.races import RaceCheck
from vkrun.devtools.sanitizer.unwritten import UnwrittenCheck
from vkrun.runtime.engine import Engine
from vkrun.runtime.interception import Launch, Link
from vkrun.runtime.memref import Span
from vkrun.runtime.parameters import parameters_for
from vkrun.runtime.program import Program
from vkrun.spirv.passes.instrument import Instrumenter
from vkrun.values.value import Value


class Sanitizer:
    """Runs each launch instrumented on a copy of its memory, and then as it is if that is safe."""

    def __init__(self, ready: ReadyCase, engine: Engine, runs: int) -> None:
        self._ready, self._engine, self._step = ready, engine, ready.steps[0]
        self._instrumented: dict[tuple[Program, int], tuple[Program, Instrumenter]] = {}
        self.findings: list[Finding] = []
        self.notes: list[str] = []
        exempt = {host.address_of(value.raw) for value in self._allowed_unwritten()}
        # The bounds check comes first, so that the others see only safe indices.
        self._checks: list[Check] = [
            BoundsCheck(),
            LoopCheck(),
            UnwrittenCheck(exempt, self.notes.append),
            RaceCheck(runs),
        ]

    def run(self) -> None:
        mismatches = []
        self._engine.intercept(self._intercept)
        try:
            for step in self._ready.steps:
                self._step = step
                step.launch()
                mismatches += step.verify()
        finally:
            self._engine.stop_intercepting(self._intercept)
        if not self.findings:  # These would mostly be consequences of what has been found.
            self.findings += [found for check in self._checks for found in check.conclude()]
            self.findings += [Finding("mismatch", m.report(), m.to_json()) for m in mismatches]

    def _allowed_unwritten(self) -> Iterator[Value]:
        last = self._ready.steps[-1]
        for key in self._ready.case.allow_unwritten:
            if key.startswith("$"):
                yield self._ready.shared(key, self._ready.context)
            else:
                yield last.values[find_argument(key, last.parameters)]

    def _intercept(self, launch: Launch, proceed: Link) -> bool:
        self._engine.check(launch)
        program, code = self._instrument(launch.program, len(launch.spans))
        inspection = Inspection(self._engine, launch, self._step, code)
        for check in self._checks:
            check.prepare(inspection)
        log = Span(None, host.address_of(inspection.log), inspection.log.nbytes)
        copy = inspection.copy.launch()
        self._engine.execute(
            copy._replace(program=program, spans=program.with_log(copy.spans, log))
        )
        for check in self._checks:
            inspection.findings += list(check.read(inspection))
        self.findings += inspection.findings
        return inspection.is_safe and proceed(launch)

    def _instrument(self, program: Program, count: int) -> tuple[Program, Instrumenter]:
        if (program, count) not in self._instrumented:
            parameters = parameters_for(program.name, program.parameters, count)
            counts = [sum(p.binding is each for p in parameters) for each in program.entry.bindings]
            code = Instrumenter(program.analysis, program.entry, counts)
            instrumented = program.derived(code.run(self._checks))
            self._instrumented[program, count] = instrumented, code
            if code.untraced:
                self.notes.append(
                    f"{program.title} has {counted(code.untraced, 'load or store')} through a "
                    "pointer chosen at run time, which could not be checked"
                )
        return self._instrumented[program, count]
