"""Release and acquire: accesses that an atomic puts in order.

Two accesses count as ordered if the earlier one's invocation has since released and written an
atomic, and the later one's workgroup has read an atomic and then acquired. It is not checked that
both used the same atomic.
"""

from vkrun.instruments.sanitizer.check import CheckedDispatch
from vkrun.instruments.sanitizer.checked_code import CheckedCode
from vkrun.instruments.sanitizer.ordering import ACQUIRE, DOMAINS, RELEASE, orders
from vkrun.instruments.sanitizer.shadow.clocks import Clock
from vkrun.spirv.generated_grammar import ATOMIC_OPS, Op, Scope
from vkrun.spirv.module import Instruction
from vkrun.spirv.words import Register, Truth, Word

RELEASE_BITS = 2
# A workgroup's words: whether it has read an atomic, whether it has acquired since, and its count
# of barriers when it last wrote one. Each invocation's count of releases at that time follows.
_OBSERVED, _ACQUIRED, _BARRIERS, _RELEASES = range(4)
_FROM_THE_WORKGROUP, _FROM_THE_DEVICE = 1, 2  # What has been acquired.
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
        self._words = _RELEASES + clock.slots
        self._crosses_workgroups = has_release_and_acquire(code, clock.domain, Scope.Device)
        self._last_wide_release = Register(code)

    def _words_of(self, workgroup: Word) -> Word:
        return self._code.parameter(("releases", self._domain)) + workgroup * self._words

    def before(self, instruction: Instruction) -> None:
        code, clock = self._code, self._clock
        if _is_fence(code, instruction, self._domain, RELEASE):
            clock.release_count.store((clock.release_count.value + 1).at_most((1 << _HALF) - 1))
            if _is_fence(code, instruction, self._domain, RELEASE, Scope.Device):
                self._last_wide_release.store(clock.release_count.value)
            clock.restamp()
        if instruction.opcode in ATOMIC_OPS - {Op.AtomicLoad}:
            own = self._words_of(code.workgroup)
            code.log_atomically(Op.AtomicUMax, own + _BARRIERS, clock.barriers.value)
            releases = own + _RELEASES + clock.slot % clock.slots
            counts = self._last_wide_release.value << _HALF | clock.release_count.value
            code.log_atomically(Op.AtomicUMax, releases, counts)
            code.fence_log()

    def after(self, instruction: Instruction) -> None:
        if _observes(self._code, instruction):
            own = self._words_of(self._code.workgroup)
            self._code.log_atomically(Op.AtomicUMax, own + _OBSERVED, 1)
        if _is_fence(self._code, instruction, self._domain, ACQUIRE):
            own = self._words_of(self._code.workgroup)
            observed = self._code.log_atomically(Op.AtomicLoad, own + _OBSERVED)
            is_wide = _is_fence(self._code, instruction, self._domain, ACQUIRE, Scope.Device)
            reach = _FROM_THE_DEVICE if is_wide else _FROM_THE_WORKGROUP
            self._code.log_atomically(Op.AtomicUMax, own + _ACQUIRED, observed * reach)

    def happened_before(self, stamp: Word) -> Truth:
        """Emit whether a release and an acquire lie between a stamp's access and this place."""
        code, releases = self._code, self._clock.releases
        workgroup, barriers, slot = self._clock.parts_of(stamp)
        theirs, own = self._words_of(workgroup), self._words_of(code.workgroup)
        is_near = workgroup.equals(code.workgroup)
        counts = code.log_atomically(Op.AtomicLoad, theirs + _RELEASES + slot)
        by_itself = is_near.choose(counts & (1 << _HALF) - 1, counts >> _HALF)
        by_another = code.log_atomically(Op.AtomicLoad, theirs + _BARRIERS)
        is_released = by_itself > (stamp >> releases.shift & releases.largest)
        is_in_reach = Truth(code, known=self._crosses_workgroups) | is_near
        acquired = code.log_atomically(Op.AtomicLoad, own + _ACQUIRED)
        is_acquired = acquired > is_near.choose(0, _FROM_THE_WORKGROUP)
        return (is_released | (by_another > barriers)) & is_in_reach & is_acquired

    def lay_out(self, dispatch: CheckedDispatch) -> None:
        start = dispatch.extend(dispatch.workgroups * self._words)
        dispatch.parameters["releases", self._domain] = start
