"""Uses of a result that is undefined for its operands, or of a value that nothing set."""

import itertools
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from vkrun.base.errors import counted
from vkrun.instruments.findings import Finding
from vkrun.instruments.sanitizer.check import Check, CheckedDispatch, LogWords
from vkrun.instruments.sanitizer.checked_code import UPDATES_PER_PIN, CheckedCode
from vkrun.instruments.sanitizer.counters import Failure, FailureCounters
from vkrun.instruments.sanitizer.poison import lanes, rules
from vkrun.instruments.sanitizer.poison.numbers import values_in
from vkrun.instruments.sanitizer.poison.shadows import UNSET
from vkrun.instruments.sanitizer.poison.tracking import PoisonTracker
from vkrun.spirv.analysis.accesses import Located
from vkrun.spirv.generated_grammar import Op
from vkrun.spirv.module import op_name
from vkrun.spirv.words import Register, Truth, Word

_BITS = 31  # Operations share the bits of a shadow in turn, if there are more of them.


class _PoisonSource(NamedTuple):
    """One instruction that may be undefined."""

    place: Located
    rule: rules.Rule
    types: list[str]  # Of the operands that a finding shows.
    bit: int


class UndefinedCheck(Check):
    """Reports an undefined result or an `OpUndef` when it is used, and not if it is dropped.

    An undefined operation sets its bit in the shadow of its result. It also saves itself and its
    operands in that bit's registers, until the bit has been used.
    """

    def __init__(self, code: CheckedCode) -> None:
        self._code, self._sources = code, dict[int, _PoisonSource]()
        self._counters, self._unset = FailureCounters[int](code), FailureCounters[Located](code)
        self._used, self._events = Register(code), dict[int, list[Register]]()
        self._updates, self._unpinned = 0, dict[int, list[Register]]()
        bits: dict[Hashable, int] = {}
        self._constants = [Located(x, None, []) for x in code.module.find(Op.SpecConstantOp)]
        for place in itertools.chain(self._constants, *code.places.values()):
            with code.discarding():
                judged = rules.judge(code, place.instruction)
            possible = [True] if place.instruction.opcode == Op.SpecConstantOp else [True, None]
            if judged and any(each.is_undefined.known in possible for each in judged[1]):
                rule, (first, *_), result = *judged, place.instruction.result
                bit = bits.setdefault((place.source or result, rule.operation), len(bits) % _BITS)
                types = [each.wide_type for each in first.operands]
                self._sources[result] = _PoisonSource(place, rule, types, bit)
        poisons = {result: 1 << source.bit for result, source in self._sources.items()}
        self.tracker = PoisonTracker(code, poisons, self._on_use)

    def at_function(self, function: int) -> None:
        """Emit the events of the specialization constants that are undefined."""
        for instruction, *_ in self._constants if function == self._code.entry.function else ():
            source = self._sources.get(instruction.result)
            if source and (judged := rules.judge(self._code, instruction)):
                self._save(
                    source, next(x for x in judged[1] if x.is_undefined.known), self._code.true
                )

    def after(self, place: Located) -> None:
        """Emit the test of an operation. The tracker's hooks must be called before this one."""
        code, instruction, shadows = self._code, place.instruction, self.tracker.shadows
        source = self._sources.get(instruction.result)
        if not (source and (judged := rules.judge(code, instruction))):
            return
        verdicts, shadow = judged[1], shadows.known[instruction.result]
        if instruction.opcode in lanes.READERS:
            shadow = shadows.of_result(instruction, verdicts[0].is_undefined)
        # An operand that is undefined itself is to blame, whatever value it happens to have.
        are_new = [x.is_undefined & y.equals(0) for x, y in zip(verdicts, shadow, strict=False)]
        shadows.known[instruction.result] = [
            are_new[n % len(are_new)].choose(1 << source.bit, word) for n, word in enumerate(shadow)
        ]
        is_open = (self._used.value & 1 << source.bit).equals(0)
        for verdict, is_new in zip(verdicts, are_new, strict=True):
            if is_new.known is not False:
                self._save(source, verdict, is_open & is_new)

    def _save(self, source: _PoisonSource, verdict: rules.Verdict, condition: Truth) -> None:
        bit, result = source.bit, self._code.word(source.place.instruction.result)
        words = [result, *(word for each in verdict.operands for word in each.words())]
        registers = self._events.setdefault(bit, [])
        registers += (Register(self._code) for _ in words[len(registers) :])
        for register, word in zip(registers, words, strict=False):
            register.store(condition.choose(word, register.value))
        self._unpinned[bit] = registers
        self._count_update()

    def _count_update(self) -> None:
        self._updates += 1
        if not self._updates % UPDATES_PER_PIN:
            self._code.pin([self._used, *(x for each in self._unpinned.values() for x in each)])
            self._unpinned.clear()

    def _on_use(self, place: Located, poison: Word, may_be_unset: bool) -> None:
        self._used.store(self._used.value | poison)
        self._count_update()
        if may_be_unset:
            self._unset.add(place.source, place, (poison & UNSET).differs(0))

    def at_end(self) -> None:
        used = self._used.value
        if self.tracker.shadows.crosses_lanes:  # Only the lane that made it has its operands.
            used = self.tracker.shadows.in_any_lane(used)
        for bit, registers in self._events.items():
            event = [each.value for each in registers]
            self._counters.add(bit, bit, (used & 1 << bit).differs(0) & event[0].differs(0), *event)
        if self.tracker.shadows.crosses_lanes:  # That lane may not have come here with the others.
            self._counters.add(None, -1, (used & ~UNSET).differs(0), used)

    def decode(self, dispatch: CheckedDispatch, log: LogWords) -> Iterator[Finding]:
        failures = dict(self._counters.failures(dispatch, log))
        elsewhere = failures.pop(-1, None)
        for failure in failures.values():
            result, *words = failure.details
            source = self._sources[result]
            yield self._finding(dispatch, source, values_in(words, source.types), failure)
        if elsewhere and not failures:
            source = next(x for x in self._sources.values() if elsewhere.details[0] >> x.bit & 1)
            yield self._finding(dispatch, source, None, elsewhere)
        for place, failure in self._unset.failures(dispatch, log):
            instruction = op_name(place.instruction.opcode)
            text = f"uninitialised value: this {instruction} uses one that nothing set, {failure}"
            yield dispatch.finding(
                "uninitialised", place.source, text, index=None, invocation=failure.invocation
            )

    @staticmethod
    def _finding(
        dispatch: CheckedDispatch,
        source: _PoisonSource,
        operands: list[float] | None,
        failure: Failure,
    ) -> Finding:
        instruction = source.place.instruction
        texts = ["?"] * len(source.types) if operands is None else map(rules.shown, operands)
        operation = source.rule.operation.format(*texts)
        which = "" if source.place.source else f" (%{instruction.result})"
        return dispatch.finding(
            "undefined",
            source.place.source,
            f"{operation}{which} is undefined, and its result is used: {source.rule.reason}, in "
            f"invocation {failure.invocation} ({counted(failure.times, 'invocation')} in all)",
            operation=operation,
            operands=operands,
            instruction=instruction.result,
            invocation=failure.invocation,
        )
