"""Which values and local variables poison can reach. Only those get a shadow at run time."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator

from vkrun.instruments.sanitizer.checked_code import CheckedCode
from vkrun.spirv.analysis.accesses import Access, Located
from vkrun.spirv.generated_grammar import Op, StorageClass
from vkrun.spirv.module import Instruction

_ROOTS = Op.Variable, Op.FunctionParameter
_LOCAL = StorageClass.Function, StorageClass.Private


def contents_of(root: int) -> int:
    """Return the node for what a local variable or a pointer parameter holds."""
    return -root


def stored_by(instruction: Instruction) -> int | None:
    """Return the value that a store writes, or from which `modf` or `frexp` compute theirs."""
    if instruction.opcode == Op.ExtInst:
        return next(iter(instruction.arguments), None)
    return instruction.object if instruction.opcode == Op.Store else None


class ValueFlow:
    """A graph of where values go. A node is an id, or `contents_of` one.

    A function's id stands for what it returns.
    """

    def __init__(self, code: CheckedCode) -> None:
        self._code = code
        self._successors: dict[int, list[int]] = defaultdict(list)
        for function, places in code.places.items():
            for place in places:
                for source, target in self._edges(function, place):
                    self._successors[source].append(target)
        for opcode in Op.ConstantComposite, Op.SpecConstantComposite, Op.SpecConstantOp:
            for each in code.module.find(opcode):
                for part in each.parameters if opcode == Op.SpecConstantOp else each.constituents:
                    self._successors[part].append(each.result)

    def reached_from(self, sources: Iterable[int]) -> set[int]:
        pending = [*sources]
        seen = set(pending)
        while pending:
            fresh = set(self._successors.get(pending.pop(), ())) - seen
            pending += fresh
            seen |= fresh
        return seen

    def local_root(self, access: Access) -> int | None:
        """Return the local variable or parameter that an access goes to, if it is one."""
        root = access.path.variable
        is_known = access.space == "local" and self._code.module.define(root).opcode in _ROOTS
        return root if is_known else None

    def arguments_of(self, call: Instruction) -> Iterator[tuple[int, int, bool]]:
        """Yield each argument of a call, its parameter, and whether it points to local memory."""
        module = self._code.module
        for argument, parameter in zip(
            call.arguments, self.parameters_of(call.function), strict=True
        ):
            kind = module.type_of(argument)
            yield (
                argument,
                parameter,
                kind.opcode == Op.TypePointer and kind.storage_class in _LOCAL,
            )

    def parameters_of(self, function: int) -> Iterator[int]:
        for each in self._code.module.functions[function]:
            if each.opcode == Op.Label:
                return
            if each.opcode == Op.FunctionParameter:
                yield each.result

    def _edges(self, function: int, place: Located) -> Iterator[tuple[int, int]]:
        instruction = place.instruction
        roots = [(self.local_root(each), each.writes) for each in place.accesses]
        read = [contents_of(root) for root, writes in roots if root and not writes]
        written = [contents_of(root) for root, writes in roots if root and writes]
        stored = [value] if (value := stored_by(instruction)) else []
        yield from itertools.product(read + stored, written)
        if instruction.opcode == Op.Load:
            yield from itertools.product(read, [instruction.result])
        if place.accesses and instruction.opcode != Op.ExtInst:
            return
        if instruction.opcode == Op.FunctionCall:
            yield instruction.function, instruction.result
            for argument, parameter, is_local in self.arguments_of(instruction):
                if is_local:
                    root = self._code.analysis.pointers.from_root(argument).variable
                    yield contents_of(root), contents_of(parameter)
                    yield contents_of(parameter), contents_of(root)
                else:
                    yield argument, parameter
        elif instruction.opcode == Op.ReturnValue:
            yield instruction.value, function
        elif instruction.result_type and instruction.opcode not in _ROOTS:
            yield from ((each, instruction.result) for each in instruction.used_ids)
