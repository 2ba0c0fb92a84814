"""Copies of `out` and `inout` arguments, which HLSL demands where Slang passes an address."""

from vkrun.spirv.builder import ModuleBuilder
from vkrun.spirv.generated_grammar import Op, StorageClass
from vkrun.spirv.module import Instruction, Module, make


def copy_shared_arguments(module: Module) -> Module:
    """Pass a copy of each variable that the callee could also reach another way.

    That is a static variable, or one that is passed twice.
    """
    code = ModuleBuilder(module)
    old, code.code, first_block = code.code, [], 0
    for each in old:
        if each.opcode == Op.Function:
            first_block = 0
        elif each.opcode == Op.Label and not first_block:
            first_block = len(code.code) + 1
        copies = {}
        for position in _shared_positions(module, each) if each.opcode == Op.FunctionCall else ():
            pointer = each.arguments[position]
            kind, storage = module.define(pointer).result_type, module.storage_class(pointer)
            copies[position] = copy = code.new_id()
            if storage == StorageClass.Function:
                code.code.insert(first_block, make(Op.Variable, kind, copy, storage))
            else:
                code.globals.append(make(Op.Variable, kind, copy, storage))
                code.share_entry_points(pointer, copy)
            code.add(Op.Store, copy, code.emit(Op.Load, module.pointee(pointer), pointer))
        if not copies:
            code.code.append(each)
            continue
        arguments = each.arguments
        code.code.append(
            each.replace(arguments=tuple(copies.get(n, x) for n, x in enumerate(arguments)))
        )
        for position, copy in copies.items():
            pointer = arguments[position]
            code.add(Op.Store, pointer, code.emit(Op.Load, module.pointee(pointer), copy))
    return code.finish()


def _shared_positions(module: Module, call: Instruction) -> list[int]:
    """Return the positions of the arguments to copy. A method's own struct is never copied."""
    parameters = [x for x in module.functions[call.function] if x.opcode == Op.FunctionParameter]
    shared = []
    for position, (argument, parameter) in enumerate(zip(call.arguments, parameters, strict=True)):
        kind = module.type_of(argument)
        if kind.opcode == Op.TypePointer and module.name(parameter.result) != "this":
            is_repeated = (
                kind.storage_class == StorageClass.Function and call.arguments.count(argument) > 1
            )
            if is_repeated or kind.storage_class == StorageClass.Private:
                shared.append(position)
    return shared
