"""Reading and writing any set of addresses, four lanes at a time where they are aligned."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from xdsl.ir import Operation, OpResult, SSAValue
from xdsl.rewriter import Rewriter

from vkrun.base.errors import MissingFeatureError
from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.codegen.converter import Converter, Guard
from vkrun.compilers.mlir.codegen.core import casts, folding, marks
from vkrun.compilers.mlir.codegen.core.builder import Lane, Part, Sum, parts_of, type_of
from vkrun.compilers.mlir.codegen.core.interface import KernelBuffer, member
from vkrun.compilers.mlir.codegen.core.vector import Vector, compute, index
from vkrun.compilers.mlir.codegen.indices import pairs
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

    def checked_address(
        self, c: Converter, positions: Sequence[Vector], mask: Vector | None = None
    ) -> Vector:
        """Return the addresses of an access, and let the sanitizer hold each index to its size.

        A lookup in a linalg op has an assertion of its own, or else a mask may discard it.
        """
        is_checked = c.options.source_lines and not c.loop_extents
        for dimension, size in enumerate(self.sizes) if is_checked else ():
            position = c.indices.saturated(positions[dimension])
            if mask is None or all(on == 1 for on in mask.lanes.flat):
                # The positions rise, so the first and the last settle it.
                lanes = [(each, 1) for each in position.lanes.ravel()[[0, -1]]]
            else:
                lanes = [*np.broadcast(position.lanes, mask.lanes)]
            for lane, on in dict.fromkeys(lanes):
                wanted = Vector.of(c, on, "i1")
                at, end = wanted.choose(index(c, lane), 0).lane, wanted.choose(size, 1).lane
                if not (isinstance(at, int) and isinstance(end, int) and 0 <= at < end):
                    c.mark(marks.IndexCheck(dimension), [c.scalar(x, "i32") for x in (at, end)])
        return self.address(positions)


class _LoadOrStore(NamedTuple):
    """One load or store, of an element or of an aligned vector of them."""

    address: Sum  # That of its first element.
    item: Vector  # Its index among the elements, or among the vectors.
    on: Vector  # Whether it takes place.
    positions: list[list[int]]  # For each of its lanes, the lanes of the value that it serves.

    @staticmethod
    def single(c: Converter, address: Sum, on: Vector) -> "_LoadOrStore":
        return _LoadOrStore(address, index(c, _lane(address)), on, [[]])

    def split(self, c: Converter) -> list["_LoadOrStore"]:
        terms, first = self.address.terms, self.address.constant
        return [_LoadOrStore.single(c, Sum(terms, first + n), self.on) for n in range(WIDTH)]


def read(
    c: Converter,
    buffer: KernelBuffer,
    addresses: Vector,
    mask: Vector | None = None,
    is_in_bounds: bool = False,
) -> Vector:
    """Load the elements at `addresses`. A lane whose mask is off holds anything.

    `is_in_bounds` promises that no address is outside the buffer, which lets lavapipe skip gathers.
    """
    if buffer.parts and not buffer.base:
        return _read_parts(c, buffer.parts, addresses, mask)
    if halves := _in_halves(c, buffer):
        low, high = (read(c, halves, addresses * 2 + half, mask) for half in range(2))
        return casts.from_bits(casts.convert(pairs.join(low, high), "i64"), buffer.element)
    accesses = _plan(c, buffer, addresses, mask)
    stored, packed = buffer.stored(c)
    lanes: list[Any] = [None] * addresses.lanes.size
    for access in accesses:
        loaded: Sequence[Lane] = [0] * len(access.positions)
        if access.on.lane != 0:
            loaded = _load(c, buffer, access, is_in_bounds)
        for lane, sharers in zip(loaded, access.positions, strict=True):
            for position in sharers:
                lanes[position] = lane
    words = Vector.of(c, lanes, stored).reshape(addresses.shape)
    return decode(buffer, words >> shift_of(addresses, packed) if packed > 1 else words)


def _read_parts(
    c: Converter, parts: Sequence[KernelBuffer], addresses: Vector, mask: Vector | None
) -> Vector:
    """Load from a constant that is spread over several bindings. Each is read under a mask."""
    first, *others = parts
    assert first.count is not None
    if not others:
        return read(c, first, addresses, mask)
    is_here = compute("cmpi.slt", addresses, first.count)
    here, later = (x & mask.broadcast(x.shape) if mask else x for x in (is_here, is_here ^ 1))
    rest = _read_parts(c, others, addresses - first.count, later)
    return is_here.choose(read(c, first, addresses, here), rest)


def _load(
    c: Converter, buffer: KernelBuffer, access: _LoadOrStore, is_in_bounds: bool
) -> Sequence[Lane]:
    (stored, packed), width = buffer.stored(c), len(access.positions)
    # Reading the first element in place of an absent one needs no branch.
    item = access.on.choose(access.item // packed, 0)
    role = _role_of(c, is_in_bounds)
    place = pointer(c, buffer, item, width, role if access.on.lane == 1 else marks.MASKED_POINTER)
    if packed > 1 and (buffer.base or buffer) in c.updated:
        # Another invocation may be writing the rest of the word.
        return [atomic(c, "spirv.AtomicOr", buffer, place, Vector.of(c, 0, "i32")).lane]
    [value] = c.emit("spirv.Load", [place], [type_of(stored, width)])

    def load_each(_: Operation) -> list[SSAValue]:
        lanes = [_load(c, buffer, each, is_in_bounds)[0] for each in access.split(c)]
        return [c.pack(lanes, stored)]

    if width > 1:
        buffer.layout.splits.append(functools.partial(_split, c, place, load_each))
    return parts_of(value, width)


def _role_of(c: Converter, is_in_bounds: bool) -> int | None:
    is_marked = is_in_bounds and c.target.has_vector_loads and not c.options.source_lines
    return marks.IN_BOUNDS_POINTER if is_marked else None


def _split(c: Converter, place: OpResult, emit: Callable[[Operation], list[SSAValue]]) -> None:
    """Replace the one access through a pointer to a vector by accesses to its elements."""
    [use] = place.uses
    c.replace(use.operation, lambda: emit(use.operation))
    Rewriter.erase_op(place.op)


def write(
    c: Converter,
    buffer: KernelBuffer,
    addresses: Vector,
    value: Vector,
    mask: Vector | None = None,
    is_in_bounds: bool = False,
) -> None:
    """Store a value at `addresses`, where the mask is on. `is_in_bounds` is as for `read`."""
    if halves := _in_halves(c, buffer):
        for half, word in enumerate(pairs.split(casts.convert(casts.to_bits(value), ir.WIDE))):
            write(c, halves, addresses * 2 + half, word.labelled("i32"), mask)
        return
    shape = np.broadcast_shapes(addresses.shape, value.shape)
    accesses = _plan(c, buffer, addresses.broadcast(shape), mask, writing=True)
    lanes = encode(buffer, value).broadcast(shape).lanes.ravel()

    def store_all(run: Sequence[_LoadOrStore]) -> None:
        for access in run:
            own = [lanes[sharers[-1]] for sharers in access.positions]
            _store(c, buffer, access, own, _role_of(c, is_in_bounds))

    for on, run in itertools.groupby(accesses, lambda access: access.on.lane):
        c.branch(Vector.of(c, on, "i1"), functools.partial(store_all, [*run]))


def _store(
    c: Converter,
    buffer: KernelBuffer,
    access: _LoadOrStore,
    lanes: Sequence[Lane],
    role: int | None,
) -> None:
    stored, packed = buffer.stored(c)
    place = pointer(c, buffer, access.item // packed, len(lanes), role)

    def store_each(whole: Operation) -> list[SSAValue]:
        for each, lane in zip(access.split(c), parts_of(whole.operands[1], WIDTH), strict=True):
            _store(c, buffer, each, [lane], role)
        return []

    if len(lanes) > 1:
        buffer.layout.splits.append(functools.partial(_split, c, place, store_each))
    if packed == 1:
        c.emit("spirv.Store", [place, c.pack(lanes, stored)])
        return
    shift, word = shift_of(access.item, packed), Vector.of(c, lanes[0], "i32")
    others = (word.constant(field_of(packed)) << shift) ^ -1
    if buffer.storage_class == "Function":
        old = word.with_lanes(Part(c.emit("spirv.Load", [place], ["i32"])[0]))
        c.emit("spirv.Store", [place, c.scalar(((old & others) | (word << shift)).lane)])
        return
    # Other invocations may be writing the rest of the word.
    atomic(c, "spirv.AtomicAnd", buffer, place, others)
    atomic(c, "spirv.AtomicOr", buffer, place, word << shift)


def _in_halves(c: Converter, buffer: KernelBuffer) -> KernelBuffer | None:
    """Return a buffer's 32-bit words, if it is a view of 64-bit elements or holds pairs."""
    is_wide = buffer.base and ir.bits_of(buffer.element) == 64
    if not (is_wide or c.register_type(buffer.element) == ir.WIDE):
        return None
    return dataclasses.replace(buffer, element="i32", base=buffer.base or buffer)


