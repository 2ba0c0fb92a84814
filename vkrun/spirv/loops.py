"""How many loop iterations an invocation makes, as far as the module alone can tell."""

from typing import NamedTuple

from vkrun.spirv.constants import signed
from vkrun.spirv.generated_grammar import Op
from vkrun.spirv.module import Instruction
from vkrun.spirv.reflect import Reflector
from vkrun.spirv.usage import reachable_functions

# How far past its bound the counter goes on, in the direction of its step.
_COMPARISONS = {
    **dict.fromkeys(
        [Op.ULessThan, Op.SLessThan, Op.UGreaterThan, Op.SGreaterThan, Op.INotEqual], 0
    ),
    **dict.fromkeys(
        [Op.ULessThanEqual, Op.SLessThanEqual, Op.UGreaterThanEqual, Op.SGreaterThanEqual], 1
    ),
}


class _Loop:
    def __init__(self, merge: int, stored_before: dict[int, int]) -> None:
        self.merge = merge
        self.stored_before = stored_before
        self.stores: dict[int, list[int]] = {}
        self.conditions: list[int] = []  # For staying; 0 for an exit of another kind.
        self.inner_iterations = 0


class _Counter(NamedTuple):
    start: int
    next: int


def known_iterations(reflector: Reflector, entry: int) -> int:
    """The total of the loops that count from one constant to another. Other loops count as one."""
    totals: dict[int, int] = {}
    for function in reachable_functions(reflector.module, entry):
        totals[function] = _iterations(reflector, reflector.module.functions[function], totals)
    return totals[entry]


def _iterations(reflector: Reflector, body: list[Instruction], totals: dict[int, int]) -> int:
    stored: dict[int, int] = {}
    loops = [_Loop(0, stored)]
    for instruction in body:
        opcode, loop = instruction[0], loops[-1]
        if opcode == Op.LoopMerge:
            loops.append(_Loop(instruction[1], stored))
            stored = {}
        elif opcode == Op.Label and instruction[1] == loop.merge:
            loops.pop()
            loops[-1].inner_iterations += _trips(reflector, loop) * (1 + loop.inner_iterations)
        elif opcode == Op.Store:
            stored[instruction[1]] = instruction[2]
            loop.stores.setdefault(instruction[1], []).append(instruction[2])
        elif opcode == Op.FunctionCall:
            loop.inner_iterations += totals[instruction[3]]
        elif opcode == Op.BranchConditional and instruction[3] == loop.merge:
            loop.conditions.append(instruction[1])
        elif opcode in (Op.Return, Op.ReturnValue) or (
            opcode in (Op.Branch, Op.BranchConditional) and loop.merge in instruction[1:3]
        ):
            loop.conditions.append(0)
    return loops[0].inner_iterations


def _trips(reflector: Reflector, loop: _Loop) -> int:
    if len(loop.conditions) != 1 or not loop.conditions[0]:
        return 1
    module, constants = reflector.module, reflector.constants
    test = module.define(loop.conditions[0])
    counter = _counter(reflector, loop, test[3]) if test[0] in _COMPARISONS else None
    if counter is None:
        return 1
    update = module.define(counter.next)
    if update[0] not in (Op.IAdd, Op.ISub) or not _is_counter(reflector, update[3], test[3]):
        return 1
    ids = counter.start, test[4], update[4]
    if any(constants.bits(target) is None for target in ids):
        return 1
    start, bound, step = (signed(constants.integer(i), constants.width(i)) for i in ids)
    step *= -1 if update[0] == Op.ISub else 1
    if not step:
        return 1
    distance = (bound - start) * (1 if step > 0 else -1) + _COMPARISONS[test[0]]
    return max(-(-distance // abs(step)), 0)


def _counter(reflector: Reflector, loop: _Loop, value: int) -> _Counter | None:
    """Optimized code keeps it in an OpPhi, and glslang's in a variable."""
    source = reflector.module.define(value)
    if source[0] == Op.Phi and len(source) == 7:
        first, second = source[3], source[5]
        starts = reflector.constants.bits(first) is not None
        return _Counter(first, second) if starts else _Counter(second, first)
    if source[0] == Op.Load and source[3] in loop.stored_before:
        stores = loop.stores.get(source[3], [])
        return _Counter(loop.stored_before[source[3]], stores[0]) if len(stores) == 1 else None
    return None


def _is_counter(reflector: Reflector, value: int, counter: int) -> bool:
    one, other = reflector.module.define(value), reflector.module.define(counter)
    return value == counter or (one[0] == other[0] == Op.Load and one[3] == other[3])
