"""Calls in which an input tensor shares memory with an argument that is written.

The compiler takes each tensor to have memory of its own. If the dispatches have finished with the
input before they write the result, sharing is harmless. Otherwise the call reads a copy.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from vkrun.backends import host
from vkrun.runtime.arguments.memref import MemRef
from vkrun.runtime.arguments.parameters import Parameter
from vkrun.runtime.arguments.spans import BufferView, DeviceArray, dtype_of, view_of
from vkrun.runtime.device.buffer import new_buffer
from vkrun.runtime.device.engine import Engine
from vkrun.runtime.functions.unroller import UnrolledDispatch
from vkrun.runtime.kernels.kernel import Kernel


class Alias(NamedTuple):
    """Two arguments of a call that have bytes in common."""

    read: int
    written: int
    is_exact: bool  # Whether they are the very same bytes, in the same order.


def resolve(
    aliases: Sequence[Alias],
    dispatches: Sequence[UnrolledDispatch],
    kernel_of: Callable[[UnrolledDispatch], Kernel],
) -> tuple[list[UnrolledDispatch], set[int]]:
    """Return the dispatches that are still needed, and the inputs that must be copied first.

    An update of an input starts by copying it to the result. In place, that copy is left out.
    """

    uses = defaultdict[object, list[tuple[int, Parameter]]](list)
    for time, each in enumerate(dispatches if aliases else ()):
        for buffer, parameter in zip(each.buffers, kernel_of(each).parameters, strict=True):
            uses[buffer].append((time, parameter))
    copied, needless = set(), {}
    for read, written, is_exact in aliases:
        reads = [time for time, use in uses[read] if use.read]
        writes = [time for time, use in uses[written] if use.written]
        starts_with_copy = writes and [*dispatches[writes[0]].step.copies] == [read, written]
        if starts_with_copy and writes[0] in reads:
            needless[read] = writes.pop(0)
            reads.remove(needless[read])
        if not is_exact or (reads and writes and reads[-1] >= writes[0]):
            copied.add(read)
    dropped = {time for read, time in needless.items() if read not in copied}
    return [each for time, each in enumerate(dispatches) if time not in dropped], copied


def copy_of(value: object, engine: Engine) -> object:
    """Return a copy of an array. One on the device is made there, in order with the launches."""
    if isinstance(value, DeviceArray):
        span, copy = value.span, new_buffer(engine, value.span.size)
        engine.queue.copy(copy.span, span, (copy, value))
        return BufferView(copy, 0, span.size, span.format, value.shape)
    if isinstance(value, MemRef):
        return _on_host(value).tobytes()
    view, form = view_of(value, "an array")
    if not form:
        return bytes(view)
    return np.array(_on_host(value), order="C").view(dtype_of(value))


def overlapping_pairs(arguments: Sequence[object], numbers: Sequence[int]) -> list[tuple[int, int]]:
    """Return the pairs among some arguments that overlap, each in both orders.

    A decoder has a hundred caches, so only those on one storage are compared with each other.
    """
    by_storage: dict[int, list[int]] = {}
    for number in numbers:
        value = arguments[number]
        key = id(value.span.storage) if isinstance(value, DeviceArray) else 0
        by_storage.setdefault(key, []).append(number)
    candidates = (x for group in by_storage.values() for x in itertools.combinations(group, 2))
    found = [(a, b) for a, b in candidates if overlap(arguments[a], arguments[b])]
    return sorted([*found, *((b, a) for a, b in found)])


def overlap(a: object, b: object) -> bool:
    """Return whether two arrays, which `sizes_of` has accepted, have a byte in common."""
    if isinstance(a, DeviceArray) and isinstance(b, DeviceArray):
        one, other = a.span, b.span
        end = min(one.start + one.size, other.start + other.size)
        return one.storage is other.storage and max(one.start, other.start) < end
    if isinstance(a, DeviceArray) or isinstance(b, DeviceArray):
        return False
    return bool(np.shares_memory(_on_host(a), _on_host(b)))


def are_identical(a: object, b: object) -> bool:
    """Return whether two arrays that overlap are the same contiguous bytes."""
    if isinstance(a, DeviceArray) and isinstance(b, DeviceArray):
        return a.span[:3] == b.span[:3]
    places = {(x.ctypes.data, x.nbytes, x.flags.c_contiguous) for x in map(_on_host, (a, b))}
    return len(places) == 1 and places.pop()[2]


def _on_host(value: object) -> Any:
    if isinstance(value, MemRef):
        memory = host.ffi.buffer(host.pointer_to(value.pointer), value.size)
        return np.frombuffer(memory, np.uint8)
    return value if isinstance(value, np.ndarray) else np.asarray(view_of(value, "an array")[0])
