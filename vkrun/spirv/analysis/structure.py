"""The structural rules that a module must keep before a driver sees it.

Drivers crash on a broken module. These checks catch damage and truncation in linear time; they
are not the full validation of spirv-val.
"""

from vkrun.base.errors import InputError
from vkrun.spirv.generated_grammar import TYPE_OPS, Op
from vkrun.spirv.module import Instruction, Module, malformed, op_name, result_of, type_of, used_ids

TERMINATORS = frozenset(
    [
        *(Op.Branch, Op.BranchConditional, Op.Switch, Op.Return, Op.ReturnValue, Op.Unreachable),
        *(Op.Kill, Op.TerminateInvocation, Op.IgnoreIntersectionKHR, Op.TerminateRayKHR),
        Op.EmitMeshTasksEXT,
    ]
)
_LABEL_OPERANDS = {
    Op.Branch: slice(1, 2),
    Op.BranchConditional: slice(2, 4),
    Op.Switch: slice(2, 3),
    Op.LoopMerge: slice(1, 3),
    Op.SelectionMerge: slice(1, 2),
    Op.Phi: slice(4, None, 2),
}
_ANYWHERE = frozenset([Op.Line, Op.NoLine, Op.Nop, Op.ExtInst])
_OPENCL_MEMORY_MODEL = 2
_KERNEL_CAPABILITY = 6


def check(module: Module) -> None:
    models = list(module.find(Op.MemoryModel))
    if len(models) != 1:
        raise malformed(f"it has {len(models)} OpMemoryModel instructions; it may be truncated")
    if models[0][2] == _OPENCL_MEMORY_MODEL or (Op.Capability, _KERNEL_CAPABILITY) in module.find(
        Op.Capability
    ):
        raise InputError("this is OpenCL SPIR-V (the Kernel capability), which Vulkan cannot run")
    _check_blocks(module)
    if module.unknown_opcodes:
        return  # They may define ids. Such a module can be described, and is never launched.
    _check_ids(module)
    for function in module.functions.values():
        _check_branches(function)
    for entry in module.find(Op.EntryPoint):
        module.define(entry[2], Op.Function)
    for call in module.find(Op.FunctionCall):
        signature = module.define(module.define(call[3], Op.Function)[4], Op.TypeFunction)
        if len(call) - 4 != len(signature) - 3:
            raise malformed(f"the call %{call[2]} has the wrong number of arguments")


def _check_blocks(module: Module) -> None:
    in_function = in_block = False
    for instruction in module.instructions:
        opcode = instruction[0]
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
    declared = {instruction[1] for instruction in module.find(Op.TypeForwardPointer)}
    for instruction in module.instructions:
        used = used_ids(instruction)
        for target in used:
            module.define(target)
        if result_type := type_of(instruction):
            if module.define(result_type)[0] not in TYPE_OPS:
                raise malformed(f"the type of %{instruction[2]} is not a type")
        elif instruction[0] in TYPE_OPS and not declared.issuperset(used):
            raise malformed(f"the type %{instruction[1]} uses an id before its definition")
        declared.add(result_of(instruction))


def _check_branches(function: list[Instruction]) -> None:
    labels = {instruction[1] for instruction in function if instruction[0] == Op.Label}
    if not labels:
        raise malformed(f"the function %{function[0][2]} has no body")
    for instruction in function:
        operands = _LABEL_OPERANDS.get(instruction[0])
        if operands and not labels.issuperset(instruction[operands]):
            raise malformed(f"an {op_name(instruction[0])} names a block outside its function")
