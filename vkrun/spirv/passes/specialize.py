"""Giving specialization constants their values."""

from collections.abc import Mapping

from vkrun.base.errors import InputError, printable, quoted
from vkrun.spirv.analysis.constants import signed
from vkrun.spirv.analysis.facts import Analysis
from vkrun.spirv.generated_grammar import Op
from vkrun.spirv.interface import SpecConstant
from vkrun.spirv.module import Instruction, Module, make
from vkrun.spirv.packing import pack_scalar


def specialize(analysis: Analysis, values: Mapping[str | int, object]) -> Module:
    """Write the values, given by name or id, into the module as its defaults."""
    module, declared = analysis.module, analysis.spec_constants()
    replacements = {}
    for key, value in values.items():
        chosen = {c.id for c in declared.values() if str(key) in (c.name, str(c.id))}
        if not chosen:
            distinct = analysis.distinct_spec_constants()
            known = ", ".join(printable(c.name or str(c.id)) for c in distinct) or "none"
            raise InputError(
                f"no specialization constant is called {quoted(str(key))}; the kernel has: {known}"
            )
        for target, constant in declared.items():
            if constant.id in chosen:
                if target in replacements:
                    raise InputError(f"specialization constant {constant.id} is given twice")
                replacements[target] = _with_default(module.define(target), constant, value)
    instructions = (replacements.get(each.result, each) for each in module.instructions)
    return Module(module.version_word, module.bound, instructions)


def _with_default(old: Instruction, constant: SpecConstant, value: object) -> Instruction:
    what = f"specialization constant {printable(constant.name or str(constant.id))}"
    scalar = constant.type
    bits = int.from_bytes(pack_scalar(scalar, value, what), "little")
    if scalar.name == "bool":
        opcode = Op.SpecConstantTrue if bits else Op.SpecConstantFalse
        return make(opcode, old.result_type, old.result)
    if scalar.name.startswith("i"):
        bits = signed(bits, scalar.size * 8)  # A narrow literal is sign-extended to its word.
    words = [bits >> shift & 0xFFFFFFFF for shift in range(0, scalar.size * 8, 32)]
    return make(Op.SpecConstant, old.result_type, old.result, *words)
