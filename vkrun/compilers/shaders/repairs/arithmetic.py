"""Arithmetic that Slang emits for the wrong kind of number, or with another meaning than HLSL's."""

import struct
from collections.abc import Mapping

from vkrun.spirv.builder import ModuleBuilder
from vkrun.spirv.generated_grammar import Decoration, GlslStd450, Op
from vkrun.spirv.module import Instruction, Module, make

_SHIFTS = Op.ShiftLeftLogical, Op.ShiftRightLogical, Op.ShiftRightArithmetic
_CONTRACTIBLE = {Op.FAdd, Op.FSub, Op.FMul, Op.FDiv, Op.FNegate, Op.Dot, Op.VectorTimesScalar}
_CONTRACTIBLE |= {
    Op.MatrixTimesScalar,
    Op.VectorTimesMatrix,
    Op.MatrixTimesVector,
    Op.MatrixTimesMatrix,
}
_IGNORING_NANS = {
    GlslStd450.FMin: GlslStd450.NMin,
    GlslStd450.FMax: GlslStd450.NMax,
    GlslStd450.FClamp: GlslStd450.NClamp,
}


def repair_integer_arithmetic(module: Module) -> Module:
    """Replace the signed `abs` of unsigned integers, and floating-point products of integers."""
    code = ModuleBuilder(module)

    def repair(each: Instruction) -> Instruction:
        function = _glsl_function(module, each)
        if function not in (GlslStd450.SAbs, GlslStd450.Fma):
            return each
        kind, scalar = each.result_type, _scalar_of(module, each.result_type)
        if scalar.opcode != Op.TypeInt:
            return each
        if function == GlslStd450.Fma:
            a, b, addend = each.arguments
            return make(Op.IAdd, kind, each.result, code.emit(Op.IMul, kind, a, b), addend)
        return (
            each if scalar.signedness else make(Op.CopyObject, kind, each.result, *each.arguments)
        )

    code.rewrite_code(repair)
    return code.finish()


def follow_hlsl_arithmetic(module: Module, literals: Mapping[float, float]) -> Module:
    """Give the results that HLSL defines and SPIR-V does not.

    A shift uses only the low bits of its count. `min`, `max`, `clamp` and `saturate` pass over a
    NaN. A literal without a suffix keeps a double's precision where it becomes one, so `literals`
    maps the float that Slang has rounded each to back to its value.
    """
    code = ModuleBuilder(module)

    def follow(each: Instruction) -> Instruction:
        if (function := _glsl_function(module, each)) in _IGNORING_NANS:
            return each.replace(instruction=_IGNORING_NANS[function])
        if each.opcode not in _SHIFTS:
            return each
        (value, count), mask = each.operands, _scalar_of(module, each.result_type).width - 1
        definition = module.define(count)
        if definition.opcode == Op.Constant and definition.value <= mask:
            return each
        kind = definition.result_type
        count = code.emit(Op.BitwiseAnd, kind, count, _splat(code, module, kind, mask))
        return make(each.opcode, each.result_type, each.result, value, count)

    def restore(each: Instruction) -> Instruction:
        kind = module.define(each.result_type) if each.opcode == Op.Constant else None
        if not (kind and kind.opcode == Op.TypeFloat and kind.width == 64):
            return each
        (value,) = struct.unpack("<d", struct.pack("<2I", *each.operands))
        words = struct.unpack("<2I", struct.pack("<d", literals.get(value, value)))
        return make(Op.Constant, kind.result, each.result, *words) if value in literals else each

    code.globals = [*map(restore, code.globals)]
    code.rewrite_code(follow)
    return code.finish()


def forbid_contraction(module: Module) -> Module:
    """Keep a driver from fusing or reordering any arithmetic on floats. Slang drops `precise`."""
    code = ModuleBuilder(module)
    for each in code.code:
        if each.opcode in _CONTRACTIBLE and not module.has(each.result, Decoration.NoContraction):
            code.decorate(each.result, Decoration.NoContraction)
    return code.finish()


def _glsl_function(module: Module, instruction: Instruction) -> int | None:
    """Return the number of the function, if the instruction calls one of GLSL.std.450."""
    if instruction.opcode == Op.ExtInst and module.define(instruction.set).name == "GLSL.std.450":
        return instruction.instruction
    return None


def _scalar_of(module: Module, kind: int) -> Instruction:
    declared = module.define(kind)
    return module.define(declared.component_type) if declared.opcode == Op.TypeVector else declared


def _splat(code: ModuleBuilder, module: Module, kind: int, value: int) -> int:
    """Return a constant of an integer type, with this small value in each component."""
    declared, scalar = module.define(kind), _scalar_of(module, kind)
    constant = code.declare(Op.Constant, scalar.result, value, *[0] * (scalar.width > 32))
    if declared is scalar:
        return constant
    return code.declare(Op.ConstantComposite, kind, *[constant] * declared.component_count)
