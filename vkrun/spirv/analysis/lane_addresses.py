"""How the lanes of a subgroup lie in memory at each access, in a kernel that vkrun has scheduled.

The workgroup must be one subgroup. Its compiler marks the accesses that cannot leave their buffer
with OpInBoundsAccessChain, and only a module with such marks is looked at.
"""

import functools
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from vkrun.base.integers import wrap
from vkrun.spirv.analysis.accesses import MASKED
from vkrun.spirv.analysis.constants import UNSIGNED_OPERATIONS
from vkrun.spirv.analysis.divergence import Divergence
from vkrun.spirv.analysis.facts import Analysis
from vkrun.spirv.analysis.pointers import CHAINS
from vkrun.spirv.generated_grammar import (
    ATOMIC_OPS,
    BuiltIn,
    Decoration,
    GlslStd450,
    Op,
    StorageClass,
)
from vkrun.spirv.interface import EntryPoint
from vkrun.spirv.module import Instruction

_LANE_IDS = BuiltIn.LocalInvocationId, BuiltIn.SubgroupLocalInvocationId
_OF_LANES = Op.UDiv, Op.UMod, Op.BitwiseAnd, Op.BitwiseXor, Op.ShiftRightLogical
_ORDERED = {Op.Load, Op.Store, Op.ControlBarrier, Op.MemoryBarrier, Op.FunctionCall, *ATOMIC_OPS}
_MOST_WINDOWS = 2  # With more, a gather is as fast.
Terms = tuple[tuple[int, int], ...]  # Ids, each with its factor.


class LaneIndex(NamedTuple):
    """An integer as a sum of terms, and a constant for each lane."""

    terms: Terms
    offsets: tuple[int, ...]

    @property
    def constant(self) -> int | None:
        """Its value, if that is one known number in all lanes."""
        return self.offsets[0] if not self.terms and len({*self.offsets}) == 1 else None

    def plus(self, other: "LaneIndex", factor: int = 1) -> "LaneIndex":
        """Return this index, plus a multiple of another."""
        factors = Counter(dict(self.terms))
        factors.update({value: own * factor for value, own in other.terms})
        terms = sorted((value, wrap(own, 32)) for value, own in factors.items() if wrap(own, 32))
        pairs = zip(self.offsets, other.offsets, strict=True)
        return LaneIndex(tuple(terms), tuple(wrap(a + b * factor, 32) for a, b in pairs))


class LaneLoad(NamedTuple):
    """A load whose elements can be found without a gather."""

    variable: int
    position: LaneIndex
    index_id: int
    # 0 if all its terms are uniform and every lane is in bounds. Otherwise its elements lie in so
    # many runs of one for each lane, from that of lane 0 on.
    windows: int
    may_be_outside: bool  # Whether a lane that is out of bounds must get a zero.
    span: range  # The constant offsets of all loads in its block that have the same terms.


class StorePair(NamedTuple):
    """Two stores in a row, in each of which two lanes after another write neighbours."""

    variable: int
    position: LaneIndex  # That of every second element: of the first store's, then the second's.
    values: tuple[int, int]
    last: Instruction
    span: range  # The constant offsets of all their elements.


class LoopCounter(NamedTuple):
    """An index that is the same in all lanes, and grows by a constant in each iteration."""

    phi: int
    copy: int  # The id by which the loop's body knows it.
    step: int


