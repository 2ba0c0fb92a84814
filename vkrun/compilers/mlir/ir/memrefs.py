"""What the type of a memref says of its storage."""

import math
from collections.abc import Sequence
from typing import Any

from xdsl.dialects import builtin
from xdsl.ir import Operation, OpResult

from vkrun.compilers.mlir import ir

_WORKGROUP = ("#gpu.address_space<workgroup>", "#spirv.storage_class<Workgroup>", "3 : i64")
_PRIVATE = (
    *("#gpu.address_space<private>", "#spirv.storage_class<Private>"),
    *("#spirv.storage_class<Function>", "5 : i64"),
)
SHARED = "vkrun.shared"  # This attribute puts an allocation in workgroup memory, whatever its type.
CHECKED = "vkrun.checked"  # The attribute of a slice that the host checks before any launch.
# In the order of MLIR's AtomicRMWKind.
ATOMIC_KINDS = (
    *("addf", "addi", "andi", "assign", "maximumf", "maxnumf", "maxsi", "maxui", "minimumf"),
    *("minnumf", "minsi", "minui", "mulf", "muli", "ori", "xori"),
)


def is_workgroup(type_: Any) -> bool:
    return str(type_.memory_space) in _WORKGROUP


def is_private(type_: Any) -> bool:
    return str(type_.memory_space) in _PRIVATE


def scalar_count(op: Operation, type_: Any) -> int | None:
    """Return how many scalars a memref's storage holds; None when that is dynamic."""
    shape, inner = type_.get_shape(), math.prod(ir.shape_of(type_.element_type))
    if ir.DYNAMIC in shape:
        return None
    strides, offset = layout_of(op, type_)
    if None in strides and not _has_no_gaps(type_, strides):
        raise ir.refusal(op, f"an array does not tell the dynamic strides of {type_}: state them")
    if None in strides or 0 in shape:
        count = math.prod(shape) + offset
    else:
        count = offset + 1 + sum((n - 1) * (s or 0) for n, s in zip(shape, strides, strict=True))
    if count * inner >= 2**31:
        raise ir.refusal(op, f"{type_} is too large for 32-bit indices")
    return int(count * inner)


def most_scalars(allocation: Operation) -> int | None:
    """Return the most scalars that an allocation can hold, or None if nothing bounds them.

    The last tile of a tiled loop may be smaller than the others, so its size is a minimum.
    """
    type_ = allocation.results[0].type
    if ir.DYNAMIC not in ir.shape_of(type_):
        return scalar_count(allocation, type_)
    sizes = [size for size in (*ir.shape_of(type_), *ir.lanes_of(type_)) if size != ir.DYNAMIC]
    for size in ir.segments(allocation, allocation.operands)[0]:
        is_minimum = isinstance(size, OpResult) and ir.name_of(size.op) == "arith.minsi"
        bounds = [ir.constant_of(x) for x in (size.op.operands if is_minimum else [size])]
        if bounds.count(None) == len(bounds):
            return None
        sizes.append(min(each for each in bounds if each is not None))
    return math.prod(sizes)


def axes_kept_by(subview: Operation) -> list[int]:
    """Return the dimensions of its source that a subview has. It may drop those of size 1."""
    kept, wanted = [], list(ir.shape_of(subview.results[0].type))
    for axis, size in enumerate(ir.get(subview, "static_sizes")):
        if wanted and size == wanted[0]:
            kept.append(axis)
            wanted.pop(0)
    return kept


def is_contiguous(op: Operation, type_: Any) -> bool:
    strides, offset = layout_of(op, type_)
    return offset == 0 and _has_no_gaps(type_, strides)


def _has_no_gaps(type_: Any, strides: Sequence[int | None]) -> bool:
    """Return whether the strides that are stated are those of a row-major array."""
    expected = 1
    for size, stride in reversed(list(zip(type_.get_shape(), strides, strict=True))):
        if stride not in (None, expected) and size != 1:
            return False
        expected *= size
    return True


def stated_strides(type_: Any) -> Sequence[int | None]:
    """Return the stride of each dimension, or None where the type has no number for it."""
    is_strided = isinstance(type_.layout, builtin.StridedLayoutAttr)
    return type_.layout.get_strides() if is_strided else [None] * len(type_.shape)


def layout_of(op: Operation, type_: Any) -> tuple[Sequence[int | None], int]:
    """Return the strides and the offset that a type states. A dynamic stride is None."""
    if isinstance(type_, builtin.TensorType) or isinstance(type_.layout, builtin.NoneAttr):
        return [None] * len(type_.shape), 0
    if not isinstance(type_.layout, builtin.StridedLayoutAttr):
        raise ir.refusal(op, f"the layout of {type_} cannot be written as strides")
    return type_.layout.get_strides(), type_.layout.get_offset() or 0
