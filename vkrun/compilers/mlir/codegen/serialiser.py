"""From emitted kernels to SPIR-V: MLIR converts them, and what it cannot say is then added."""

import itertools
from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp, StringAttr, UnitAttr

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.codegen.core import marks
from vkrun.compilers.mlir.codegen.core.builder import Requirements
from vkrun.compilers.mlir.codegen.kernels import EmittedKernel
from vkrun.compilers.mlir.pass_lists import TO_SPIRV
from vkrun.compilers.mlir.source import Source
from vkrun.spirv.builder import ModuleBuilder
from vkrun.spirv.generated_grammar import (
    BuiltIn,
    Capability,
    Decoration,
    ExecutionMode,
    LoopControl,
    Op,
    StorageClass,
)
from vkrun.spirv.module import Instruction, encode_string, make
from vkrun.spirv.parsing import parse
from vkrun.spirv.passes import memory_model
from vkrun.spirv.passes.mlir_control_flow import drop_empty_arms, forward_loop_values
from vkrun.spirv.requests import Requests

_LONG_LOOP = 64  # A loop with more instructions than this is kept rolled.


def serialise(kernels: Sequence[EmittedKernel], source: Source) -> list[bytes]:
    """Return the valid SPIR-V of each kernel. They all go through MLIR's tools together."""
    named = {f"kernel{number}": kernel for number, kernel in enumerate(kernels)}
    for name, kernel in named.items():
        kernel.module.attributes["sym_name"] = StringAttr(name)
    modules = [kernel.module for kernel in kernels]
    text = ir.to_text(ModuleOp(modules, {"gpu.container_module": UnitAttr()}))
    source.tools.dump("legalised.mlir", text)
    serialised = source.tools.serialise(text, TO_SPIRV)
    codes = [_complete(serialised[name], named[name], source.file_name) for name in named]
    source.tools.validate(dict(zip(named, codes, strict=True)))
    return codes


def _complete(code: bytes, kernel: EmittedKernel, file: str) -> bytes:
    """Add source lines, names, messages, specialization constants and modes to a module."""
    builder, needs = ModuleBuilder(parse(code)), kernel.requirements
    marks.resolve(builder, kernel.marks, file)
    forward_loop_values(builder)
    drop_empty_arms(builder)
    subgroups = kernel.subgroups
    builder.sources += Requests(subgroups.required_size, subgroups.reconverges).instructions()
    _name_push_constants(builder, kernel)
    _keep_long_loops_rolled(builder.code)
    if kernel.spec_constants:
        _specialize_sizes(builder, kernel)
    _set_float_modes(builder, needs)
    if any(builder.module.find(Op.TypeCooperativeMatrixKHR)):
        memory_model.use_vulkan_model(builder)
    else:
        memory_model.mark_coherent(builder, needs.orders_atomics)
    if not needs.orders_atomics:
        memory_model.relax_atomics(builder)
    for capability in sorted(needs.capabilities):
        builder.require(capability)
    if Capability.GroupNonUniform in needs.capabilities:  # MLIR sees no version in a built-in.
        builder.allow_subgroups()
    return builder.finish().to_bytes()


def _name_push_constants(builder: ModuleBuilder, kernel: EmittedKernel) -> None:
    for variable in builder.module.find(Op.Variable):
        if variable.storage_class == StorageClass.PushConstant:
            block = builder.module.pointee(variable.result)
            for number, each in enumerate(kernel.push_constants):
                builder.names.append(make(Op.MemberName, block, number, *encode_string(each.name)))


def _specialize_sizes(builder: ModuleBuilder, kernel: EmittedKernel) -> None:
    """Make the local size, and the length of dynamic workgroup memory, specialization constants."""

    def constant(name: str) -> int:
        target = builder.declare(Op.SpecConstant, builder.uint, 1)
        builder.decorate(target, Decoration.SpecId, [*kernel.spec_constants].index(name))
        return target

    sizes = [
        builder.constant(size) if isinstance(size, int) else constant(axis)
        for axis, size in zip("xyz", kernel.local_size, strict=True)
    ]
    triple = builder.declare(Op.TypeVector, builder.uint, 3)
    composite = builder.declare(Op.SpecConstantComposite, triple, *sizes)
    builder.decorate(composite, Decoration.BuiltIn, BuiltIn.WorkgroupSize)
    for variable in builder.module.find(Op.Variable):
        if (
            name := builder.module.name(variable.result)
        ) and f"{name}.length" in kernel.spec_constants:
            words = builder.declare(Op.TypeArray, builder.uint, constant(f"{name}.length"))
            builder.retype_variable(variable, words)


def _set_float_modes(builder: ModuleBuilder, needs: Requirements) -> None:
    """Ask for the execution modes that make floats exact.

    The rounding mode is set for every width, since many devices cannot set it for one alone.
    """
    module = builder.module
    widths = {str(each.width) for each in module.find(Op.TypeFloat)}
    converts = any(any(module.find(opcode)) for opcode in (Op.ConvertSToF, Op.ConvertUToF))
    rounds = needs.exact_floats or (converts and needs.exact_conversions)
    for mode, width in map(str.split, needs.float_modes):
        if rounds if mode == "RoundingModeRTE" else needs.exact_floats and width in widths:
            builder.add_execution_mode(getattr(ExecutionMode, mode), int(width))
            builder.require(getattr(Capability, mode))
            builder.add_extension("SPV_KHR_float_controls")


def _keep_long_loops_rolled(code: list[Instruction]) -> None:
    """Forbid unrolling long loops. Their vectors are unrolled already, and more only slows Mesa."""
    counts = list(itertools.accumulate(each.opcode != Op.Line for each in code))
    labels = {each.result: counts[n] for n, each in enumerate(code) if each.opcode == Op.Label}
    for position, each in enumerate(code):
        if each.opcode == Op.LoopMerge and labels[each.merge_block] - counts[position] > _LONG_LOOP:
            code[position] = each.replace(loop_control=LoopControl.DontUnroll, parameters=())
