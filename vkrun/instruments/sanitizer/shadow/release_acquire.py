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
from vkrun.spirv.words import ALL_ONES, Register, Truth, Word

RELEASE_BITS = 4
_CLASSES = 31  # It is a prime, so that atomics at a regular distance differ.
# The words of each workgroup. All but one are sets of atomics.
_OBSERVED = 0  # Those that it has read.
_ACQUIRED_NEAR, _ACQUIRED_FAR = 1, 2  # Those that it has then acquired; and with a device's scope.
_PROMOTED = 3  # Those that it has acquired, and then released to the whole device.
_WRITTEN = 4
_BARRIERS = 5  # Its count of barriers when it last wrote one.
# Each invocation's words follow: its count of releases when it last wrote an atomic, and the sets
# that it has written after its first release, its second, and any later one.
_INVOCATIONS, _LEVELS = 6, 3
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
        self._words = _INVOCATIONS + (1 + _LEVELS) * clock.slots
        self._crosses_workgroups = has_release_and_acquire(code, clock.domain, Scope.Device)
        self._last_wide_release = Register(code)
        self._passed_on = code.reserve(_CLASSES)  # For each class, what its writers had acquired.

    def _words_of(self, workgroup: Word) -> Word:
        return self._code.parameter(("releases", self._domain)) + workgroup * self._words

    def before(self, instruction: Instruction, atomic_word: Word) -> None:
        """Emit code in front of an instruction. If it is an atomic, the number says which."""
        code, clock, atomic = self._code, self._clock, self._code.log_atomically
        if _is_fence(code, instruction, self._domain, RELEASE):
            # A release with no access before it is not counted, so a spin does not fill the field.
            count = clock.release_count.value + clock.has_stamped.value
            clock.release_count.store(count.at_most((1 << _HALF) - 1))
            clock.has_stamped.store(0)
            if _is_fence(code, instruction, self._domain, RELEASE, Scope.Device):
                self._last_wide_release.store(clock.release_count.value)
                own = self._words_of(code.workgroup)
                acquires_too = _is_fence(code, instruction, self._domain, ACQUIRE)
                acquired = atomic(
                    Op.AtomicLoad, own + (_OBSERVED if acquires_too else _ACQUIRED_NEAR)
                )
                atomic(Op.AtomicOr, own + _PROMOTED, acquired)
            clock.restamp()
        if instruction.opcode in ATOMIC_OPS - {Op.AtomicLoad}:
            own, class_ = self._words_of(code.workgroup), atomic_word % _CLASSES
            bit, releases = code.word(1) << class_, clock.release_count.value
            atomic(Op.AtomicUMax, own + _BARRIERS, clock.barriers.value)
            atomic(Op.AtomicOr, own + _WRITTEN, bit)
            atomic(
                Op.AtomicOr, class_ + self._passed_on, atomic(Op.AtomicLoad, own + _ACQUIRED_NEAR)
            )
            words = own + _INVOCATIONS + clock.slot % clock.slots * (1 + _LEVELS)
            atomic(Op.AtomicUMax, words, self._last_wide_release.value << _HALF | releases)
            level = releases.at_most(_LEVELS)
            atomic(Op.AtomicOr, words + level, releases.differs(0).choose(bit, 0))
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

    def happened_before(self, stamp: Word, are_coherent: Truth) -> tuple[Truth, Truth]:
        """Emit whether a release and an acquire may follow a stamp's access, and surely do.

        The two differ once the stamp's count of releases has saturated.
        """
        code, releases = self._code, self._clock.releases
        load = functools.partial(code.log_atomically, Op.AtomicLoad)
        workgroup, barriers, slot = self._clock.parts_of(stamp)
        theirs, own = self._words_of(workgroup), self._words_of(code.workgroup)
        is_near = workgroup.equals(code.workgroup)
        words = theirs + _INVOCATIONS + slot * (1 + _LEVELS)
        count, counts = stamp >> releases.shift & releases.largest, load(words)
        written = load(words + _LEVELS)
        for level in range(1, _LEVELS):
            written |= (count < level).choose(load(words + level), 0)
        reaches_here = is_near | (counts >> _HALF > count)
        written &= reaches_here.choose(ALL_ONES, load(theirs + _PROMOTED))
        by_itself = ((counts & (1 << _HALF) - 1) > count).choose(written, 0)
        by_another = (load(theirs + _BARRIERS) > barriers).choose(load(theirs + _WRITTEN), 0)
        is_in_reach = is_near | (Truth(code, known=self._crosses_workgroups) & are_coherent)
        acquired = is_in_reach.choose(load(own + is_near.choose(_ACQUIRED_NEAR, _ACQUIRED_FAR)), 0)
        counted = (count < releases.largest).choose(by_itself, 0)
        maybe, surely = ((each | by_another) & acquired for each in (by_itself, counted))
        return maybe.differs(0), surely.differs(0)

    def lay_out(self, dispatch: CheckedDispatch) -> None:
        start = dispatch.extend(dispatch.workgroups * self._words)
        dispatch.parameters["releases", self._domain] = start
