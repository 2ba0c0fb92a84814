"""Device memory behind raw pointers, and copies and fills in every direction."""

import bisect
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from vkrun.backends import host
from vkrun.backends.protocol import Storage
from vkrun.base.errors import InputError
from vkrun.base.integers import round_up
from vkrun.mgpu import devices, streams
from vkrun.runtime.device.engine import Engine

# Memory that the host cannot see gets made-up addresses from here on. None is used twice, so that
# a freed pointer is always caught.
_DEVICE_ADDRESSES = 1 << 55
_GAP = 4096
_FILL_CHUNK = 1 << 20


class Allocation(NamedTuple):
    """The memory behind one pointer from mgpuMemAlloc."""

    address: int
    engine: Engine
    storage: Storage


class _Heap:
    """The live allocations of every device."""

    def __init__(self) -> None:
        self.lock = devices.fork_safe_lock()
        self.allocations: list[Allocation] = []  # By address.
        self.next_address = _DEVICE_ADDRESSES
        self.changes = 0  # A launch reuses its last arguments only while this stays the same.


heap = _Heap()
_registered: Counter[int] = Counter()


def mgpuMemAlloc(size: int, stream: int, host_shared: int) -> int:
    """Return a pointer to new device memory, whose contents are undefined.

    Args:
        size: Its size in bytes.
        stream: A stream, or 0 for the default one.
        host_shared: Not 0 if the host may read and write through the pointer.
    """
    streams.check(stream)
    engine = devices.current().engine
    storage = engine.memory.allocate(
        size, engine.selection.target.max_allocation_bytes, bool(host_shared)
    )
    with heap.lock:
        address = host.address_of(storage.pointer) if host_shared else heap.next_address
        heap.next_address += round_up(size + _GAP, _GAP)
        bisect.insort(heap.allocations, Allocation(address, engine, storage), key=_address)
        heap.changes += 1
    devices.queueing.add(engine)
    return address


def mgpuMemFree(pointer: int, stream: int) -> None:
    """Free device memory, after the work that uses it.

    Args:
        pointer: What `mgpuMemAlloc` has returned, or 0.
        stream: A stream, or 0 for the default one.
    """
    streams.check(stream)
    if pointer:
        with heap.lock:
            index = bisect.bisect_left(heap.allocations, pointer, key=_address)
            if index == len(heap.allocations) or heap.allocations[index].address != pointer:
                raise InputError(f"{pointer:#x} is stale, or is not a pointer from mgpuMemAlloc")
            _, engine, storage = heap.allocations.pop(index)
            heap.changes += 1
        engine.memory.free(storage)


def locate(pointer: int, size: int, what: str) -> tuple[Allocation | None, int]:
    """Return a pointer's allocation and its offset there, or None and a host address."""
    if size and not pointer:
        raise InputError(f"{what} is a null pointer")
    allocation = None
    if heap.allocations:
        with heap.lock:
            index = bisect.bisect_right(heap.allocations, pointer, key=_address)
            allocation = heap.allocations[index - 1] if index else None
    if allocation:
        offset, room = pointer - allocation.address, allocation.storage.size
        if offset + size <= room:
            return allocation, offset
        if offset < room + _GAP * (pointer >= _DEVICE_ADDRESSES):
            raise InputError(
                f"{what} has {size:,} bytes from offset {offset:,} of an allocation of {room:,}"
            )
    if pointer >= _DEVICE_ADDRESSES:
        raise InputError(f"{what} ({pointer:#x}) is stale: its device memory has been freed")
    return None, pointer


def host_bytes(pointer: int, size: int, what: str) -> bytes:
    """Return the bytes of a scalar that a launch takes by value."""
    if locate(pointer, size, what)[0]:
        raise InputError(
            f"{what} is passed by value, so it must not be in memory from mgpuMemAlloc"
        )
    return bytes(host.ffi.buffer(host.pointer_to(pointer), size))


