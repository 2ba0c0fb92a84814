"""Giving a size to arrays of descriptors that are declared without one."""

from collections.abc import Mapping

from vkrun.spirv.analysis.facts import Analysis
from vkrun.spirv.builder import ModuleBuilder
from vkrun.spirv.generated_grammar import Capability, Decoration, Op
from vkrun.spirv.module import Module


def with_array_sizes(analysis: Analysis, sizes: Mapping[tuple[int, int], int]) -> Module:
    """Return the module in which each such array has the size for its set and binding, or 1."""
    module, builder = analysis.module, ModuleBuilder(analysis.module)
    for variable in list(module.find(Op.Variable)):
        binding = module.decoration(variable.result, Decoration.Binding)
        if binding is not None:
            element, count = analysis.descriptor_type(variable.result)
            if count is None:
                place = module.decoration(variable.result, Decoration.DescriptorSet) or 0, binding
                length = builder.constant(sizes.get(place, 1))
                builder.retype_variable(variable, builder.declare(Op.TypeArray, element, length))
    builder.globals.sort(key=lambda each: each.opcode == Op.ExtInst)  # These may name a variable.
    builder.remove_capability(Capability.RuntimeDescriptorArray)
    return builder.finish()
