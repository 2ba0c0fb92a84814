"""Rewrites of what a kernel's barriers and atomics order."""

import itertools
from collections.abc import Callable

from vkrun.spirv.analysis.accesses import memory_operands
from vkrun.spirv.analysis.constants import Constants
from vkrun.spirv.analysis.facts import Analysis
from vkrun.spirv.analysis.usage import WRITE
from vkrun.spirv.builder import ModuleBuilder
from vkrun.spirv.generated_grammar import (
    ATOMIC_OPS,
    Capability,
    Decoration,
    MemoryAccess,
    MemoryModel,
    MemorySemantics,
    Op,
    Scope,
    StorageClass,
)
from vkrun.spirv.module import Instruction, Module, make
from vkrun.spirv.parsing import parse

_SWAPS = Op.AtomicCompareExchange, Op.AtomicCompareExchangeWeak
_SHARED = StorageClass.StorageBuffer, StorageClass.Workgroup
_SEEN = *_SHARED, StorageClass.Uniform, StorageClass.PhysicalStorageBuffer  # By other invocations.
_FENCE_FLOW = Op.MemoryBarrier, Op.ControlBarrier, Op.Label


def has_atomics(module: Module) -> bool:
    return any(any(module.find(opcode)) for opcode in ATOMIC_OPS)


def has_barriers(module: Module) -> bool:
    return any(module.find(Op.MemoryBarrier)) or any(module.find(Op.ControlBarrier))


def with_relaxed_atomics(code: bytes) -> bytes:
    """Return a module for a CPU's driver, which would wait at an ordered atomic as at a barrier.

    A CPU's atomics keep every order without being asked.
    """
    relax_atomics(builder := ModuleBuilder(parse(code)))
    return builder.finish().to_bytes()


def has_subgroup_barriers(analysis: Analysis) -> bool:
    barriers = analysis.module.find(Op.ControlBarrier)
    return any(analysis.constants.integer(each.execution) == Scope.Subgroup for each in barriers)


def without_subgroup_barriers(code: bytes) -> bytes:
    """Return a module with a fence in the place of each, for a driver whose lanes run in step."""
    builder = ModuleBuilder(module := parse(code))
    integer = Constants(module).integer

    def as_fence(each: Instruction) -> Instruction:
        if each.opcode != Op.ControlBarrier or integer(each.execution) != Scope.Subgroup:
            return each
        if integer(each.semantics) < MemorySemantics.UniformMemory:
            return make(Op.Nop)
        return make(Op.MemoryBarrier, each.memory, each.semantics)

    builder.rewrite_code(as_fence)
    return builder.finish().to_bytes()


def has_unordered_barriers(analysis: Analysis) -> bool:
    barriers, integer = analysis.module.find(Op.ControlBarrier), analysis.constants.integer
    return any(integer(each.semantics) <= MemorySemantics.UniformMemory for each in barriers)


def with_ordering_barriers(code: bytes) -> bytes:
    """Return a module for a driver that does not wait at a barrier which orders no memory."""
    builder = ModuleBuilder(module := parse(code))
    integer = Constants(module).integer

    def ordering(each: Instruction) -> Instruction:
        if (
            each.opcode != Op.ControlBarrier
            or integer(each.semantics) > MemorySemantics.UniformMemory
        ):
            return each
        semantics = MemorySemantics.AcquireRelease | MemorySemantics.WorkgroupMemory
        return each.replace(memory=each.execution, semantics=builder.constant(semantics))

    builder.rewrite_code(ordering)
    return builder.finish().to_bytes()


