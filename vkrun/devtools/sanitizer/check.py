"""What every check is, and what it is given."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from vkrun.backends import host
from vkrun.base.errors import counted
from vkrun.cases.running import ReadyStep
from vkrun.devtools.snapshot import Snapshot
from vkrun.runtime.engine import Engine
from vkrun.runtime.interception import Launch
from vkrun.runtime.parameters import label
from vkrun.spirv.passes.instrument import Instrumenter, Probe
from vkrun.values.dtypes import Array

_RANGES_SHOWN = 8


class Finding(NamedTuple):
    """One fault in a kernel."""

    kind: str  # "out_of_bounds", "unwritten", "race", "loop_limit" or "mismatch".
    message: str
    details: dict[str, Any]


class Inspection:
    """One launch under the sanitizer: a copy of its memory, its log, and what has been found."""

    def __init__(self, engine: Engine, launch: Launch, step: ReadyStep, code: Instrumenter) -> None:
        self.engine, self.launch, self.step = engine, launch, step
        self.copy = Snapshot(engine, launch)
        self.log = np.zeros(code.log_words, np.uint32)
        self.findings: list[Finding] = []
        self._code = code

    @property
    def is_safe(self) -> bool:
        """Whether the real kernel may run. A stray index in workgroup memory can crash a driver."""
        return not any(finding.kind == "out_of_bounds" for finding in self.findings)

    def records(self, check: Probe) -> Iterator[tuple[Any, Array]]:
        """The note and the words of each part of the log that a check has reserved."""
        return ((note, self.log[words]) for note, words in self._code.records[check])

    def extend_log(self, words: int) -> int:
        """Add words whose number depends on the launch, and give the first one's position."""
        self.log = np.concatenate([self.log, np.zeros(words, np.uint32)])
        return len(self.log) - words

    def users_index(self, index: int) -> int | None:
        """Which of the user's arguments this one is. Lowering may reorder them, or add some."""
        span = self.launch.spans[index]
        matches = [
            number
            for number, value in enumerate(self.step.values)
            if span.storage is None and host.address_of(value.raw) == span.start
        ]
        return index if index in matches else next(iter(matches), None)

    def name(self, index: int) -> tuple[int, str]:
        """The position and the label of an argument, as the user knows it."""
        own = self.users_index(index)
        if own is None:
            what = label(index, self.copy.parameters[index])
            return index, f"{what} of {self.launch.program.title}"
        return own, self.step.labels[own]


class Check(Probe):
    """Looks for one kind of fault. As a probe it adds to the module, and then it reads the log."""

    def prepare(self, inspection: Inspection) -> None:
        """Fill the log, before the instrumented kernel runs."""

    def read(self, inspection: Inspection) -> Iterable[Finding]:
        """The faults of one launch, after the instrumented kernel has run."""
        return ()

    def conclude(self) -> Iterable[Finding]:
        """The faults that show only once every launch has run."""
        return ()


def ranges_of(positions: Array) -> list[tuple[int, int]]:
    """The first and last of each run of consecutive positions."""
    breaks = np.flatnonzero(np.diff(positions) > 1)
    firsts, lasts = positions[np.r_[0, breaks + 1]], positions[np.r_[breaks, -1]]
    return list(zip(firsts.tolist(), lasts.tolist(), strict=True))


def ranges_text(positions: Array, noun: str) -> str:
    ranges = ranges_of(positions)
    shown, hidden = ranges[:_RANGES_SHOWN], ranges[_RANGES_SHOWN:]
    listed = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in shown)
    more = f" and {counted(len(hidden), 'more range')}" if hidden else ""
    return f"{listed}{more} ({counted(positions.size, noun)})"
