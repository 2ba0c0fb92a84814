"""How many loop iterations the first invocation makes, as far as that is known before a launch."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from vkrun.spirv.analysis.constants import SIGNED_OPERATIONS, UNSIGNED_OPERATIONS, signed
from vkrun.spirv.analysis.reflect import Reflector
from vkrun.spirv.analysis.usage import CHAINS, reachable_functions
from vkrun.spirv.generated_grammar import BuiltIn, Decoration, Op, StorageClass
from vkrun.spirv.module import Instruction

# How far past its bound the counter goes on, in the direction of its step.
_COMPARISONS = {
    **dict.fromkeys(
        [Op.ULessThan, Op.SLessThan, Op.UGreaterThan, Op.SGreaterThan, Op.INotEqual], 0
    ),
    **dict.fromkeys(
        [Op.ULessThanEqual, Op.SLessThanEqual, Op.UGreaterThanEqual, Op.SGreaterThanEqual], 1
    ),
}
_POSITIONS = (
    BuiltIn.GlobalInvocationId,
    BuiltIn.LocalInvocationId,
    BuiltIn.WorkgroupId,
    BuiltIn.LocalInvocationIndex,
)
_MAX_DEPTH, _MAX_TERMS = 32, 200


class Inputs(NamedTuple):
    push: bytes
    lengths: Mapping[int, int]  # Of the runtime array of each buffer variable.


_Number = Callable[[Inputs], int]


class _Loop:
    def __init__(self, merge: int) -> None:
        self.merge = merge
        self.stores: dict[int, list[int]] = {}
        self.stored_before: dict[int, int] = {}
        self.conditions: list[int] = []  # For staying; 0 for an exit of another kind.
        self.inner: list[int] = []  # Loops and functions, as indices of `Loops._nodes`.


class Loops:
    """Counts loops that step a counter by a known amount to a known bound. Others count once."""

    def __init__(self, reflector: Reflector, entry: int) -> None:
        self._reflector, self._module = reflector, reflector.module
        self._nodes: list[tuple[_Number | None, list[int]]] = []  # Inner ones first.
        self._only_store: dict[int, int] = {}
        self._terms = 0
        self.depends_on_inputs = False
        functions: dict[int, int] = {}
        for function in reachable_functions(self._module, entry):
            functions[function] = self._add_function(self._module.functions[function], functions)

    def iterations(self, inputs: Inputs) -> int:
        totals: list[int] = []
        for trips, inner in self._nodes:
            inside = sum(totals[index] for index in inner)
            try:
                totals.append(min(trips(inputs) * (1 + inside), 1 << 64) if trips else inside)
            except (
                ArithmeticError,
                LookupError,
                TypeError,
                ValueError,
            ):  # Undefined, or not given.
                totals.append(1 + inside)
        return totals[-1]

    def _add_function(self, body: list[Instruction], functions: dict[int, int]) -> int:
        for instruction in body:
            if instruction[0] == Op.Store:
                again = instruction[1] in self._only_store
                self._only_store[instruction[1]] = 0 if again else instruction[2]
        stored: dict[int, int] = {}
        loops = [_Loop(0)]
        for instruction in body:
            opcode, loop = instruction[0], loops[-1]
            if opcode == Op.LoopMerge:
                loops.append(_Loop(instruction[1]))
                loops[-1].stored_before, stored = stored, {}
            elif opcode == Op.Label and instruction[1] == loop.merge:
                self._nodes.append((self._trips(loops.pop()) or (lambda _: 1), loop.inner))
                loops[-1].inner.append(len(self._nodes) - 1)
            elif opcode == Op.Store:
                stored[instruction[1]] = instruction[2]
                loop.stores.setdefault(instruction[1], []).append(instruction[2])
            elif opcode == Op.FunctionCall:
                loop.inner.append(functions[instruction[3]])
            elif opcode == Op.BranchConditional and instruction[3] == loop.merge:
                loop.conditions.append(instruction[1])
            elif opcode in (Op.Return, Op.ReturnValue) or (
                opcode in (Op.Branch, Op.BranchConditional) and loop.merge in instruction[1:3]
            ):
                loop.conditions.append(0)
        self._nodes.append((None, loops[0].inner))
        return len(self._nodes) - 1

    def _trips(self, loop: _Loop) -> _Number | None:
        if len(loop.conditions) != 1 or not loop.conditions[0]:
            return None
        test = self._module.define(loop.conditions[0])
        if test[0] not in _COMPARISONS:
            return None
        for first, following in self._counter(loop, test[3]):
            update = self._source(following)
            if update[0] in (Op.IAdd, Op.ISub) and self._is_counter(update[3], test[3]):
                self._terms = 0
                start, bound, step = map(self._number, (first, test[4], update[4]))
                if start and bound and step:
                    return _counting(
                        start, bound, step, update[0] == Op.ISub, _COMPARISONS[test[0]]
                    )
        return None

    def _counter(self, loop: _Loop, value: int) -> list[tuple[int, int]]:
        """Candidates for its first and next value. It is a phi, or for glslang a variable."""
        source = self._source(value)
        if source[0] == Op.Phi and len(source) == 7:
            return [(source[3], source[5]), (source[5], source[3])]
        if source[0] == Op.Load and source[3] in loop.stored_before:
            stores = loop.stores.get(source[3], [])
            return [(loop.stored_before[source[3]], stores[0])] if len(stores) == 1 else []
        return []

    def _is_counter(self, value: int, counter: int) -> bool:
        one, other = self._source(value), self._source(counter)
        return one is other or (one[0] == other[0] == Op.Load and one[3] == other[3])

    def _source(self, value: int) -> Instruction:
        """Its definition, looking through the one-way phis that MLIR makes of block arguments."""
        source = self._module.define(value)
        for _ in range(_MAX_DEPTH):
            if source[0] != Op.Phi or len(source) != 5:
                break
            source = self._module.define(source[3])
        return source

    def _number(self, target: int, depth: int = 0) -> _Number | None:
        """An integer as a function of the inputs, taken as signed."""
        constants, source = self._reflector.constants, self._source(target)
        self._terms += 1
        if (bits := constants.bits(target)) is not None:
            value = signed(bits, width) if (width := constants.width(target)) > 1 else bits
            return lambda _: value
        if depth > _MAX_DEPTH or self._terms > _MAX_TERMS:
            return None
        if source[0] == Op.ArrayLength:
            self.depends_on_inputs = True
            return lambda inputs: inputs.lengths[source[3]]
        if source[0] == Op.Load:
            return self._loaded(source, depth)
        if source[0] in (Op.Bitcast, Op.CopyObject, Op.CompositeExtract):
            whole = self._module.define(source[3])
            is_plain = source[0] != Op.CompositeExtract or (
                whole[0] == Op.Load and self._is_position(whole[3])
            )
            return self._number(source[3], depth + 1) if is_plain else None
        operation = UNSIGNED_OPERATIONS.get(source[0]) or SIGNED_OPERATIONS.get(source[0])
        if operation is None:
            return None
        known = [number for operand in source[3:] if (number := self._number(operand, depth + 1))]
        if len(known) != len(source) - 3:
            return None
        return lambda inputs: int(operation(*[number(inputs) for number in known]))

    def _loaded(self, load: Instruction, depth: int) -> _Number | None:
        pointer = self._module.define(load[3])
        variable = self._module.define(pointer[3]) if pointer[0] in CHAINS else pointer
        if variable[0] != Op.Variable:
            return None
        if self._is_position(variable[2]):
            return lambda _: 0
        if variable[3] == StorageClass.Function and self._only_store.get(load[3]):
            return self._number(self._only_store[load[3]], depth + 1)
        if variable[3] == StorageClass.PushConstant and pointer[0] in CHAINS and len(pointer) == 5:
            block, member = (
                self._module.pointee(variable[2]),
                self._reflector.constants.bits(pointer[4]),
            )
            offset = self._module.decoration(block, Decoration.Offset, member) or 0
            end = offset + self._reflector.constants.width(load[2]) // 8
            self.depends_on_inputs = True
            return lambda inputs: int.from_bytes(inputs.push[offset:end], "little", signed=True)
        return None

    def _is_position(self, variable: int) -> bool:
        return self._module.decoration(variable, Decoration.BuiltIn) in _POSITIONS


def _counting(start: _Number, bound: _Number, step: _Number, down: bool, inclusive: int) -> _Number:
    def trips(inputs: Inputs) -> int:
        stride = -step(inputs) if down else step(inputs)
        distance = (bound(inputs) - start(inputs)) * (1 if stride > 0 else -1) + inclusive
        return max(-(-distance // abs(stride)), 0)

    return trips
