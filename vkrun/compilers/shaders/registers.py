"""Bindings for HLSL's registers. t0, u0, b0 and s0 differ, but compilers give them one binding."""

from collections.abc import Sequence

from vkrun.spirv.generated_grammar import Decoration, Op
from vkrun.spirv.module import Module

SHIFTS = {"t": 0, "u": 1000, "b": 2000, "s": 3000}  # Where each kind's bindings start, if moved.
Place = tuple[int, int]  # A descriptor set and a binding.


def places_of(module: Module) -> dict[int, Place]:
    """Return the set and the binding of each variable that has them."""
    return {
        variable.result: (module.decoration(variable.result, Decoration.DescriptorSet) or 0, number)
        for variable in module.find(Op.Variable)
        if (number := module.decoration(variable.result, Decoration.Binding)) is not None
    }


def first_free(taken: Sequence[Place], group: int, start: int = 0) -> Place:
    """Return the lowest place in a descriptor set, from `start` on, that is not taken."""
    return min({(group, start + n) for n in range(len(taken) + 1)} - set(taken))


def count_sharers(module: Module) -> int:
    """Count the resources in another's place. Views of one byte-address buffer have one name."""
    places = places_of(module)
    resources = {(module.name(variable) or variable, place) for variable, place in places.items()}
    return len(resources) - len(set(places.values()))
