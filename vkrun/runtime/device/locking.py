"""Who may use a device now: one thread at a time, in the process that opened it."""

import os
from _thread import allocate_lock

from vkrun.base.errors import DeviceError, InputError


class DeviceLock:
    """The mutex of one device, and the reasons for which the device may no longer be used."""

    def __init__(self) -> None:
        self.mutex = allocate_lock()
        self.is_closed = False
        self._process = os.getpid()

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a fork of the one that opened the device."""
        return os.getpid() != self._process

    def renew(self) -> None:
        """For the child of a fork, where the thread that held the mutex no longer exists."""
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
