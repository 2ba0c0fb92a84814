"""Matrices of integers and booleans, which SPIR-V can hold only as arrays of vectors."""

from vkrun.compilers.shaders.repairs.declarations import move_first
from vkrun.spirv.builder import ModuleBuilder
from vkrun.spirv.generated_grammar import Op
from vkrun.spirv.module import Instruction, Module, make


def store_integer_matrices_as_arrays(module: Module) -> Module:
    """Make each an array of its columns, which takes the same subscripts.

    Slang does so itself only for 32-bit integers and booleans.
    """
    matrices = {
        each.result: each
        for each in module.find(Op.TypeMatrix)
        if module.define(module.define(each.column_type).component_type).opcode == Op.TypeInt
    }
    if not matrices:
        return module
    code = ModuleBuilder(module)
    arrays = {
        kind: make(Op.TypeArray, kind, each.column_type, code.constant(each.column_count))
        for kind, each in matrices.items()
    }
    move_first(code, code.uint, *(each.length for each in arrays.values()))
    code.globals = [arrays.get(each.result, each) for each in code.globals]
    return code.finish()


def transpose_arrays(module: Module) -> Module:
    """Transpose those arrays one component at a time, since OpTranspose takes only matrices."""
    code = ModuleBuilder(module)

    def transpose(each: Instruction) -> Instruction:
        result = module.define(each.result_type) if each.opcode == Op.Transpose else None
        if result is None or result.opcode != Op.TypeArray:
            return each
        column, columns = module.define(result.element_type), []
        for j in range(module.define(result.length).value):
            parts = [
                code.emit(Op.CompositeExtract, column.component_type, *each.operands, i, j)
                for i in range(column.component_count)
            ]
            columns.append(code.emit(Op.CompositeConstruct, column.result, *parts))
        return make(Op.CompositeConstruct, result.result, each.result, *columns)

    code.rewrite_code(transpose)
    return code.finish()
