"""Following a pointer back to its variable, and keeping its indices inside their arrays."""

from collections.abc import Iterator
from typing import NamedTuple

from vkrun.base.errors import UnsupportedError
from vkrun.spirv.analysis.reflect import Reflector
from vkrun.spirv.analysis.usage import CHAINS, ESCAPES, Usage
from vkrun.spirv.builder import Editor
from vkrun.spirv.generated_grammar import Op, StorageClass
from vkrun.spirv.interface import Binding
from vkrun.spirv.module import Instruction, malformed, type_of

LAST_BOUND_ELEMENT = -1  # As a limit for `confine`: read it from the descriptor.


class Step(NamedTuple):
    """One index of an access chain."""

    id: int
    composite: Instruction  # The type that it selects from.
    length: int | None  # None for a runtime array.


class Access(NamedTuple):
    variable: int
    steps: list[Step]

    @property
    def indices(self) -> list[int]:
        return [step.id for step in self.steps]


class Indexer:
    def __init__(self, reflector: Reflector, editor: Editor) -> None:
        self._module = reflector.module
        self._constants = reflector.constants
        self._editor = editor

    def storage_class(self, pointer: int) -> int:
        return self._module.define(type_of(self._module.define(pointer)), Op.TypePointer)[2]

    def trace(self, pointer: int) -> Access | None:
        """None if the pointer is a parameter or is chosen at run time."""
        indices: tuple[int, ...] = ()
        seen = set()
        source = self._module.define(pointer)
        while source[0] in CHAINS or source[0] == Op.CopyObject:
            if source[2] in seen:
                raise malformed(f"the pointer %{pointer} is derived from itself")
            seen.add(source[2])
            indices = source[4:] + indices
            source = self._module.define(source[3])
        if source[0] != Op.Variable:
            return None
        return Access(source[2], list(self._steps(self._module.pointee(source[2]), indices)))

    def _steps(self, current: int, indices: tuple[int, ...]) -> Iterator[Step]:
        composites = Op.TypeArray, Op.TypeRuntimeArray, Op.TypeVector, Op.TypeMatrix, Op.TypeStruct
        for index in indices:
            composite = self._module.define(current, *composites)
            if composite[0] == Op.TypeStruct:
                member = self._constants.integer(index)
                if member >= len(composite) - 2:
                    raise malformed(f"the struct %{current} has no member {member}")
                yield Step(index, composite, len(composite) - 2)
                current = composite[2 + member]
                continue
            if composite[0] == Op.TypeArray:
                yield Step(index, composite, self._constants.integer(composite[3]))
            else:
                yield Step(index, composite, composite[3] if len(composite) > 3 else None)
            current = composite[2]

    def is_safe(self, step: Step) -> bool:
        value = self._constants.bits(step.id)
        return value is not None and step.length is not None and value < step.length

    def is_last_member(self, access: Access, level: int) -> bool:
        """Whether this step indexes the last member of the variable's block."""
        block = access.steps[0]
        members = block.composite[2:]
        return level == 1 and self._constants.bits(block.id) == len(members) - 1

    def as_uint(self, code: list[Instruction], index: int) -> int:
        """The index in 32 bits. One that does not fit stays out of every bound."""
        editor = self._editor
        kind = self._module.define(type_of(self._module.define(index)), Op.TypeInt)
        if kind[2] < 32:
            return editor.emit(code, Op.SConvert, editor.uint, index)
        if kind[2] == 32:
            return editor.emit(code, Op.Bitcast, editor.uint, index) if kind[3] else index
        largest = editor.declare(Op.Constant, kind[1], 0xFFFFFFFF, 0)
        fits = editor.emit(code, Op.ULessThan, editor.boolean, index, largest)
        narrow = editor.emit(code, Op.UConvert, editor.uint, index)
        return editor.emit(code, Op.Select, editor.uint, fits, narrow, editor.constant(-1))

    def runtime_length(self, code: list[Instruction], access: Access, indices: list[int]) -> int:
        """The length of the runtime array that `indices` lead to."""
        editor, block = self._editor, access.variable
        if not indices:
            raise UnsupportedError("an array of buffers without a size cannot be bounds-checked")
        if len(indices) > 1:
            struct = access.steps[len(indices) - 1].composite[1]
            pointer_type = editor.declare(Op.TypePointer, self.storage_class(block), struct)
            block = editor.emit(code, Op.AccessChain, pointer_type, block, *indices[:-1])
        member = self._constants.integer(indices[-1])
        return editor.emit(code, Op.ArrayLength, editor.uint, block, member)

    def chain(self, code: list[Instruction], like: int, variable: int, indices: list[int]) -> int:
        """A pointer of the same type as `like`."""
        pointer_type = type_of(self._module.define(like))
        return self._editor.emit(code, Op.AccessChain, pointer_type, variable, *indices)


def spare_bytes(binding: Binding) -> int:
    """What `confine` needs behind a buffer: room for one more element, wherever the data ends."""
    return 2 * binding.last_array.stride if binding.last_array else 0


def confine(reflector: Reflector, editor: Editor, usage: Usage, limits: dict[int, int]) -> None:
    """Keep the indices of some variables from reaching memory that is not the argument's.

    An index past the last array of a buffer stops at the variable's limit. Either a spare element
    is there, or robust buffer access drops the access, so a stray write is lost. Any other index
    stops at its array's end.
    """
    if any(usage.access(variable) & ESCAPES for variable in limits):
        raise UnsupportedError("a buffer is used in a way that cannot be traced")
    indexer = Indexer(reflector, editor)
    reachable = {id(instruction) for instruction in usage.instructions()}

    def confined(code: list[Instruction], pointer: int) -> int:
        access = indexer.trace(pointer)
        if access is None:
            raise UnsupportedError("a buffer is reached through a pointer that cannot be traced")
        indices, limit = access.indices, limits.get(access.variable)
        for level, step in enumerate(access.steps):
            if limit is None or indexer.is_safe(step):
                continue
            is_last = indexer.is_last_member(access, level)
            if step.length is not None and not (is_last and step.composite[0] == Op.TypeArray):
                last = editor.constant(step.length - 1)
            elif limit == LAST_BOUND_ELEMENT and step.length is None:
                length = indexer.runtime_length(code, access, indices[:level])
                last = editor.emit(code, Op.ISub, editor.uint, length, editor.constant(1))
            else:
                last = editor.constant(limit)
            index = indexer.as_uint(code, step.id)
            inside = editor.emit(code, Op.ULessThan, editor.boolean, index, last)
            indices[level] = editor.emit(code, Op.Select, editor.uint, inside, index, last)
        return indexer.chain(code, pointer, access.variable, indices) if code else pointer

    def rewrite(instruction: Instruction) -> list[Instruction] | None:
        if instruction[0] == Op.ArrayLength or id(instruction) not in reachable:
            return None
        code: list[Instruction] = []
        words = list(instruction)
        for position in usage.pointers_of(instruction):
            kind = indexer.storage_class(words[position])
            if kind in (StorageClass.StorageBuffer, StorageClass.Uniform):
                chain: list[Instruction] = []
                words[position] = confined(chain, words[position])
                code += chain
        return [*code, tuple(words)] if code else None

    editor.replace_code(rewrite)
