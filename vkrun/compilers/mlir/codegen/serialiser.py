"""What MLIR's serialiser cannot say: lines, names, hints, messages, and run-time sizes."""

import itertools
import re
from collections.abc import Sequence

from vkrun.compilers.mlir.codegen.converter import Converter
from vkrun.compilers.mlir.codegen.core.interface import RUN_TIME_LENGTH, Interface
from vkrun.compilers.mlir.codegen.core.messages import ARGUMENT_MARK, MESSAGE_MARK
from vkrun.spirv.analysis.accesses import MASKED
from vkrun.spirv.analysis.facts import Analysis
from vkrun.spirv.analysis.usage import WRITE
from vkrun.spirv.builder import ModuleBuilder
from vkrun.spirv.generated_grammar import (
    BuiltIn,
    Capability,
    Decoration,
    ExecutionMode,
    LoopControl,
    MemoryModel,
    MemorySemantics,
    Op,
    StorageClass,
)
from vkrun.spirv.messages import OWN_SET
from vkrun.spirv.module import Instruction, Module, encode_string, make
from vkrun.spirv.parsing import parse
from vkrun.spirv.requests import Requests

_LONG_LOOP = 64  # A loop with more instructions than this is kept rolled.
_LOCATED = re.compile(r' {4,}(?:%[^ ]+ = )?spirv\.([\w.]+) .* loc\(.*?":([1-9]\d*):\d+.*\)')
# These make no instruction, or must have their blocks to themselves.
_NOT_AFTER_A_MARK = frozenset(
    ["Constant", "Undef", "Variable", "Branch", "mlir.addressof", "mlir.merge", "Return"]
)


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
    source = builder.add_string(file)

    def with_line(instruction: Instruction) -> Instruction:
        line = module.decoration(instruction.result, Decoration.Location)
        return make(Op.Line, source, line, 0) if line else instruction

    builder.sources += Requests(interface.required_lanes, interface.reconverges).instructions()
    for chain in module.find(Op.AccessChain):
        if module.has(chain.result, Decoration.Location):
            builder.add_name(chain.result, MASKED)
    for variable in module.find(Op.Variable):
        if variable.storage_class == StorageClass.PushConstant:
            block = module.pointee(variable.result)
            for number, each in enumerate(interface.push_constants):
                builder.names.append(make(Op.MemberName, block, number, *encode_string(each.name)))
    if interface.messages:
        _add_messages(module, builder, interface.messages)
    builder.rewrite_code(with_line)
    _keep_long_loops_rolled(builder.code)
    if interface.run_time_sizes:
        _specialize_sizes(module, builder, interface)
    _mark_coherent(module, builder, interface)
    capabilities = interface.capabilities | _set_float_modes(module, builder, kernel)
    for name in sorted(capabilities):
        builder.require(getattr(Capability, name))
    if "VulkanMemoryModel" in capabilities:
        builder.set_models(memory_model=MemoryModel.Vulkan)
    builder.annotations = [x for x in builder.annotations if x.decoration != Decoration.Location]
    if "GroupNonUniform" in capabilities:  # MLIR deduces no version from a built-in variable.
        builder.version_word = max(module.version_word, 0x10300)
    return builder.finish().to_bytes()


def _add_messages(
    module: Module, builder: ModuleBuilder, messages: Sequence[tuple[int, str]]
) -> None:
    """Replace the stores of `codegen/printing.py`."""
    marks = {
        x.result: module.decoration(x.result, Decoration.Location) for x in module.find(Op.Variable)
    }
    [void], own_set = module.find(Op.TypeVoid), builder.add_import(OWN_SET)
    constants = Analysis(module).constants
    strings = [builder.add_string(text) for _, text in messages]
    old, builder.code, arguments = builder.code, [], []
    for each in old:
        mark = marks.get(each.pointer) if each.opcode == Op.Store else None
        if mark == ARGUMENT_MARK:
            arguments.append(each.object)
        elif mark == MESSAGE_MARK:
            number = constants.integer(each.object)
            instruction, text = messages[number][0], strings[number]
            builder.emit(Op.ExtInst, void.result, own_set, instruction, text, *arguments)
            arguments.clear()
        elif not marks.get(each.result):
            builder.code.append(each)
    builder.add_extension("SPV_KHR_non_semantic_info")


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
    rounds = kernel.has_exact_floats or (converts and not kernel.options.fast_math)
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
            code[position] = each.replace(loop_control=LoopControl.DontUnroll, parameters=())
