"""The shadow of each value: a word for each scalar, whose bits say which poison it holds."""

import functools
import operator
from collections.abc import Iterable, Sequence

from vkrun.instruments.sanitizer.checked_code import CheckedCode
from vkrun.instruments.sanitizer.poison import lanes
from vkrun.instruments.sanitizer.poison.numbers import numbers_of
from vkrun.instruments.sanitizer.scalars import ScalarNumbering
from vkrun.spirv.generated_grammar import Capability, GroupOperation, Op, Scope
from vkrun.spirv.generated_grammar import GlslStd450 as Glsl
from vkrun.spirv.module import Instruction
from vkrun.spirv.words import Truth, Word

PoisonWords = list[Word]
UNSET = 1 << 31  # The bit of `OpUndef`. Each of the others stands for some operations.
_NO_COMPONENT = 0xFFFFFFFF
_JOINS = Op.CompositeConstruct, Op.ConstantComposite, Op.SpecConstantComposite
# A defined operand with no bit set, or for an OR with all, settles the result by itself.
_ORS = Op.LogicalOr, Op.BitwiseOr
_ABSORBING = Op.LogicalAnd, Op.BitwiseAnd, Op.IMul, *_ORS
_VOTES = Op.GroupNonUniformAll, Op.GroupNonUniformAny, Op.GroupNonUniformAllEqual
_WITH_TWO_RESULTS = Op.IAddCarry, Op.ISubBorrow, Op.UMulExtended, Op.SMulExtended
_REDUCTIONS = range(Op.GroupNonUniformIAdd, Op.GroupNonUniformLogicalXor + 1)
# Each scalar of their result depends on several of an operand, which may have as many.
_MIXING = (
    *(Op.Transpose, Op.VectorTimesMatrix, Op.MatrixTimesVector, Op.MatrixTimesMatrix),
    *(Op.ImageSampleExplicitLod, Op.ImageGather),
)
_MIXING_FUNCTIONS = Glsl.MatrixInverse, Glsl.Cross, Glsl.Normalize, Glsl.Reflect, Glsl.Refract


def union(code: CheckedCode, words: Iterable[Word]) -> Word:
    distinct = {word.id: word for word in words if word.known != 0}
    return functools.reduce(operator.or_, distinct.values()) if distinct else code.word(0)


