"""Questions about MLIR types. A scalar type is passed around as its name, such as "f32"."""

import functools
from typing import Any

import numpy as np
from xdsl.dialects import builtin
from xdsl.ir import Attribute, SSAValue
from xdsl.ir.affine import AffineDimExpr, AffineMap

from vkrun.compilers.mlir.ir.printer import spelled
from vkrun.executable.function import EIGHT_BIT_FLOATS

DYNAMIC = builtin.DYNAMIC_INDEX
WIDE = "index64"  # The element of an index that a kernel computes in 64 bits. It is no MLIR type.
NARROW_FLOATS = "f16", "bf16", *EIGHT_BIT_FLOATS


def dtype_of(element: str) -> np.dtype[Any]:
    """Return a float's own NumPy type, or the smallest signed type that holds an integer."""
    if element == "bf16" or element in EIGHT_BIT_FLOATS:
        import ml_dtypes

        named: np.dtype[Any] = np.dtype(
            getattr(ml_dtypes, EIGHT_BIT_FLOATS.get(element, "bfloat16"))
        )
        return named
    size = next(size for size in (1, 2, 4, 8) if 8 * size >= bits_of(element))
    dtype: np.dtype[Any] = np.dtype(f"{'f' if is_float(element) else 'i'}{size}")
    return dtype


def is_float(element: str) -> bool:
    return element[0] in "fb"


@functools.cache
def bits_of(element: str) -> int:
    """Return the width of a scalar type on a device, where an index has 32 bits."""
    return {"index": 32, WIDE: 64}.get(element) or int(element.lstrip("bfisu").partition("E")[0])


def is_memref(value: SSAValue) -> bool:
    return isinstance(value.type, builtin.MemRefType)


def is_tensor(value: SSAValue) -> bool:
    return isinstance(value.type, builtin.TensorType)


def is_array(value: SSAValue) -> bool:
    return isinstance(value.type, builtin.MemRefType | builtin.TensorType)


def shape_of(type_: Attribute) -> tuple[int, ...]:
    """Return a type's shape, which is empty for a scalar. A complex number has two floats."""
    if isinstance(type_, builtin.ComplexType):
        return (2,)
    return type_.get_shape() if isinstance(type_, builtin.ShapedType) else ()


def lanes_of(type_: Attribute) -> tuple[int, ...]:
    """Return the shape of one element of a tensor or a memref, or else of the type itself."""
    if isinstance(type_, builtin.MemRefType | builtin.TensorType):
        return shape_of(type_.element_type)
    return shape_of(type_)


def element_of(type_: Attribute) -> str:
    """Return the name of the scalar type inside any vectors, tensors and memrefs."""
    holders = builtin.VectorType, builtin.MemRefType, builtin.TensorType, builtin.ComplexType
    while isinstance(type_, holders):
        type_ = type_.element_type
    return spelled(type_)


def dimensions_of(affine_map: AffineMap) -> list[int | None]:
    """Return the dimension that each result of a map is, or None for any other expression."""
    return [
        each.position if isinstance(each, AffineDimExpr) else None for each in affine_map.results
    ]
