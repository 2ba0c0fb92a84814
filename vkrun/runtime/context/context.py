"""Exclusive access to the backend of an open device."""

import contextlib
from collections.abc import Callable, Iterator

from vkrun.backends.protocol import Backend
from vkrun.backends.selection import Selection
from vkrun.backends.switch import BackendSwitch
from vkrun.runtime.context.lock import DeviceLock


class Context:
    """A device's backends behind its lock. Faults that were found meanwhile are raised on exit."""

    def __init__(self, selection: Selection) -> None:
        self.selection = selection
        self.lock = DeviceLock()
        self.backends = BackendSwitch(selection, self.lock.mutex)
        # Called at the end of each `locked` block, to raise the faults of work that has ended.
        self.after_use: Callable[[], None] | None = None

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the lock, or raise if the device can no longer be used."""
        self.lock.refuse_if_inherited()
        with self.lock.mutex:
            self.lock.refuse_if_closed()
            try:
                self.lock.run_deferred()
                yield
                if self.after_use:
                    self.after_use()
            finally:
                self.selection.raise_messages()  # They explain a failure better than its status.

    @contextlib.contextmanager
    def using_backend(self, need: str = "device memory") -> Iterator[Backend]:
        """Hold the lock, and yield the full backend. `need` names what Kompute lacks."""
        with self.locked():
            yield self.backends.require_backend(need)

    def has_queued_work(self) -> bool:
        """Return whether work is queued. That is far cheaper than a needless `synchronize`."""
        with self.lock.mutex:
            backend = self.backends.backend
            return backend is not None and backend.has_queued_work()

    def synchronize(self) -> None:
        """Wait for all queued work."""
        with self.locked():
            if backend := self.backends.backend:  # Kompute queues nothing.
                backend.finish()
