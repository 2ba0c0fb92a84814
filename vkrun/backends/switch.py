"""Which backend is in use on a device, and when `auto` moves from Kompute to `vulkan`."""

from _thread import LockType
from collections.abc import Callable

from vkrun.backends.protocol import Backend, Launcher
from vkrun.backends.selection import Selection
from vkrun.base.errors import DeviceError

# Kompute copies every argument in and out for each dispatch, which is slow beyond this size.
_MAX_BYTES_FOR_KOMPUTE = 1 << 20


class BackendSwitch:
    """Starts on Kompute if it may, and moves to the full backend for good when that is needed.

    Kompute has no device memory, so the move loses only caches. Callers hold the device's lock.
    """

    def __init__(self, selection: Selection, mutex: LockType) -> None:
        self._selection, self._mutex = selection, mutex
        self.is_pinned_to_kompute = selection.is_pinned_to_kompute
        self.backend: Backend | None = None  # None while launches go through Kompute.
        if (launcher := selection.open_kompute()) is None:
            launcher = self.backend = selection.open_backend(mutex)
        self.launcher: Launcher = launcher
        # What a kernel may ask of the device, on any backend that it may still move to.
        self.target = launcher.target if self.is_pinned_to_kompute else selection.target
        # Called with the new backend just before a move, to drop all that was made for Kompute.
        self.on_switch: Callable[[Backend], None] | None = None

    def require_backend(self, need: str) -> Backend:
        """Return the full backend, moving to it if need be. `need` names what Kompute lacks."""
        return self.backend or self.leave_kompute(f"it has no {need}")

    def leave_kompute_if_slow(self, nbytes: int) -> None:
        """Move to the full backend, if allowed, for dispatches that share this much host memory."""
        if nbytes > _MAX_BYTES_FOR_KOMPUTE and not self.is_pinned_to_kompute:
            self.require_backend("device memory")

    def leave_kompute(self, reason: str) -> Backend:
        """Move to the full backend and return it. If the user chose Kompute, raise the reason."""
        self.refuse_if_lost()
        self._selection.refuse_if_pinned(reason)
        backend, kompute = self._selection.open_backend(self._mutex), self.launcher
        if self.on_switch:
            self.on_switch(backend)
        self.launcher = self.backend = backend
        kompute.close()
        return backend

    def refuse_if_lost(self) -> None:
        """Raise if Kompute has lost the device. The full backend checks for that itself."""
        if self.backend is None and self.launcher.is_lost:
            raise DeviceError("the device was lost: open a new device")
