"""Affine maps that xDSL cannot read, and those that are the layout of a memref."""

from xdsl.dialects import builtin
from xdsl.ir import affine as af
from xdsl.parser import AffineParser
from xdsl.utils.mlir_lexer import MLIRToken

_KINDS = {kind.get_token(): kind for kind in af.AffineBinaryOpKind}
# The stride of each dimension, and the offset under -1. None stands for one that has a symbol.
_Strides = dict[int, int | None]


class SemiAffineParser(AffineParser):
    """It also reads a product with a symbol, or a division by one, as in `d0 * s0 + d1`."""

    def _create_binop_expr(
        self, lhs: af.AffineExpr, rhs: af.AffineExpr, binop: MLIRToken
    ) -> af.AffineExpr:
        try:
            return super()._create_binop_expr(lhs, rhs, binop)
        except NotImplementedError:
            return af.AffineBinaryOpExpr(_KINDS[binop.text], lhs, rhs)


def with_strided_layout(type_: builtin.MemRefType) -> builtin.MemRefType:
    """Return the same type with `strided<...>` in the place of a map that only gives strides."""
    if not isinstance(type_.layout, builtin.AffineMapAttr):
        return type_
    results = type_.layout.data.results
    if len(results) != 1 or (found := _strides_of(results[0])) is None:
        return type_
    strides = [found.get(axis, 0) for axis in range(len(type_.shape))]
    layout = builtin.StridedLayoutAttr(strides, found.get(-1, 0))
    return builtin.MemRefType(type_.element_type, type_.shape, layout, type_.memory_space)


def _strides_of(expression: af.AffineExpr) -> _Strides | None:
    """Return None for an expression that is not linear in the dimensions."""
    if isinstance(expression, af.AffineDimExpr):
        return {expression.position: 1}
    if not isinstance(expression, af.AffineBinaryOpExpr):
        return {-1: expression.value if isinstance(expression, af.AffineConstantExpr) else None}
    a, b = _strides_of(expression.lhs), _strides_of(expression.rhs)
    if a is None or b is None:
        return None
    if expression.kind == af.AffineBinaryOpKind.Add:
        pairs = {key: (a.get(key, 0), b.get(key, 0)) for key in a | b}
        return {key: None if x is None or y is None else x + y for key, (x, y) in pairs.items()}
    a, b = (b, a) if [*a] == [-1] else (a, b)
    if expression.kind != af.AffineBinaryOpKind.Mul or [*b] != [-1]:
        return None
    factor = b[-1]
    return {key: None if x is None or factor is None else x * factor for key, x in a.items()}
