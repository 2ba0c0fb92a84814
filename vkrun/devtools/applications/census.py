"""Numbering an application's dispatches, choosing among them, and counting what was left out."""

import fnmatch
from collections.abc import Sequence
from typing import Any, NamedTuple

from vkrun.base.errors import counted

_NUMBERS_SHOWN = 5


class _Omission(NamedTuple):
    """The dispatches of one kernel that were left out for one reason."""

    total: int
    first: list[int]


class Omissions:
    """Dispatches that a tool could not handle, by their kernel and the reason."""

    def __init__(self) -> None:
        self._groups: dict[tuple[str, str], _Omission] = {}
        self.total = 0

    def add(self, number: int, kernel: str, reason: str) -> None:
        total, first = self._groups.get((kernel, reason), (0, []))
        self._groups[kernel, reason] = _Omission(
            total + 1, sorted([*first, number])[:_NUMBERS_SHOWN]
        )
        self.total += 1

    def lines(self) -> list[str]:
        """Return a text for each kernel and reason, which starts with the dispatches."""
        texts = []
        for (kernel, reason), group in sorted(self._groups.items(), key=lambda x: x[1].first):
            more = group.total - len(group.first)
            listed = ", ".join(map(str, group.first)) + f" and {more:,} more" * bool(more)
            texts.append(f"dispatch{'es' * (group.total > 1)} {listed} ({kernel}): {reason}")
        return texts

    def to_json(self) -> list[dict[str, Any]]:
        return [
            {"kernel": kernel, "reason": reason, "count": group.total, "dispatches": group.first}
            for (kernel, reason), group in self._groups.items()
        ]


def dispatches(count: int) -> str:
    """Return a count with its noun, as in "3 dispatches"."""
    return f"{count:,} dispatch{'' if count == 1 else 'es'}"


class Census:
    """The dispatches of a run. They are numbered from 1, in the order in which they are submitted.

    Of those whose kernel matches a pattern, `skip` are passed over and then `count` are chosen.
    """

    def __init__(self, patterns: Sequence[str] = (), skip: int = 0, count: int | None = None):
        self._patterns, self._skip = patterns, skip
        self._last = float("inf") if count is None else skip + count
        self._matches: dict[str, bool] = {}
        self.devices: list[str] = []  # The names of those that the application has opened.
        self.submitted = self.matching = self.chosen = self.saved = 0
        self.missed = Omissions()
        self.faults: list[str] = []  # What has gone wrong apart from any one dispatch.
        self.unfinished: list[str] = []  # A text for each dispatch that started and never ended.

    def matches(self, kernel: str) -> bool:
        """Return whether a name has one of the patterns in it, in which * and ? are wild."""
        if kernel not in self._matches:
            self._matches[kernel] = not self._patterns or any(
                each in kernel or fnmatch.fnmatchcase(kernel, each) for each in self._patterns
            )
        return self._matches[kernel]

    def is_before_first(self, ahead: int) -> bool:
        """Return whether the dispatch that is this many matches ahead will be skipped."""
        return self.matching + ahead <= self._skip

    def is_after_last(self, ahead: int) -> bool:
        return self.matching + ahead > self._last

    def submit(self, kernel: str) -> int | None:
        """Count a dispatch, and return its number if it is chosen."""
        self.submitted += 1
        if self.matches(kernel):
            self.matching += 1
            if self._skip < self.matching <= self._last:
                self.chosen += 1
                return self.submitted
        return None

    def add_fault(self, text: str) -> None:
        if text not in self.faults:
            self.faults.append(text)

    def gaps(self) -> list[str]:
        """Return a text for all that the user has asked for and that was not captured."""
        if self.chosen:
            return [*self.faults, *self.missed.lines()]
        if self.submitted:
            empty = f"the filters choose none of the {dispatches(self.submitted)}"
        elif self.devices:
            empty = (
                f"the program opened {counted(len(self.devices), 'device')} but dispatched nothing"
            )
        else:
            empty = "the program opened no Vulkan device through the loader"
        return [*self.faults, f"nothing was captured: {empty}"]
