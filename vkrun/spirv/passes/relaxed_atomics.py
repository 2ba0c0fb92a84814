"""Taking the ordering off atomics, for a driver that would wait at each as at a barrier.

Such a driver runs on the CPU, whose atomics keep every order without being asked.
"""

from vkrun.spirv.builder import ModuleBuilder
from vkrun.spirv.generated_grammar import ATOMIC_OPS, MemorySemantics, Op
from vkrun.spirv.module import Instruction, Module
from vkrun.spirv.parsing import parse


def has_atomics(module: Module) -> bool:
    return any(any(module.find(opcode)) for opcode in ATOMIC_OPS)


def with_relaxed_atomics(code: bytes) -> bytes:
    builder = ModuleBuilder(parse(code))
    relaxed = builder.constant(MemorySemantics.Relaxed)

    def relax(each: Instruction) -> Instruction:
        if each.opcode in (Op.AtomicCompareExchange, Op.AtomicCompareExchangeWeak):
            return each.replace(equal=relaxed, unequal=relaxed)
        return each.replace(semantics=relaxed) if each.opcode in ATOMIC_OPS else each

    builder.rewrite_code(relax)
    return builder.finish().to_bytes()
