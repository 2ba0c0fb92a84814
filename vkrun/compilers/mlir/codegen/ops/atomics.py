"""Atomic updates: one instruction where the device has it, and else a compare-and-swap loop.

They are acquire-release, as in MLIR's own lowerings. But a kernel that uses the result of none of
them cannot tell in which order they ran, so the serialiser relaxes them all, which is far cheaper
on a GPU.
"""

from collections.abc import Callable
from typing import Any

from xdsl.ir import Operation

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.codegen import memory
from vkrun.compilers.mlir.codegen.converter import Converter, pattern
from vkrun.compilers.mlir.codegen.core.vector import Vector, compute, index
from vkrun.compilers.mlir.codegen.memory import View
from vkrun.compilers.mlir.ir import memrefs
from vkrun.compilers.mlir.target import CompileTarget
from vkrun.spirv.generated_grammar import Capability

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


def instruction_for(op: Operation, target: CompileTarget, in_workgroup: bool) -> str | None:
    """Return the one instruction that does an update, or None if it takes a loop of swaps."""
    if ir.name_of(op) != "memref.atomic_rmw":
        return None
    kind, element = memrefs.ATOMIC_KINDS[ir.get(op, "kind")], ir.element_of(op.results[0].type)
    if kind in _INSTRUCTIONS and element in ("i32", "i64", "index"):
        return f"spirv.Atomic{_INSTRUCTIONS[kind]}"
    # Workgroup memory has a device feature of its own, which the capability does not imply.
    can_add = "AtomicFloat32AddEXT" in target.capabilities and not in_workgroup
    return "spirv.EXT.AtomicFAdd" if can_add and (kind, element) == ("addf", "f32") else None


@pattern("memref.atomic_rmw")
def update(c: Converter, op: Operation, value: Vector, view: View, *indices: Vector) -> Vector:
    kind, buffer, address = (
        memrefs.ATOMIC_KINDS[ir.get(op, "kind")],
        view.buffer,
        view.checked_address(c, indices),
    )
    instruction = instruction_for(op, c.target, buffer.storage_class == "Workgroup")
    holds_element = not (buffer.layout.words and ir.is_float(value.element))
    if instruction and holds_element and buffer.storage_class != "Function":
        if value.element == "i64":
            c.require("Int64Atomics")
        c.requirements.orders_atomics |= bool(op.results[0].first_use)
        place = memory.pointer(c, buffer, address)
        return memory.atomic(c, instruction, buffer, place, value, orders=True)
    if kind == "assign":
        return _swap(c, op, view, address, lambda _: value)
    return _swap(c, op, view, address, lambda old: compute(f"arith.{kind}", old, value))


@pattern("memref.generic_atomic_rmw")
def generic_update(c: Converter, op: Operation, view: View, *indices: Vector) -> Vector:
    return _swap(
        c, op, view, view.checked_address(c, indices), lambda old: c.run(ir.body_of(op), [old])[0]
    )


def _swap(
    c: Converter, op: Operation, view: View, address: Vector, change: Callable[[Vector], Vector]
) -> Vector:
    buffer = view.buffer
    if buffer.storage_class == "Function":
        old = memory.read(c, buffer, address)
        memory.write(c, buffer, address, change(old))
        return old
    assert buffer.layout.words, "analysis/buffers.py has not traced this memref"
    c.requirements.orders_atomics |= bool(op.results[0].first_use)
    stored, packed = buffer.stored(c)
    if ir.bits_of(buffer.element) == 64:
        c.require("Int64Atomics")
        c.requirements.capabilities.add(Capability.Int64Atomics)
    place = memory.pointer(c, buffer, address // packed)
    shift = memory.shift_of(address, packed) if packed > 1 else index(c, 0).labelled(stored)

    def attempt(carried: list[Any]) -> list[Vector]:
        _, expected = carried
        wanted = memory.encode(buffer, change(memory.decode(buffer, expected >> shift)))
        if packed > 1:
            others = (expected.constant(memory.field_of(packed)) << shift) ^ -1
            wanted = (expected & others) | (wanted << shift)
        found = memory.atomic(
            c, "spirv.AtomicCompareExchange", buffer, place, wanted, expected, orders=True
        )
        return [compute("cmpi.ne", found, expected), found]

    # A plain load would race with the atomics of other invocations.
    first = memory.atomic(c, "spirv.AtomicOr", buffer, place, index(c, 0).labelled(stored))
    _, word = c.repeat([Vector.of(c, 1, "i1"), first], lambda carried: carried[0], attempt)
    return memory.decode(buffer, word >> shift)
