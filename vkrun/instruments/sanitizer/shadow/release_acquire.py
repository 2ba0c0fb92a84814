"""Release and acquire: accesses that an atomic puts in order.

Two accesses count as ordered if the earlier one's invocation has since released and written an
atomic, and the later one's workgroup has read that atomic and then acquired. An atomic also passes
on whatever its writer had acquired. A set of atomics has a bit for each class of address.
"""

import functools

from vkrun.instruments.sanitizer.check import CheckedDispatch
from vkrun.instruments.sanitizer.checked_code import CheckedCode
from vkrun.instruments.sanitizer.ordering import ACQUIRE, DOMAINS, RELEASE, orders
from vkrun.instruments.sanitizer.shadow.clocks import Clock
from vkrun.spirv.generated_grammar import ATOMIC_OPS, Op, Scope
from vkrun.spirv.module import Instruction
from vkrun.spirv.words import Register, Truth, Word

RELEASE_BITS = 2
_CLASSES = 31  # It is a prime, so that atomics at a regular distance differ.
# A workgroup's words: the atomics that it has read, those that it has acquired from within itself
# and from the whole device, those that it has written, and its count of barriers at the last write.
# Each invocation's words follow: its count of releases then, and the atomics written after one.
_OBSERVED, _ACQUIRED_NEAR, _ACQUIRED_FAR, _WRITTEN, _BARRIERS, _INVOCATIONS = range(6)
_HALF = 16  # The upper half of a count of releases has the last one that reached the whole device.


def has_release_and_acquire(code: CheckedCode, domain: int, scope: int = Scope.Workgroup) -> bool:
    """Return whether the kernel has all that it takes to order accesses through an atomic."""
    every = list(code.usage.instructions())
    return any(_observes(code, each) for each in every) and all(
        any(_is_fence(code, each, domain, way, scope) for each in every)
        for way in (RELEASE, ACQUIRE)
    )


def _observes(code: CheckedCode, instruction: Instruction) -> bool:
    return instruction.opcode in ATOMIC_OPS and instruction.result in code.usage.users


def _is_fence(
    code: CheckedCode, instruction: Instruction, domain: int, way: int, scope: int = Scope.Workgroup
) -> bool:
    if instruction.opcode == Op.ControlBarrier:  # Within the workgroup, the clock sees to it.
        return domain != DOMAINS["workgroup"] and orders(
            code, instruction, domain, way, Scope.Device
        )
    may_order = instruction.opcode == Op.MemoryBarrier or instruction.opcode in ATOMIC_OPS
    return may_order and orders(code, instruction, domain, way, scope)


class ReleaseAcquire:
    """Tracks the releases and acquires of one kind of memory."""

    def __init__(self, code: CheckedCode, clock: Clock) -> None:
        self._code, self._clock, self._domain = code, clock, clock.domain
        self._words = _INVOCATIONS + 2 * clock.slots
        self._crosses_workgroups = has_release_and_acquire(code, clock.domain, Scope.Device)
        self._last_wide_release = Register(code)
        self._passed_on = code.reserve(_CLASSES)  # For each class, what its writers had acquired.

    def _words_of(self, workgroup: Word) -> Word:
        return self._code.parameter(("releases", self._domain)) + workgroup * self._words

    def before(self, instruction: Instruction, atomic_word: Word) -> None:
        """Emit code in front of an instruction. If it is an atomic, the number says which."""
        code, clock, atomic = self._code, self._clock, self._code.log_atomically
        if _is_fence(code, instruction, self._domain, RELEASE):
            clock.release_count.store((clock.release_count.value + 1).at_most((1 << _HALF) - 1))
            if _is_fence(code, instruction, self._domain, RELEASE, Scope.Device):
                self._last_wide_release.store(clock.release_count.value)
            clock.restamp()
        if instruction.opcode in ATOMIC_OPS - {Op.AtomicLoad}:
            own, class_ = self._words_of(code.workgroup), atomic_word % _CLASSES
            bit, releases = code.word(1) << class_, clock.release_count.value
            atomic(Op.AtomicUMax, own + _BARRIERS, clock.barriers.value)
            atomic(Op.AtomicOr, own + _WRITTEN, bit)
            atomic(
                Op.AtomicOr, class_ + self._passed_on, atomic(Op.AtomicLoad, own + _ACQUIRED_NEAR)
            )
            words = own + _INVOCATIONS + clock.slot % clock.slots * 2
            atomic(Op.AtomicUMax, words, self._last_wide_release.value << _HALF | releases)
            atomic(Op.AtomicOr, words + 1, releases.differs(0).choose(bit, 0))
            code.fence_log()

    def after(self, instruction: Instruction, atomic_word: Word) -> None:
        """Emit code behind an instruction, as `before` does in front of it."""
        code, atomic = self._code, self._code.log_atomically
        if _observes(code, instruction):
            code.fence_log()
            class_ = atomic_word % _CLASSES
            observed = code.word(1) << class_ | atomic(Op.AtomicLoad, class_ + self._passed_on)
            atomic(Op.AtomicOr, self._words_of(code.workgroup) + _OBSERVED, observed)
        if _is_fence(code, instruction, self._domain, ACQUIRE):
            own = self._words_of(code.workgroup)
            observed = atomic(Op.AtomicLoad, own + _OBSERVED)
            atomic(Op.AtomicOr, own + _ACQUIRED_NEAR, observed)
            if _is_fence(code, instruction, self._domain, ACQUIRE, Scope.Device):
                atomic(Op.AtomicOr, own + _ACQUIRED_FAR, observed)

    def happened_before(self, stamp: Word, are_coherent: Truth) -> Truth:
        """Emit whether a release and an acquire lie between a stamp's access and this place."""
        code, releases = self._code, self._clock.releases
        load = functools.partial(code.log_atomically, Op.AtomicLoad)
        workgroup, barriers, slot = self._clock.parts_of(stamp)
        theirs, own = self._words_of(workgroup), self._words_of(code.workgroup)
        is_near, words = workgroup.equals(code.workgroup), theirs + _INVOCATIONS + slot * 2
        counts = load(words)
        latest = is_near.choose(counts & (1 << _HALF) - 1, counts >> _HALF)
        by_itself = latest > (stamp >> releases.shift & releases.largest)
        by_another = load(theirs + _BARRIERS) > barriers
        released = by_itself.choose(load(words + 1), 0) | by_another.choose(
            load(theirs + _WRITTEN), 0
        )
        acquired = load(own + is_near.choose(_ACQUIRED_NEAR, _ACQUIRED_FAR))
        is_in_reach = is_near | (Truth(code, known=self._crosses_workgroups) & are_coherent)
        return is_in_reach & (released & acquired).differs(0)

    def lay_out(self, dispatch: CheckedDispatch) -> None:
        start = dispatch.extend(dispatch.workgroups * self._words)
        dispatch.parameters["releases", self._domain] = start
