"""Starting queued work while the program is busy with something else."""

import _thread
import contextlib
import time
from collections.abc import Callable

from vkrun.base.errors import Error

_TICK_SECONDS = 1e-3
_IDLE_TICKS = 200  # The thread ends after so many with nothing to do.


class Starter:
    """A thread that looks now and then whether the device has run dry while steps still wait."""

    def __init__(self, mutex: _thread.LockType, start_if_idle: Callable[[], bool]) -> None:
        """`start_if_idle` is called under the mutex, and says whether any steps were waiting."""
        self._mutex, self._start_if_idle = mutex, start_if_idle
        self.is_watching = False

    def watch(self) -> None:
        """The caller holds the mutex."""
        with contextlib.suppress(RuntimeError):  # There are no new threads at shutdown.
            _thread.start_new_thread(self._run, ())
            self.is_watching = True

    def _run(self) -> None:
        idle = 0
        while self.is_watching:
            time.sleep(_TICK_SECONDS)
            # A failure stays with the queue, and the program hears of it at its next call.
            with self._mutex, contextlib.suppress(Error):
                idle += 1
                self.is_watching = idle < _IDLE_TICKS
                if self._start_if_idle():
                    idle, self.is_watching = 0, True
                if not self.is_watching:
                    return