class ValueShadows:
    """Computes the shadow of a result from those of its operands."""

    def __init__(self, code: CheckedCode, scalars: ScalarNumbering) -> None:
        self._code, self._scalars = code, scalars
        self.known: dict[int, PoisonWords] = {}  # Any other value is clean, or is a constant.
        self.crosses_lanes = False  # Whether poison may pass to other invocations.

    def of(self, value: int) -> PoisonWords:
        if value in self.known:
            return self.known[value]
        source = self._code.module.define(value)
        if source.opcode in (Op.ConstantComposite, Op.SpecConstantComposite):
            return self.of_result(source)
        word = self._code.word(UNSET if source.opcode == Op.Undef else 0)
        return [word] * self._scalars.count(source.result_type)

    def of_result(
        self, instruction: Instruction, has_no_source: Truth | None = None
    ) -> PoisonWords:
        """Emit the shadow of a result. `has_no_source` is true where a shuffle reads no lane."""
        code, opcode, operands = self._code, instruction.opcode, instruction.operands
        count = self._scalars.count(instruction.result_type)
        if opcode in _JOINS:
            return [word for part in operands for word in self.of(part)]
        if opcode == Op.CompositeExtract:
            return self.of(instruction.composite)[self._part_of(instruction)]
        if opcode == Op.CompositeInsert:
            shadow = [*self.of(instruction.composite)]
            shadow[self._part_of(instruction)] = self.of(instruction.object)
            return shadow
        if opcode == Op.VectorShuffle:
            both = [*self.of(operands[0]), *self.of(operands[1])]
            return [code.word(0) if x == _NO_COMPONENT else both[x] for x in instruction.components]
        if opcode in (Op.VectorExtractDynamic, Op.VectorInsertDynamic):
            return self._indexed(instruction)
        if opcode == Op.Select:
            return self._selected(operands, count)
        if opcode in _ABSORBING and self._has_lanes(instruction.result):
            return self._absorbed(instruction)
        if opcode in _REDUCTIONS or opcode == Op.GroupNonUniformBroadcastFirst:
            return self._moved(instruction, operands[2 if opcode in _REDUCTIONS else 1])
        if opcode == Op.GroupNonUniformBallot:  # Only one bit would be poison, and may be masked.
            return [code.word(0)] * count
        if opcode in _VOTES:
            return [self.in_any_lane(union(code, self.of(operands[1])))]
        if opcode in _WITH_TWO_RESULTS:
            return [union(code, pair) for pair in zip(*map(self.of, operands), strict=True)] * 2
        if has_no_source and opcode in lanes.READERS:
            moved = (has_no_source.choose(0, x) for x in self._moved(instruction, operands[1]))
            return [union(code, [word, *self.of(operands[2])]) for word in moved]
        is_mixing = opcode in _MIXING or (
            opcode == Op.ExtInst and instruction.instruction in _MIXING_FUNCTIONS
        )
        shadows = [self.of(x) for x in instruction.used_ids if self._is_value(x)]
        by_lane = [each for each in shadows if len(each) == count and not is_mixing]
        common = union(code, (x for each in shadows if each not in by_lane for x in each))
        return [union(code, [common, *(each[n] for each in by_lane)]) for n in range(count)]

    def in_any_lane(self, word: Word) -> Word:
        """Emit the poison that any active lane of the subgroup has in a word."""
        code = self._code
        if word.known is not None:
            return word
        self.crosses_lanes = True
        code.require(Capability.GroupNonUniformArithmetic)
        operands = code.constant(Scope.Subgroup), GroupOperation.Reduce, word.id
        return Word(code, code.emit_uint(Op.GroupNonUniformBitwiseOr, *operands))

    def _is_value(self, operand: int) -> bool:
        source = self._code.module.definitions.get(operand)
        return bool(source and source.result_type and source.opcode != Op.Function)

    def _has_lanes(self, value: int) -> bool:
        return self._code.module.type_of(value).opcode != Op.TypeCooperativeMatrixKHR

    def _part_of(self, instruction: Instruction) -> slice:
        whole = self._code.module.define(instruction.composite).result_type
        return self._scalars.part(whole, instruction.indexes)

    def _indexed(self, instruction: Instruction) -> PoisonWords:
        code, (vector, *inserted, index) = self._code, instruction.operands
        position, [own], shadow = Word(code, code.as_uint(index)), self.of(index), self.of(vector)
        if inserted:
            [new] = self.of(*inserted)
            lanes_ = (position.equals(n).choose(new, old) for n, old in enumerate(shadow))
            return [union(code, [own, each]) for each in lanes_]
        return [
            union(code, [own, *(position.equals(n).choose(x, 0) for n, x in enumerate(shadow))])
        ]

    def _truths(self, value: int, needs_all_bits: bool = False) -> list[Truth]:
        """Emit whether each lane of a value is true. For an integer, that means any bit or all."""
        code, kind = self._code, self._code.module.type_of(value)
        if kind.opcode == Op.TypeBool:
            return [Truth(code, value)]
        if (
            kind.opcode == Op.TypeInt
            or code.module.define(kind.component_type).opcode == Op.TypeInt
        ):
            numbers = numbers_of(code, value, "i")
            return [x.equals(-1) if needs_all_bits else ~x.equals(0) for x in numbers]
        return [
            Truth(code, code.emit_bool(Op.CompositeExtract, value, lane))
            for lane in range(kind.component_count)
        ]

    def _selected(self, operands: Sequence[int], count: int) -> PoisonWords:
        condition, first, second = operands
        truths, own = self._truths(condition), self.of(condition)
        pairs = zip(range(count), self.of(first), self.of(second), strict=True)
        return [
            union(self._code, [own[n % len(own)], truths[n % len(own)].choose(a, b)])
            for n, a, b in pairs
        ]

    def _absorbed(self, instruction: Instruction) -> PoisonWords:
        code, (a, b) = self._code, instruction.operands

        def passed(value: int, other: int) -> PoisonWords:
            source, shadow = code.module.define(value), self.of(value)
            # In `x - x / n * n`, the 0 is what makes the quotient undefined.
            is_cause = source.opcode in (Op.UDiv, Op.SDiv) and source.operand_2 == other
            if is_cause or all(word.known == 0 for word in shadow):
                return shadow
            is_or = instruction.opcode in _ORS
            matter = (~x if is_or else x for x in self._truths(other, needs_all_bits=is_or))
            triples = zip(shadow, matter, self.of(other), strict=True)
            return [(matters | theirs.differs(0)).choose(x, 0) for x, matters, theirs in triples]

        return [union(code, pair) for pair in zip(passed(a, b), passed(b, a), strict=True)]

    def _moved(self, instruction: Instruction, value: int) -> PoisonWords:
        """Emit a subgroup operation on a shadow, as the instruction does it on the value."""
        code, is_reduction = self._code, instruction.opcode in _REDUCTIONS
        opcode = Op.GroupNonUniformBitwiseOr if is_reduction else instruction.opcode
        position, operands = 2 if is_reduction else 1, instruction.operands

        def move(word: Word) -> Word:
            if word.known is not None:
                return word
            self.crosses_lanes = True
            changed: Sequence[int] = *operands[:position], word.id, *operands[position + 1 :]
            return Word(code, code.emit_uint(opcode, *changed))

        return [*map(move, self.of(value))]
