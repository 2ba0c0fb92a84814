"""HLSL's registers t0, u0, b0 and s0 are four places, which compilers give one binding."""

import re

from vkrun.spirv.generated_grammar import Decoration, Op
from vkrun.spirv.parsing import parse

SHIFTS = {"t": 0, "u": 1000, "b": 2000, "s": 3000}  # What each kind's bindings start at, if so.


def has_clash(code: bytes, source: str) -> bool:
    """An author who numbers the bindings with attributes alone means those that are equal."""
    if "vk::binding" in source and not re.search(r"\bregister\s*\(", source):
        return False
    module = parse(code)
    places = [
        (module.decoration(variable.result, Decoration.DescriptorSet) or 0, binding)
        for variable in module.find(Op.Variable)
        if (binding := module.decoration(variable.result, Decoration.Binding)) is not None
    ]
    return len(set(places)) < len(places)
