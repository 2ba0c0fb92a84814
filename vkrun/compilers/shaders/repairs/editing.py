"""Changes to a module's declarations that several repairs make."""

from vkrun.spirv.builder import ModuleBuilder
from vkrun.spirv.generated_grammar import Op


def move_first(code: ModuleBuilder, *declarations: int) -> None:
    """Put these types and constants before all others, so that an old type can use them."""
    order = {result: n for n, result in enumerate(dict.fromkeys(declarations))}
    code.globals.sort(key=lambda each: order.get(each.result, len(order)))


def share_entry_points(code: ModuleBuilder, old: int, new: int) -> None:
    """List a new variable in each entry point that lists an old one, as SPIR-V 1.4 demands."""
    code.preamble = [
        each.replace(interface=(*each.interface, new))
        if each.opcode == Op.EntryPoint and old in each.interface
        else each
        for each in code.preamble
    ]
