"""What a barrier, a fence or an atomic orders, by its scopes and its memory semantics."""

from vkrun.instruments.sanitizer.checked_code import CheckedCode
from vkrun.spirv.analysis.accesses import Access, memory_operands
from vkrun.spirv.generated_grammar import (
    ATOMIC_OPS,
    Decoration,
    ImageOperands,
    MemoryAccess,
    MemoryModel,
    MemorySemantics,
    Op,
    Scope,
)
from vkrun.spirv.module import Instruction

# The kinds of memory that are ordered apart from each other, as bits of memory semantics.
DOMAINS = {
    "buffer": MemorySemantics.UniformMemory,
    "address": MemorySemantics.UniformMemory,
    "workgroup": MemorySemantics.WorkgroupMemory,
    "image": MemorySemantics.ImageMemory,
}
# Any one of these bits makes an instruction acquire, or release.
_BOTH_WAYS = MemorySemantics.AcquireRelease | MemorySemantics.SequentiallyConsistent
ACQUIRE, RELEASE = MemorySemantics.Acquire | _BOTH_WAYS, MemorySemantics.Release | _BOTH_WAYS
_NARROWER = {
    Scope.Device: (Scope.Workgroup, Scope.Subgroup, Scope.Invocation),
    Scope.Workgroup: (Scope.Subgroup, Scope.Invocation),
    Scope.Subgroup: (Scope.Invocation,),
}


def is_workgroup_barrier(code: CheckedCode, instruction: Instruction) -> bool:
    return _is_barrier(code, instruction, Scope.Workgroup)


def is_subgroup_barrier(code: CheckedCode, instruction: Instruction) -> bool:
    return _is_barrier(code, instruction, Scope.Subgroup)


def _is_barrier(code: CheckedCode, instruction: Instruction, scope: int) -> bool:
    is_barrier = instruction.opcode == Op.ControlBarrier
    return is_barrier and code.analysis.constants.integer(instruction.execution) == scope


def orders(code: CheckedCode, instruction: Instruction, domain: int, way: int, scope: int) -> bool:
    """Return whether an instruction acquires or releases some memory, over at least a scope."""
    constants = code.analysis.constants
    is_swap = instruction.opcode in (Op.AtomicCompareExchange, Op.AtomicCompareExchangeWeak)
    semantics = constants.integer(instruction.equal if is_swap else instruction.semantics)
    is_wide = constants.integer(instruction.memory) not in _NARROWER[scope]
    return bool(is_wide and semantics & domain and semantics & way)


def is_coherent(code: CheckedCode, access: Access) -> bool:
    """Return whether a release and an acquire can pass an access on to another workgroup."""
    instruction, module, path = access.instruction, code.module, access.path
    if instruction.opcode in ATOMIC_OPS:
        return True
    if next(module.find(Op.MemoryModel)).memory_model == MemoryModel.Vulkan:
        if access.space == "image":
            return bool((instruction.image_operands or 0) & ImageOperands.NonPrivateTexel)
        return bool(memory_operands(instruction)[0] & MemoryAccess.NonPrivatePointer)
    members = [(x.composite.result, x.value) for x in path.subscripts]
    return any(
        module.has(target, decoration, member)
        for target, member in [(path.variable, None), *members]
        for decoration in (Decoration.Coherent, Decoration.Volatile)
    )


def with_log_ordered(code: CheckedCode, barrier: Instruction) -> Instruction:
    """Return the barrier, changed so that it also orders what the checks write to the log."""
    semantics = code.analysis.constants.integer(barrier.semantics) & ~(ACQUIRE | RELEASE)
    semantics |= MemorySemantics.AcquireRelease | DOMAINS["buffer"]
    is_narrow = code.analysis.constants.integer(barrier.memory) in _NARROWER[Scope.Workgroup]
    scope = barrier.execution if is_narrow else barrier.memory
    return barrier.replace(semantics=code.constant(semantics), memory=scope)
