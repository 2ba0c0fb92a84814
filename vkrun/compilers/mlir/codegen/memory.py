"""Reading and writing any set of addresses, four lanes at a time where they are aligned."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.codegen.converter import Converter, Guard
from vkrun.compilers.mlir.codegen.core import casts, folding
from vkrun.compilers.mlir.codegen.core.builder import Lane, Part, Sum, parts_of, type_of
from vkrun.compilers.mlir.codegen.core.interface import KernelBuffer, member
from vkrun.compilers.mlir.codegen.core.vector import Vector, compute, index
from vkrun.compilers.mlir.target import WIDTH


@dataclasses.dataclass(frozen=True)
class View:
    """A memref. The offset and strides count scalars, also where its elements are vectors."""

    buffer: KernelBuffer
    offset: Vector
    sizes: Sequence[Vector]
    strides: Sequence[Vector]
    inner: tuple[int, ...] = ()  # The shape of one element.
    guards: Sequence[Guard] = ()  # Those of the slices that it comes from.

    def address(self, indices: Sequence[Vector]) -> Vector:
        pairs = zip(indices, self.strides, strict=True)
        return sum((position * stride for position, stride in pairs), self.offset)


def read(
    c: Converter, buffer: KernelBuffer, addresses: Vector, mask: Vector | None = None
) -> Vector:
    """The elements at `addresses`. A lane whose mask is off holds anything."""
    if halves := _in_halves(buffer):
        low, high = (
            casts.convert(read(c, halves, addresses * 2 + half, mask), "i64", signed=False)
            for half in range(2)
        )
        return casts.from_bits(low | (high << 32), buffer.element)
    accesses = _plan(c, buffer, addresses, mask)
    stored, packed = buffer.stored(c)
    lanes: list[Any] = [None] * addresses.lanes.size
    for address, on, positions in accesses:
        width = len(positions)
        loaded: list[Lane] = [0] * width
        if on.lane != 0:
            # Reading the first element in place of an absent one needs no branch.
            place = pointer(
                c, buffer, on.choose(address // packed, 0), width, is_masked=on.lane != 1
            )
            if packed > 1 and (buffer.base or buffer) in c.updated:
                # Another invocation may be writing the rest of the word.
                loaded = [atomic(c, "spirv.AtomicOr", buffer, place, Vector.of(c, 0, "i32")).lane]
            else:
                [value] = c.emit(
                    "spirv.Load", [place], [type_of(stored, width)], (), **_access(c, buffer)
                )
                loaded = parts_of(value, width)
        for lane, sharers in zip(loaded, positions, strict=True):
            for position in sharers:
                lanes[position] = lane
    words = Vector.of(c, lanes, stored).reshape(addresses.shape)
    return decode(buffer, words >> shift_of(addresses, packed) if packed > 1 else words)


def write(
    c: Converter, buffer: KernelBuffer, addresses: Vector, value: Vector, mask: Vector | None = None
) -> None:
    if halves := _in_halves(buffer):
        for half in range(2):
            bits = casts.convert(casts.to_bits(value) >> 32 * half, "i32")
            write(c, halves, addresses * 2 + half, bits, mask)
        return
    shape = np.broadcast_shapes(addresses.shape, value.shape)
    accesses = _plan(c, buffer, addresses.broadcast(shape), mask, writing=True)
    stored, packed = buffer.stored(c)
    lanes = encode(buffer, value).broadcast(shape).lanes.ravel()

    def store(address: Vector, positions: Sequence[Sequence[int]]) -> None:
        piece = [lanes[sharers[-1]] for sharers in positions]
        place = pointer(c, buffer, address // packed, len(piece))
        if packed == 1:
            c.emit("spirv.Store", [place, c.pack(piece, stored)], (), (), **_access(c, buffer))
            return
        shift, word = shift_of(address, packed), Vector.of(c, piece[0], "i32")
        others = (word.constant(field_of(packed)) << shift) ^ -1
        if buffer.storage_class == "Function":
            old = word.with_lanes(Part(c.emit("spirv.Load", [place], ["i32"])[0]))
            c.emit("spirv.Store", [place, c.scalar(((old & others) | (word << shift)).lane)])
            return
        # Other invocations may be writing the rest of the word.
        atomic(c, "spirv.AtomicAnd", buffer, place, others)
        atomic(c, "spirv.AtomicOr", buffer, place, word << shift)

    for on, group in itertools.groupby(accesses, lambda access: access[1].lane):
        run = list(group)

        def store_run(run: Sequence[_Touch] = run) -> None:
            for address, _, positions in run:
                store(address, positions)

        c.branch(Vector.of(c, on, "i1"), store_run)


def _in_halves(buffer: KernelBuffer) -> KernelBuffer | None:
    """The words of a view of 64-bit elements."""
    is_wide = buffer.base and ir.bits_of(buffer.element) == 64
    return dataclasses.replace(buffer, element="i32") if is_wide else None


def pointer(
    c: Converter,
    buffer: KernelBuffer,
    item: Vector,
    width: int = 1,
    words: bool = False,
    is_masked: bool = False,
) -> SSAValue:
    """A pointer to one element of the array that `buffer` is declared as."""
    if _in_halves(buffer):
        raise c.refusal("Vulkan has no 64-bit atomics on a view of bytes")
    path = [c.interface.address(c, buffer, width, words)]
    path += [member(c, 0)] if buffer.storage_class == "StorageBuffer" else []
    result = f"!spirv.ptr<{type_of(buffer.stored(c)[0], width)}, {buffer.storage_class}>"
    # MLIR passes this on as a decoration, which serialise.py turns into a name for the sanitizer.
    marks = {"location": "0 : i32"} if is_masked else {}
    return c.emit("spirv.AccessChain", [*path, c.scalar(item.lane)], [result], (), **marks)[0]


def atomic(
    c: Converter,
    name: str,
    buffer: KernelBuffer,
    place: SSAValue,
    *values: Vector,
    orders: bool = False,
) -> Vector:
    """Emit an atomic op, and return what it found. It is acquire-release or else relaxed."""
    device = "QueueFamily" if c.interface.vulkan_memory_model else "Device"
    scope = "Workgroup" if buffer.storage_class == "Workgroup" else device
    relaxed = "#spirv.memory_semantics<None>"
    semantics = c.acquire_release() if orders else relaxed
    attributes = {"semantics": semantics}
    if len(values) > 1:  # A compare-and-swap that fails is tried again, so it need order nothing.
        attributes = {"equal_semantics": semantics, "unequal_semantics": relaxed}
    attributes["memory_scope"] = f"#spirv.scope<{scope}>"
    operands = [c.scalar(value.lane, value.carrier) for value in values]
    [old] = c.emit(name, [place, *operands], [values[0].carrier], (), **attributes)
    return values[0].with_lanes(Part(old))


def shift_of(addresses: Vector, packed: int) -> Vector:
    return (addresses % packed * (32 // packed)).labelled("i32")


def field_of(packed: int) -> int:
    return (1 << 32 // packed) - 1


def encode(buffer: KernelBuffer, value: Vector) -> Vector:
    """A value as the buffer's scalar type; in the low bits, where elements are packed."""
    stored, _ = buffer.stored(value.builder)
    if stored == value.carrier and buffer.holds_carriers:
        return value.labelled(stored)
    if ir.is_float(stored):
        return value
    return casts.convert(casts.to_bits(value), stored, signed=False)


