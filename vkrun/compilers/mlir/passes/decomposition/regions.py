"""Copying an op's own region into the code that is written in the place of that op."""

from collections.abc import Sequence

from xdsl.ir import Operation, OpResult, SSAValue

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.ir.writer import FunctionWriter, Term, listed

_PLACEHOLDER = "builtin.unrealized_conversion_cast"  # It is valid with operands of any type.
_ORDERS = range(2, 6), range(9, 13)  # The predicates ogt to ole, and ugt to ule, of `arith.cmpf`.


def placeholder(f: FunctionWriter, arguments: Sequence[Term], type_: str) -> Term:
    """Write an op that stands for the value that the region yields for these arguments."""
    types = listed([each.type for each in arguments])
    return f.let(f'"{_PLACEHOLDER}"({listed(arguments)}) : ({types}) -> {type_}', type_)


def replace_placeholders(op: Operation, written: Operation) -> None:
    """Put a copy of the op's region in the place of each placeholder of the written code."""
    for place in ir.find(written, _PLACEHOLDER):
        ir.replace_with_body(place, op.clone(), place.operands)


def float_order_of(op: Operation) -> tuple[int, bool] | None:
    """Return which operand a sort compares and whether it descends, if that is all its region does.

    Such a region puts NaN nowhere. PyTorch and NumPy, which it comes from, count NaN as largest.
    """
    [result], arguments = ir.terminator_of(op).operands, list[SSAValue](ir.body_of(op).args)
    if not (isinstance(result, OpResult) and ir.name_of(result.op) == "arith.cmpf"):
        return None
    predicate, sides = ir.get(result.op, "predicate"), result.op.operands
    places = [arguments.index(each) for each in sides if each in arguments]
    if len({*places}) != 2 or places[0] // 2 != places[1] // 2:
        return None
    for order in _ORDERS:
        if predicate in order:
            return places[0] // 2, (predicate in order[:2]) == (places[0] < places[1])
    return None
