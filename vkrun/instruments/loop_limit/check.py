"""The sanitizer's check that names the kernel whose own loops have reached the limit."""

from collections.abc import Iterator, Sequence

from vkrun.base.errors import LoopLimitError
from vkrun.instruments.findings import Finding
from vkrun.instruments.loop_limit import LIMIT
from vkrun.instruments.protocol import Report
from vkrun.instruments.sanitizer.check import Check, CheckedDispatch, LogWords
from vkrun.instruments.sanitizer.checked_code import CheckedCode
from vkrun.instruments.sanitizer.counters import FailureCounters
from vkrun.spirv.analysis.accesses import Located
from vkrun.spirv.generated_grammar import Op
from vkrun.spirv.words import Register

_KIND = "loop_limit"


class LoopCheck(Check):
    """Has each invocation count its iterations. The findings must go through `confirm_cuts`."""

    def __init__(self, code: CheckedCode, device: str) -> None:
        self._device, self._has_loops = device, any(code.module.find(Op.LoopMerge))
        self._count, self._counters = Register(code), FailureCounters[None](code)

    def before(self, place: Located) -> None:
        if place.instruction.opcode == Op.LoopMerge:
            self._count.store(self._count.value + 1)

    def at_end(self) -> None:
        if self._has_loops:
            self._counters.add(None, None, self._count.value > LIMIT - 2)

    def decode(self, dispatch: CheckedDispatch, log: LogWords) -> Iterator[Finding]:
        if any(self._counters.failures(dispatch, log)):
            yield dispatch.finding(
                _KIND,
                None,
                f"its loops reached {LIMIT:,} iterations, where {self._device} silently stops "
                "them: use a current lavapipe, or another driver",
                limit=LIMIT,
            )


def confirm_cuts(reports: Sequence[Report], cut: LoopLimitError | None) -> list[Report]:
    """Return the reports of one submit, with long loops as a finding only if the driver ended one.

    `cut` is the loop guard's error for that, or None. It is raised if no report explains it. From
    the dispatch with the long loop on, other findings may be mere consequences, and are dropped.
    """
    confirmed, is_explained = [], False
    for report in reports:
        if cut and (long_loops := [each for each in report.findings if each.kind == _KIND]):
            confirmed.append(Report(long_loops))
            is_explained = True
        elif is_explained:
            confirmed.append(Report())
        else:
            others = [each for each in report.findings if each.kind != _KIND]
            confirmed.append(report._replace(findings=others))
    kinds = {each.kind for report in confirmed for each in report.findings}
    if cut and not is_explained and "divergent_barrier" not in kinds:
        raise cut
    return confirmed