def pointer(
    c: Converter, buffer: KernelBuffer, item: Vector, width: int = 1, role: int | None = None
) -> OpResult:
    """Return a pointer to one element of the array that `buffer` is declared as.

    `role` is one of those in `marks`.
    """
    if _in_halves(c, buffer):
        raise c.refusal("Vulkan has no 64-bit atomics on a view of bytes")
    if buffer.parts:
        limit = f"{c.target.max_buffer_bytes:,} bytes"
        raise MissingFeatureError(f"{ir.where(c.op)}: a constant over {limit} can only be loaded")
    path = [c.interface.address(buffer, width)]
    path += [member(c, 0)] if buffer.storage_class == "StorageBuffer" else []
    result = f"!spirv.ptr<{type_of(buffer.stored(c)[0], width)}, {buffer.storage_class}>"
    mark = {"location": f"{role} : i32"} if role else {}
    return c.emit("spirv.AccessChain", [*path, c.scalar(item.lane)], [result], (), **mark)[0]


def atomic(
    c: Converter,
    name: str,
    buffer: KernelBuffer,
    place: SSAValue,
    *values: Vector,
    orders: bool = False,
) -> Vector:
    """Emit an atomic op, and return what it found. It is acquire-release or else relaxed."""
    scope = "Workgroup" if buffer.storage_class == "Workgroup" else "Device"
    relaxed = "#spirv.memory_semantics<None>"
    semantics = c.acquire_release() if orders else relaxed
    attributes = {"semantics": semantics}
    if len(values) > 1:  # A compare-and-swap that fails is tried again, so it need order nothing.
        attributes = {"equal_semantics": semantics, "unequal_semantics": relaxed}
    attributes["memory_scope"] = f"#spirv.scope<{scope}>"
    operands = [c.scalar(value.lane, value.register_type) for value in values]
    [old] = c.emit(name, [place, *operands], [values[0].register_type], (), **attributes)
    return values[0].with_lanes(Part(old))


