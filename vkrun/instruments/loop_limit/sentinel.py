"""The rewrite that lets a kernel notice that its loops were cut: one last, short loop.

A kernel whose subgroups may be abandoned also gets one last barrier, and counts who has come to it.
"""

import contextlib
import math
from collections.abc import Callable, Iterator

from vkrun.instruments.builder import Instrumenter
from vkrun.instruments.loop_limit import (
    ABANDONED,
    COUNT,
    COUNT_WORD,
    FIRST_SLOT,
    KERNEL_WORD,
    SLOTS,
)
from vkrun.spirv.analysis.divergence import Divergence
from vkrun.spirv.generated_grammar import (
    AddressingModel,
    BuiltIn,
    Capability,
    LoopControl,
    MemoryAccess,
    MemorySemantics,
    Op,
    Scope,
    StorageClass,
)
from vkrun.spirv.kernel import KernelModule
from vkrun.spirv.module import Module
from vkrun.spirv.words import Register, Truth, Word

_MAX_LANES = 16
_ALIGNED_WORD = MemoryAccess.Aligned, 4


def with_sentinel(kernel: KernelModule, number: int, address: int | None = None) -> Module:
    """Return a module that runs the kernel, and then logs `number` if its loops were cut.

    The log is one more buffer, unless its device address is given.
    """
    code = Instrumenter(kernel) if address is None else _AddressInstrumenter(kernel, address)
    with code.new_entry_function():
        count = code.read_log(COUNT_WORD)
        is_real, is_counted = _is_real_invocation(code, count), needs_counting(kernel)
        counting = _counting_arrivals(code, is_real, number)
        with counting if is_counted else contextlib.nullcontext(), code.only_if(is_real):
            code.call(code.entry.function)
        with code.only_if(emit_empty_loop(code, count) < COUNT):
            code.write_log(KERNEL_WORD, number)
    return code.finish()


def needs_counting(kernel: KernelModule) -> bool:
    """Return whether a barrier is in a callee, or in a loop whose length may differ by subgroup."""
    function = kernel.entry.function
    reached = kernel.analysis.usage(function).instructions()
    barriers = sum(each.opcode == Op.ControlBarrier for each in reached)
    if not barriers:
        return False
    flow = (divergence := Divergence(kernel.analysis, function)).flow
    loops = (blocks for _, blocks in flow.loops().values() if blocks <= divergence.blocks)
    even = (flow.blocks[label] for label in flow.blocks.keys() - set().union(*loops))
    return sum(each.opcode == Op.ControlBarrier for block in even for each in block) < barriers


@contextlib.contextmanager
def _counting_arrivals(code: Instrumenter, is_real: Truth, number: int) -> Iterator[None]:
    """Log a fault if a subgroup passes a barrier after the block while another is still in it.

    The count is in the log, since the kernel may use all the workgroup memory that there is.
    """
    x, y, z = code.built_in(BuiltIn.WorkgroupId)
    width, height, _ = code.built_in(BuiltIn.NumWorkgroups)
    owner = (((z * height + y) * width + x) << 1) + 1  # A free slot has 0.
    [own] = code.built_in(BuiltIn.LocalInvocationIndex)
    with code.only_if(is_real & own.equals(0)):
        claimed = _find_slot(code, owner, lambda at: _swap(code, at, 0, owner).equals(0))
        code.log_atomically(Op.AtomicExchange, claimed + 1, 0)
    _barrier(code)
    slot = Register(code)
    with code.only_if(is_real):
        slot.store(
            _find_slot(code, owner, lambda at: code.log_atomically(Op.AtomicLoad, at).equals(owner))
        )
    yield
    with code.only_if(is_real):
        code.log_atomically(Op.AtomicIIncrement, slot.value + 1)
    _barrier(code)
    count = code.log_atomically(Op.AtomicLoad, slot.value + 1)
    with code.only_if(is_real & (count < math.prod(code.entry.local_size))):
        code.write_log(KERNEL_WORD, number + ABANDONED)
    _barrier(code)
    with code.only_if(is_real):  # Any subgroup may be the only one to get this far.
        _swap(code, slot.value, owner, 0)


def _find_slot(code: Instrumenter, owner: Word, is_it: Callable[[Word], Truth]) -> Word:
    """Emit a search for the first word of the slot that passes a test."""
    tried = Register(code)
    tried.store(owner >> 1)

    def place() -> Word:
        return (tried.value & SLOTS - 1) * 2 + FIRST_SLOT

    with code.repeated_while(lambda: ~is_it(place())):
        tried.store(tried.value + 1)
    return place()


def _swap(code: Instrumenter, index: Word, old: Word | int, new: Word | int) -> Word:
    """Emit a compare-and-swap of a word of the log, and return what that held."""
    relaxed = MemorySemantics.Relaxed
    return code.log_atomically(Op.AtomicCompareExchange, index, relaxed, new, old)


def _barrier(code: Instrumenter) -> None:
    scope = code.constant(Scope.Workgroup)
    orders = code.constant(MemorySemantics.AcquireRelease | MemorySemantics.WorkgroupMemory)
    code.add(Op.ControlBarrier, scope, scope, orders)


def emit_empty_loop(code: Instrumenter, count: Word) -> Word:
    """Emit a loop of `count` iterations, and return how many the driver has really run."""
    before, loop, after, done = (code.new_id() for _ in range(4))
    code.add(Op.Branch, before)
    code.add(Op.Label, before)
    code.add(Op.Branch, loop)
    code.add(Op.Label, loop)
    index = code.emit_uint(Op.Phi, code.constant(0), before, done, loop)
    code.add(Op.IAdd, code.uint, done, index, code.constant(1))
    goes_on = code.emit_bool(Op.ULessThan, done, count.id)
    code.add(Op.LoopMerge, after, loop, LoopControl.None_)
    code.add(Op.BranchConditional, goes_on, loop, after)
    code.add(Op.Label, after)
    return Word(code, index) + 1


def _is_real_invocation(code: Instrumenter, count: Word) -> Truth:
    """Emit a condition that is false only in the lanes that fill up a narrow workgroup.

    Those idle lanes take part in loops, and get zeros from any load whose address may differ
    between lanes. On zeros a right kernel may loop forever, and so use up the iterations of the
    real lanes. The same zeros give them away here.
    """
    if code.entry.local_size[0] % _MAX_LANES == 0:
        return Truth(code, known=True)
    x, *_ = code.built_in(BuiltIn.GlobalInvocationId)
    return code.read_log((x & (count - COUNT)) + COUNT_WORD) > 0


class _AddressInstrumenter(Instrumenter):
    """Reaches its log through a device address, for a kernel that has no binding to spare."""

    def __init__(self, kernel: KernelModule, address: int) -> None:
        self._address = address
        super().__init__(kernel)

    def log_word(self, index: Word | int) -> int:
        high, low = divmod(self._address, 1 << 32)
        moved = self.word(index) * 4 + low
        halves = moved.id, (moved < low).choose(high + 1, high).id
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
