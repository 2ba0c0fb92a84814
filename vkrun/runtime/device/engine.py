"""Opening a device, and closing it when nothing uses it any more."""

import _thread
import os
import weakref
from collections.abc import Callable

from vkrun.backends.flush_thread import is_flush_thread
from vkrun.backends.quirks import Quirks
from vkrun.backends.selection import Selection
from vkrun.runtime.context.context import Context
from vkrun.runtime.context.memory import DeviceMemory
from vkrun.runtime.launch.queue import LaunchQueue


class Lease:
    """Keeps a device open. The device closes when nothing refers to its lease any more."""


class Engine:
    """Owns the parts of one open device. Internal code uses it in place of a `Device`.

    Finalizers and tools refer to the engine, so a reference to it does not keep the device open.
    The objects that a user holds take a `lease` for that.
    """

    def __init__(self, selection: Selection) -> None:
        with selection.closed_on_failure():
            self.context = Context(selection)
            self.memory = DeviceMemory(self.context)
            self.queue = LaunchQueue(self.context, self.memory)
        self.selection, self.info = selection, selection.info
        self.backends = self.context.backends
        self.target = self.backends.target
        self.is_checked = False  # Whether the sanitizer is on, so that kernels need source lines.
        self._lease: Callable[[], Lease | None] = lambda: None  # A weak reference.
        _open_engines.add(self)

    def lease(self) -> Lease:
        """Return the object that keeps the device open."""
        if (lease := self._lease()) is None:
            lease = Lease()
            self._lease = weakref.ref(lease)
            weakref.finalize(lease, self._close_from_finalizer)
        return lease

    @property
    def quirks(self) -> Quirks:
        return self.selection.quirks

    @property
    def is_usable(self) -> bool:
        """False once the device is closed or lost."""
        return not (self.context.lock.is_closed or self.backends.launcher.is_lost)

    def close(self) -> None:
        """Wait for submitted work, and close every part. Closing again does nothing."""
        lock = self.context.lock
        if lock.is_inherited:
            import ctypes

            # Kompute's destructors would wait for the parent's threads, so they must never run.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
            return
        with lock.mutex:
            if lock.is_closed:
                return
            lock.run_deferred()
            lock.is_closed = True
            self.queue.close()
            self.backends.launcher.close()
            self.selection.close()

    def _close_from_finalizer(self) -> None:
        if is_flush_thread():  # It may hold the mutex.
            _thread.start_new_thread(self.close, ())
        else:
            self.close()


def notice_fork() -> None:
    """Drop the fast path of the devices that a fork has inherited, so that their launches fail."""
    for engine in _open_engines:
        if engine.context.lock.is_inherited:
            engine.context.lock.renew()
            engine.queue.planner.recent.clear()


_open_engines: "weakref.WeakSet[Engine]" = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=notice_fork)
