"""Memrefs: where they come from, and the ops that view one differently."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

from xdsl.ir import Operation, OpResult, SSAValue

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.codegen import memory
from vkrun.compilers.mlir.codegen.converter import Converter, check_lanes, pattern
from vkrun.compilers.mlir.codegen.core.interface import KernelBuffer
from vkrun.compilers.mlir.codegen.core.vector import Vector, index
from vkrun.compilers.mlir.codegen.memory import View
from vkrun.compilers.mlir.codegen.ops import arithmetic, slices
from vkrun.compilers.mlir.ir import memrefs


def whole(c: Converter, buffer: KernelBuffer, type_: Any, dynamic: Sequence[Vector] = ()) -> View:
    """Return the view of all of `buffer` that has this memref type."""
    inner = ir.shape_of(type_.element_type)
    sizes = mixed(c, type_.get_shape(), dynamic)
    fixed, offset = memrefs.layout_of(c.op, type_)
    strides, stride = [], index(c, math.prod(inner))
    for axis in reversed(range(len(sizes))):
        if (given := fixed[axis]) is not None:
            stride = index(c, given * math.prod(inner))
        strides.append(stride)
        stride = stride * sizes[axis] if axis else stride
    return View(buffer, index(c, offset * math.prod(inner)), sizes, strides[::-1], inner)


def mixed(c: Converter, static: Sequence[int], dynamic: Sequence[Vector]) -> list[Vector]:
    remaining = iter(dynamic)
    return [next(remaining) if each == ir.DYNAMIC else index(c, each) for each in static]


def key_of(memref: SSAValue) -> object:
    """Return the key of an allocation's buffer. All uses of a workgroup global share one."""
    if isinstance(memref, OpResult) and memrefs.is_workgroup(memref.type):
        name = ir.get(memref.op, "name") if ir.name_of(memref.op) == "memref.get_global" else None
        return ir.lookup(memref.op, name) if name else memref
    return memref


def local(
    c: Converter, value: SSAValue, shared: bool = False, sizes: Sequence[Vector] = ()
) -> View:
    """Declare new memory for one workgroup or one invocation, as the memref type says."""
    type_: Any = value.type
    count = memrefs.most_scalars(c.op) if sizes else memrefs.scalar_count(c.op, type_)
    if count is None:
        raise c.refusal("memory inside a kernel needs a static size, or a minimum with one")
    shared |= memrefs.is_workgroup(type_)
    name, storage = ("shared", "Workgroup") if shared else ("private", "Function")
    buffer = c.interface.buffer(key_of(value), name, ir.element_of(type_), count, storage)
    return whole(c, buffer, type_, sizes)


@pattern("memref.alloc", "memref.alloca")
def allocate(c: Converter, op: Operation, *operands: Vector) -> View:
    sizes, _ = ir.segments(op, operands)
    return local(c, op.results[0], bool(ir.get(op, memrefs.SHARED)), sizes)


@pattern("memref.dealloc")
def deallocate(c: Converter, op: Operation, view: View) -> None:
    """Emit nothing, since a kernel's memory lasts as long as the kernel."""


@pattern("memref.get_global")
def get_global(c: Converter, op: Operation) -> View:
    definition = ir.lookup(op, ir.get(op, "name"))
    contents = ir.get(definition, "initial_value")
    if memrefs.is_workgroup(ir.get(definition, "type")):
        if definition not in c.globals:
            c.globals[definition] = local(c, op.results[0])
        shared: View = c.globals[definition]
        return shared
    if not (isinstance(contents, ir.Dense) and ir.get(definition, "constant")):
        raise c.refusal("a kernel can use only a constant global, or one in workgroup memory")
    check_lanes(op, ir.shape_of(op.results[0].type))
    view = local(c, op.results[0])
    table = arithmetic.literal(c, contents.values().ravel(), view.buffer.element)
    memory.write(c, view.buffer, index(c, range(table.lanes.size)), table)
    return view


