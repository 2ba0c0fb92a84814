"""Atomic updates: one instruction where the device has it, and else a compare-and-swap loop.

They are acquire-release, as in MLIR's own lowerings. But a kernel that uses the result of none of
them cannot tell in which order they ran, so there they are relaxed, which is far cheaper on a GPU.
"""

from collections.abc import Callable
from typing import Any

from xdsl.ir import Operation

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.codegen import memory
from vkrun.compilers.mlir.codegen.converter import Converter, pattern
from vkrun.compilers.mlir.codegen.core.interface import StaleKernelError
from vkrun.compilers.mlir.codegen.core.vector import Vector, compute, index
from vkrun.compilers.mlir.codegen.memory import View
from vkrun.compilers.mlir.ir import memrefs

# The updates that are one instruction on a 32-bit or 64-bit integer.
_INSTRUCTIONS = {
    "addi": "IAdd",
    "andi": "And",
    "assign": "Exchange",
    "maxsi": "SMax",
    "maxui": "UMax",
    "minsi": "SMin",
    "minui": "UMin",
    "ori": "Or",
    "xori": "Xor",
}


@pattern("memref.atomic_rmw")
def update(c: Converter, op: Operation, value: Vector, view: View, *indices: Vector) -> Vector:
    kind, buffer = memrefs.ATOMIC_KINDS[ir.get(op, "kind")], view.buffer
    instruction = _INSTRUCTIONS.get(kind)
    address, orders = view.address(indices), _orders(c, op, view)
    if buffer.storage_class != "Function":
        if instruction and value.element in ("i32", "i64", "index"):
            if value.element == "i64":
                c.require("Int64Atomics")
            place = memory.pointer(c, buffer, address)
            return memory.atomic(
                c, f"spirv.Atomic{instruction}", buffer, place, value, orders=orders
            )
        # Workgroup memory has a device feature of its own, which the capability does not imply.
        adds = (kind, value.element, buffer.storage_class) == ("addf", "f32", "StorageBuffer")
        if adds and not buffer.layout.words and "AtomicFloat32AddEXT" in c.target.capabilities:
            place = memory.pointer(c, buffer, address)
            return memory.atomic(c, "spirv.EXT.AtomicFAdd", buffer, place, value, orders=orders)
    if kind == "assign":
        return _swap(c, view, address, orders, lambda _: value)
    return _swap(c, view, address, orders, lambda old: compute(f"arith.{kind}", old, value))


@pattern("memref.generic_atomic_rmw")
def generic_update(c: Converter, op: Operation, view: View, *indices: Vector) -> Vector:
    address, orders = view.address(indices), _orders(c, op, view)
    return _swap(c, view, address, orders, lambda old: c.run(ir.body_of(op), [old])[0])


def _orders(c: Converter, op: Operation, view: View) -> bool:
    """Return whether the kernel's atomics must order its other accesses."""
    is_observed = op.results[0].first_use and view.buffer.storage_class != "Function"
    if is_observed and not c.interface.orders_atomics:
        c.interface.orders_atomics = True
        raise StaleKernelError
    return c.interface.orders_atomics


def _swap(
    c: Converter, view: View, address: Vector, orders: bool, change: Callable[[Vector], Vector]
) -> Vector:
    buffer = view.buffer
    if buffer.storage_class == "Function":
        old = memory.read(c, buffer, address)
        memory.write(c, buffer, address, change(old))
        return old
    c.interface.address(c, buffer, width=1, words=True)
    stored, packed = buffer.stored(c)
    if stored == "i64":
        c.require("Int64Atomics")
        c.interface.capabilities.add("Int64Atomics")
    place = memory.pointer(c, buffer, address // packed)
    shift = memory.shift_of(address, packed) if packed > 1 else index(c, 0).labelled(stored)

    def attempt(carried: list[Any]) -> list[Vector]:
        _, expected = carried
        wanted = memory.encode(buffer, change(memory.decode(buffer, expected >> shift)))
        if packed > 1:
            others = (expected.constant(memory.field_of(packed)) << shift) ^ -1
            wanted = (expected & others) | (wanted << shift)
        found = memory.atomic(
            c, "spirv.AtomicCompareExchange", buffer, place, wanted, expected, orders=orders
        )
        return [compute("cmpi.ne", found, expected), found]

    # A plain load would race with the atomics of other invocations.
    first = memory.atomic(c, "spirv.AtomicOr", buffer, place, index(c, 0).labelled(stored))
    _, word = c.repeat([Vector.of(c, 1, "i1"), first], lambda carried: carried[0], attempt)
    return memory.decode(buffer, word >> shift)
