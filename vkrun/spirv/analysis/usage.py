"""What an entry point does with its variables, read from the instructions."""

from collections import defaultdict
from collections.abc import Iterator

from vkrun.spirv.analysis.constants import Constants
from vkrun.spirv.generated_grammar import ATOMIC_OPS, Op
from vkrun.spirv.module import Instruction, Module, decode_string, malformed, used_ids

READ, WRITE, MEASURE, ESCAPES = 1, 2, 4, 8
CHAINS = frozenset([Op.AccessChain, Op.InBoundsAccessChain])
_DERIVES = CHAINS | {Op.PtrAccessChain, Op.InBoundsPtrAccessChain, Op.CopyObject, Op.Select, Op.Phi}
_COMPARISONS = frozenset([Op.PtrEqual, Op.PtrNotEqual, Op.PtrDiff])

# By opcode: the position of each pointer operand, and what is done through it.
_ACCESSES: dict[int, dict[int, int]] = {
    **{opcode: {3: READ | WRITE} for opcode in ATOMIC_OPS - {Op.AtomicFlagClear}},
    Op.Load: {3: READ},
    Op.AtomicLoad: {3: READ},
    Op.CooperativeMatrixLoadKHR: {3: READ},
    Op.Store: {1: WRITE},
    Op.AtomicStore: {1: WRITE},
    Op.CooperativeMatrixStoreKHR: {1: WRITE},
    Op.CopyMemory: {1: WRITE, 2: READ},
    Op.ArrayLength: {3: MEASURE},
}
_WRITE_THROUGH_A_POINTER = (35, 51)  # Modf and Frexp of GLSL.std.450.


def reachable_functions(module: Module, entry: int) -> list[int]:
    """The entry and all that it calls, callees first."""
    order: dict[int, None] = {}
    active = {entry}
    stack = [(entry, _callees(module, entry))]
    while stack:
        function, callees = stack[-1]
        callee = next(callees, None)
        if callee is None:
            order[function] = None
            active.remove(stack.pop()[0])
        elif callee in active:
            raise malformed(f"the function %{callee} is recursive")
        elif callee not in order:
            active.add(callee)
            stack.append((callee, _callees(module, callee)))
    return list(order)


def _callees(module: Module, function: int) -> Iterator[int]:
    body = module.functions[module.define(function, Op.Function)[2]]
    return (instruction[3] for instruction in body if instruction[0] == Op.FunctionCall)


class Usage:
    def __init__(self, module: Module, entry: int) -> None:
        self._module = module
        self.functions = reachable_functions(module, entry)
        self.users: dict[int, list[Instruction]] = defaultdict(list)
        self._returned_by: dict[int, list[int]] = defaultdict(list)
        sets = {i[1]: decode_string(i[2:])[0] for i in module.find(Op.ExtInstImport)}
        debug_sets = {target for target, name in sets.items() if name.startswith("NonSemantic.")}
        self._glsl_sets = {target for target, name in sets.items() if name == "GLSL.std.450"}
        for function in self.functions:
            for instruction in module.functions[function]:
                if instruction[0] == Op.ReturnValue:
                    self._returned_by[instruction[1]].append(function)
                if instruction[0] != Op.ExtInst or instruction[3] not in debug_sets:
                    for target in set(used_ids(instruction)):
                        self.users[target].append(instruction)

    def instructions(self) -> Iterator[Instruction]:
        for function in self.functions:
            yield from self._module.functions[function]

    def pointers_of(self, instruction: Instruction) -> dict[int, int]:
        """The position of each operand through which it reaches memory, and what it does there."""
        if instruction[0] == Op.ExtInst and instruction[3] in self._glsl_sets:
            return (
                {6: WRITE}
                if len(instruction) > 6 and instruction[4] in _WRITE_THROUGH_A_POINTER
                else {}
            )
        return _ACCESSES.get(instruction[0], {})

    def access(self, variable: int) -> int:
        """READ, WRITE and MEASURE bits. A pointer that cannot be followed has all, and ESCAPES."""
        bits = 0
        seen, pending = {variable}, [variable]
        while pending:
            pointer = pending.pop()
            for user in self.users.get(pointer, ()):
                derived = self._derived(user, pointer)
                if derived is None:
                    bits |= self._direct_access(user, pointer)
                else:
                    pending += derived - seen
                    seen |= derived
        return bits

    def reads_past_x(self, variable: int, constants: Constants) -> bool:
        """Whether anything but the first component of a built-in vector can matter."""
        seen, pending = {variable}, [variable]
        while pending:
            vector = pending.pop()
            for user in self.users.get(vector, ()):
                opcode, copies = user[0], set()
                if opcode in CHAINS and len(user) == 5:
                    if constants.bits(user[4]) != 0:
                        return True
                elif opcode == Op.CompositeExtract:
                    if any(user[4:]):
                        return True
                elif opcode in (Op.Load, Op.CopyObject, Op.Bitcast):
                    copies = {user[2]}
                elif opcode == Op.FunctionCall:
                    copies = self._derived(user, vector) or set()
                elif opcode == Op.Store and self._module.define(user[1])[0] == Op.Variable:
                    copies = {user[1]}
                else:
                    return True
                pending += copies - seen
                seen |= copies
        return False

    def _derived(self, user: Instruction, value: int) -> set[int] | None:
        """The ids that carry `value` on from this use; None if the use consumes it."""
        if user[0] in _DERIVES:
            return {user[2]}
        if user[0] == Op.FunctionCall:
            callee = self._module.functions[user[3]]
            parameters = (i[2] for i in callee[: 3 * len(user)] if i[0] == Op.FunctionParameter)
            return {p for p, given in zip(parameters, user[4:], strict=False) if given == value}
        if user[0] == Op.ReturnValue:
            calls = (call for f in self._returned_by[value] for call in self.users.get(f, ()))
            return {call[2] for call in calls if call[0] == Op.FunctionCall}
        return None

    def _direct_access(self, user: Instruction, pointer: int) -> int:
        if user[0] in _COMPARISONS:
            return 0
        bits = 0
        for position, access in self.pointers_of(user).items():
            if user[position] == pointer:
                bits |= access
        return bits or READ | WRITE | MEASURE | ESCAPES
