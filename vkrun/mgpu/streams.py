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
    global _newest
    token = next(_numbers)
    if token > _newest:
        _newest = token
    return token


def mgpuStreamDestroy(stream: int) -> None:
    check(stream)
    _destroyed[stream % _SLOTS] = stream


def mgpuStreamSynchronize(stream: int) -> None:
    check(stream)
    devices.synchronize()


def mgpuStreamWaitEvent(stream: int, event: int) -> None:
    check(stream)
    check(event)


def mgpuEventRecord(event: int, stream: int) -> None:
    check(event)
    check(stream)


mgpuEventCreate = mgpuStreamCreate
mgpuEventDestroy = mgpuStreamDestroy
mgpuEventSynchronize = mgpuStreamSynchronize


def check(token: int) -> None:
    """Raise if a stream or an event is stale. Null is the default stream."""
    if token and (not _FIRST <= token <= _newest or _destroyed[token % _SLOTS] == token):
        raise stale("stream or event", token)


def stale(kind: str, handle: int) -> InputError:
    """Return the error for a handle that was destroyed or never made."""
    return InputError(f"{handle:#x} is a stale or unknown handle, not a live {kind}")
