"""What a barrier, a fence or an atomic orders, by its scopes and its memory semantics."""

from vkrun.instruments.sanitizer.code import CheckedCode
from vkrun.spirv.generated_grammar import Op
from vkrun.spirv.module import Instruction

# The kinds of memory that are ordered apart from each other, as bits of memory semantics.
DOMAINS = {"buffer": 0x40, "address": 0x40, "workgroup": 0x100, "image": 0x800}
ACQUIRE, RELEASE = 0x2 | 0x8 | 0x10, 0x4 | 0x8 | 0x10  # Any one of the bits is enough.
_ACQUIRE_RELEASE = 0x8
WORKGROUP, SUBGROUP, _INVOCATION = 2, 3, 4  # Scopes. All the others are wider.


def is_workgroup_barrier(code: CheckedCode, instruction: Instruction) -> bool:
    return _is_barrier(code, instruction, WORKGROUP)


def is_subgroup_barrier(code: CheckedCode, instruction: Instruction) -> bool:
    return _is_barrier(code, instruction, SUBGROUP)


def _is_barrier(code: CheckedCode, instruction: Instruction, scope: int) -> bool:
    is_barrier = instruction.opcode == Op.ControlBarrier
    return is_barrier and code.analysis.constants.integer(instruction.execution) == scope


def orders(
    code: CheckedCode, instruction: Instruction, domain: int, way: int, at_least: int | None
) -> bool:
    """Whether it acquires or releases this memory, over a scope. None stands for the device."""
    constants = code.analysis.constants
    is_swap = instruction.opcode in (Op.AtomicCompareExchange, Op.AtomicCompareExchangeWeak)
    semantics = constants.integer(instruction.equal if is_swap else instruction.semantics)
    too_narrow = range(WORKGROUP if at_least is None else at_least + 1, _INVOCATION + 1)
    is_wide = constants.integer(instruction.memory) not in too_narrow
    return bool(is_wide and semantics & domain and semantics & way)


def ordering_the_log(code: CheckedCode, barrier: Instruction) -> Instruction:
    """The same barrier, which also keeps what the checks write to the log in order."""
    semantics = code.analysis.constants.integer(barrier.semantics) & ~(ACQUIRE | RELEASE)
    semantics |= _ACQUIRE_RELEASE | DOMAINS["buffer"]
    is_narrow = code.analysis.constants.integer(barrier.memory) in (SUBGROUP, _INVOCATION)
    scope = barrier.execution if is_narrow else barrier.memory
    return barrier.replace(semantics=code.constant(semantics), memory=scope)