def without_lone_fences(code: bytes) -> bytes:
    """Return a module for a CPU's driver that takes a fence for a barrier, and so loses work.

    A fence in front of a barrier does no harm. If there is any other, all go, and accesses become
    volatile so that the compiler keeps their order. The CPU's atomics keep it too.
    """
    builder = ModuleBuilder(module := parse(code))
    flow = [each.opcode for each in builder.code if each.opcode in _FENCE_FLOW]
    if (Op.MemoryBarrier, Op.Label) not in itertools.pairwise([*flow, Op.Label]):
        return code

    def in_order(each: Instruction) -> Instruction:
        if (
            each.opcode not in (Op.Load, Op.Store)
            or module.storage_class(each.pointer) not in _SEEN
        ):
            return each
        mask, *parameters = memory_operands(each)
        head = (each.result_type, each.result, each.pointer) if each.result else each.operands[:2]
        return make(each.opcode, *head, mask | MemoryAccess.Volatile, *parameters)

    builder.code = [in_order(each) for each in builder.code if each.opcode != Op.MemoryBarrier]
    return builder.finish().to_bytes()


def without_empty_orders(code: bytes) -> bytes:
    """Return a module whose atomics are relaxed where they name no memory to order.

    MLIR's own conversion makes those when it packs narrow integers, and Vulkan forbids them.
    """
    builder = ModuleBuilder(module := parse(code))
    integer = Constants(module).integer
    relax_atomics(builder, lambda semantics: integer(semantics) < MemorySemantics.UniformMemory)
    return builder.finish().to_bytes()


def relax_atomics(builder: ModuleBuilder, is_chosen: Callable[[int], bool] = bool) -> None:
    """Take the ordering off each atomic, if `is_chosen` accepts the id of its semantics."""

    def relax(each: Instruction) -> Instruction:
        names = ["equal", "unequal"] if each.opcode in _SWAPS else ["semantics"]
        if each.opcode not in ATOMIC_OPS or not is_chosen(getattr(each, names[0])):
            return each
        relaxed = builder.constant(MemorySemantics.Relaxed)
        return each.replace(**dict.fromkeys(names, relaxed))

    builder.rewrite_code(relax)


def mark_coherent(builder: ModuleBuilder, orders_atomics: bool) -> None:
    """Decorate the buffers through which invocations may pass data to each other.

    Outside Vulkan's own memory model, barriers and atomics order only Coherent accesses.
    """
    module = builder.module
    analysis, [entry] = Analysis(module), module.find(Op.EntryPoint)
    has_barrier = any(
        analysis.constants.integer(each.semantics) & MemorySemantics.UniformMemory
        for each in module.find(Op.ControlBarrier)
    )
    for variable in module.find(Op.Variable) if has_barrier or orders_atomics else ():
        # A buffer that is only read may be another name for one that is written. That matters only
        # between workgroups, since the invocations of one share their caches.
        is_written = analysis.usage(entry.entry_point).access(variable.result) & WRITE
        if variable.storage_class == StorageClass.StorageBuffer and (orders_atomics or is_written):
            builder.decorate(variable.result, Decoration.Coherent)


def use_vulkan_model(builder: ModuleBuilder) -> None:
    """Move a kernel from MLIR to Vulkan's memory model, which cooperative matrices need.

    There a barrier orders only the accesses that are marked, and must itself make them visible.
    """
    module, integer = builder.module, Analysis(builder.module).constants.integer

    def visible(semantics: int) -> int:
        both_ways = MemorySemantics.MakeAvailable | MemorySemantics.MakeVisible
        return builder.constant(bits | both_ways) if (bits := integer(semantics)) else semantics

    def upgrade(each: Instruction) -> Instruction:
        if each.opcode in (Op.Load, Op.Store) and module.storage_class(each.pointer) in _SHARED:
            return make(*each, MemoryAccess.NonPrivatePointer)
        if each.opcode in ATOMIC_OPS and integer(each.memory) == Scope.Device:
            each = each.replace(memory=builder.constant(Scope.QueueFamily))
        if each.opcode in _SWAPS:
            return each.replace(equal=visible(each.equal))
        if each.opcode in ATOMIC_OPS or each.opcode == Op.ControlBarrier:
            return each.replace(semantics=visible(each.semantics))
        return each

    builder.rewrite_code(upgrade)
    builder.require(Capability.VulkanMemoryModel)
    builder.set_models(memory_model=MemoryModel.Vulkan)
