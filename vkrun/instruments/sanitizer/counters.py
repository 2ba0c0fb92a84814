"""Counting failures without a branch, and without touching memory until the invocation ends."""

import functools
import operator
from collections.abc import Hashable, Iterator
from typing import Generic, NamedTuple, TypeVar

from vkrun.base.errors import counted
from vkrun.instruments.findings import Finding
from vkrun.instruments.sanitizer.check import CheckedDispatch, LogWords
from vkrun.instruments.sanitizer.checked_code import CheckedCode
from vkrun.spirv.analysis.accesses import Access
from vkrun.spirv.generated_grammar import Op
from vkrun.spirv.words import Register, Truth, Word

T = TypeVar("T")
# Workgroups take turns among this many records, so that they do not all wait for one word.
_SHARDS, _RECORD_WORDS = 16, 16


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
    """Counts the failures at each site of one check. A `T` describes a site to the decoder."""

    def __init__(self, code: CheckedCode) -> None:
        self._code = code
        self._sites: dict[Hashable, tuple[T, int, list[Register]]] = {}
        code.epilogues.append(self._flush)

    def add(self, key: Hashable, site: T, fails: Truth, *details: Word | int) -> None:
        """Emit code that counts a failure, and saves the details of the invocation's first one.

        Places with equal keys count as one site.
        """
        if fails.known is False:
            return
        if key not in self._sites:
            registers = [Register(self._code) for _ in range(1 + len(details))]
            self._sites[key] = site, self._code.reserve(_SHARDS * _RECORD_WORDS), registers
        count, *saved = self._sites[key][2]
        so_far = count.value
        is_first = fails & so_far.equals(0)
        count.store(so_far + fails.choose(1, 0))
        for register, detail in zip(saved, details, strict=True):
            register.store(is_first.choose(detail, register.value))

    def _flush(self) -> None:
        """Emit code that adds the invocation's counts to the log."""
        code = self._code
        if not self._sites:
            return
        counts = [registers[0].value for _, _, registers in self._sites.values()]
        with code.only_if(functools.reduce(operator.or_, counts).differs(0)):
            for count, (_, start, (_, *saved)) in zip(counts, self._sites.values(), strict=True):
                with code.only_if(count.differs(0)):
                    record = code.workgroup % _SHARDS * _RECORD_WORDS + start
                    with code.only_if(code.log_atomically(Op.AtomicIAdd, record, count).equals(0)):
                        words = code.workgroup, code.lane, *(each.value for each in saved)
                        for offset, word in enumerate(words, 1):
                            code.write_log(record + offset, word)

    def failures(self, dispatch: CheckedDispatch, log: LogWords) -> Iterator[tuple[T, Failure]]:
        """Yield each site that has failed."""
        for site, start, registers in self._sites.values():
            words = log[start : start + _SHARDS * _RECORD_WORDS]
            if words.any():
                records = [each for each in words.reshape(_SHARDS, -1).tolist() if each[0]]
                _, workgroup, lane, *details = min(records, key=lambda each: each[1:3])
                times = sum(each[0] for each in records)
                invocation = dispatch.invocation_id(workgroup, lane)
                yield site, Failure(times, invocation, workgroup, details[: len(registers) - 1])
