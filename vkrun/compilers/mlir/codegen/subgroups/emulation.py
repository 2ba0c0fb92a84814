"""Subgroups of another size than the device's, whose collectives use workgroup memory.

Every collective has barriers, so the whole workgroup must come to it. `lockstep.py` sees to that.
"""

from collections.abc import Callable

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.codegen import memory
from vkrun.compilers.mlir.codegen.converter import Converter
from vkrun.compilers.mlir.codegen.core import casts
from vkrun.compilers.mlir.codegen.core.interface import KernelBuffer
from vkrun.compilers.mlir.codegen.core.vector import Vector, compute, index
from vkrun.compilers.mlir.codegen.ops import reductions


def position(c: Converter) -> Vector:
    return c.built_in("LocalInvocationIndex")


def count_of(c: Converter, lanes: int) -> int:
    """Return the most subgroups of so many lanes that a workgroup has."""
    return -(-c.spec.most_invocations // lanes)


def built_in(c: Converter, name: str) -> Vector:
    lanes = c.lanes
    c.notes.append(f"subgroups of {lanes} are emulated through workgroup memory")
    if name == "SubgroupSize":
        return index(c, lanes)
    if name == "NumSubgroups":
        return (c.invocations() + (lanes - 1)) // lanes
    return position(c) // lanes if name == "SubgroupId" else position(c) % lanes


def scratch(c: Converter, role: str, element: str, count: int) -> KernelBuffer:
    """Return workgroup memory for a collective.

    All can share it, since each ends with a barrier.
    """
    key = role, element, count
    if key not in c.globals:
        c.globals[key] = c.interface.buffer(key, role, element, count, "Workgroup")
    buffer: KernelBuffer = c.globals[key]
    return buffer


def _exchange(
    c: Converter, value: Vector, take: Callable[[KernelBuffer, Vector], Vector]
) -> Vector:
    """Store every lane's value in workgroup memory, and return what `take` reads from there.

    `take` gets that memory, and where its own subgroup starts in it.
    """
    element = value.element
    if ir.bits_of(element) < 32:
        value = casts.convert(value, "f32" if ir.is_float(element) else "i32")
    shown = scratch(c, "lanes", value.element, c.spec.most_invocations)
    first, found = position(c) - built_in(c, "SubgroupLocalInvocationId"), []
    for lane in value.lanes.flat:
        memory.write(c, shown, position(c), value.with_lanes(lane))
        c.barrier(orders_buffers=False)
        found.append(take(shown, first).lane)
        c.barrier(orders_buffers=False)
    return casts.convert(value.with_lanes(found).reshape(value.shape), element)


def from_lane(c: Converter, value: Vector, lane: Vector) -> Vector:
    def take(shown: KernelBuffer, first: Vector) -> Vector:
        source = first + lane.labelled("index")
        exists = compute("cmpi.ult", source, c.invocations())
        return memory.read(c, shown, exists.choose(source, position(c)))

    return _exchange(c, value, take)


def reduce(c: Converter, name: str, value: Vector) -> Vector:
    def take(shown: KernelBuffer, first: Vector) -> Vector:
        count = compute("arith.minsi", c.invocations() - first, c.lanes)
        totals: list[Vector] = c.count(
            [index(c, 1), count, index(c, 1)],
            [memory.read(c, shown, first)],
            lambda n, carried: [compute(name, carried[0], memory.read(c, shown, first + n))],
        )
        return totals[0]

    if c.active:
        value = c.active.choose(value, reductions.identity(name, value))
    return _exchange(c, value, take)


def anywhere(c: Converter, condition: Vector) -> Vector:
    """Return whether a condition holds in some invocation of the workgroup."""
    flag, zero = scratch(c, "vote", "i32", 1), index(c, 0)
    for number, who in enumerate((position(c).equals(0), condition)):
        memory.write(c, flag, zero, index(c, number).labelled("i32"), who)
        c.barrier(orders_buffers=False)
    found = memory.read(c, flag, zero).equals(1)
    c.barrier(orders_buffers=False)
    return found
