"""Keeping each submit short, since a GPU's driver resets the device after one that takes long.

Windows waits about two seconds. Work is counted in the instructions of single invocations, of which
a small GPU runs a few hundred billion in a second.
"""

import math
from collections.abc import Sequence

from vkrun.backends.protocol import IndirectGrid
from vkrun.backends.target import Triple
from vkrun.backends.vulkan.hazards import MemoryUse
from vkrun.spirv.analysis.effort import Effort
from vkrun.spirv.analysis.facts import Analysis
from vkrun.spirv.generated_grammar import ExecutionMode, Op
from vkrun.spirv.parsing import parse

_MOST_COMMANDS = 128  # This bounds the harm of an estimate that is far too low.
_MOST_WORK = 20_000_000_000
_WORK_OF_A_BYTE = 10
_FEWEST_INVOCATIONS = 4096  # A smaller dispatch leaves cores idle, and so takes as long.


class Workload:
    """Estimates the work of one kernel's dispatches."""

    def __init__(self, code: bytes) -> None:
        analysis = Analysis(parse(code))
        self._effort = Effort(analysis)
        modes = analysis.module.find(Op.ExecutionMode)
        size = next(each.parameters for each in modes if each.mode == ExecutionMode.LocalSize)
        self._local_size = math.prod(size)

    def of_dispatch(
        self, grid: Triple | IndirectGrid, push: bytes, uses: Sequence[MemoryUse]
    ) -> int:
        """Where only the device knows a size, the largest buffer is taken for a square matrix."""
        words = max((use.end - use.start for use in uses), default=0) // 4
        invocations = (
            words if isinstance(grid, IndirectGrid) else math.prod(grid) * self._local_size
        )
        each = self._effort.instructions(push, unknown_trips=math.isqrt(words) + 1)
        return each * max(invocations, _FEWEST_INVOCATIONS)


class SubmitBudget:
    """Counts what has been recorded for one submit."""

    def __init__(self) -> None:
        self._commands = self._work = 0

    def needs_another(self, work: int, uses: Sequence[MemoryUse]) -> bool:
        """Count a command, and return whether it must be the first of the next submit."""
        work += _WORK_OF_A_BYTE * sum(use.end - use.start for use in uses)
        is_full = self._commands >= _MOST_COMMANDS or self._work + work > _MOST_WORK
        if is_full := is_full and self._commands > 0:
            self._commands = self._work = 0
        self._commands += 1
        self._work += work
        return is_full