@pattern("memref.cast", "memref.memory_space_cast", "memref.assume_alignment")
def cast(c: Converter, op: Operation, view: View) -> View:
    return view


@pattern("memref.dim")
def dimension(c: Converter, op: Operation, view: View, axis: Vector) -> Vector:
    if isinstance(axis.lane, int) and 0 <= axis.lane < len(view.sizes):
        return view.sizes[axis.lane]
    size = view.sizes[0]
    for number, other in enumerate(view.sizes):
        size = axis.equals(number).choose(other, size)
    return size


@pattern("memref.subview")
def subview(c: Converter, op: Operation, *operands: Any) -> View:
    view, offsets, sizes, steps = offsets_sizes_strides(c, op, operands)
    strides = [stride * step for stride, step in zip(view.strides, steps, strict=True)]
    kept = memrefs.axes_kept_by(op)
    guards = *view.guards, *slices.guards_of(c, op, view.sizes, offsets, sizes, steps)
    sizes, strides = [sizes[axis] for axis in kept], [strides[axis] for axis in kept]
    return View(view.buffer, view.address(offsets), sizes, strides, view.inner, guards)


@pattern("memref.reinterpret_cast")
def reinterpret(c: Converter, op: Operation, *operands: Any) -> View:
    view, [offset], sizes, strides = offsets_sizes_strides(c, op, operands)
    scale = math.prod(view.inner)
    strides = [each * scale for each in strides]
    return dataclasses.replace(view, offset=offset * scale, sizes=sizes, strides=strides)


def offsets_sizes_strides(
    c: Converter, op: Operation, operands: Sequence[Any]
) -> tuple[View, list[Vector], list[Vector], list[Vector]]:
    [view], offsets, sizes, strides = ir.segments(op, operands)
    return (
        view,
        mixed(c, ir.get(op, "static_offsets"), offsets),
        mixed(c, ir.get(op, "static_sizes"), sizes),
        mixed(c, ir.get(op, "static_strides"), strides),
    )


@pattern("memref.extract_strided_metadata")
def metadata(c: Converter, op: Operation, view: View) -> list[Any]:
    scale = math.prod(view.inner)
    base = dataclasses.replace(view, offset=index(c, 0), sizes=[], strides=[])
    return [base, view.offset // scale, *view.sizes, *(x // scale for x in view.strides)]


@pattern("memref.collapse_shape")
def collapse(c: Converter, op: Operation, view: View) -> View:
    sizes, strides = [], []
    for group in ir.get(op, "reassociation"):
        axes = [axis for axis in group if view.sizes[axis].lane != 1] or group
        multiply = functools.partial(c.indices.compute, "arith.muli")
        sizes.append(functools.reduce(multiply, [view.sizes[axis] for axis in axes]))
        strides.append(view.strides[axes[-1]])
    return dataclasses.replace(view, sizes=sizes, strides=strides)


@pattern("memref.expand_shape")
def expand(c: Converter, op: Operation, view: View, *dynamic: Vector) -> View:
    sizes = mixed(c, ir.get(op, "static_output_shape"), dynamic)
    strides = [index(c, 0)] * len(sizes)
    for stride, group in zip(view.strides, ir.get(op, "reassociation"), strict=True):
        for axis in reversed(group):
            strides[axis], stride = stride, stride * sizes[axis]
    return dataclasses.replace(view, sizes=sizes, strides=strides)


@pattern("memref.transpose")
def transpose(c: Converter, op: Operation, view: View) -> View:
    axes = [axis or 0 for axis in ir.dimensions_of(ir.get(op, "permutation"))]
    sizes, strides = [view.sizes[x] for x in axes], [view.strides[x] for x in axes]
    return dataclasses.replace(view, sizes=sizes, strides=strides)


@pattern("vector.type_cast")
def type_cast(c: Converter, op: Operation, view: View) -> View:
    result: Any = op.results[0].type
    return dataclasses.replace(view, sizes=[], strides=[], inner=ir.shape_of(result.element_type))
