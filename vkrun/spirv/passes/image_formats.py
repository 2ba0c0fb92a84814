"""Declaring the format of a storage image, for a device that cannot read one without it."""

from vkrun.base.errors import MissingFeatureError
from vkrun.spirv.analysis.facts import Analysis
from vkrun.spirv.analysis.images import texel_format
from vkrun.spirv.analysis.pointers import CHAINS
from vkrun.spirv.analysis.usage import Usage
from vkrun.spirv.builder import ModuleBuilder
from vkrun.spirv.generated_grammar import Capability, ImageFormat, Op
from vkrun.spirv.interface import TexelFormat
from vkrun.spirv.module import Instruction, names_of

_FORWARDING_OPS = CHAINS | {Op.Load, Op.CopyObject}


def declare_formats(
    analysis: Analysis, builder: ModuleBuilder, usage: Usage, formats: dict[int, TexelFormat]
) -> None:
    """Give each of these variables, and all that is taken from it, a type with its format."""
    module, types = analysis.module, dict[int, int]()
    numbers = {texel_format(number): number for number in names_of(ImageFormat)}

    def with_format(type_: int, number: int) -> int:
        old = module.define(type_)
        if old.opcode == Op.TypeImage:
            new = old.replace(image_format=number)
        elif old.opcode == Op.TypePointer:
            new = old.replace(type=with_format(old.type, number))
        else:
            new = old.replace(element_type=with_format(old.element_type, number))
        return builder.declare(new.opcode, *new.operands)

    for variable, format_ in formats.items():
        values, number = [variable], numbers[format_]
        for value in values:  # The list grows meanwhile.
            types[value] = with_format(module.define(value).result_type, number)
            for user in usage.users.get(value, ()):
                if user.opcode in (Op.FunctionCall, Op.Select, Op.Phi, Op.Store):
                    raise MissingFeatureError(
                        "the device cannot read an image without a format, and the kernel hands "
                        "one on: declare the format in the kernel"
                    )
                values += [user.result] * (user.opcode in _FORWARDING_OPS)
        builder.globals.remove(declaration := module.define(variable))
        builder.globals.append(declaration.replace(result_type=types[variable]))

    def retype(each: Instruction) -> Instruction:
        return each.replace(result_type=types[each.result]) if each.result in types else each

    builder.rewrite_code(retype)
    builder.globals.sort(key=lambda each: each.opcode == Op.ExtInst)  # These may name a variable.
    builder.remove_capability(Capability.StorageImageReadWithoutFormat)
    builder.require(Capability.StorageImageExtendedFormats)
