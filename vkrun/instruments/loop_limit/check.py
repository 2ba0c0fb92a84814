"""Loops that the driver has cut short."""

from collections.abc import Iterator

from vkrun.instruments.findings import Finding
from vkrun.instruments.sanitizer.check import Check, Inspection
from vkrun.instruments.sanitizer.code import CheckedCode
from vkrun.instruments.sanitizer.counters import Tallies
from vkrun.runtime.launch.loop_guard import LIMIT
from vkrun.spirv.analysis.accesses import Located
from vkrun.spirv.generated_grammar import Op
from vkrun.spirv.words import Register


class LoopCheck(Check):
    """Each invocation counts its iterations. That tells whether a cut is the kernel's own."""

    def __init__(self, code: CheckedCode, device: str) -> None:
        self._device = device
        self._count, self._tallies = Register(code), Tallies[None](code)

    def before(self, place: Located) -> None:
        if place.instruction.opcode == Op.LoopMerge:
            self._count.store(self._count.value + 1)

    def at_end(self) -> None:
        self._tallies.add(None, None, self._count.value > LIMIT - 2)
        self._tallies.flush()

    def read(self, inspection: Inspection) -> Iterator[Finding]:
        if any(self._tallies.failures(inspection)):
            yield inspection.finding(
                "loop_limit",
                None,
                f"its loops reached {LIMIT:,} iterations, where {self._device} silently stops "
                "them: use a current lavapipe, or another driver",
                limit=LIMIT,
            )