class LaneAddresses:
    """The loads of an entry point that need no gather, and the stores that can share a scatter."""

    def __init__(self, analysis: Analysis, entry: EntryPoint) -> None:
        self._module, self._constants = analysis.module, analysis.constants
        self.lanes = entry.local_size[0]
        self.loads: dict[int, LaneLoad] = {}  # By their results.
        self.stores: dict[Instruction, StorePair] = {}  # By both of their instructions.
        self.counters: dict[int, LoopCounter] = {}  # By their next values.
        # For each term that differs between lanes, the most by which it exceeds lane 0's.
        self.reaches: dict[int, int] = {}
        self.first_block = 0  # The label of the entry point's.
        self.lane_ids: set[int] = set()  # The results that are the lane's own number.
        self.places: dict[int, tuple[int, int]] = {}  # For each index, its position and its block.
        self._glsl_sets = analysis.usage(entry.function).glsl_sets
        self._indices: dict[int, LaneIndex] = {}
        self._zero = LaneIndex((), (0,) * self.lanes)
        if any(self._module.find(Op.InBoundsAccessChain)):
            self._divergence = Divergence(analysis, entry.function)
            self._store_counts = Counter(self._module.find(Op.Store))
            self.first_block = next(iter(self._divergence.flow.blocks))
            for label, block in self._divergence.flow.blocks.items():
                if label not in self._divergence.blocks:
                    self._add_block(label, block)
                    self._pair_stores(block)
            self._find_counters()

    @property
    def accesses(self) -> list[LaneLoad | StorePair]:
        return [*self.loads.values(), *self.stores.values()]

    @functools.cached_property
    def least_lengths(self) -> dict[int, int]:
        """For each variable that they reach, how many elements it must have for them."""
        lengths: dict[int, int] = {}
        for each in self.accesses:
            lengths[each.variable] = max(lengths.get(each.variable, 0), len(each.span))
        return lengths

    def length_of(self, variable: int) -> int | None:
        """Return the length of a buffer's array, unless it is a runtime array."""
        array = self._array_of(variable)
        return self._constants.integer(array.length) if array.opcode == Op.TypeArray else None

    def _array_of(self, variable: int) -> Instruction:
        return self._module.define(self._module.define(self._module.pointee(variable)).operands[0])

    def _add_block(self, label: int, block: list[Instruction]) -> None:
        found: dict[int, LaneLoad] = {}
        offsets: dict[tuple[int, Terms], list[int]] = {}
        for each in block:
            if each.opcode == Op.Load and (load := self._as_lane_load(each)):
                found[each.result] = load
                if not load.windows:
                    offsets.setdefault((load.variable, load.position.terms), []).extend(
                        load.position.offsets
                    )
            if each.result_type and self._is_index(each):
                self.places[each.result] = len(self.places), label
                if index := self._follow(each):
                    self._indices[each.result] = index
        spans = {key: range(min(each), max(each) + 1) for key, each in offsets.items()}
        for result, load in found.items():
            span = load.span if load.windows else spans[load.variable, load.position.terms]
            if len(span) <= (self.length_of(load.variable) or len(span)):
                self.loads[result] = load._replace(span=span)

    def _as_lane_load(self, load: Instruction) -> LaneLoad | None:
        module, chain = self._module, self._module.define(load.pointer)
        if chain.opcode not in CHAINS or len(chain.indexes) != 2 or len(load.operands) > 1:
            return None
        if module.storage_class(chain.base) != StorageClass.StorageBuffer:
            return None
        index_id, is_inside = chain.indexes[1], chain.opcode == Op.InBoundsAccessChain
        chosen = module.define(index_id)
        if is_masked := module.name(chain.result) == MASKED and chosen.opcode == Op.Select:
            _, index_id, _ = chosen.operands  # The lanes that take the other one may hold anything.
        index = self._index_of(index_id)
        if any(value not in self.places for value, _ in index.terms):
            return None
        is_scalar = module.define(load.result_type).opcode != Op.TypeVector
        is_exact = all(value not in self._divergence.values for value, _ in index.terms)
        if is_inside and is_exact and (is_scalar or len({*index.offsets}) == 1):
            return LaneLoad(chain.base, index, index_id, 0, False, range(0))
        reach = self._reach_of(index)
        if not (reach and is_scalar and reach < _MOST_WINDOWS * self.lanes):
            return None
        windows = reach // self.lanes + 1
        span = range(windows * self.lanes)
        return LaneLoad(chain.base, index, index_id, windows, not (is_inside or is_masked), span)

    def _find_counters(self) -> None:
        """Find the uniform phis to which each iteration adds a constant."""
        for phi in self._module.find(Op.Phi):
            for value, _ in phi.incoming if phi.result in self.places else ():
                (terms, (step, *_)), is_uniform = (
                    self._index_of(value),
                    value not in self._divergence.values,
                )
                if is_uniform and len(terms) == 1 and terms[0][1] == 1 and step > 0:
                    copy = self._module.define(terms[0][0])
                    if copy.opcode == Op.CopyObject and copy.operands == (phi.result,):
                        self.counters[value] = LoopCounter(phi.result, copy.result, step)

    def _pair_stores(self, block: list[Instruction]) -> None:
        """Pair up stores between which nothing else touches memory."""
        first = None
        for each in (each for each in block if each.opcode in _ORDERED):
            if first and (pair := self._as_pair(first, each)):
                self.stores[first] = self.stores[each] = pair
                first = None
            else:
                first = each

    def _as_pair(self, *stores: Instruction) -> StorePair | None:
        if any(each.opcode != Op.Store or len(each.operands) > 2 for each in stores):
            return None
        if any(self._store_counts[each] > 1 for each in stores):
            return None  # The rewrite could not tell it from its twin.
        module, (first, second) = self._module, stores
        chains, kind = (
            [module.define(each.pointer) for each in stores],
            module.type_of(first.object),
        )
        if any(x.opcode != Op.InBoundsAccessChain or x.base != chains[0].base for x in chains):
            return None
        (terms, offsets), later = (self._index_of(each.indexes[1]) for each in chains)
        offsets += later.offsets
        is_uniform = all(x in self.places and x not in self._divergence.values for x, _ in terms)
        are_neighbours = all(b == a + 1 for a, b in zip(offsets[::2], offsets[1::2], strict=True))
        if not (is_uniform and terms == later.terms and are_neighbours):
            return None
        if kind.opcode == Op.TypeVector or kind.width not in (16, 32):
            return None
        span, values = range(min(offsets), max(offsets) + 1), (first.object, second.object)
        if len({*offsets}) < len(offsets) or len(span) > (
            self.length_of(chains[0].base) or len(span)
        ):
            return None
        return StorePair(chains[0].base, LaneIndex(terms, offsets[::2]), values, second, span)

    def _is_index(self, instruction: Instruction) -> bool:
        kind = self._module.define(instruction.result_type)
        return kind.opcode == Op.TypeInt and kind.width == 32

    def _index_of(self, value: int) -> LaneIndex:
        if value not in self._indices:
            source = self._module.define(value)
            if source.opcode == Op.Constant:
                number = wrap(self._constants.integer(value), 32)
                return LaneIndex((), (number,) * self.lanes)
            return self._zero._replace(terms=((value, 1),))
        return self._indices[value]

    def _follow(self, instruction: Instruction) -> LaneIndex | None:
        """Return an instruction's result as an index, or None if it is a term of its own."""
        opcode = instruction.opcode
        if self._is_lane_id(instruction):
            self.lane_ids.add(instruction.result)
            return LaneIndex((), tuple(range(self.lanes)))
        if opcode == Op.ExtInst and instruction.set in self._glsl_sets:
            if instruction.instruction in (GlslStd450.SMin, GlslStd450.SMax):
                reaches = [self._reach_of(self._index_of(x)) for x in instruction.arguments]
                self._note_reach(instruction, reaches, max if 0 in reaches else None)
            return None
        if opcode not in (Op.IAdd, Op.ISub, Op.IMul, Op.SDiv, Op.ShiftRightArithmetic, *_OF_LANES):
            return None
        a, b = map(self._index_of, instruction.operands)
        if opcode in (Op.IAdd, Op.ISub):
            return a.plus(b, 1 if opcode == Op.IAdd else -1)
        if opcode == Op.IMul:
            a, b = (b, a) if b.constant is None else (a, b)
            return None if b.constant is None else self._zero.plus(a, b.constant)
        if (number := b.constant) is None or number <= 0:
            return None
        if opcode in _OF_LANES:
            is_known = not a.terms and min(a.offsets) >= 0
            numbers = (UNSIGNED_OPERATIONS[opcode](each, number) for each in a.offsets)
            return LaneIndex((), tuple(numbers)) if is_known else None
        divisor = number if opcode == Op.SDiv else 1 << min(number, 32)
        if opcode == Op.ShiftRightArithmetic and not any(x % divisor for _, x in a.terms):
            terms = tuple((value, factor // divisor) for value, factor in a.terms)
            return LaneIndex(terms, tuple(each // divisor for each in a.offsets))
        self._note_reach(instruction, [self._reach_of(a)], lambda x: -(-x[0] // divisor))
        return None

    def _note_reach(
        self,
        instruction: Instruction,
        of_operands: list[int | None],
        combine: Callable[[list[int]], int] | None,
    ) -> None:
        known = [each for each in of_operands if each is not None]
        if combine and len(known) == len(of_operands) and (reach := combine(known)):
            self.reaches[instruction.result] = reach

    def _reach_of(self, index: LaneIndex) -> int | None:
        """Return the most by which a lane exceeds lane 0, or None if one may be below that."""
        reach = max(index.offsets) - index.offsets[0]
        for value, factor in index.terms:
            if value in self._divergence.values:
                if factor < 0 or value not in self.reaches:
                    return None
                reach += factor * self.reaches[value]
        return reach if min(index.offsets) == index.offsets[0] else None

    def _is_lane_id(self, instruction: Instruction) -> bool:
        if instruction.opcode == Op.CompositeExtract and instruction.indexes == (0,):
            instruction = self._module.define(instruction.composite)
        return (
            instruction.opcode == Op.Load
            and self._module.decoration(instruction.pointer, Decoration.BuiltIn) in _LANE_IDS
        )
