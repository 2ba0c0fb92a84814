"""The devices that a host has used, and each thread's choice among them."""

import os
import sys
from _thread import LockType, _local, allocate_lock
from collections.abc import Callable

from vkrun.api.device import Device
from vkrun.backends import selection
from vkrun.backends.protocol import Timing
from vkrun.base.errors import UnsupportedError, counted
from vkrun.runtime.device.engine import Engine
from vkrun.runtime.launch.interception import Link
from vkrun.runtime.launch.sequence import LaunchSequence


class _ThreadChoice(_local):
    """The number of the device that each thread uses."""

    number = 0


choice = _ThreadChoice()
opened: dict[int, Device] = {}
queueing: set[Engine] = set()  # Those that may have queued work.
after_opening: list[Callable[[], None]] = []


def fork_safe_lock() -> LockType:
    """Return a lock that a fork waits for, so that the child never finds it taken."""
    lock = allocate_lock()
    if sys.platform != "win32":
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )
    return lock


_opening = fork_safe_lock()


def mgpuSetDefaultDevice(device: int) -> None:
    """Choose the device of this thread's later calls.

    Args:
        device: 0 is the default device, and the others follow in the order of `vkrun devices`.
    """
    _open(device)
    choice.number = device


def current() -> Device:
    return opened.get(choice.number) or _open(choice.number)


def synchronize() -> None:
    for engine in tuple(queueing) if queueing else ():
        if engine.context.has_queued_work():
            engine.context.synchronize()


def prepare_for_exit() -> None:
    """Finish work before the drivers' destructors. The host's run later, and may still launch."""
    for number, device in tuple(opened.items()):
        if device.engine.context.lock.is_inherited:
            continue
        if device.engine.context.has_queued_work():
            device.engine.context.synchronize()
        chosen = device.engine.selection
        # A layer may have run some of its destructors already, and closing it would then hang.
        if chosen.quirks.must_unload_before_exit and not chosen.has_layers:
            device.close()
            queueing.discard(device.engine)
            del opened[number]


def _open(number: int) -> Device:
    with _opening:
        if number not in opened:
            device = Device(_index_of(number) if number else None)
            if selection.setting("VKRUN_TIMING", ("0", "1")) == "1":
                device.engine.queue.intercept(_time)
            opened[number] = device
            for action in after_opening:
                action()
        return opened[number]


def _index_of(number: int) -> int:
    """Return the Vulkan index of a device number. As in CUDA, 0 is the default device."""
    present = selection.devices()
    if not 0 <= number < len(present):
        raise UnsupportedError(
            f"there is no device {number}: this machine has {counted(len(present), 'device')}"
        )
    present.remove(selection.choose(present, None))
    return present[number - 1].index


def _time(sequence: LaunchSequence, proceed: Link) -> bool:
    """Run each dispatch on its own, and print its times."""
    results = [proceed(each._replace(on_timing=_print_timing)) for each in sequence.dispatches()]
    return all(results)


def _print_timing(timing: Timing) -> None:
    """Print the three lines of MLIR's own runtime, after what the host has printed."""
    import ctypes

    names = "Compute shader execution time", "Command buffer submit time", "Wait idle time"
    lines = (
        f"{name}: {seconds * 1e6:.1f}us\n" for name, seconds in zip(names, timing, strict=True)
    )
    ctypes.CDLL("ucrtbase" if os.name == "nt" else None).fflush(None)
    os.write(1, "".join(lines).encode())
