"""What MLIR's serialiser cannot say: lines, names, hints, messages, and run-time sizes."""

import itertools
import re
from collections.abc import Iterator, Sequence

from vkrun.compilers.mlir.codegen.converter import Converter
from vkrun.compilers.mlir.codegen.core.interface import RUN_TIME_LENGTH, Interface
from vkrun.compilers.mlir.codegen.core.messages import ARGUMENT_MARK, MESSAGE_MARK
from vkrun.spirv.analysis.accesses import MASKED
from vkrun.spirv.analysis.facts import Analysis
from vkrun.spirv.analysis.usage import WRITE
from vkrun.spirv.builder import ModuleBuilder
from vkrun.spirv.generated_grammar import (
    CAPABILITY_NAMES,
    BuiltIn,
    Decoration,
    ExecutionMode,
    MemorySemantics,
    Op,
    StorageClass,
)
from vkrun.spirv.module import Instruction, Module, encode_string, make
from vkrun.spirv.parsing import parse
from vkrun.spirv.passes.printing import OWN_SET
from vkrun.spirv.requests import Requests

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


def complete(code: bytes, file: str, kernel: Converter) -> bytes:
    """Add source lines, names, messages, specialization constants and modes to the module.

    Lines and masks arrive as Location decorations.
    """
    interface, module = kernel.interface, parse(code)
    builder = ModuleBuilder(module)
    source = builder.new_id()

    def with_line(instruction: Instruction) -> Instruction:
        line = module.decoration(instruction.result, Decoration.Location)
        return make(Op.Line, source, line, 0) if line else instruction

    def debug_section() -> Iterator[Instruction]:
        yield make(Op.String, source, *encode_string(file))
        yield from strings
        yield from Requests(interface.required_lanes, interface.reconverges).instructions()
        for chain in module.find(Op.AccessChain):
            if module.has(chain.result, Decoration.Location):
                yield make(Op.Name, chain.result, *encode_string(MASKED))
        for variable in module.find(Op.Variable):
            if variable.storage_class == StorageClass.PushConstant:
                block = module.pointee(variable.result)
                for number, each in enumerate(interface.push_constants):
                    yield make(Op.MemberName, block, number, *encode_string(each.name))

    strings = _add_messages(module, builder, interface.messages) if interface.messages else []
    builder.rewrite_code(with_line)
    _keep_long_loops_rolled(builder.code)
    if interface.run_time_sizes:
        _specialize_sizes(module, builder, interface)
    _mark_coherent(module, builder, interface)
    capabilities = interface.capabilities | _set_float_modes(module, builder, kernel)
    declared = {make(Op.Capability, _CAPABILITIES[name]) for name in capabilities}
    preamble = sorted(declared.difference(builder.preamble))
    for instruction in builder.preamble:
        if instruction.opcode == Op.MemoryModel and "VulkanMemoryModel" in capabilities:
            instruction = instruction.replace(memory_model=_VULKAN_MEMORY_MODEL)
        if instruction.opcode != Op.Decorate or instruction.decoration != Decoration.Location:
            preamble.append(instruction)
    names = next(n for n, instruction in enumerate(preamble) if instruction.opcode == Op.Name)
    builder.preamble = [*preamble[:names], *debug_section(), *preamble[names:]]
    finished = builder.finish()
    if "GroupNonUniform" in capabilities:  # MLIR deduces no version from a built-in variable.
        finished = Module(max(module.version_word, 0x10300), finished.bound, finished.instructions)
    return finished.to_bytes()


def _add_messages(
    module: Module, builder: ModuleBuilder, messages: Sequence[tuple[int, str]]
) -> list[Instruction]:
    """Replace the stores of `codegen/printing.py`. This gives the strings that they need."""
    marks = {
        x.result: module.decoration(x.result, Decoration.Location) for x in module.find(Op.Variable)
    }
    [void], own_set = module.find(Op.TypeVoid), builder.new_id()
    constants = Analysis(module).constants
    strings = [make(Op.String, builder.new_id(), *encode_string(text)) for _, text in messages]
    old, builder.code, arguments = builder.code, [], []
    for each in old:
        mark = marks.get(each.pointer) if each.opcode == Op.Store else None
        if mark == ARGUMENT_MARK:
            arguments.append(each.object)
        elif mark == MESSAGE_MARK:
            number = constants.integer(each.object)
            instruction, text = messages[number][0], strings[number].result
            builder.emit(Op.ExtInst, void.result, own_set, instruction, text, *arguments)
            arguments.clear()
        elif not marks.get(each.result):
            builder.code.append(each)
    before = next(n for n, each in enumerate(builder.preamble) if each.opcode == Op.MemoryModel)
    builder.preamble.insert(before, make(Op.ExtInstImport, own_set, *encode_string(OWN_SET)))
    builder.add_extension("SPV_KHR_non_semantic_info")
    return strings


