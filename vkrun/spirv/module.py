"""A SPIR-V module as a list of instructions with named operands.

This is the only file that knows at which position in an instruction an operand stands.
"""

import functools
import operator
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

from vkrun.base.errors import InputError
from vkrun.spirv.generated_grammar import OPERANDS, Op

MAGIC = 0x07230203
Words = tuple[int, ...]


class MalformedError(InputError):
    """A module breaks the rules of SPIR-V."""


def malformed(cause: str) -> InputError:
    return MalformedError(f"not valid SPIR-V: {cause}")


@functools.cache
def names_of(enum: type) -> dict[int, str]:
    """Return the name of each number in one of the classes of `generated_grammar`."""
    return {n: name for name, n in vars(enum).items() if isinstance(n, int) and name[0] != "_"}


def op_name(opcode: int) -> str:
    return f"Op{names_of(Op).get(opcode, opcode)}"


def encode_string(text: str) -> Words:
    data = text.encode()
    count = len(data) // 4 + 1
    return struct.unpack(f"<{count}I", data.ljust(count * 4, b"\0"))


def _bytes_of_string(words: Sequence[int]) -> bytes:
    text, terminator, _ = struct.pack(f"<{len(words)}I", *words).partition(b"\0")
    if not terminator:
        raise malformed("a string has no end")
    return text


def pairs(words: Words) -> list[tuple[int, int]]:
    """Return the words of an operand that repeats in twos."""
    return list(zip(words[::2], words[1::2], strict=False))


class _Operand(NamedTuple):
    """One operand of an opcode, as the grammar describes it."""

    name: str
    kind: str  # One of the letters in `generated_grammar.OPERANDS`.
    quantifier: str  # "?" if it is optional, "*" if it repeats, and otherwise empty.


