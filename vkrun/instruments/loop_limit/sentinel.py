"""Making a kernel say whether the driver has cut its loops short.

Some versions of lavapipe allow an invocation 65,535 iterations for all its loops together. After
that every loop ends after one iteration, which a last loop of three iterations can notice.
"""

from vkrun.instruments.builder import Instrumenter
from vkrun.spirv.analysis.facts import Analysis
from vkrun.spirv.generated_grammar import (
    AddressingModel,
    BuiltIn,
    Capability,
    FunctionControl,
    LoopControl,
    MemoryAccess,
    Op,
    StorageClass,
)
from vkrun.spirv.interface import EntryPoint
from vkrun.spirv.module import Module
from vkrun.spirv.words import Truth, Word

# The words of the one buffer that is added. The count comes from there, so it cannot be unrolled.
_CULPRIT_WORD, _COUNT_WORD = 0, 1
COUNT = 3
_MOST_LANES = 16
_ALIGNED_WORD = MemoryAccess.Aligned, 4


def has_loops(analysis: Analysis, entry: EntryPoint) -> bool:
    reached = analysis.usage(entry.function).instructions()
    return any(instruction.opcode == Op.LoopMerge for instruction in reached)


def with_sentinel(
    analysis: Analysis, entry: EntryPoint, number: int, address: int | None = None
) -> Module:
    """Return a module whose entry point calls the old one, and then stores `number` if it was cut.

    The words that it reports through are one more buffer, unless their device address is given.
    """
    code = (
        Instrumenter(analysis, entry) if address is None else _ByAddress(analysis, entry, address)
    )
    old = analysis.module.define(entry.function)
    main, start, loop, after, following = (code.new_id() for _ in range(5))
    code.add(Op.Function, old.result_type, main, FunctionControl.None_, old.function_type)
    code.add(Op.Label, start)
    count = code.read_log(_COUNT_WORD)
    with code.only_if(_is_real_invocation(code, count)):
        code.emit(Op.FunctionCall, old.result_type, entry.function)
    code.add(Op.Branch, before := code.new_id())
    code.add(Op.Label, before)
    code.add(Op.Branch, loop)
    code.add(Op.Label, loop)
    done = code.emit_uint(Op.Phi, code.constant(0), before, following, loop)
    code.add(Op.IAdd, code.uint, following, done, code.constant(1))
    goes_on = code.emit_bool(Op.ULessThan, following, count.id)
    code.add(Op.LoopMerge, after, loop, LoopControl.None_)
    code.add(Op.BranchConditional, goes_on, loop, after)
    code.add(Op.Label, after)
    with code.only_if(Word(code, done) < COUNT - 1):
        code.write_log(_CULPRIT_WORD, number)
    code.add(Op.Return)
    code.add(Op.FunctionEnd)
    return code.finish_as(main)


def _is_real_invocation(code: Instrumenter, count: Word) -> Truth:
    """Emit a condition that is false only in the lanes that fill up a narrow workgroup.

    Those idle lanes take part in loops, and get zeros from any load whose address may differ
    between lanes. On zeros a right kernel may loop forever, and so use up the iterations of the
    real lanes. The same zeros give them away here.
    """
    if code.entry.local_size[0] % _MOST_LANES == 0:
        return Truth(code, known=True)
    x, *_ = code.built_in(BuiltIn.GlobalInvocationId)
    return code.read_log((x & (count - COUNT)) + _COUNT_WORD) > 0


class _ByAddress(Instrumenter):
    """Reaches its log through a device address, for a kernel that has no binding to spare."""

    def __init__(self, analysis: Analysis, entry: EntryPoint, address: int) -> None:
        self._address = address
        super().__init__(analysis, entry)

    def log_word(self, index: Word | int) -> int:
        high, low = divmod(self._address, 1 << 32)
        halves = (self.word(index) * 4 + low).id, self.constant(high)
        pair = self.emit(Op.CompositeConstruct, self.declare(Op.TypeVector, self.uint, 2), *halves)
        pointer = self.declare(Op.TypePointer, StorageClass.PhysicalStorageBuffer, self.uint)
        return self.emit(Op.Bitcast, pointer, pair)

    def read_log(self, index: Word | int) -> Word:
        return Word(self, self.emit_uint(Op.Load, self.log_word(index), *_ALIGNED_WORD))

    def write_log(self, index: Word | int, value: Word | int) -> None:
        self.add(Op.Store, self.log_word(index), self.word(value).id, *_ALIGNED_WORD)

    def _declare_log(self) -> None:
        self.require(Capability.PhysicalStorageBufferAddresses)
        self.add_extension("SPV_KHR_physical_storage_buffer")
        self.set_models(addressing_model=AddressingModel.PhysicalStorageBuffer64)