def decode(buffer: KernelBuffer, stored: Vector) -> Vector:
    element = buffer.element
    in_carrier = stored.element == stored.builder.carrier(element)
    if ir.is_float(stored.element) or (in_carrier and buffer.holds_carriers):
        return stored.labelled(element)
    if element == "i1":  # Any byte but 0 is true, as in NumPy and C. Its neighbours may lie above.
        byte = stored if stored.element == "i8" else stored & 0xFF
        return compute("cmpi.ne", byte, byte.constant(0))
    return casts.from_bits(casts.convert(stored, f"i{ir.bits_of(element)}"), element)


# An index into the buffer's array, whether to access it, and for each of its lanes the positions
# in the vector that use it.
_Touch = tuple[Vector, Vector, list[list[int]]]


def _plan(
    c: Converter,
    buffer: KernelBuffer,
    addresses: Vector,
    mask: Vector | None,
    writing: bool = False,
) -> list[_Touch]:
    masks = mask.broadcast(addresses.shape).lanes.flat if mask else itertools.repeat(1)
    wanted = [
        (folding.as_sum(c, x), on) for x, on in zip(addresses.lanes.flat, masks, strict=False)
    ]
    quads: dict[tuple[Sum, Lane], list[list[int]]] = {}
    for position, (address, on) in enumerate(wanted):
        first = Sum(address.terms, address.constant - address.constant % WIDTH)
        quad = quads.setdefault((first, on), [[] for _ in range(WIDTH)])
        quad[address.constant % WIDTH].append(position)
    whole = all(
        on == 0 or (c.alignment(first) >= WIDTH and all(quad))
        for (first, on), quad in quads.items()
    )
    fits = (buffer.count or 0) % WIDTH == 0 and buffer.stored(c)[1] == 1
    # The last of several writes to one address wins, so such a scatter keeps its order.
    ordered = writing and len({address for address, _ in wanted}) < len(wanted)
    if whole and fits and not ordered and buffer.layout.width != 1:
        return [
            (_quarter(c, first), Vector.of(c, on, "i1"), quad)
            for (first, on), quad in quads.items()
        ]
    singles: dict[object, _Touch] = {}
    for position, (address, on) in enumerate(wanted):
        access: _Touch = index(c, _lane(address)), Vector.of(c, on, "i1"), [[]]
        singles.setdefault(position if writing else (address, on), access)[2][0].append(position)
    return list(singles.values())


def _lane(address: Sum) -> Lane:
    return address if address.terms else address.constant


def _quarter(c: Converter, first: Sum) -> Vector:
    if all(factor % WIDTH == 0 for _, factor in first.terms):
        terms = tuple((value, factor // WIDTH) for value, factor in first.terms)
        return index(c, _lane(Sum(terms, first.constant // WIDTH)))
    return compute("arith.shrsi", index(c, Sum(first.terms, 0)), 2) + first.constant // WIDTH


def _access(c: Converter, buffer: KernelBuffer) -> dict[str, str]:
    """Under the Vulkan memory model, a barrier orders only the accesses that are marked."""
    if c.interface.vulkan_memory_model and buffer.storage_class != "Function":
        return {"memory_access": "#spirv.memory_access<NonPrivatePointer>"}
    return {}
