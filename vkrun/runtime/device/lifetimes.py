"""What is alive on a device, and freeing it at a safe moment."""

from collections import deque
from collections.abc import Callable

from vkrun.backends.protocol import Resource, Storage
from vkrun.runtime.device.locking import DeviceLock


class Lifetimes:
    """A finalizer may run on any thread at any time, even on the one that holds the lock.

    So it only leaves its work here, for whoever has the lock next.
    """

    def __init__(self, lock: DeviceLock) -> None:
        self._lock = lock
        self._pending: deque[Callable[[], None]] = deque()
        self.storages: set[Storage] = set()
        self.recordings: set[Resource] = set()

    def release(self, action: Callable[[], None]) -> None:
        """Run the action under the lock: at once if that is free, and otherwise later."""
        lock = self._lock
        if lock.is_inherited or lock.is_closed:
            return
        self._pending.append(action)
        if lock.mutex.acquire(blocking=False):
            try:
                self.collect()
            finally:
                lock.mutex.release()

    def collect(self) -> None:
        """The caller holds the lock."""
        while self._pending and not self._lock.is_closed:
            self._pending.popleft()()
