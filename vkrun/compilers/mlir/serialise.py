"""What MLIR's serialiser cannot say: source lines, member names, loop hints, the memory model."""

from collections.abc import Iterator, Sequence

from vkrun.spirv.builder import Editor
from vkrun.spirv.generated_grammar import CAPABILITY_NAMES, Decoration, Op, StorageClass
from vkrun.spirv.module import Instruction, encode_string, parse, result_of

_VULKAN_MEMORY_MODEL = 3
_DONT_UNROLL = 2
_LONG_LOOP = 64  # Instructions.
_CAPABILITIES = {name: number for number, name in CAPABILITY_NAMES.items()}


def complete(code: bytes, file: str, members: Sequence[str], capabilities: set[str]) -> bytes:
    module = parse(code)
    editor = Editor(module)
    source = editor.new_id()

    def with_line(instruction: Instruction) -> list[Instruction] | None:
        line = module.decoration(result_of(instruction), Decoration.Location)
        return [(Op.Line, source, line, 0), instruction] if line else None

    def debug_section() -> Iterator[Instruction]:
        yield Op.String, source, *encode_string(file)
        for _, _, variable, storage, *_ in module.find(Op.Variable):
            if storage == StorageClass.PushConstant:
                for number, name in enumerate(members):
                    yield Op.MemberName, module.pointee(variable), number, *encode_string(name)

    editor.replace_code(with_line)
    _keep_long_loops_rolled(editor.code)
    declared = {(Op.Capability, _CAPABILITIES[name]) for name in capabilities}
    preamble: list[Instruction] = sorted(declared.difference(editor.preamble))
    for instruction in editor.preamble:
        if instruction[0] == Op.MemoryModel and "VulkanMemoryModel" in capabilities:
            instruction = (*instruction[:2], _VULKAN_MEMORY_MODEL)
        if instruction[0] != Op.Decorate or instruction[2] != Decoration.Location:
            preamble.append(instruction)
    names = next(n for n, instruction in enumerate(preamble) if instruction[0] == Op.Name)
    editor.preamble = [*preamble[:names], *debug_section(), *preamble[names:]]
    return editor.finish().to_bytes()


def _keep_long_loops_rolled(code: list[Instruction]) -> None:
    """Their vectors are unrolled already. Mesa would unroll again, which is slower."""
    labels = {each[1]: n for n, each in enumerate(code) if each[0] == Op.Label}
    for position, instruction in enumerate(code):
        if instruction[0] == Op.LoopMerge and labels[instruction[1]] - position > _LONG_LOOP:
            code[position] = (*instruction[:3], _DONT_UNROLL)
