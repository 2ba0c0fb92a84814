"""Checking every dispatch of a capture, and the barriers between them."""

import dataclasses
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from vkrun.base.errors import Error
from vkrun.devtools.applications.barriers import BarrierJudge, dispatches_in
from vkrun.devtools.applications.capture import ApplicationCapture, SavedDispatch
from vkrun.devtools.applications.census import Omissions
from vkrun.devtools.applications.replay import Footprints
from vkrun.instruments.findings import Finding

# Takes an action of `Replayer` and dispatches, and yields each with its result or its error.
ReplayAll = Callable[[str, Sequence[SavedDispatch]], Iterator[tuple[SavedDispatch, Any]]]


@dataclasses.dataclass
class DispatchFinding:
    """A fault, in the first dispatch that has shown it."""

    saved: SavedDispatch
    finding: Finding
    earlier: SavedDispatch | None = None  # The other dispatch of a missing barrier.
    dispatches: int = 1  # How many have shown it.


class ApplicationCheck:
    """The findings of a capture. A fault that many dispatches of a kernel show is one finding."""

    def __init__(self, capture: ApplicationCapture, replay_all: ReplayAll) -> None:
        self._capture, self._replay_all = capture, replay_all
        self._groups: dict[Hashable, list[DispatchFinding]] = {}
        self.unchecked = Omissions()
        self.checked = 0  # How many dispatches the sanitizer has run to their end.

    @property
    def findings(self) -> list[DispatchFinding]:
        found = (each for group in self._groups.values() for each in group)
        return sorted(found, key=lambda each: each.saved.number)

    def run(self) -> None:
        for saved, report in self._replay_all("check", self._capture.in_order()):
            if isinstance(report, Error):
                self._leave_out(saved, [str(report)])
                continue
            self.checked += 1
            self._leave_out(saved, report.unchecked)
            self._add([DispatchFinding(saved, each) for each in report.findings])
        self._check_barriers()

    def _check_barriers(self) -> None:
        candidates, saved = self._capture.candidates or [], self._capture.saved
        footprints: dict[int, Footprints] = {}
        suspects = [saved[number] for number in sorted(dispatches_in(candidates) & saved.keys())]
        for each, result in self._replay_all("trace", suspects):
            footprints[each.number], gaps = ({}, [result]) if isinstance(result, Error) else result
            self._leave_out(each, [f"it may lack a barrier, but {gap}" for gap in gaps])
        for earlier, later, finding in BarrierJudge(saved, footprints).confirm(candidates):
            self._add([DispatchFinding(later, finding, earlier)])

    def _leave_out(self, saved: SavedDispatch, reasons: Sequence[str]) -> None:
        for reason in dict.fromkeys(reasons):
            self.unchecked.add(saved.number, saved.kernel, reason)

    def _add(self, found: list[DispatchFinding]) -> None:
        """Add the findings of one dispatch."""
        groups: dict[Hashable, list[DispatchFinding]] = {}
        for each in found:
            kind, _, details, file, line = each.finding
            what = (str(details.get(key)) for key in ("access", "argument", "variable", "memory"))
            key = each.saved.kernel, each.earlier and each.earlier.kernel, kind, file, line, *what
            groups.setdefault(key, []).append(each)
        for fault, group in groups.items():
            if (known := self._groups.setdefault(fault, group)) is not group:
                for each in known:
                    each.dispatches += 1
