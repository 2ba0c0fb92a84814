"""Which local variables may be read before they are written. Only those are tracked at run time."""

from collections import defaultdict
from collections.abc import Iterator

from vkrun.instruments.sanitizer.checked_code import CheckedCode
from vkrun.spirv.analysis.accesses import Access
from vkrun.spirv.analysis.flow import ControlFlow
from vkrun.spirv.analysis.usage import ESCAPES
from vkrun.spirv.generated_grammar import Op, StorageClass
from vkrun.spirv.module import Instruction

_COMPOSITES = Op.TypeArray, Op.TypeStruct, Op.TypeMatrix, Op.TypeVector


class Definedness:
    """Finds the variables and pointer parameters to track, and the loads that only copy them."""

    def __init__(self, code: CheckedCode) -> None:
        self._code, module = code, code.module
        self._local = {id(x.instruction): x for x in code.accesses if x.space == "local"}
        self._passed = {
            each for call in module.find(Op.FunctionCall) for each in call.arguments
        } | {each.result for each in module.find(Op.FunctionParameter)}
        self.copies = {x.instruction.result for x in self._local.values() if self._is_copy(x)}
        # Where a variable's missing value can go: a parameter, or the target of a copy.
        receivers: dict[int, set[int]] = defaultdict(set)
        read_early: set[int] = set()
        for function in code.usage.functions:
            read_early.update(self._read_early(function))
            for instruction in module.functions[function]:
                for variable, receiver in self._forwarded(instruction):
                    receivers[variable].add(receiver)
        pending = [each for each in read_early if self._starts_empty(each)]
        self.followed = set(pending)
        while pending:
            fresh = receivers[pending.pop()] - self.followed
            pending += fresh
            self.followed |= fresh

    def parameters_of(self, call: Instruction) -> Iterator[tuple[int, int]]:
        """Yield each local variable that a call passes, and the parameter that takes it."""
        module = self._code.module
        body = module.functions[call.function]
        parameters = (each.result for each in body if each.opcode == Op.FunctionParameter)
        for argument, parameter in zip(call.arguments, parameters, strict=False):
            kind = module.type_of(argument)
            locals_ = StorageClass.Function, StorageClass.Private
            if kind.opcode == Op.TypePointer and kind.storage_class in locals_:
                yield argument, parameter

    def _is_copy(self, access: Access) -> bool:
        """Return whether a load only copies its value, which may then be missing without a fault.

        Compilers copy each `out` argument, set or not, and a struct may be set only in part.
        """
        code, load = self._code, access.instruction
        users = code.usage.users.get(load.result, ()) if load.opcode == Op.Load else ()
        targets = [self._local.get(id(x)) if x.opcode == Op.Store else None for x in users]
        if not (targets and all(targets)):
            return False
        ends = {each.path.variable for each in (access, *targets) if each}
        return bool(ends & self._passed) or code.module.type_of(load.result).opcode in _COMPOSITES

    def _forwarded(self, instruction: Instruction) -> Iterator[tuple[int, int]]:
        """Yield each variable whose value a call or a copy passes on, and what receives it."""
        if instruction.opcode == Op.FunctionCall:
            for argument, parameter in self.parameters_of(instruction):
                yield self._code.analysis.pointers.from_root(argument).variable, parameter
        elif instruction.opcode == Op.Store and instruction.object in self.copies:
            source = self._local[id(self._code.module.define(instruction.object))]
            yield source.path.variable, self._local[id(instruction)].path.variable

    def _starts_empty(self, variable: int) -> bool:
        code = self._code
        if not code.is_variable(variable) or code.module.define(variable).initializer:
            return False
        return not code.usage.access(variable) & ESCAPES

    def _read_early(self, function: int) -> Iterator[int]:
        """Yield the variables that some path reads before it has stored the whole of them."""
        flow = ControlFlow(self._code.module, function)
        first = next(iter(flow.blocks))
        surely_set: dict[int, frozenset[int]] = {first: frozenset()}
        pending = [first]
        while pending:
            label = pending.pop()
            known = set(surely_set[label])
            for instruction in flow.blocks[label]:
                if instruction.opcode == Op.FunctionCall:
                    passed = (x for x, _ in self._forwarded(instruction))
                    yield from (variable for variable in passed if variable not in known)
                elif access := self._local.get(id(instruction)):
                    if access.kind != "write" and access.path.variable not in known:
                        yield access.path.variable
                    elif access.kind == "write" and not access.path.subscripts:
                        known.add(access.path.variable)
            for following in flow.successors[label]:
                common = frozenset(known.intersection(surely_set.get(following, known)))
                if surely_set.get(following) != common:
                    surely_set[following] = common
                    pending.append(following)