def _specialize_sizes(module: Module, builder: ModuleBuilder, interface: Interface) -> None:
    def constant(name: str) -> int:
        target = builder.declare(Op.SpecConstant, builder.uint, 1)
        builder.decorate(target, Decoration.SpecId, [*interface.run_time_sizes].index(name))
        return target

    sizes = [
        builder.constant(size) if isinstance(size, int) else constant(axis)
        for axis, size in zip("xyz", interface.local_size, strict=True)
    ]
    triple = builder.declare(Op.TypeVector, builder.uint, 3)
    composite = builder.declare(Op.SpecConstantComposite, triple, *sizes)
    builder.decorate(composite, Decoration.BuiltIn, BuiltIn.WorkgroupSize)
    for array in module.find(Op.TypeArray):
        if Analysis(module).constants.integer(array.length) == RUN_TIME_LENGTH:
            position, length = builder.globals.index(array), constant("words")
            builder.globals[position] = array.replace(length=length)
            builder.globals.insert(position, builder.globals.pop())  # It must come before its use.


def _set_float_modes(module: Module, builder: ModuleBuilder, kernel: Converter) -> set[str]:
    """Ask for the modes that make floats exact, and return the capabilities that they need.

    The rounding mode is set for every width, since many devices cannot set it for one alone.
    """
    target, chosen = kernel.target, set()
    widths = {str(each.width) for each in module.find(Op.TypeFloat)}
    converts = any(any(module.find(opcode)) for opcode in (Op.ConvertSToF, Op.ConvertUToF))
    rounds = kernel.has_exact_floats or (converts and not target.fast_math)
    for mode, width in map(str.split, target.float_modes):
        if rounds if mode == "RoundingModeRTE" else kernel.has_exact_floats and width in widths:
            builder.add_execution_mode(getattr(ExecutionMode, mode), int(width))
            chosen.add(mode)
    if chosen:
        builder.add_extension("SPV_KHR_float_controls")
    return chosen


def _mark_coherent(module: Module, builder: ModuleBuilder, interface: Interface) -> None:
    """Decorate the buffers that invocations may hand to each other.

    Outside Vulkan's own memory model, barriers and atomics order only Coherent accesses.
    """
    analysis, [entry] = Analysis(module), module.find(Op.EntryPoint)
    has_barrier = any(
        analysis.constants.integer(each.semantics) & MemorySemantics.UniformMemory
        for each in module.find(Op.ControlBarrier)
    )
    if interface.vulkan_memory_model or not (has_barrier or interface.orders_atomics):
        return
    usage = analysis.usage(entry.entry_point)
    for variable in module.find(Op.Variable):
        # A buffer that is only read may be another name for one that is written. That matters only
        # between workgroups, since the invocations of one share their caches.
        is_shared = interface.orders_atomics or usage.access(variable.result) & WRITE
        if variable.storage_class == StorageClass.StorageBuffer and is_shared:
            builder.decorate(variable.result, Decoration.Coherent)


def _keep_long_loops_rolled(code: list[Instruction]) -> None:
    """We have unrolled their vectors already. Mesa would unroll them again, which is slower."""
    counts = list(itertools.accumulate(each.opcode != Op.Line for each in code))
    labels = {each.result: counts[n] for n, each in enumerate(code) if each.opcode == Op.Label}
    for position, each in enumerate(code):
        if each.opcode == Op.LoopMerge and labels[each.merge_block] - counts[position] > _LONG_LOOP:
            code[position] = each.replace(loop_control=_DONT_UNROLL, parameters=())