class Instruction(Words):
    """The opcode and the operand words. Each opcode has a subclass, which names its operands.

    An optional operand that is absent is None. The annotations list the names that vkrun reads.
    """

    __slots__ = ()
    _grammar: Sequence[_Operand] = ()
    _min_words = 1  # The opcode and the required operands.
    result_words = 0  # How many of the result and its type the opcode has.
    _has_fixed_length = False
    _id_positions: Words = ()
    _ends_with_ids = True

    opcode: int
    result = 0
    result_type = 0
    # Strings.
    name: str
    string: str
    extension: str
    # The header, and annotations.
    capability: int
    memory_model: int
    execution_model: int
    entry_point: int
    interface: Words
    mode: int
    target: int
    targets: Words
    structure_type: int
    member: int
    decoration: int
    decoration_group: int
    parameters: Words  # Those of a decoration, a mode or another enumerant.
    file: int
    line: int
    # Types and constants.
    type: int
    pointer_type: int
    storage_class: int
    width: int
    signedness: int
    floating_point_encoding: int | None
    component_type: int
    component_count: int
    column_type: int
    column_count: int
    element_type: int
    length: int
    member_types: Words
    parameter_types: Words
    rows: int
    columns: int
    dim: int
    sampled: int
    sampled_type: int
    image_type: int
    image_format: int
    depth: int
    arrayed: int
    ms: int
    operation: int
    constituents: Words
    # Memory and values.
    initializer: int | None
    pointer: int
    object: int
    source: int
    base: int
    indexes: Words
    structure: int
    composite: int
    operand_1: int
    operand_2: int
    value: int
    memory: int
    semantics: int
    equal: int
    execution: int
    scope: int
    image: int
    coordinate: int
    texel: int
    image_operands: int | None
    vector_1: int
    components: Words
    set: int
    instruction: int
    memory_layout: int
    stride: int | None
    a: int
    b: int
    c: int
    cooperative_matrix_operands: int | None
    # Control flow.
    function: int
    function_type: int
    arguments: Words
    sources: Words
    condition: int
    target_label: int
    true_label: int
    false_label: int
    merge_block: int
    loop_control: int

    @property
    def operands(self) -> Words:
        """All the words after the result."""
        return self[1 + self.result_words :]

    @property
    def incoming(self) -> list[tuple[int, int]]:
        """Each value of a phi, with the block that it comes from."""
        return pairs(self.sources)

    @property
    def used_ids(self) -> Sequence[int]:
        """The operands that are ids. Any operand of an unknown instruction may be one."""
        ids = [self[position] for position in self._id_positions]
        return [*ids, *self[self._min_words :]] if self._ends_with_ids else ids

    @property
    def has_valid_length(self) -> bool:
        surplus = len(self) - self._min_words
        return surplus == 0 if self._has_fixed_length else surplus >= 0

    def replace(self, **operands: int | str | Words) -> Self:
        """Return a copy with new values for the named operands."""
        for name, value in operands.items():
            start, stop = self._place_of(name)
            words = encode_string(value) if isinstance(value, str) else value
            words = (words,) if isinstance(words, int) else words
            self = self.__class__((*self[:start], *words, *self[stop:]))
        return self

    def replace_id(self, old: int, new: int) -> Self:
        """Return a copy that uses `new` wherever this one uses `old`."""
        words = list(self)
        last_ids = range(self._min_words, len(self) if self._ends_with_ids else 0)
        for position in *self._id_positions, *last_ids:
            if words[position] == old:
                words[position] = new
        return self.__class__(words)

    def _place_of(self, name: str) -> tuple[int, int]:
        start = 1
        for operand in self._grammar:
            if operand.quantifier == "*":
                stop = len(self)
            elif operand.kind == "s" and not (operand.quantifier and start >= len(self)):
                stop = start + len(_bytes_of_string(self[start:])) // 4 + 1
            else:
                stop = start + 1
            if operand.name == name:
                return start, stop
            start = stop
        raise AttributeError(f"{op_name(self.opcode)} has no operand {name}")

    def read(self, operand: _Operand) -> Any:
        """Return an operand whose position depends on those in front of it."""
        start, stop = self._place_of(operand.name)
        words = self[start:stop]
        if operand.quantifier == "*":
            return words
        if not words:
            return None
        return _bytes_of_string(words).decode(errors="replace") if operand.kind == "s" else words[0]


class _UnknownInstruction(Instruction):
    """An instruction that is newer than our grammar."""

    __slots__ = ()
    opcode: Any = property(operator.itemgetter(0))


def _parse_operand(word: str) -> _Operand:
    kind, name = word[0], word[1:].lstrip("?*")
    quantifier = word[1:].removesuffix(name)
    return _Operand(name or {"t": "result_type", "r": "result"}[kind], kind, quantifier)


@functools.cache
def _class_of(opcode: int) -> type[Instruction]:
    """Return an opcode's subclass. It is made on first use: a module has few of the 800."""
    if opcode not in OPERANDS:
        return _UnknownInstruction
    grammar = [*map(_parse_operand, OPERANDS[opcode].split())]
    required = next((n for n, operand in enumerate(grammar) if operand.quantifier), len(grammar))
    # Operands in front of the first string or optional operand always have the same position.
    fixed = next((n for n in range(required) if grammar[n].kind == "s"), required)
    readers = {}
    for number, operand in reversed(list(enumerate(grammar))):
        read: Any = functools.partial(Instruction.read, operand=operand)
        if number < fixed:
            read = operator.itemgetter(1 + number)
        elif number == fixed and operand.quantifier == "*":
            read = operator.itemgetter(slice(1 + number, None))
        readers[operand.name] = property(read)
    shape = {
        "__slots__": (),
        "opcode": opcode,
        "_grammar": grammar,
        "_min_words": 1 + required,
        "result_words": sum(operand.kind in "tr" for operand in grammar),
        "_has_fixed_length": fixed == len(grammar),
        "_id_positions": tuple(1 + n for n in range(fixed) if grammar[n].kind == "i"),
        "_ends_with_ids": {operand.kind for operand in grammar[fixed:]} == {"i"},
    }
    return type(f"Op{opcode}", (Instruction,), readers | shape)


