"""Keeping each submit short, since a GPU's driver resets the device after one that takes long.

Windows waits about two seconds. A small GPU runs a few hundred billion instructions in a second.
"""

from collections.abc import Sequence

from vkrun.backends.vulkan.resources.memory import MemoryUse

_MAX_COMMANDS = 128  # This bounds the harm of an estimate that is far too low.
_MAX_WORK = 20_000_000_000
_WORK_OF_A_BYTE = 10


class SubmitBudget:
    """Counts what has been recorded for one submit."""

    def __init__(self) -> None:
        self._commands = self._work = 0

    def needs_another(self, work: int, uses: Sequence[MemoryUse]) -> bool:
        """Count a command, and return whether it must be the first of the next submit."""
        work += _WORK_OF_A_BYTE * sum(use.end - use.start for use in uses)
        is_full = self._commands >= _MAX_COMMANDS or self._work + work > _MAX_WORK
        if is_full := is_full and self._commands > 0:
            self._commands = self._work = 0
        self._commands += 1
        self._work += work
        return is_full
