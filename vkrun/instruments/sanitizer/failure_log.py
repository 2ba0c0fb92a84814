"""Keeping an invocation's failures in registers, and adding them to the log when it ends.

The code for this is the same few instructions at each site, and one loop at the end. A store or a
set of registers for each site would make a driver's time grow with the square of a kernel's length.
"""

import functools
import operator
from collections.abc import Callable, Sequence

from vkrun.instruments.builder import Instrumenter
from vkrun.spirv.generated_grammar import Op
from vkrun.spirv.words import Register, Truth, Word

# Workgroups take turns among this many records, so that they do not all wait for one word.
SHARDS = 16
RECORD_WORDS = 16  # A count, a workgroup, a lane, and the details.


class FailureSlot:
    """Registers that count the failures at whichever of their sites fails first."""

    def __init__(self, code: Instrumenter) -> None:
        self._code = code
        self.records = Register(code)  # The position of that site's records, or 0.
        self.count = Register(code)
        self.details: list[Register] = []

    @property
    def registers(self) -> list[Register]:
        return [self.records, self.count, *self.details]

    def add(self, records: Word, fails: Truth, details: Sequence[Word | int]) -> None:
        """Emit code that counts a failure at a site, and keeps the details of the first."""
        self.details += (Register(self._code) for _ in details[len(self.details) :])
        is_first = fails & (held := self.records.value).equals(0)
        self.records.store(held := is_first.choose(records, held))
        self.count.store(self.count.value + (fails & held.equals(records)).choose(1, 0))
        for register, detail in zip(self.details, details, strict=False):
            register.store(is_first.choose(detail, register.value))


def flush(
    code: Instrumenter, slots: Sequence[FailureSlot], who: Callable[[], tuple[Word, Word]]
) -> None:
    """Emit a loop that logs each slot that is in use, the last first. `who` emits two numbers.

    They are those of the workgroup and of the lane.
    """

    def has_failures() -> Truth:
        return functools.reduce(operator.or_, (each.records.value for each in slots)).differs(0)

    with code.repeated_while(has_failures):
        width = 2 + max(len(each.details) for each in slots)
        words, is_open = [code.word(0)] * width, Truth(code, known=True)
        for slot in reversed(slots):
            held = [each.value for each in slot.registers]
            is_chosen = is_open & held[0].differs(0)
            words[: len(held)] = map(is_chosen.choose, held, words)
            slot.records.store(is_chosen.choose(0, held[0]))
            is_open &= ~is_chosen
        (records, count, *details), (workgroup, lane) = words, who()
        record = records + workgroup % SHARDS * RECORD_WORDS
        with code.only_if(code.log_atomically(Op.AtomicIAdd, record, count).equals(0)):
            for offset, word in enumerate((workgroup, lane, *details), 1):
                code.write_log(record + offset, word)
