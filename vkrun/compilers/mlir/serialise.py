"""What MLIR's serialiser cannot say: source lines, member names, loop hints, the memory model."""

import itertools
import re
from collections.abc import Iterator, Sequence

from vkrun.spirv.analysis.accesses import MASKED
from vkrun.spirv.builder import ModuleBuilder
from vkrun.spirv.generated_grammar import (
    CAPABILITY_NAMES,
    Decoration,
    ExecutionMode,
    Op,
    StorageClass,
)
from vkrun.spirv.module import Instruction, Module, encode_string, make
from vkrun.spirv.parsing import parse

_VULKAN_MEMORY_MODEL = 3
_DONT_UNROLL = 2
_LONG_LOOP = 64  # A loop with more instructions than this is kept rolled.
_LOCATED = re.compile(r' {4,}(?:%[^ ]+ = )?spirv\.([\w.]+) .* loc\(.*?":([1-9]\d*):\d+.*\)')
# These make no instruction, or must have their blocks to themselves.
_NOT_AFTER_A_MARK = frozenset(
    ["Constant", "Undef", "Variable", "Branch", "mlir.addressof", "mlir.merge", "Return"]
)
_CAPABILITIES = {name: number for number, name in CAPABILITY_NAMES.items()}


def with_line_marks(dialect: str) -> str:
    """MLIR serialises no lines. So an op whose decoration has the line goes in front of each."""
    marked, current = list[str](), None
    for number, text in enumerate(dialect.split("\n")):
        found = _LOCATED.fullmatch(text)
        if not found:
            current = None  # A line ends with its block.
        elif found[1] not in _NOT_AFTER_A_MARK and found[2] != current:
            current = found[2]
            marked += (
                f"%mark{number} = spirv.Constant 0 : i32",
                f'"spirv.Not"(%mark{number}) {{location = {current} : i32}} : (i32) -> i32',
            )
        marked.append(text)
    return "\n".join(marked)


def complete(
    code: bytes, file: str, members: Sequence[str], capabilities: set[str], modes: Sequence[str]
) -> bytes:
    """Add lines, names, hints and capabilities. Lines and masks arrive as Location decorations."""
    module = parse(code)
    builder = ModuleBuilder(module)
    source = builder.new_id()

    def with_line(instruction: Instruction) -> Instruction:
        line = module.decoration(instruction.result, Decoration.Location)
        return make(Op.Line, source, line, 0) if line else instruction

    def debug_section() -> Iterator[Instruction]:
        yield make(Op.String, source, *encode_string(file))
        for chain in module.find(Op.AccessChain):
            if module.has(chain.result, Decoration.Location):
                yield make(Op.Name, chain.result, *encode_string(MASKED))
        for variable in module.find(Op.Variable):
            if variable.storage_class == StorageClass.PushConstant:
                block = module.pointee(variable.result)
                for number, name in enumerate(members):
                    yield make(Op.MemberName, block, number, *encode_string(name))

    builder.rewrite_code(with_line)
    _keep_long_loops_rolled(builder.code)
    capabilities = capabilities | _set_float_modes(module, builder, modes)
    declared = {make(Op.Capability, _CAPABILITIES[name]) for name in capabilities}
    preamble = sorted(declared.difference(builder.preamble))
    for instruction in builder.preamble:
        if instruction.opcode == Op.MemoryModel and "VulkanMemoryModel" in capabilities:
            instruction = instruction.replace(memory_model=_VULKAN_MEMORY_MODEL)
        if instruction.opcode != Op.Decorate or instruction.decoration != Decoration.Location:
            preamble.append(instruction)
    names = next(n for n, instruction in enumerate(preamble) if instruction.opcode == Op.Name)
    builder.preamble = [*preamble[:names], *debug_section(), *preamble[names:]]
    return builder.finish().to_bytes()


def _set_float_modes(module: Module, builder: ModuleBuilder, modes: Sequence[str]) -> set[str]:
    """Ask for each mode whose width the module uses. This gives the capabilities that they need."""
    widths = {str(each.width) for each in module.find(Op.TypeFloat)}
    chosen = [(mode, int(width)) for mode, width in map(str.split, modes) if width in widths]
    if chosen:
        [entry] = module.find(Op.EntryPoint)
        added = [
            make(Op.ExecutionMode, entry.entry_point, getattr(ExecutionMode, mode), width)
            for mode, width in chosen
        ]
        after = builder.preamble.index(entry) + 1
        builder.preamble[after:after] = added
        after = sum(each.opcode == Op.Capability for each in builder.preamble)
        builder.preamble.insert(after, make(Op.Extension, *encode_string("SPV_KHR_float_controls")))
    return {mode for mode, _ in chosen}


def _keep_long_loops_rolled(code: list[Instruction]) -> None:
    """We have unrolled their vectors already. Mesa would unroll them again, which is slower."""
    counts = list(itertools.accumulate(each.opcode != Op.Line for each in code))
    labels = {each.result: counts[n] for n, each in enumerate(code) if each.opcode == Op.Label}
    for position, each in enumerate(code):
        if each.opcode == Op.LoopMerge and labels[each.merge_block] - counts[position] > _LONG_LOOP:
            code[position] = each.replace(loop_control=_DONT_UNROLL, parameters=())
