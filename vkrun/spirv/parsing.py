"""Parsing the bytes of a SPIR-V binary into a module."""

import struct
from collections.abc import Iterator

from vkrun.base.errors import InputError
from vkrun.spirv.generated_grammar import Op
from vkrun.spirv.module import MAGIC, Instruction, Module, Words, make, malformed, op_name, pairs

MAX_MODULE_BYTES = 64 << 20
MAX_ID_BOUND = 4_194_303  # SPIR-V's own universal limit.
_HEADER_WORDS = 5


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


def _split(words: Words) -> Iterator[Instruction]:
    position = _HEADER_WORDS
    while position < len(words):
        count, opcode = divmod(words[position], 1 << 16)
        if position + count > len(words):
            raise malformed(f"it is truncated inside the {op_name(opcode)} at word {position}")
        instruction = make(opcode, *words[position + 1 : position + count])
        if not (count and instruction.has_valid_length):
            raise malformed(f"the {op_name(opcode)} at word {position} has a length of {count}")
        yield instruction
        position += count


def _without_groups(instructions: list[Instruction]) -> Iterator[Instruction]:
    """Spell decoration groups out, so that nothing later needs to know of them."""
    groups: dict[int, list[Words]] = {
        each.result: [] for each in instructions if each.opcode == Op.DecorationGroup
    }
    budget = MAX_MODULE_BYTES // 16
    for instruction in instructions:
        opcode = instruction.opcode
        if opcode in (Op.GroupDecorate, Op.GroupMemberDecorate):
            shared, targets = groups.get(instruction.decoration_group, []), instruction.targets
            budget -= len(shared) * len(targets)
            if budget < 0:
                raise malformed("its decoration groups expand past the limit on module size")
            for decoration in shared:
                if opcode == Op.GroupDecorate:
                    yield from (make(Op.Decorate, target, *decoration) for target in targets)
                else:
                    members = pairs(targets)
                    yield from (make(Op.MemberDecorate, *pair, *decoration) for pair in members)
        elif opcode in (Op.Decorate, Op.Name) and instruction.target in groups:
            if opcode == Op.Decorate:
                groups[instruction.target].append((instruction.decoration, *instruction.parameters))
        elif opcode != Op.DecorationGroup:
            yield instruction
