"""Matrices of 8-, 16- and 64-bit integers, which Slang emits though SPIR-V forbids them."""

import functools

from vkrun.compilers.shaders.repairs.editing import move_first
from vkrun.spirv.builder import ModuleBuilder
from vkrun.spirv.generated_grammar import Op
from vkrun.spirv.module import Instruction, Module, make


def store_integer_matrices_as_arrays(module: Module) -> Module:
    """Make each an array of its columns, which takes the same subscripts, and transpose by hand."""
    matrices = {
        each.result: each
        for each in module.find(Op.TypeMatrix)
        if module.define(module.define(each.column_type).component_type).opcode == Op.TypeInt
    }
    if not matrices:
        return module
    code = ModuleBuilder(module)
    lengths = {kind: code.constant(each.column_count) for kind, each in matrices.items()}
    move_first(code, code.uint, *lengths.values())
    code.globals = [
        make(Op.TypeArray, x.result, x.column_type, lengths[x.result])
        if x.result in matrices
        else x
        for x in code.globals
    ]

    def transpose(each: Instruction) -> Instruction:
        if each.opcode != Op.Transpose or each.result_type not in matrices:
            return each
        result = matrices[each.result_type]
        column = module.define(result.column_type)
        part = functools.partial(
            code.emit, Op.CompositeExtract, column.component_type, *each.operands
        )
        columns = [
            code.emit(
                Op.CompositeConstruct,
                column.result,
                *[part(i, j) for i in range(column.component_count)],
            )
            for j in range(result.column_count)
        ]
        return make(Op.CompositeConstruct, result.result, each.result, *columns)

    code.rewrite_code(transpose)
    return code.finish()
