"""Streams and events.

A device runs all its work in the order of the calls, which keeps every order that streams and
events can ask for. So neither has any state, and they can be one kind of token: MLIR itself passes
a stream where an event belongs.
"""

import itertools

from vkrun.base.errors import InputError
from vkrun.mgpu import devices

_FIRST = 0x5 << 48
_numbers = itertools.count(_FIRST)
_newest = _FIRST - 1
# MLIR never destroys some streams, so a table of the living would grow without end. This one holds
# the recently destroyed, each in the slot of its low bits.
_SLOTS = 1 << 12
_destroyed = [0] * _SLOTS


def mgpuStreamCreate() -> int:
    """Return a new stream."""
    global _newest
    token = next(_numbers)
    if token > _newest:
        _newest = token
    return token


def mgpuStreamDestroy(stream: int) -> None:
    """Destroy a stream.

    Args:
        stream: It must not be used again.
    """
    check(stream)
    _destroyed[stream % _SLOTS] = stream


def mgpuStreamSynchronize(stream: int) -> None:
    """Wait for all queued work.

    Args:
        stream: A stream, or 0 for the default one.
    """
    check(stream)
    devices.synchronize()


def mgpuStreamWaitEvent(stream: int, event: int) -> None:
    """Order a stream's later work after an event. The order of the calls already does.

    Args:
        stream: A stream, or 0 for the default one.
        event: The event to wait for.
    """
    check(stream)
    check(event)


def mgpuEventRecord(event: int, stream: int) -> None:
    """Mark the end of a stream's work so far.

    Args:
        event: The event that stands for that point.
        stream: A stream, or 0 for the default one.
    """
    check(event)
    check(stream)


def mgpuEventCreate() -> int:
    """Return a new event."""
    return mgpuStreamCreate()


def mgpuEventDestroy(event: int) -> None:
    """Destroy an event.

    Args:
        event: It must not be used again.
    """
    mgpuStreamDestroy(event)


def mgpuEventSynchronize(event: int) -> None:
    """Wait for all queued work, which includes what came before an event.

    Args:
        event: The event to wait for.
    """
    mgpuStreamSynchronize(event)


def check(token: int) -> None:
    """Raise if a stream or an event is stale. Null is the default stream."""
    if token and (not _FIRST <= token <= _newest or _destroyed[token % _SLOTS] == token):
        raise stale("stream or event", token)


def stale(kind: str, handle: int) -> InputError:
    """Return the error for a handle that was destroyed or never made."""
    return InputError(f"{handle:#x} is a stale or unknown handle, not a live {kind}")
