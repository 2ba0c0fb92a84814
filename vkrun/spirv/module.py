"""A SPIR-V binary as a list of instructions, with its ids indexed."""

import struct
from collections.abc import Iterable, Iterator, Sequence

from vkrun.base.errors import InputError
from vkrun.spirv.generated_grammar import SIGNATURES, Op

# The opcode, then the operand words.
Instruction = tuple[int, ...]

MAGIC = 0x07230203
MAX_MODULE_BYTES = 64 << 20
MAX_ID_BOUND = 4_194_303  # SPIR-V's own universal limit.
_HEADER_WORDS = 5


def malformed(cause: str) -> InputError:
    return InputError(f"not valid SPIR-V: {cause}")


def op_name(opcode: int) -> str:
    names = (name for name, value in vars(Op).items() if value == opcode and name[0] != "_")
    return f"Op{next(names, opcode)}"


def decode_string(words: Sequence[int]) -> tuple[str, int]:
    """The string at the start of `words`, and how many words it takes."""
    text, terminator, _ = struct.pack(f"<{len(words)}I", *words).partition(b"\0")
    if not terminator:
        raise malformed("a string has no end")
    return text.decode(errors="replace"), len(text) // 4 + 1


def encode_string(text: str) -> tuple[int, ...]:
    data = text.encode()
    count = len(data) // 4 + 1
    return struct.unpack(f"<{count}I", data.ljust(count * 4, b"\0"))


class _Form:
    """Where the operands of one opcode stand."""

    def __init__(self, signature: str) -> None:
        required, _, rest = signature.partition("|")
        self.least = len(required) + 1
        self.fixed = not rest and "s" not in required
        self.typed = required.startswith("t")
        self.result = required.find("r") + 1
        self.ids = [i + 1 for i, letter in enumerate(required.split("s")[0]) if letter == "i"]
        self.more_ids = rest == "i" and "s" not in required


_FORMS = {signature: _Form(signature) for signature in set(SIGNATURES.values())}
_FORM_OF = {opcode: _FORMS[signature] for opcode, signature in SIGNATURES.items()}


def result_of(instruction: Instruction) -> int:
    """The id that the instruction defines, or 0."""
    form = _FORM_OF.get(instruction[0])
    return instruction[form.result] if form and form.result else 0


def type_of(instruction: Instruction) -> int:
    """The id of the result's type, or 0."""
    form = _FORM_OF.get(instruction[0])
    return instruction[1] if form and form.typed else 0


def used_ids(instruction: Instruction) -> Sequence[int]:
    """The operands that are ids. Any operand of an unknown instruction may be one."""
    form = _FORM_OF.get(instruction[0])
    if form is None:
        return instruction[1:]
    ids = [instruction[position] for position in form.ids]
    return [*ids, *instruction[form.least :]] if form.more_ids else ids


class Module:
    def __init__(self, version: int, bound: int, instructions: Iterable[Instruction]) -> None:
        self.version_word = version
        self.bound = bound
        self.instructions = list(instructions)
        self.definitions: dict[int, Instruction] = {}
        self.functions: dict[int, list[Instruction]] = {}
        self.unknown_opcodes: set[int] = set()
        self.names: dict[tuple[int, int | None], str] = {}
        self._decorations: dict[tuple[int, int | None, int], Instruction] = {}
        self._index()

    @property
    def version(self) -> tuple[int, int]:
        return self.version_word >> 16, self.version_word >> 8 & 0xFF

    def to_bytes(self) -> bytes:
        words = [MAGIC, self.version_word, 0, self.bound, 0]
        for instruction in self.instructions:
            words.append(len(instruction) << 16 | instruction[0])
            words += instruction[1:]
        return struct.pack(f"<{len(words)}I", *words)

    def find(self, opcode: int) -> Iterator[Instruction]:
        return (instruction for instruction in self.instructions if instruction[0] == opcode)

    def define(self, target: int, *opcodes: int) -> Instruction:
        """The instruction that defines an id, which must be one of `opcodes` if any are given."""
        instruction = self.definitions.get(target)
        if instruction is None:
            raise malformed(f"id %{target} is used but never defined")
        if opcodes and instruction[0] not in opcodes:
            raise malformed(
                f"%{target} is an {op_name(instruction[0])}, not an {op_name(opcodes[0])}"
            )
        return instruction

    def pointee(self, pointer: int) -> int:
        return self.define(type_of(self.define(pointer)), Op.TypePointer)[3]

    def name(self, target: int, member: int | None = None) -> str | None:
        return self.names.get((target, member)) or None

    def has(self, target: int, decoration: int, member: int | None = None) -> bool:
        return (target, member, decoration) in self._decorations

    def decoration(self, target: int, decoration: int, member: int | None = None) -> int | None:
        """The decoration's first operand."""
        operands = self._decorations.get((target, member, decoration))
        return operands[0] if operands else None

    def _index(self) -> None:
        body: list[Instruction] | None = None
        for instruction in self.instructions:
            opcode = instruction[0]
            if opcode not in _FORM_OF:
                self.unknown_opcodes.add(opcode)
            elif _FORM_OF[opcode].result:
                result = result_of(instruction)
                if not 0 < result < self.bound:
                    raise malformed(f"id %{result} is outside the header's bound of {self.bound}")
                if self.definitions.setdefault(result, instruction) is not instruction:
                    raise malformed(f"id %{result} is defined twice")
            if opcode == Op.Function:
                body = self.functions[instruction[2]] = []
            if body is not None:
                body.append(instruction)
                if opcode == Op.FunctionEnd:
                    body = None
            elif opcode == Op.Name:
                self.names[instruction[1], None] = decode_string(instruction[2:])[0]
            elif opcode == Op.MemberName:
                self.names[instruction[1], instruction[2]] = decode_string(instruction[3:])[0]
            elif opcode == Op.Decorate:
                self._decorations[instruction[1], None, instruction[2]] = instruction[3:]
            elif opcode == Op.MemberDecorate:
                self._decorations[instruction[1], instruction[2], instruction[3]] = instruction[4:]


