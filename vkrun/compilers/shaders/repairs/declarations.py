"""Changes to a module's declarations that several repairs make."""

from vkrun.spirv.builder import ModuleBuilder


def move_first(code: ModuleBuilder, *declarations: int) -> None:
    """Put these types and constants before all others, so that an old type can use them."""
    order = {result: n for n, result in enumerate(dict.fromkeys(declarations))}
    code.globals.sort(key=lambda each: order.get(each.result, len(order)))