def integers_at(address: int) -> Iterator[int]:
    """Yield the 64-bit integers from a host address on."""
    word = host.ffi.cast("int64_t *", address)
    while True:
        yield word[0]
        word += 1


def mgpuMemcpy(to: int, origin: int, size: int, stream: int) -> None:
    """Copy bytes. Either end may be host or device memory.

    Args:
        to: The destination.
        origin: The source.
        size: How many bytes to copy.
        stream: A stream, or 0 for the default one.
    """
    streams.check(stream)
    if not size:
        return
    target, to = locate(to, size, "the destination")
    source, origin = locate(origin, size, "the source")
    if source and target and source.engine is target.engine:
        with target.engine.context.using_backend() as backend:
            backend.copy(target.storage, to, source.storage, origin, size)
        return
    data = host.pointer_to(origin)
    if source:
        data = host.ffi.new("char[]", size) if target else host.pointer_to(to)
        with source.engine.context.using_backend() as backend:
            backend.read(data, source.storage, origin, size)
    if target:
        with target.engine.context.using_backend() as backend:
            backend.write(target.storage, to, data, size)
    elif not source:
        host.ffi.memmove(host.pointer_to(to), data, size)


def mgpuMemset32(to: int, value: int, count: int, stream: int) -> None:
    """Fill host or device memory with a value of 32 bits.

    Args:
        to: The destination.
        value: The bits of each element.
        count: How many elements to fill.
        stream: A stream, or 0 for the default one.
    """
    streams.check(stream)
    fill(to, (value & 0xFFFFFFFF).to_bytes(4, "little"), count)


def mgpuMemset16(to: int, value: int, count: int, stream: int) -> None:
    """Fill host or device memory with a value of 16 bits.

    Args:
        to: The destination.
        value: The bits of each element.
        count: How many elements to fill.
        stream: A stream, or 0 for the default one.
    """
    streams.check(stream)
    fill(to, (value & 0xFFFF).to_bytes(2, "little"), count)


def fill(to: int, pattern: bytes, count: int, wait: bool = False) -> None:
    size = len(pattern) * count
    if not size:
        return
    target, to = locate(to, size, "the destination")
    if target:
        with target.engine.context.using_backend() as backend:
            backend.fill(target.storage, to, size, pattern)
            if wait:
                backend.finish()
        return
    chunk = pattern * min(count, _FILL_CHUNK)
    for done in range(0, size, len(chunk)):
        host.ffi.memmove(host.pointer_to(to + done), chunk, min(len(chunk), size - done))


def read_descriptor(descriptor: int, rank: int) -> tuple[int, int, list[int], list[int]]:
    """Return the aligned pointer, the offset, the sizes and the strides of a ranked memref."""
    if not descriptor or not 0 <= rank <= 64:
        raise InputError(f"{descriptor:#x} with rank {rank} is no memref descriptor")
    _, aligned, offset, *rest = host.ffi.unpack(
        host.ffi.cast("int64_t *", descriptor), 3 + 2 * rank
    )
    return aligned, offset, rest[:rank], rest[rank:]


def mgpuMemHostRegisterMemRef(rank: int, descriptor: int, element_bytes: int) -> None:
    """Count a registration, only to check that calls pair up: launches take any host memory.

    Args:
        rank: The memref's rank.
        descriptor: The address of its descriptor.
        element_bytes: The size of an element, which is not needed.
    """
    with heap.lock:
        _registered[read_descriptor(descriptor, rank)[0]] += 1


def mgpuMemHostUnregisterMemRef(rank: int, descriptor: int, element_bytes: int) -> None:
    """Undo one registration of a memref.

    Args:
        rank: The memref's rank.
        descriptor: The address of its descriptor.
        element_bytes: The size of an element, which is not needed.
    """
    address = read_descriptor(descriptor, rank)[0]
    with heap.lock:
        if not _registered[address]:
            raise InputError(f"the memref at {address:#x} is not registered")
        _registered[address] -= 1
        if not _registered[address]:
            del _registered[address]


def _address(allocation: Allocation) -> int:
    return allocation.address