def parse(code: bytes) -> Module:
    """Read a binary of either byte order."""
    if len(code) > MAX_MODULE_BYTES:
        raise InputError(f"the module has {len(code):,} bytes; the limit is {MAX_MODULE_BYTES:,}")
    order = {MAGIC.to_bytes(4, "little"): "<", MAGIC.to_bytes(4, "big"): ">"}.get(code[:4])
    if order is None:
        raise malformed("it does not start with SPIR-V's magic number" if code else "it is empty")
    if len(code) % 4 or len(code) < _HEADER_WORDS * 4:
        raise malformed(f"it is truncated: {len(code)} bytes are not a header and whole words")
    words = struct.unpack(f"{order}{len(code) // 4}I", code)
    _, version, _, bound, _ = words[:_HEADER_WORDS]
    if version not in range(0x10000, 0x10700, 0x100):
        raise malformed(f"version {version >> 16}.{version >> 8 & 0xFF} is not one of 1.0 to 1.6")
    if bound > MAX_ID_BOUND:
        raise InputError(f"the module's id bound is {bound:,}; the limit is {MAX_ID_BOUND:,}")
    return Module(version, bound, _without_groups(list(_split(words))))


def _split(words: tuple[int, ...]) -> Iterator[Instruction]:
    position = _HEADER_WORDS
    while position < len(words):
        count, opcode = divmod(words[position], 1 << 16)
        if position + count > len(words):
            raise malformed(f"it is truncated inside the {op_name(opcode)} at word {position}")
        form = _FORM_OF.get(opcode)
        if not count or (form and (count < form.least or (form.fixed and count > form.least))):
            raise malformed(f"the {op_name(opcode)} at word {position} has a length of {count}")
        yield (opcode, *words[position + 1 : position + count])
        position += count


def _without_groups(instructions: list[Instruction]) -> Iterator[Instruction]:
    """Spell decoration groups out, so that nothing later needs to know of them."""
    groups: dict[int, list[Instruction]] = {
        instruction[1]: [] for instruction in instructions if instruction[0] == Op.DecorationGroup
    }
    budget = MAX_MODULE_BYTES // 16
    for instruction in instructions:
        opcode = instruction[0]
        if opcode in (Op.GroupDecorate, Op.GroupMemberDecorate):
            shared, targets = groups.get(instruction[1], []), instruction[2:]
            budget -= len(shared) * len(targets)
            if budget < 0:
                raise malformed("its decoration groups expand past the limit on module size")
            for decoration in shared:
                if opcode == Op.GroupDecorate:
                    yield from ((Op.Decorate, target, *decoration) for target in targets)
                else:
                    pairs = zip(targets[::2], targets[1::2], strict=False)
                    yield from ((Op.MemberDecorate, *pair, *decoration) for pair in pairs)
        elif (
            opcode not in (Op.Decorate, Op.Name, Op.DecorationGroup) or instruction[1] not in groups
        ):
            yield instruction
        elif opcode == Op.Decorate:
            groups[instruction[1]].append(instruction[2:])
