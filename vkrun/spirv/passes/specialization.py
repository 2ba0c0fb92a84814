"""Giving specialization constants their values."""

import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from vkrun.base.errors import InputError, KernelWarning, printable, quoted
from vkrun.spirv.analysis.constants import signed
from vkrun.spirv.analysis.facts import Analysis
from vkrun.spirv.generated_grammar import Decoration, ExecutionMode, Op
from vkrun.spirv.interface import EntryPoint, SpecConstant
from vkrun.spirv.module import Instruction, Module, make
from vkrun.spirv.packing import pack_scalar


def specialize(analysis: Analysis, values: Mapping[str | int, object]) -> Module:
    """Write the values, given by name or id, into the module as its defaults."""
    module, declared = analysis.module, analysis.spec_constants()
    replacements = {}
    for key, value in values.items():
        chosen = {c.id for c in declared.values() if str(key) in (c.name, str(c.id))}
        if not chosen and _is_id(key):  # Vulkan ignores it, so hosts give all variants one list.
            message = f"the kernel has no specialization constant {key}, so its value is ignored"
            warnings.warn(message, KernelWarning, stacklevel=2)
        elif not chosen:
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


def _is_id(key: object) -> bool:
    return str(key).isascii() and str(key).isdecimal() and len(str(key)) <= 10


def with_constant_bytes(module: Module, values: Mapping[int, bytes]) -> Module:
    """Return the module as a driver sees it if it is given these bytes for the constants' ids.

    A constant that has no value and several defaults keeps them all, and so loses its id.
    """
    by_id = defaultdict(list)
    for each in module.find(Op.Decorate):
        if each.decoration == Decoration.SpecId and each.parameters:
            by_id[each.parameters[0]].append(each)
    replacements, dropped = {}, set[Instruction]()
    for number, decorations in by_id.items():
        constants = [module.define(each.target) for each in decorations]
        if number in values:
            bits = int.from_bytes(values[number], "little")
            for old in constants:
                kind = module.define(old.result_type, Op.TypeBool, Op.TypeInt, Op.TypeFloat)
                width = 0 if kind.opcode == Op.TypeBool else kind.width
                is_signed = kind.opcode == Op.TypeInt and bool(kind.signedness)
                replacements[old.result] = _with_bits(old, bits, width, is_signed)
        elif len({(each.opcode, *each.operands) for each in constants}) > 1:
            dropped.update(decorations)
    if not (replacements or dropped):
        return module
    kept = (x for x in module.instructions if x.opcode != Op.Decorate or x not in dropped)
    return Module(module.version_word, module.bound, (replacements.get(x.result, x) for x in kept))


def with_one_default(analysis: Analysis, given: Mapping[Any, object] | None) -> Analysis:
    """Return the module with one default for each constant, or refuse one that is not `given`.

    For `local_size_x_id`, glslang declares the constant a second time, with the default 1 unless
    `local_size_x` stands beside it. The author never wrote that 1, so the other default wins.
    """
    declared, chosen = analysis.spec_constants(), dict[str | int, object]()
    keys = given if isinstance(given, Mapping) else ()
    in_sizes = {each for parts in _local_size_parts(analysis, None) for each in parts}
    for constant in analysis.distinct_spec_constants():
        alike = {target: x.value for target, x in declared.items() if x.id == constant.id}
        is_given = any(str(key) in (constant.name, str(constant.id)) for key in keys)
        if is_given or len({*map(str, alike.values())}) == 1:
            continue
        stated = {str(x): x for target, x in alike.items() if x != 1 or target not in in_sizes}
        if len(stated) > 1:
            raise InputError(
                f"specialization constant {printable(constant.name or str(constant.id))} has "
                f"different defaults ({', '.join(sorted(stated))}): give it a value"
            )
        [chosen[constant.id]] = stated.values()
    return Analysis(specialize(analysis, chosen)) if chosen else analysis


def local_size_ids(analysis: Analysis, entry: EntryPoint) -> list[int | None]:
    """Return the id of the specialization constant that sets each local size, if one does."""
    parts = next(_local_size_parts(analysis, entry.function), ())
    ids = [analysis.module.decoration(each, Decoration.SpecId) for each in parts]
    return ids if len(ids) == 3 else [None] * 3


def _local_size_parts(analysis: Analysis, function: int | None) -> Iterator[Sequence[int]]:
    """Yield the three constants of each local size. The built-in, which overrides, comes first."""
    for constant in map(analysis.module.define, analysis.size_constants):
        if constant.opcode == Op.SpecConstantComposite:
            yield constant.constituents
    for mode in analysis.module.find(Op.ExecutionModeId):
        if mode.mode == ExecutionMode.LocalSizeId and function in (None, mode.entry_point):
            yield mode.parameters


def _with_default(old: Instruction, constant: SpecConstant, value: object) -> Instruction:
    what = f"specialization constant {printable(constant.name or str(constant.id))}"
    scalar = constant.type
    bits = int.from_bytes(pack_scalar(scalar, value, what), "little")
    width = 0 if scalar.name == "bool" else scalar.size * 8
    return _with_bits(old, bits, width, scalar.name.startswith("i"))


def _with_bits(old: Instruction, bits: int, width: int, is_signed: bool) -> Instruction:
    """Return a specialization constant with another default. A boolean has the width 0."""
    if not width:
        opcode = Op.SpecConstantTrue if bits else Op.SpecConstantFalse
        return make(opcode, old.result_type, old.result)
    bits &= (1 << min(width, 64)) - 1
    if is_signed:
        bits = signed(bits, width)  # A narrow literal is sign-extended to its word.
    words = [bits >> shift & 0xFFFFFFFF for shift in range(0, min(width, 64), 32)]
    return make(Op.SpecConstant, old.result_type, old.result, *words)
