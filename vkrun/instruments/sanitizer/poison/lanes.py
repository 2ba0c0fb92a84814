"""The subgroup operations that read another lane, and when there is no such lane."""

from vkrun.instruments.sanitizer.checked_code import CheckedCode
from vkrun.spirv.generated_grammar import BuiltIn, Capability, GroupOperation, Op
from vkrun.spirv.module import Instruction
from vkrun.spirv.words import Truth, Word

# Each takes a scope, a value, and a number that chooses the lane.
READERS = {
    Op.GroupNonUniformShuffle: "a shuffle",
    Op.GroupNonUniformShuffleXor: "a shuffle",
    Op.GroupNonUniformShuffleUp: "a shuffle",
    Op.GroupNonUniformShuffleDown: "a shuffle",
    Op.GroupNonUniformRotateKHR: "a rotation",
    Op.GroupNonUniformBroadcast: "a broadcast",
    Op.GroupNonUniformQuadBroadcast: "a broadcast",
    Op.GroupNonUniformQuadSwap: "a swap",
}
BALLOT_READERS = (
    Op.GroupNonUniformBallotBitExtract,
    Op.GroupNonUniformBallotFindLSB,
    Op.GroupNonUniformBallotFindMSB,
)
_UNIFORM = Op.GroupNonUniformBroadcast, Op.GroupNonUniformRotateKHR
_MOST_LANES = 128


def judge(code: CheckedCode, instruction: Instruction) -> tuple[str, str, Truth, list[Word]]:
    """Emit the test of one of these operations.

    It returns the texts of a `Rule`, whether the result is undefined, and the numbers to show.
    """
    opcode, (scope, value, *others) = instruction.opcode, instruction.operands
    lane, size = (
        _built_in(code, x) for x in (BuiltIn.SubgroupLocalInvocationId, BuiltIn.SubgroupSize)
    )
    number = Word(code, code.as_uint(others[0])) if others else code.word(0)
    if opcode == Op.GroupNonUniformBallotBitExtract:
        return "bit {} of a ballot of {} lanes", "there is none", ~(number < size), [number, size]
    code.require(Capability.GroupNonUniformBallot)
    if opcode in BALLOT_READERS:
        count = code.emit_uint(
            Op.GroupNonUniformBallotBitCount, scope, GroupOperation.Reduce, value
        )
        return "finding a bit in a ballot", "none is set", Word(code, count).equals(0), []
    cluster = Word(code, code.as_uint(others[1])) if others[1:] else size
    source, exists = _source_lane(opcode, lane, number, cluster)
    active = code.emit(
        Op.GroupNonUniformBallot, code.declare(Op.TypeVector, code.uint, 4), scope, code.true.value
    )
    bits = code.word(0)
    for position, word in enumerate(code.parts(active, _MOST_LANES // 32)):
        bits = (source >> 5).equals(position).choose(word, bits)
    is_undefined = ~exists | (bits >> (source & 31) & 1).equals(0)
    reason = "that lane is inactive, or does not exist"
    if opcode in _UNIFORM:
        is_undefined |= number.differs(code.in_first_lane(number))
        reason += ", or the lanes do not all ask for the same"
    return READERS[opcode] + " from lane {} to lane {}", reason, is_undefined, [source, lane]


def _built_in(code: CheckedCode, kind: int) -> Word:
    return code.computed_once(("built-in", kind), lambda: code.built_in(kind)[0])


def _source_lane(opcode: int, lane: Word, number: Word, cluster: Word) -> tuple[Word, Truth]:
    """Emit the lane that an operation reads, and False if the number cannot choose any."""
    is_small = number < _MOST_LANES
    match opcode:
        case Op.GroupNonUniformShuffleXor:
            return lane ^ number, is_small
        case Op.GroupNonUniformShuffleUp:
            return lane - number, is_small
        case Op.GroupNonUniformShuffleDown:
            return lane + number, is_small
        case Op.GroupNonUniformRotateKHR:
            return ((lane + number) & (cluster - 1)) | (lane & ~(cluster - 1)), cluster.differs(0)
        case Op.GroupNonUniformQuadBroadcast:
            return (lane & ~3) + number, number < 4
        case Op.GroupNonUniformQuadSwap:
            return lane ^ (number + 1), is_small
    return number, is_small
