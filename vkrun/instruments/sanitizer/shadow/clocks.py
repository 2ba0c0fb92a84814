"""Stamps: who made an access and when, in one word, so that an atomic can keep it.

From the highest bits down, a stamp has the workgroup, the number of its barriers so far, the
subgroup, the number of that one's barriers, the lane, the number of releases, and the site. Two
accesses are ordered if the first field in which they differ is a count. If it says who, they race.
"""

from collections.abc import Sequence
from typing import NamedTuple

from vkrun.base.integers import round_up
from vkrun.instruments.sanitizer.check import CheckedDispatch
from vkrun.instruments.sanitizer.checked_code import CheckedCode
from vkrun.instruments.sanitizer.ordering import (
    DOMAINS,
    RELEASE,
    is_subgroup_barrier,
    is_workgroup_barrier,
    orders,
)
from vkrun.spirv.generated_grammar import BuiltIn, Capability, GroupOperation, Op, Scope
from vkrun.spirv.module import Instruction
from vkrun.spirv.words import ALL_ONES, Register, Truth, Word

_SUBGROUP_COUNT_BITS = {DOMAINS["workgroup"]: 7}  # Other stamps need room for the workgroup.


class BitField(NamedTuple):
    """Some bits of a stamp."""

    shift: int
    width: int

    @property
    def largest(self) -> int:
        return (1 << self.width) - 1

    @property
    def mask(self) -> int:
        return self.largest << self.shift

    def then(self, width: int) -> "BitField":
        """Return the field that lies just above this one."""
        return BitField(self.shift + self.width, width)


