"""Counting failures without a branch, and without touching memory until the invocation ends."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

from vkrun.base.errors import counted
from vkrun.instruments.findings import Finding
from vkrun.instruments.sanitizer.check import CheckedDispatch, LogWords
from vkrun.instruments.sanitizer.checked_code import UPDATES_PER_PIN, CheckedCode
from vkrun.instruments.sanitizer.failure_log import RECORD_WORDS, SHARDS, FailureSlot
from vkrun.spirv.analysis.accesses import Access
from vkrun.spirv.words import Truth, Word

T = TypeVar("T")
_SLOTS = 4
_SITE_WORDS = SHARDS * RECORD_WORDS


class Failure(NamedTuple):
    """How often one site failed, and what one invocation saw there the first time."""

    times: int
    invocation: tuple[int, ...]
    workgroup: int
    details: list[int]

    def __str__(self) -> str:
        return f"in invocation {self.invocation} ({counted(self.times, 'time')} in all)"

    def out_of_bounds(
        self, dispatch: CheckedDispatch, access: Access, text: str, **details: object
    ) -> Finding:
        """Return the finding for an access that has failed in this way. `text` says where."""
        verb = "write" if access.writes else "read"
        details = {"access": verb, **details, "invocation": self.invocation}
        message = f"out-of-bounds {verb} {text}, {self}"
        return dispatch.finding("out_of_bounds", access.source, message, **details)


class FailureCounters(Generic[T]):
    """Counts the failures at each site of one check. A `T` describes a site to the decoder.

    Sites share a few slots in turn, and in one invocation the first to fail keeps its slot. So a
    fault may hide another. A decoder must therefore report every site that has failed, or else
    some other fault.
    """

    def __init__(self, code: CheckedCode, numbered: Sequence[T] = ()) -> None:
        """Start with no sites, for `add`, or with all of them, for `add_at`."""
        self._code, self._slots, self._updates = code, list[FailureSlot](), 0
        self._first = code.reserve(_SITE_WORDS * len(numbered))
        # Each has its description and the position of its records.
        self._sites = [(x, self._first + n * _SITE_WORDS) for n, x in enumerate(numbered)]
        self._numbers: dict[Hashable, int] = {}
        self._detail_counts: dict[int | None, int] = {}  # By the site, or under None for all.
        code.failure_slots.append(self._slots)

    def add(self, key: Hashable, site: T, fails: Truth, *details: Word | int) -> None:
        """Emit code that counts a failure, and saves the details of the invocation's first one.

        Places with equal keys count as one site.
        """
        if fails.known is not False:
            if (number := self._numbers.setdefault(key, len(self._sites))) == len(self._sites):
                self._sites.append((site, self._code.reserve(_SITE_WORDS)))
            self._detail_counts[number] = len(details)
            self._update(number, self._code.word(self._sites[number][1]), fails, details)

    def add_at(self, number: Word, fails: Truth, *details: Word | int) -> None:
        """Do as `add` does, for a numbered site. One that is not `known` splits the block."""
        if fails.known is False:
            return
        self._detail_counts[None], records = len(details), number * _SITE_WORDS + self._first
        if number.known is not None:
            self._update(number.known, records, fails, details)
            return
        with self._code.only_if(fails):
            for slot in range(min(_SLOTS, len(self._sites))):
                self._slot(slot).add(records, (number % _SLOTS).equals(slot), details)

    def _slot(self, number: int) -> FailureSlot:
        while len(self._slots) <= number % _SLOTS:
            self._slots.append(FailureSlot(self._code))
        return self._slots[number % _SLOTS]

    def _update(
        self, number: int, records: Word, fails: Truth, details: Sequence[Word | int]
    ) -> None:
        self._slot(number).add(records, fails, details)
        self._updates += 1
        if not self._updates % UPDATES_PER_PIN:
            self._code.pin([register for slot in self._slots for register in slot.registers])

    def failures(self, dispatch: CheckedDispatch, log: LogWords) -> Iterator[tuple[T, Failure]]:
        """Yield each site that has failed."""
        for number, (site, start) in enumerate(self._sites):
            if (words := log[start : start + _SITE_WORDS]).any():
                records = [each for each in words.reshape(SHARDS, -1).tolist() if each[0]]
                _, workgroup, lane, *details = min(records, key=lambda each: each[1:3])
                times = sum(each[0] for each in records)
                invocation = dispatch.invocation_id(workgroup, lane)
                count = self._detail_counts.get(number, self._detail_counts.get(None))
                yield site, Failure(times, invocation, workgroup, details[:count])
