"""The structural rules that a module must keep before a driver sees it.

Drivers crash on a broken module. These checks catch damage and truncation in linear time; they
are not the full validation of spirv-val.
"""

from vkrun.base.errors import InputError
from vkrun.spirv.generated_grammar import TYPE_OPS, Capability, MemoryModel, Op
from vkrun.spirv.module import Instruction, Module, malformed, op_name

TERMINATORS = frozenset(
    [
        *(Op.Branch, Op.BranchConditional, Op.Switch, Op.Return, Op.ReturnValue, Op.Unreachable),
        *(Op.Kill, Op.TerminateInvocation, Op.IgnoreIntersectionKHR, Op.TerminateRayKHR),
        Op.EmitMeshTasksEXT,
    ]
)
_LABEL_OPERANDS = {
    Op.Branch: ["target_label"],
    Op.BranchConditional: ["true_label", "false_label"],
    Op.Switch: ["default"],
    Op.LoopMerge: ["merge_block", "continue_target"],
    Op.SelectionMerge: ["merge_block"],
}
_ANYWHERE = frozenset([Op.Line, Op.NoLine, Op.Nop, Op.ExtInst])


def check(module: Module) -> None:
    models = list(module.find(Op.MemoryModel))
    if len(models) != 1:
        raise malformed(f"it has {len(models)} OpMemoryModel instructions; it may be truncated")
    capabilities = {each.capability for each in module.find(Op.Capability)}
    if models[0].memory_model == MemoryModel.OpenCL or Capability.Kernel in capabilities:
        raise InputError("this is OpenCL SPIR-V (the Kernel capability), which Vulkan cannot run")
    _check_blocks(module)
    if module.unknown_opcodes:
        return  # They may define ids, so none can be checked. Such a module is never launched.
    _check_ids(module)
    for function, body in module.functions.items():
        _check_branches(function, body)
    for entry in module.find(Op.EntryPoint):
        module.define(entry.entry_point, Op.Function)
    for call in module.find(Op.FunctionCall):
        callee = module.define(call.function, Op.Function)
        signature = module.define(callee.function_type, Op.TypeFunction)
        if len(call.arguments) != len(signature.parameter_types):
            raise malformed(f"the call %{call.result} has the wrong number of arguments")


def _check_blocks(module: Module) -> None:
    in_function = in_block = False
    for instruction in module.instructions:
        opcode = instruction.opcode
        if opcode == Op.Function:
            fits, in_function = not in_function, True
        elif opcode == Op.FunctionEnd:
            fits, in_function = in_function and not in_block, False
        elif opcode == Op.Label:
            fits, in_block = in_function and not in_block, True
        elif opcode in TERMINATORS:
            fits, in_block = in_block, False
        elif opcode == Op.FunctionParameter:
            fits = in_function and not in_block
        elif opcode in TYPE_OPS:
            fits = not in_function
        else:
            fits = in_block or not in_function or opcode in _ANYWHERE
        if not fits:
            raise malformed(f"an {op_name(opcode)} is out of place among functions and blocks")
    if in_function:
        raise malformed("it is truncated inside a function")


def _check_ids(module: Module) -> None:
    declared = {instruction.pointer_type for instruction in module.find(Op.TypeForwardPointer)}
    for instruction in module.instructions:
        used = instruction.used_ids
        for target in used:
            module.define(target)
        if result_type := instruction.result_type:
            if module.define(result_type).opcode not in TYPE_OPS:
                raise malformed(f"the type of %{instruction.result} is not a type")
        elif instruction.opcode in TYPE_OPS and not declared.issuperset(used):
            raise malformed(f"the type %{instruction.result} uses an id before its definition")
        declared.add(instruction.result)


def _check_branches(function: int, body: list[Instruction]) -> None:
    labels = {instruction.result for instruction in body if instruction.opcode == Op.Label}
    if not labels:
        raise malformed(f"the function %{function} has no body")
    for instruction in body:
        opcode = instruction.opcode
        if opcode == Op.Phi:
            named = [block for _, block in instruction.incoming]
        elif opcode in _LABEL_OPERANDS:
            named = [getattr(instruction, name) for name in _LABEL_OPERANDS[opcode]]
        else:
            continue
        if not labels.issuperset(named):
            raise malformed(f"an {op_name(opcode)} names a block outside its function")
