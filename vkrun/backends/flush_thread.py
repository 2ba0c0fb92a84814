"""A background thread that submits queued work while the program is busy with something else."""

import _thread
import contextlib
import time
from collections.abc import Callable

from vkrun.base.errors import Error

_TICK_SECONDS = 1e-3
_IDLE_TICKS = 200  # The thread ends after so many with nothing to do.
_threads: set[int] = set()


def is_flush_thread() -> bool:
    """Return whether this is a `FlushThread`, on which a finalizer must not wait for the mutex."""
    return _thread.get_ident() in _threads


class FlushThread:
    """A thread that checks every millisecond whether the device is idle while work is queued."""

    def __init__(self, mutex: _thread.LockType, flush_if_idle: Callable[[], bool]) -> None:
        """Take a function to call under the mutex, which returns whether any work was queued."""
        self._mutex, self._flush_if_idle = mutex, flush_if_idle
        self.is_watching = False

    def watch(self) -> None:
        """Start the thread. The caller holds the mutex."""
        with contextlib.suppress(RuntimeError):  # There are no new threads at shutdown.
            _thread.start_new_thread(self._run, ())
            self.is_watching = True

    def _run(self) -> None:
        _threads.add(_thread.get_ident())
        try:
            self._watch_until_idle()
        finally:
            _threads.discard(_thread.get_ident())

    def _watch_until_idle(self) -> None:
        idle = 0
        while True:
            time.sleep(_TICK_SECONDS)
            # A failure stays with the queue, and the program hears of it at its next call.
            with self._mutex:
                try:
                    idle = 0 if self._flush_if_idle() else idle + 1
                except Error:
                    idle = _IDLE_TICKS
                if idle == _IDLE_TICKS or not self.is_watching:
                    self.is_watching = False
                    return
