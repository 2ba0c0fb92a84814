"""The lock that lets one thread at a time use a device, in the process that opened it."""

import os
from _thread import allocate_lock
from collections import deque
from collections.abc import Callable

from vkrun.base.errors import DeviceError, InputError


class DeviceLock:
    """The mutex of one device, and the clean-up that waits for it."""

    def __init__(self) -> None:
        self.mutex = allocate_lock()
        self.is_closed = False
        self._process = os.getpid()
        self._deferred: deque[Callable[[], None]] = deque()

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a fork of the one that opened the device."""
        return os.getpid() != self._process

    def renew(self) -> None:
        """Replace the mutex in the child of a fork, which lacks the thread that may hold it."""
        self.mutex = allocate_lock()

    def refuse_if_inherited(self) -> None:
        if self.is_inherited:
            raise DeviceError(
                "this device was opened before a fork, and cannot be used in the child: open "
                "devices after forking, or start processes with the 'spawn' method"
            )

    def refuse_if_closed(self) -> None:
        if self.is_closed:
            raise InputError("the device is closed")

    def defer(self, action: Callable[[], None]) -> None:
        """Run an action under the mutex: now if that is free, or else when it is next taken.

        This is for finalizers. They may run on any thread at any time, even on the one that holds
        the mutex, so they must not wait for it.
        """
        if self.is_inherited or self.is_closed:
            return
        self._deferred.append(action)
        if self.mutex.acquire(blocking=False):
            try:
                self.run_deferred()
            finally:
                self.mutex.release()

    def run_deferred(self) -> None:
        """Run the actions that have waited for the mutex, which the caller holds."""
        while self._deferred and not self.is_closed:
            self._deferred.popleft()()