def make(opcode: int, *words: int) -> Instruction:
    """Return an instruction, given its operand words in the order of the grammar."""
    return _class_of(opcode)((opcode, *words))


class Module:
    """Instructions in their order, with indexes of their ids, names and decorations."""

    def __init__(self, version: int, bound: int, instructions: Iterable[Instruction]) -> None:
        self.version_word = version
        self.bound = bound
        self.instructions = list(instructions)
        self.definitions: dict[int, Instruction] = {}
        self.functions: dict[int, list[Instruction]] = {}
        self._by_opcode: dict[int, list[Instruction]] = {}
        self._index()
        self.unknown_opcodes = self._by_opcode.keys() - OPERANDS.keys()
        self._names: dict[tuple[int, int | None], str] = {
            **{(i.target, None): i.name for i in self.find(Op.Name)},
            **{(i.type, i.member): i.name for i in self.find(Op.MemberName)},
        }
        self._decorations: dict[tuple[int, int | None, int], Words] = {
            **{(i.target, None, i.decoration): i.parameters for i in self.find(Op.Decorate)},
            **{
                (i.structure_type, i.member, i.decoration): i.parameters
                for i in self.find(Op.MemberDecorate)
            },
        }

    @property
    def version(self) -> tuple[int, int]:
        return self.version_word >> 16, self.version_word >> 8 & 0xFF

    def to_bytes(self) -> bytes:
        words = [MAGIC, self.version_word, 0, self.bound, 0]
        for instruction in self.instructions:
            words.append(len(instruction) << 16 | instruction.opcode)
            words += instruction[1:]
        return struct.pack(f"<{len(words)}I", *words)

    def find(self, opcode: int) -> Iterator[Instruction]:
        return iter(self._by_opcode.get(opcode, ()))

    def define(self, target: int, *opcodes: int) -> Instruction:
        """Return the instruction that defines an id. It must be one of `opcodes`, if given."""
        instruction = self.definitions.get(target)
        if instruction is None:
            raise malformed(f"id %{target} is used but never defined")
        if opcodes and instruction.opcode not in opcodes:
            raise malformed(
                f"%{target} is an {op_name(instruction.opcode)}, not an {op_name(opcodes[0])}"
            )
        return instruction

    def type_of(self, value: int, *opcodes: int) -> Instruction:
        """Return the declaration of a value's type. It must be one of `opcodes`, if given."""
        return self.define(self.define(value).result_type, *opcodes)

    def pointee(self, pointer: int) -> int:
        return self.type_of(pointer, Op.TypePointer).type

    def storage_class(self, pointer: int) -> int:
        return self.type_of(pointer, Op.TypePointer).storage_class

    def name(self, target: int, member: int | None = None) -> str | None:
        return self._names.get((target, member)) or None

    def has(self, target: int, decoration: int, member: int | None = None) -> bool:
        """Return whether an id, or one of its members, has a decoration."""
        return (target, member, decoration) in self._decorations

    def decoration(self, target: int, decoration: int, member: int | None = None) -> int | None:
        """Return the decoration's first parameter."""
        parameters = self._decorations.get((target, member, decoration))
        return parameters[0] if parameters else None

    def _index(self) -> None:
        body: list[Instruction] | None = None
        for instruction in self.instructions:
            opcode = instruction.opcode
            self._by_opcode.setdefault(opcode, []).append(instruction)
            if instruction.result_words:
                result = instruction.result
                if not 0 < result < self.bound:
                    raise malformed(f"id %{result} is outside the header's bound of {self.bound}")
                if self.definitions.setdefault(result, instruction) is not instruction:
                    raise malformed(f"id %{result} is defined twice")
            if opcode == Op.Function:
                body = self.functions[instruction.result] = []
            if body is not None:
                body.append(instruction)
                if opcode == Op.FunctionEnd:
                    body = None
