"""Integers that the host works out at each call, each at the width and sign that its op states."""

from collections.abc import Callable
from typing import Any

from xdsl.ir import Operation, OpResult, SSAValue
from xdsl.ir import affine as af

from vkrun.base import integers
from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.codegen.core.vector import PREDICATES
from vkrun.executable.sizes import Size, apply, loop_index

_SIGNED_CASTS = "arith.extsi", "arith.trunci", "arith.index_cast", "index.casts"
_UNSIGNED_CASTS = "arith.extui", "arith.index_castui", "index.castu"
_AFFINE = {
    af.AffineBinaryOpKind.Add: "arith.addi",
    af.AffineBinaryOpKind.Mul: "arith.muli",
    af.AffineBinaryOpKind.FloorDiv: "arith.floordivsi",
    af.AffineBinaryOpKind.CeilDiv: "arith.ceildivsi",
    af.AffineBinaryOpKind.Mod: "affine.mod",
}


class NotOnHostError(Exception):
    """A value depends on memory, or on an op that the host does not evaluate."""


def is_integer(value: SSAValue) -> bool:
    return str(value.type).startswith("i")


def bits_of(value: SSAValue) -> int:
    """On the host an index has 64 bits."""
    return 64 if str(value.type) == "index" else ir.bits_of(str(value.type))


def extended(expression: Size, bits: int, signed: bool) -> Size:
    """An expression gives the signed value of its bits, except that a boolean is 0 or 1."""
    return (
        expression
        if signed and bits > 1
        else apply("signed" if signed else "unsigned", expression, bits)
    )


def wrapped(expression: Size, bits: int) -> Size:
    return (
        expression if bits == 64 else apply("signed" if bits > 1 else "unsigned", expression, bits)
    )


def of_result(value: OpResult, of: Callable[[SSAValue], Size]) -> Size:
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
        return apply(
            "arith.select", of(op.operands[0]), *(of(x.operands[value.index]) for x in arms)
        )
    is_signed = name not in _UNSIGNED_CASTS and name not in integers.UNSIGNED
    operands = [extended(of(each), bits_of(each), is_signed) for each in op.operands]
    if name in _SIGNED_CASTS or name in _UNSIGNED_CASTS:
        [result] = operands
    elif name in integers.OPERATIONS:
        result = apply(name, *operands)
    else:
        raise NotOnHostError
    return wrapped(result, bits_of(value))


def _arith_name(op: Operation) -> str:
    name = ir.name_of(op)
    if name == "arith.cmpi":
        return f"cmpi.{PREDICATES['cmpi'][ir.get(op, 'predicate')]}"
    if name == "index.cmp":
        return f"cmpi.{ir.get(op, 'pred')}"
    spelled = f"{name.replace('index.', 'arith.')}i"
    return spelled if name.startswith("index.") and spelled in integers.OPERATIONS else name


def of_affine(expression: af.AffineExpr) -> Size:
    """Return an affine expression over the indices of loops."""
    if isinstance(expression, af.AffineDimExpr):
        return loop_index(expression.position)
    if isinstance(expression, af.AffineConstantExpr):
        return expression.value
    assert isinstance(expression, af.AffineBinaryOpExpr)
    return apply(_AFFINE[expression.kind], of_affine(expression.lhs), of_affine(expression.rhs))