def shift_of(addresses: Vector, packed: int) -> Vector:
    return (addresses % packed * (32 // packed)).labelled("i32")


def field_of(packed: int) -> int:
    return (1 << 32 // packed) - 1


def encode(buffer: KernelBuffer, value: Vector) -> Vector:
    """Return a value as the buffer's scalar type; in the low bits, where elements are packed."""
    stored, _ = buffer.stored(value.builder)
    if stored == value.register_type and buffer.holds_register_types:
        return value.labelled(stored)
    if ir.is_float(stored):
        return value
    return casts.convert(casts.to_bits(value), stored, signed=False)


def decode(buffer: KernelBuffer, stored: Vector) -> Vector:
    element = buffer.element
    in_register = stored.element == stored.builder.register_type(element)
    if ir.is_float(stored.element) or (in_register and buffer.holds_register_types):
        return stored.labelled(element)
    if element == "i1":  # Any byte but 0 is true, as in NumPy and C. Its neighbours may lie above.
        byte = stored if stored.element == "i8" else stored & 0xFF
        return compute("cmpi.ne", byte, byte.constant(0))
    return casts.from_bits(casts.convert(stored, f"i{ir.bits_of(element)}"), element)


def _plan(
    c: Converter,
    buffer: KernelBuffer,
    addresses: Vector,
    mask: Vector | None,
    writing: bool = False,
) -> list[_LoadOrStore]:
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
            _LoadOrStore(first, _quarter(c, first), Vector.of(c, on, "i1"), quad)
            for (first, on), quad in quads.items()
        ]
    singles: dict[object, _LoadOrStore] = {}
    for position, (address, on) in enumerate(wanted):
        access = _LoadOrStore.single(c, address, Vector.of(c, on, "i1"))
        key = position if writing else (address, on)
        singles.setdefault(key, access).positions[0].append(position)
    return list(singles.values())


def _lane(address: Sum) -> Lane:
    return address if address.terms else address.constant


def _quarter(c: Converter, first: Sum) -> Vector:
    if all(factor % WIDTH == 0 for _, factor in first.terms):
        terms = tuple((value, factor // WIDTH) for value, factor in first.terms)
        return index(c, _lane(Sum(terms, first.constant // WIDTH)))
    return compute("arith.shrsi", index(c, Sum(first.terms, 0)), 2) + first.constant // WIDTH
