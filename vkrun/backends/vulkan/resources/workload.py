"""Estimating the work of a dispatch, in the instructions of single invocations."""

import math
from collections.abc import Sequence

from vkrun.backends.protocol import IndirectGrid
from vkrun.backends.target import Triple
from vkrun.backends.vulkan.resources.memory import MemoryUse
from vkrun.spirv.analysis.facts import Analysis
from vkrun.spirv.analysis.instruction_count import InstructionCount
from vkrun.spirv.generated_grammar import ExecutionMode, Op
from vkrun.spirv.parsing import parse

_MIN_INVOCATIONS = 4096  # A smaller dispatch leaves cores idle, and so takes as long.


class Workload:
    """Estimates the work of one kernel's dispatches."""

    def __init__(self, code: bytes) -> None:
        analysis = Analysis(parse(code))
        self._count = InstructionCount(analysis)
        modes = analysis.module.find(Op.ExecutionMode)
        size = next(each.parameters for each in modes if each.mode == ExecutionMode.LocalSize)
        self._local_size = math.prod(size)

    def of_dispatch(
        self, grid: Triple | IndirectGrid, push: bytes, uses: Sequence[MemoryUse]
    ) -> int:
        """Return the work. For a size that only the device knows, assume square matrices."""
        words = max((use.end - use.start for use in uses), default=0) // 4
        invocations = (
            words if isinstance(grid, IndirectGrid) else math.prod(grid) * self._local_size
        )
        each = self._count.instructions(push, unknown_trips=math.isqrt(words) + 1)
        return each * max(invocations, _MIN_INVOCATIONS)
