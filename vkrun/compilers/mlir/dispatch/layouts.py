"""The offset, the sizes and the strides of each kind of view, as the host works them out."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from xdsl.dialects import builtin
from xdsl.ir import Attribute, Operation, OpResult, SSAValue

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.ir import memrefs
from vkrun.executable.sizes import Size, apply

MaybeSize = Size | None  # None is a size that only the device knows, as it comes from memory.
Find = Callable[[SSAValue], MaybeSize]
_CASTS = "memref.cast", "memref.memory_space_cast", "memref.assume_alignment"


@dataclass(frozen=True)
class StridedLayout:
    """Where the elements of a memref lie in its buffer."""

    offset: MaybeSize
    sizes: Sequence[MaybeSize]
    strides: Sequence[MaybeSize]


def of_allocation(type_: Attribute, dynamic_sizes: Iterable[MaybeSize]) -> StridedLayout:
    """Return the layout of a whole buffer. It is row-major where its type leaves that open."""
    assert isinstance(type_, builtin.MemRefType)
    sizes = _mixed(type_.get_shape(), dynamic_sizes)
    is_strided = isinstance(type_.layout, builtin.StridedLayoutAttr)
    stated = (type_.get_strides() if is_strided else None) or [None] * len(sizes)
    strides: list[MaybeSize] = []
    inner: MaybeSize = 1
    for size, stride in zip(reversed(sizes), reversed(stated), strict=True):
        strides.insert(0, inner if stride is None else stride)
        inner = _times(strides[0], size)
    return StridedLayout((type_.get_offset() or 0) if is_strided else 0, sizes, strides)


def of_view(
    memref: SSAValue, layout_of: Callable[[SSAValue], StridedLayout], find: Find
) -> StridedLayout:
    """Return the layout of a memref that is no root, from those of the operands of its op."""
    shape = ir.shape_of(memref.type)
    unknown = StridedLayout(
        None, [None if n == ir.DYNAMIC else n for n in shape], [None] * len(shape)
    )
    if not isinstance(memref, OpResult):
        return unknown
    op, name = memref.op, ir.name_of(memref.op)
    indices = (find(each) for each in op.operands if ir.spelled(each.type) == "index")
    if name in _CASTS:
        return layout_of(op.operands[0])
    match name:
        case "memref.alloc" | "memref.alloca" | "gpu.alloc" | "memref.get_global":
            return of_allocation(memref.type, indices)
        case "memref.view":
            _, *sizes = indices  # The first is a shift in bytes.
            return replace(of_allocation(memref.type, sizes), offset=None)
        case "memref.extract_strided_metadata":
            return StridedLayout(0, [], [])
        case "memref.reinterpret_cast":
            [offset], sizes, strides = offsets_sizes_strides(op, find)
            return StridedLayout(offset, sizes, strides)
        case "memref.subview":
            return _subview(op, layout_of(op.operands[0]), find)
        case "memref.collapse_shape":
            return _collapsed(op, layout_of(op.operands[0]))
        case "memref.expand_shape":
            sizes = _mixed(ir.get(op, "static_output_shape"), indices)
            return _expanded(op, layout_of(op.operands[0]), sizes)
        case "memref.transpose":
            source = layout_of(op.operands[0])
            axes = [axis or 0 for axis in ir.dimensions_of(ir.get(op, "permutation"))]
            sizes, strides = [source.sizes[x] for x in axes], [source.strides[x] for x in axes]
            return StridedLayout(source.offset, sizes, strides)
    return unknown


def query(
    result: OpResult, layout_of: Callable[[SSAValue], StridedLayout], find: Find
) -> MaybeSize:
    """Return the result of an op that asks for a part of a layout, and None for any other."""
    op = result.op
    if ir.name_of(op) == "memref.extract_strided_metadata":
        source = layout_of(op.operands[0])
        return [None, source.offset, *source.sizes, *source.strides][result.index]
    if ir.name_of(op) != "memref.dim":
        return None
    sizes, axis = layout_of(op.operands[0]).sizes, find(op.operands[1])
    if isinstance(axis, int) and 0 <= axis < len(sizes):
        return sizes[axis]
    found = None if not sizes else sizes[0]
    for number, size in enumerate(sizes):
        found = _apply("arith.select", _apply("cmpi.eq", axis, number), size, found)
    return found


def offsets_sizes_strides(op: Operation, find: Find) -> list[list[MaybeSize]]:
    """Return these three lists of a `memref.subview` or a `memref.reinterpret_cast`."""
    _, *dynamic = ir.segments(op, op.operands)
    names = "static_offsets", "static_sizes", "static_strides"
    return [_mixed(ir.get(op, x), map(find, each)) for x, each in zip(names, dynamic, strict=True)]


def _subview(op: Operation, source: StridedLayout, find: Find) -> StridedLayout:
    offsets, sizes, steps = offsets_sizes_strides(op, find)
    offset, kept = source.offset, memrefs.axes_kept_by(op)
    for skipped in map(_times, offsets, source.strides):
        offset = _apply("arith.addi", offset, skipped)
    strides = [_times(source.strides[axis], steps[axis]) for axis in kept]
    return StridedLayout(offset, [sizes[axis] for axis in kept], strides)


def _collapsed(op: Operation, source: StridedLayout) -> StridedLayout:
    sizes, strides = [], []
    for group in ir.get(op, "reassociation"):
        axes = [axis for axis in group if source.sizes[axis] != 1] or group
        sizes.append(functools.reduce(_times, [source.sizes[axis] for axis in axes]))
        strides.append(source.strides[axes[-1]])
    return StridedLayout(source.offset, sizes, strides)


def _expanded(op: Operation, source: StridedLayout, sizes: Sequence[MaybeSize]) -> StridedLayout:
    strides: list[MaybeSize] = [0] * len(sizes)
    for stride, group in zip(source.strides, ir.get(op, "reassociation"), strict=True):
        for axis in reversed(group):
            strides[axis], stride = stride, _times(stride, sizes[axis])
    return StridedLayout(source.offset, sizes, strides)


def _mixed(static: Sequence[int], dynamic: Iterable[MaybeSize]) -> list[MaybeSize]:
    """Return a list in which each `?` has the next of the dynamic sizes."""
    remaining = iter(dynamic)
    return [next(remaining) if each == ir.DYNAMIC else each for each in static]


def _apply(operator: str, *operands: MaybeSize) -> MaybeSize:
    known = [each for each in operands if each is not None]
    return apply(operator, *known) if len(known) == len(operands) else None


def _times(a: MaybeSize, b: MaybeSize) -> MaybeSize:
    return _apply("arith.muli", a, b)
