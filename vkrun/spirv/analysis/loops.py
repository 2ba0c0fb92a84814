"""How many loop iterations the first invocation makes, as far as that is known before a launch."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from vkrun.spirv.analysis.constants import SIGNED_OPERATIONS, UNSIGNED_OPERATIONS, signed
from vkrun.spirv.analysis.facts import Analysis
from vkrun.spirv.analysis.pointers import CHAINS
from vkrun.spirv.generated_grammar import BuiltIn, Decoration, Op, StorageClass
from vkrun.spirv.module import Instruction

# For each comparison, 1 if the counter also takes the value of its bound, or else 0.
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
    """What a launch tells of the bounds of loops."""

    push: bytes
    lengths: Mapping[int, int]  # By buffer variable, the length of its runtime array.


_Number = Callable[[Inputs], int]


class _OpenLoop:
    """What has been seen of a loop, while the instructions inside it are read."""

    def __init__(self, merge: int) -> None:
        self.merge = merge
        self.stores: dict[int, list[int]] = {}
        self.stored_before: dict[int, int] = {}
        self.conditions: list[int] = []  # Those that keep it going, and 0 for each other exit.
        self.inner: list[int] = []  # Loops and functions, as indices of `Loops._nodes`.


class Loops:
    """Counts loops that step a counter by a known amount to a known bound. Others count once."""

    def __init__(self, analysis: Analysis, entry: int) -> None:
        self._module, self._constants = analysis.module, analysis.constants
        self._nodes: list[tuple[_Number | None, list[int]]] = []  # Inner loops come first.
        self._only_store: dict[int, int] = {}
        self._terms = 0
        self.depends_on_inputs = False
        functions: dict[int, int] = {}
        for function in analysis.usage(entry).functions:
            functions[function] = self._add_function(self._module.functions[function], functions)

    def iterations(self, inputs: Inputs) -> int:
        totals: list[int] = []
        for trips, inner in self._nodes:
            inside = sum(totals[index] for index in inner)
            try:
                totals.append(min(trips(inputs) * (1 + inside), 1 << 64) if trips else inside)
            except (ArithmeticError, LookupError, TypeError, ValueError):
                # The count is undefined, or needs an input that was not given.
                totals.append(1 + inside)
        return totals[-1]

    def _add_function(self, body: list[Instruction], functions: dict[int, int]) -> int:
        for store in (each for each in body if each.opcode == Op.Store):
            again = store.pointer in self._only_store
            self._only_store[store.pointer] = 0 if again else store.object
        stored: dict[int, int] = {}
        loops = [_OpenLoop(0)]
        for instruction in body:
            opcode, loop = instruction.opcode, loops[-1]
            if opcode == Op.LoopMerge:
                loops.append(_OpenLoop(instruction.merge_block))
                loops[-1].stored_before, stored = stored, {}
            elif opcode == Op.Label and instruction.result == loop.merge:
                self._nodes.append((self._trips(loops.pop()) or (lambda _: 1), loop.inner))
                loops[-1].inner.append(len(self._nodes) - 1)
            elif opcode == Op.Store:
                stored[instruction.pointer] = instruction.object
                loop.stores.setdefault(instruction.pointer, []).append(instruction.object)
            elif opcode == Op.FunctionCall:
                loop.inner.append(functions[instruction.function])
            elif opcode == Op.BranchConditional and instruction.false_label == loop.merge:
                loop.conditions.append(instruction.condition)
            elif (
                opcode in (Op.Return, Op.ReturnValue)
                or (opcode == Op.Branch and instruction.target_label == loop.merge)
                or (opcode == Op.BranchConditional and instruction.true_label == loop.merge)
            ):
                loop.conditions.append(0)
        self._nodes.append((None, loops[0].inner))
        return len(self._nodes) - 1

    def _trips(self, loop: _OpenLoop) -> _Number | None:
        if len(loop.conditions) != 1 or not loop.conditions[0]:
            return None
        test = self._module.define(loop.conditions[0])
        if test.opcode not in _COMPARISONS:
            return None
        counter, limit = test.operands
        for first, following in self._counter(loop, counter):
            update = self._source(following)
            if update.opcode in (Op.IAdd, Op.ISub) and self._is_counter(update.operand_1, counter):
                self._terms = 0
                start, bound, step = map(self._number, (first, limit, update.operand_2))
                if start and bound and step:
                    down = update.opcode == Op.ISub
                    return _counting(start, bound, step, down, _COMPARISONS[test.opcode])
        return None

    def _counter(self, loop: _OpenLoop, value: int) -> list[tuple[int, int]]:
        """Candidates for a counter's first and next value. MLIR uses a phi, glslang a variable."""
        source = self._source(value)
        if source.opcode == Op.Phi and len(source.sources) == 4:
            one, _, other, _ = source.sources
            return [(one, other), (other, one)]
        if source.opcode == Op.Load and source.pointer in loop.stored_before:
            stores = loop.stores.get(source.pointer, [])
            return [(loop.stored_before[source.pointer], stores[0])] if len(stores) == 1 else []
        return []

    def _is_counter(self, value: int, counter: int) -> bool:
        one, other = self._source(value), self._source(counter)
        are_loads = one.opcode == other.opcode == Op.Load
        return one is other or (are_loads and one.pointer == other.pointer)

    def _source(self, value: int) -> Instruction:
        """A value's definition, looking through the one-way phis that MLIR makes."""
        source = self._module.define(value)
        for _ in range(_MAX_DEPTH):
            if source.opcode != Op.Phi or len(source.sources) != 2:
                break
            value, _ = source.sources
            source = self._module.define(value)
        return source

    def _number(self, target: int, depth: int = 0) -> _Number | None:
        """An integer as a function of the inputs, taken as signed."""
        constants, source = self._constants, self._source(target)
        self._terms += 1
        if (bits := constants.bits(target)) is not None:
            value = signed(bits, width) if (width := constants.width(target)) > 1 else bits
            return lambda _: value
        if depth > _MAX_DEPTH or self._terms > _MAX_TERMS:
            return None
        if source.opcode == Op.ArrayLength:
            self.depends_on_inputs = True
            return lambda inputs: inputs.lengths[source.structure]
        if source.opcode == Op.Load:
            return self._loaded(source, depth)
        if source.opcode in (Op.Bitcast, Op.CopyObject):
            return self._number(source.operand, depth + 1)
        if source.opcode == Op.CompositeExtract:
            whole = self._module.define(source.composite)
            is_position = whole.opcode == Op.Load and self._is_position(whole.pointer)
            return self._number(source.composite, depth + 1) if is_position else None
        operation = UNSIGNED_OPERATIONS.get(source.opcode) or SIGNED_OPERATIONS.get(source.opcode)
        if operation is None:
            return None
        known = [number for each in source.operands if (number := self._number(each, depth + 1))]
        if len(known) != len(source.operands):
            return None
        return lambda inputs: int(operation(*[number(inputs) for number in known]))

    def _loaded(self, load: Instruction, depth: int) -> _Number | None:
        pointer = self._module.define(load.pointer)
        indexes = pointer.indexes if pointer.opcode in CHAINS else ()
        variable = self._module.define(pointer.base) if indexes else pointer
        if variable.opcode != Op.Variable:
            return None
        if self._is_position(variable.result):
            return lambda _: 0
        if variable.storage_class == StorageClass.Function and self._only_store.get(load.pointer):
            return self._number(self._only_store[load.pointer], depth + 1)
        if variable.storage_class == StorageClass.PushConstant and len(indexes) == 1:
            block, member = self._module.pointee(variable.result), self._constants.bits(*indexes)
            offset = self._module.decoration(block, Decoration.Offset, member) or 0
            end = offset + self._constants.width(load.result) // 8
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
