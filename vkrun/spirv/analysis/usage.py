"""What an entry point calls, and what it does with its variables."""

from collections import defaultdict
from collections.abc import Container, Iterator

from vkrun.spirv.analysis.constants import Constants
from vkrun.spirv.analysis.pointers import CHAINS
from vkrun.spirv.generated_grammar import ATOMIC_OPS, GlslStd450, Op
from vkrun.spirv.module import Instruction, Module, malformed

# What is done through a pointer. MEASURE is asking for an array's length, and ESCAPES is any use
# that cannot be followed.
READ, WRITE, MEASURE, ESCAPES = 1, 2, 4, 8
_DERIVES = CHAINS | {Op.PtrAccessChain, Op.InBoundsPtrAccessChain, Op.CopyObject, Op.Select, Op.Phi}
_COMPARISONS = frozenset([Op.PtrEqual, Op.PtrNotEqual, Op.PtrDiff])

# By opcode: the name of each pointer operand, and what is done through it.
_ACCESSES: dict[int, dict[str, int]] = {
    **{opcode: {"pointer": READ | WRITE} for opcode in ATOMIC_OPS - {Op.AtomicFlagClear}},
    Op.Load: {"pointer": READ},
    Op.AtomicLoad: {"pointer": READ},
    Op.CooperativeMatrixLoadKHR: {"pointer": READ},
    Op.Store: {"pointer": WRITE},
    Op.AtomicStore: {"pointer": WRITE},
    Op.CooperativeMatrixStoreKHR: {"pointer": WRITE},
    Op.CopyMemory: {"target": WRITE, "source": READ},
    Op.ArrayLength: {"structure": MEASURE},
}
_MODF_AND_FREXP = GlslStd450.Modf, GlslStd450.Frexp  # These write through their last argument.


class Usage:
    """The functions that one entry point reaches, and the uses of each id in them."""

    def __init__(self, module: Module, entry: int) -> None:
        self._module = module
        self.functions = _reachable_functions(module, entry)  # Callees come before their callers.
        users = defaultdict(list)
        self._returned_by: dict[int, list[int]] = defaultdict(list)
        sets = {each.result: each.name for each in module.find(Op.ExtInstImport)}
        debug_sets = {target for target, name in sets.items() if name.startswith("NonSemantic.")}
        self.glsl_sets = {target for target, name in sets.items() if name == GlslStd450.IMPORT_NAME}
        for function in self.functions:
            for instruction in module.functions[function]:
                if instruction.opcode == Op.ReturnValue:
                    self._returned_by[instruction.value].append(function)
                if instruction.opcode != Op.ExtInst or instruction.set not in debug_sets:
                    for target in set(instruction.used_ids):
                        users[target].append(instruction)
        self.users: dict[int, list[Instruction]] = dict(users)

    def instructions(self) -> Iterator[Instruction]:
        for function in self.functions:
            yield from self._module.functions[function]

    def pointers_of(self, instruction: Instruction) -> list[tuple[int, int]]:
        """Return each pointer through which an instruction reaches memory, and its access."""
        if instruction.opcode == Op.ExtInst:
            if instruction.set in self.glsl_sets and instruction.instruction in _MODF_AND_FREXP:
                _, *pointers = instruction.arguments or [0]
                return [(pointer, WRITE) for pointer in pointers]
            return []
        accesses = _ACCESSES.get(instruction.opcode)
        if accesses is None:
            return []
        return [(getattr(instruction, name), access) for name, access in accesses.items()]

    def access(self, variable: int) -> int:
        """Return a variable's access bits. A pointer that cannot be followed sets them all."""
        bits = 0
        for user, pointer in self.final_uses(variable):
            if user.opcode not in _COMPARISONS:
                direct = sum(access for used, access in self.pointers_of(user) if used == pointer)
                bits |= direct or READ | WRITE | MEASURE | ESCAPES
        return bits

    def final_uses(
        self, variable: int, also_through: Container[int] = ()
    ) -> Iterator[tuple[Instruction, int]]:
        """Yield each instruction that consumes a value derived from a variable, and that value."""
        seen, pending = {variable}, [variable]
        while pending:
            for user in self.users.get(value := pending.pop(), ()):
                found = {user.result} if user.opcode in also_through else self.derived(user, value)
                if found is None:
                    yield user, value
                else:
                    pending += found - seen
                    seen |= found

    def reads_past_x(self, variable: int, constants: Constants) -> bool:
        """Return whether anything but the first component of a built-in vector can matter."""
        seen, pending = {variable}, [variable]
        while pending:
            vector = pending.pop()
            for user in self.users.get(vector, ()):
                opcode, copies = user.opcode, set()
                if opcode in CHAINS and len(user.indexes) == 1:
                    if constants.bits(*user.indexes) != 0:
                        return True
                elif opcode == Op.CompositeExtract:
                    if any(user.indexes):
                        return True
                elif opcode in (Op.Load, Op.CopyObject, Op.Bitcast):
                    copies = {user.result}
                elif opcode == Op.FunctionCall:
                    copies = self.derived(user, vector) or set()
                elif opcode == Op.Store and self._module.define(user.pointer).opcode == Op.Variable:
                    copies = {user.pointer}
                else:
                    return True
                pending += copies - seen
                seen |= copies
        return False

    def derived(self, user: Instruction, value: int) -> set[int] | None:
        """Return the ids to which a use forwards `value`, or None if it consumes it."""
        if user.opcode in _DERIVES:
            return {user.result}
        if user.opcode == Op.FunctionCall:
            # The parameters come first in a function, with at most some debug lines between them.
            head = self._module.functions[user.function][: 3 * len(user)]
            parameters = (each.result for each in head if each.opcode == Op.FunctionParameter)
            pairs = zip(parameters, user.arguments, strict=False)
            return {parameter for parameter, given in pairs if given == value}
        if user.opcode == Op.ReturnValue:
            calls = (call for f in self._returned_by[value] for call in self.users.get(f, ()))
            return {call.result for call in calls if call.opcode == Op.FunctionCall}
        return None


def _reachable_functions(module: Module, entry: int) -> list[int]:
    order: dict[int, None] = {}
    active = {entry}
    stack = [(entry, _callees(module, entry))]
    while stack:
        function, callees = stack[-1]
        callee = next(callees, None)
        if callee is None:
            order[function] = None
            active.remove(function)
            stack.pop()
        elif callee in active:
            raise malformed(f"the function %{callee} is recursive")
        elif callee not in order:
            active.add(callee)
            stack.append((callee, _callees(module, callee)))
    return list(order)


def _callees(module: Module, function: int) -> Iterator[int]:
    body = module.functions[module.define(function, Op.Function).result]
    return (each.function for each in body if each.opcode == Op.FunctionCall)
