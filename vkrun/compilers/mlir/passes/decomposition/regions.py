"""Moving an op's own region into the code that is written in the place of that op."""

from collections.abc import Sequence

from xdsl.ir import Operation

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.ir.writer import FunctionWriter, Term, listed

_PLACEHOLDER = "builtin.unrealized_conversion_cast"  # It is valid with operands of any type.


def placeholder(f: FunctionWriter, arguments: Sequence[Term], type_: str) -> Term:
    """Write an op that stands for the value that the region yields for these arguments."""
    types = listed([each.type for each in arguments])
    return f.let(f'"{_PLACEHOLDER}"({listed(arguments)}) : ({types}) -> {type_}', type_)


def replace_placeholders(op: Operation, written: Operation) -> None:
    """Move the op's region to the place of the placeholder, if the written code has one."""
    for place in ir.find(written, _PLACEHOLDER):
        ir.replace_with_body(place, op, place.operands)
