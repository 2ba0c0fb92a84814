"""Integers that the host works out at each call, each at the width and sign that its op states."""

from collections.abc import Callable, Sequence
from typing import Any

from xdsl.ir import Operation, OpResult, SSAValue
from xdsl.ir import affine as af

from vkrun.base import integers
from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.codegen.core.vector import PREDICATES
from vkrun.executable import Expression, evaluate

_SIGNED_CASTS = "arith.extsi", "arith.trunci", "arith.index_cast", "index.casts"
_UNSIGNED_CASTS = "arith.extui", "arith.index_castui", "index.castu"
_AFFINE = {
    af.AffineBinaryOpKind.Add: "add",
    af.AffineBinaryOpKind.Mul: "mul",
    af.AffineBinaryOpKind.FloorDiv: "floordiv",
    af.AffineBinaryOpKind.CeilDiv: "ceildiv",
    af.AffineBinaryOpKind.Mod: "mod",
}


class NotOnHostError(Exception):
    """A value depends on memory, or on an op that the host does not evaluate."""


def is_integer(value: SSAValue) -> bool:
    return str(value.type).startswith("i")


def bits_of(value: SSAValue) -> int:
    """On the host an index has 64 bits."""
    return 64 if str(value.type) == "index" else ir.bits_of(str(value.type))


def extended(expression: Expression, bits: int, signed: bool) -> Expression:
    """An expression gives the signed value of its bits, except that a boolean is 0 or 1."""
    return (
        expression
        if signed and bits > 1
        else ["signed" if signed else "unsigned", expression, bits]
    )


def wrapped(expression: Expression, bits: int) -> Expression:
    return expression if bits == 64 else ["signed" if bits > 1 else "unsigned", expression, bits]


def of_result(value: OpResult, of: Callable[[SSAValue], Expression]) -> Expression:
    """`of` gives the expression of any other value."""
    op, name = value.op, _arith_name(value.op)
    if name in ("arith.constant", "index.bool.constant", "index.constant"):
        return integers.wrap(int(ir.get(op, "value")), bits_of(value))
    if name == "index.sizeof":
        return bits_of(value)
    if not all(map(is_integer, op.operands)):
        raise NotOnHostError
    if name == "scf.if":
        arms: list[Any] = [ir.body_of(op, number).last_op for number in range(2)]
        return ["arith.select", of(op.operands[0]), *(of(x.operands[value.index]) for x in arms)]
    is_signed = name not in _UNSIGNED_CASTS and name not in integers.UNSIGNED
    operands = [extended(of(each), bits_of(each), is_signed) for each in op.operands]
    if name in _SIGNED_CASTS or name in _UNSIGNED_CASTS:
        [result] = operands
    elif name in integers.OPERATIONS:
        result = [name, *operands]
    else:
        raise NotOnHostError
    return folded(wrapped(result, bits_of(value)))


def _arith_name(op: Operation) -> str:
    name = ir.name_of(op)
    if name == "arith.cmpi":
        return f"cmpi.{PREDICATES['cmpi'][ir.get(op, 'predicate')]}"
    if name == "index.cmp":
        return f"cmpi.{ir.get(op, 'pred')}"
    spelled = f"{name.replace('index.', 'arith.')}i"
    return spelled if name.startswith("index.") and spelled in integers.OPERATIONS else name


def folded(expression: Expression) -> Expression:
    try:
        number: int = evaluate(expression, {})
    except (KeyError, ZeroDivisionError):
        return expression
    return number


def product(factors: Sequence[Expression]) -> Expression:
    total: Expression = 1
    for factor in factors:
        total = folded(["arith.muli", total, factor])
    return total


def of_affine(expression: af.AffineExpr) -> Expression:
    """With the operations of `intervals`, and the loops as the variables "0", "1" and so on."""
    if isinstance(expression, af.AffineDimExpr):
        return str(expression.position)
    if isinstance(expression, af.AffineConstantExpr):
        return expression.value
    assert isinstance(expression, af.AffineBinaryOpExpr)
    return [_AFFINE[expression.kind], of_affine(expression.lhs), of_affine(expression.rhs)]