class Clock:
    """Makes and compares the stamps for one kind of memory. A count saturates in its field."""

    def __init__(
        self, code: CheckedCode, domain: int, sites: int, release_bits: int, subgroup_size: int
    ) -> None:
        self._code, self.domain, self._subgroup_size = code, domain, subgroup_size
        self.spans_workgroups = domain != DOMAINS["workgroup"]
        every = list(code.usage.instructions())
        self._fences = [
            x for x in every if x.opcode == Op.MemoryBarrier and self._orders(x, Scope.Subgroup)
        ]
        self._has_subgroups = code.module.version >= (1, 3) and any(
            is_subgroup_barrier(code, each) for each in every
        )
        lane_bits = (round_up(code.invocations, subgroup_size) - 1).bit_length()
        low_bits = (subgroup_size - 1).bit_length() if self._has_subgroups else lane_bits
        self.site = BitField(0, sites.bit_length())
        self.releases = self.site.then(release_bits)
        self._lane = self.releases.then(low_bits)
        self._subgroup_count = self._lane.then(
            _SUBGROUP_COUNT_BITS.get(domain, 3) * self._has_subgroups
        )
        self._subgroup = self._subgroup_count.then(lane_bits - low_bits)
        self._count_shift = self._subgroup.then(0).shift
        self.barriers, self._subgroup_barriers = Register(code), Register(code)
        self._stamp, self._trusted, self._passed = Register(code), Register(code), Register(code)
        self.release_count, self.has_stamped = Register(code), Register(code)
        self._is_fenced = Register(code)
        self._fence_words = code.reserve_in_slab(2) if self._needs_fences(every) else None
        with code.in_prologue():
            self.restamp()

    def _orders(self, instruction: Instruction, scope: int) -> bool:
        return orders(self._code, instruction, self.domain, RELEASE, scope)

    def _needs_fences(self, every: Sequence[Instruction]) -> bool:
        """Return whether fences must be followed at run time, to know what a barrier orders.

        GLSL's barrier() orders buffers only if some invocation has passed a fence before it.
        """
        barriers = (each for each in every if is_workgroup_barrier(self._code, each))
        is_weak = any(not self._orders(each, Scope.Workgroup) for each in barriers)
        return is_weak and any(self._orders(each, Scope.Workgroup) for each in self._fences)

    def stamp(self, site: Word) -> Word:
        """Return the stamp for an access that the invocation makes now, at a site."""
        if self.releases.width:
            self.has_stamped.store(1)
        return self._stamp.value | site

    @property
    def identity(self) -> Word:
        """The mask of the bits that tell invocations apart."""
        own = self._lane.mask | self._subgroup.mask
        return self._code.computed_once(("who", self.domain), lambda: self._workgroup_bits | own)

    def are_unordered(self, own: Word, other: Word) -> tuple[Truth, Truth]:
        """Emit whether two accesses may be unordered, and whether they surely are.

        The two differ once a count has saturated, since that can hide a barrier.
        """
        changed = (own ^ other) & ~(self.site.mask | self.releases.mask)
        counts = changed & ~self.identity
        may_be = other.differs(0) & (changed & self.identity > counts)
        return may_be, may_be & (changed & self._trusted.value > counts)

    def before(self, instruction: Instruction) -> None:
        code = self._code
        if instruction.opcode == Op.MemoryBarrier and instruction in self._fences:
            self._is_fenced.store(1)
            if self._fence_words is not None and self._orders(instruction, Scope.Workgroup):
                code.log_atomically(Op.AtomicUMax, self._fence_word(), self._passed.value + 1)

    def after(self, instruction: Instruction) -> None:
        code = self._code
        if is_workgroup_barrier(code, instruction):
            ticks = Truth(code, known=self._orders(instruction, Scope.Workgroup))
            if self._fence_words is not None:
                passed = self._passed.value + 1
                if not ticks.known:
                    ticks = code.log_atomically(Op.AtomicLoad, self._fence_word()).equals(passed)
                self._passed.store(passed)
            self.barriers.store(self.barriers.value + ticks.choose(1, 0))
            self._subgroup_barriers.store(ticks.choose(0, self._subgroup_barriers.value))
            self.restamp()
        elif self._has_subgroups and is_subgroup_barrier(code, instruction):
            ticks = Truth(code, known=self._orders(instruction, Scope.Subgroup))
            count = self._subgroup_barriers.value
            count += (ticks | self._is_fenced.value.differs(0)).choose(1, 0)
            # Some lanes may have sat out an earlier one.
            code.require(Capability.GroupNonUniformArithmetic)
            scope = code.constant(Scope.Subgroup)
            latest = code.emit_uint(Op.GroupNonUniformUMax, scope, GroupOperation.Reduce, count.id)
            self._subgroup_barriers.store(Word(code, latest))
            self._is_fenced.store(0)
            self.restamp()

    def _fence_word(self) -> Word:
        """Return the word of the slab in which the workgroup notes a fence.

        Two take turns, since a quick invocation may fence again before a slow one has looked.
        """
        return self._code.slab + (self._passed.value & 1) + (self._fence_words or 0)

    def restamp(self) -> None:
        """Emit code that brings the invocation's stamp up to date with its counts."""
        code, inner = self._code, self._subgroup_count
        count, inner_count = self.barriers.value, self._subgroup_barriers.value
        stamp = code.computed_once(("own stamp", self.domain), self._own_bits)
        stamp |= count.at_most(self._largest_count) << self._count_shift
        stamp |= inner_count.at_most(inner.largest) << inner.shift
        stamp |= self.release_count.value.at_most(self.releases.largest) << self.releases.shift
        self._stamp.store(stamp)
        trusted = (inner_count > inner.largest).choose(
            self.identity & ~self._lane.mask, self.identity
        )
        self._trusted.store((count > self._largest_count).choose(self._workgroup_bits, trusted))

    @property
    def slot(self) -> Word:
        """The invocation's number in the workgroup, counted by subgroups if it uses them."""
        code = self._code
        if not self._has_subgroups:
            return code.lane
        code.require(Capability.GroupNonUniform)
        [subgroup], [lane] = map(
            code.built_in, (BuiltIn.SubgroupId, BuiltIn.SubgroupLocalInvocationId)
        )
        return subgroup * self._subgroup_size + lane

    @property
    def slots(self) -> int:
        return 1 << self._lane.width + self._subgroup.width

    def _own_bits(self) -> Word:
        slot, lane = self.slot % self.slots, self._lane
        bits = (slot & lane.largest) << lane.shift | slot >> lane.width << self._subgroup.shift
        return bits | self._code.workgroup << self._shift if self.spans_workgroups else bits

    @property
    def _shift(self) -> Word:
        """The lowest bit of the workgroup's field. The count of barriers gets the bits below."""
        code = self._code
        return code.parameter(("shift", self.domain)) if self.spans_workgroups else code.word(31)

    @property
    def _workgroup_bits(self) -> Word:
        return self._code.word(ALL_ONES) << self._shift

    @property
    def _largest_count(self) -> Word:
        return ~self._workgroup_bits >> self._count_shift

    def parts_of(self, stamp: Word) -> tuple[Word, Word, Word]:
        """Emit the workgroup, the count of barriers and the slot of a stamp."""
        workgroup = stamp >> self._shift if self.spans_workgroups else self._code.workgroup
        slot = (stamp & self._lane.mask) >> self._lane.shift
        slot |= (stamp & self._subgroup.mask) >> self._subgroup.shift << self._lane.width
        return workgroup, stamp >> self._count_shift & self._largest_count, slot

    def lay_out(self, dispatch: CheckedDispatch) -> None:
        shift = 32 - max(dispatch.workgroups - 1, 1).bit_length()
        dispatch.parameters["shift", self.domain] = max(shift, self._count_shift)
        if self.spans_workgroups and shift < self._count_shift:
            told_apart = 1 << 32 - self._count_shift
            dispatch.unchecked.append(
                f"has so many workgroups that those {told_apart:,} apart look alike"
            )

    def author_of(
        self, dispatch: CheckedDispatch, stamp: int, own_workgroup: int
    ) -> tuple[int, tuple[int, ...]]:
        """Return the workgroup's number and the global id of the invocation that made a stamp."""
        shift = dispatch.parameters["shift", self.domain]
        slot = (stamp & self._lane.mask) >> self._lane.shift
        slot |= (stamp & self._subgroup.mask) >> self._subgroup.shift << self._lane.width
        workgroup = stamp >> shift if self.spans_workgroups else own_workgroup
        return workgroup, dispatch.invocation_id(workgroup, slot)
