"""Where the device addresses that a kernel follows come from."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from vkrun.spirv.analysis.facts import Analysis
from vkrun.spirv.analysis.pointers import CHAINS
from vkrun.spirv.analysis.usage import WRITE, Usage
from vkrun.spirv.generated_grammar import Op, StorageClass
from vkrun.spirv.module import Instruction

Indices = tuple[int | None, ...]  # They lead into a composite. None is chosen at run time.
_Part = tuple[int, Indices]  # A part of a value, or of a variable.
_OFFSETS = CHAINS | {Op.PtrAccessChain, Op.InBoundsPtrAccessChain}
_COPIES = frozenset([Op.CopyObject, Op.CopyLogical])
# An address may be any operand of these. No other arithmetic keeps it an address.
_ARITHMETIC = frozenset(
    [
        *(Op.Bitcast, Op.ConvertPtrToU, Op.ConvertUToPtr, Op.IAdd, Op.ISub, Op.IAddCarry),
        *(Op.ISubBorrow, Op.BitwiseAnd, Op.BitwiseOr, Op.CompositeConstruct, Op.VectorShuffle),
    ]
)
_LOCAL = StorageClass.Function, StorageClass.Private, StorageClass.Workgroup
_BOUND = StorageClass.StorageBuffer, StorageClass.Uniform
_MAX_DEPTH = 16  # Deeper indices are dropped, so that a loop cannot add them for ever.


class AddressOrigins(NamedTuple):
    """The places that may hold an address."""

    pushed: frozenset[int] = frozenset()  # The numbers of 64-bit members of the push constants.
    variables: frozenset[int] = frozenset()  # Those of bindings.
    in_pointed_memory: bool = False  # Whether memory that an address leads to may hold another.
    is_incomplete: bool = False  # Whether one comes from anywhere else, as from an array's element.

    @property
    def are_all_pushed(self) -> bool:
        return not (self.variables or self.in_pointed_memory or self.is_incomplete)

    def __or__(self, other: "AddressOrigins") -> "AddressOrigins":
        return AddressOrigins(*(a | b for a, b in zip(self, other, strict=True)))  # type: ignore[operator]


class AddressFlow:
    """Follows values backwards through arithmetic, composites, calls and local variables."""

    def __init__(self, analysis: Analysis, usage: Usage) -> None:
        self._analysis, self._module, self._usage = analysis, analysis.module, usage
        self._arguments = defaultdict[int, list[int]](list)  # What each parameter may be given.
        self._returned = defaultdict[int, list[int]](list)  # By function.
        self._accesses: list[tuple[int, bool]] = []  # Each address, and whether it is written.
        stores = []
        for function in usage.functions:
            for each in self._module.functions[function]:
                if each.opcode == Op.ReturnValue:
                    self._returned[function].append(each.value)
                elif each.opcode == Op.FunctionCall:
                    self._note_call(each)
                elif each.opcode == Op.Store:
                    stores.append(each)
                self._accesses += [
                    (pointer, bool(access & WRITE))
                    for pointer, access in usage.pointers_of(each)
                    if self._module.storage_class(pointer) == StorageClass.PhysicalStorageBuffer
                ]
        self._stores = stores
        self._stored = defaultdict[int, list[tuple[Indices, int]]](list)  # By local variable.
        for each in stores:
            if self._module.storage_class(each.pointer) in _LOCAL:
                for variable, indices in self._places(each.pointer):
                    self._stored[variable].append((indices, each.object))
        self._known: dict[int, AddressOrigins] = {}

    def followed(self, only_written: bool = False) -> AddressOrigins:
        """Return the origins of the addresses at which the kernel reads or writes."""
        total = AddressOrigins()
        for pointer, is_written in self._accesses:
            if is_written or not only_written:
                found = self._origins_of(pointer)
                total |= found if any(found) else AddressOrigins(is_incomplete=True)
        return total

    def holders(self) -> AddressOrigins:
        """Return the origins of the followed addresses, and the memory that those are stored to."""
        total = followed = self.followed()
        for store in self._stores if any(followed) else ():
            kind = self._module.type_of(store.object)
            if self._module.storage_class(store.pointer) in _LOCAL or not self._is_wide(kind):
                continue
            if (
                self._origins_of(store.object).pushed & followed.pushed
                or not followed.are_all_pushed
            ):
                total |= self._memory_at(store.pointer)
        return total

    def pointees(self, member: int) -> set[int]:
        """Return the types of the pointers that a member of the push constants is converted to."""
        return {
            self._module.pointee(each.result)
            for each in self._usage.instructions()
            if each.opcode in (Op.ConvertUToPtr, Op.Bitcast)
            and self._module.type_of(each.result).opcode == Op.TypePointer
            and member in self._origins_of(each.result).pushed
        }

    def _is_wide(self, kind: Instruction) -> bool:
        """Return whether a type has a pointer or a 64-bit integer in it."""
        if kind.opcode == Op.TypeStruct:
            return any(self._is_wide(self._module.define(each)) for each in kind.member_types)
        if kind.opcode == Op.TypeArray:
            return self._is_wide(self._module.define(kind.element_type))
        return kind.opcode == Op.TypePointer or (kind.opcode == Op.TypeInt and kind.width == 64)

    def _note_call(self, call: Instruction) -> None:
        body = self._module.functions[call.function]
        head = body[: 3 * len(call)]  # At most some debug lines stand among the parameters.
        parameters = (each.result for each in head if each.opcode == Op.FunctionParameter)
        for parameter, given in zip(parameters, call.arguments, strict=False):
            self._arguments[parameter].append(given)

    def _places(self, pointer: int) -> Iterator[_Part]:
        """Yield each variable that a pointer may lead into. No function is recursive."""
        path = self._analysis.pointers.from_root(pointer)
        indices = tuple(each.value for each in path.subscripts)
        if path.variable not in self._arguments:
            yield path.variable, indices
        for given in dict.fromkeys(self._arguments.get(path.variable, ())):
            yield from ((root, outer + indices) for root, outer in self._places(given))

    def _memory_at(self, pointer: int) -> AddressOrigins:
        if self._module.storage_class(pointer) == StorageClass.PhysicalStorageBuffer:
            return AddressOrigins(in_pointed_memory=True)
        is_bound = self._module.storage_class(pointer) in _BOUND
        return AddressOrigins(variables=frozenset(x for x, _ in self._places(pointer) if is_bound))

    def _origins_of(self, value: int) -> AddressOrigins:
        seen: set[_Part] = set()
        while (source := self._module.define(value)).opcode in _OFFSETS and (value, ()) not in seen:
            seen.add((value, ()))
            value = source.operands[0]
        if value not in self._known:
            found, pending = AddressOrigins(), list[_Part]([(value, ())])
            while pending:
                for earlier in self._sources(*pending.pop()):
                    if isinstance(earlier, AddressOrigins):
                        found |= earlier
                    elif earlier not in seen:
                        seen.add(earlier)
                        pending.append(earlier)
            self._known[value] = found
        return self._known[value]

    def _sources(self, value: int, part: Indices) -> Iterable[_Part | AddressOrigins]:
        """Return what a part of a value is made from."""
        source = self._module.define(value)
        opcode, same = source.opcode, list[int]()
        if opcode == Op.Load:
            return self._loaded(source.pointer, part)
        if opcode == Op.CompositeExtract:
            return [(source.composite, (*source.indexes, *part)[:_MAX_DEPTH])]
        if opcode == Op.CompositeInsert:
            is_inserted = _may_overlap(source.indexes, part)
            inserted = [(source.object, part[len(source.indexes) :])] * is_inserted
            return [(source.composite, part), *inserted]
        if opcode == Op.CompositeConstruct and self._module.type_of(value).opcode != Op.TypeVector:
            items = enumerate(source.constituents)
            return [(each, part[1:]) for n, each in items if _may_overlap((n,), part)]
        if opcode in _ARITHMETIC:
            return [(each, ()) for each in source.used_ids if each != source.result_type]
        if opcode in _OFFSETS or opcode in _COPIES:
            same = list(source.operands[:1])
        elif opcode == Op.Phi:
            same = [each for each, _ in source.incoming]
        elif opcode == Op.Select:
            _, *same = source.operands
        elif opcode == Op.FunctionCall:
            same = self._returned[source.function]
        elif opcode == Op.FunctionParameter:
            same = self._arguments.get(value, [])
        return [(each, part) for each in same]

    def _loaded(self, pointer: int, part: Indices) -> Iterator[_Part | AddressOrigins]:
        storage = self._module.storage_class(pointer)
        if storage != StorageClass.PushConstant and storage not in _LOCAL:
            yield self._memory_at(pointer)
            return
        for variable, indices in self._places(pointer):
            wanted = (*indices, *part)[:_MAX_DEPTH]
            if storage == StorageClass.PushConstant:
                yield self._pushed(variable, wanted)
            for stored, value in self._stored.get(variable, ()):
                if _may_overlap(stored, wanted):
                    yield value, wanted[len(stored) :]

    def _pushed(self, variable: int, indices: Indices) -> AddressOrigins:
        block = self._module.define(self._module.pointee(variable))
        if len(indices) == 1 and indices[0] is not None and block.opcode == Op.TypeStruct:
            kinds = [self._module.define(each) for each in block.member_types[indices[0] :][:1]]
            if any(x.opcode in (Op.TypePointer, Op.TypeInt) and self._is_wide(x) for x in kinds):
                return AddressOrigins(pushed=frozenset([indices[0]]))
        return AddressOrigins(is_incomplete=True)


def _may_overlap(one: Iterable[int | None], other: Indices) -> bool:
    return all(a is None or b is None or a == b for a, b in zip(one, other, strict=False))
