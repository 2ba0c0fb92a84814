"""A Vulkan device, as programs see it."""

import os
import weakref
from _thread import allocate_lock
from typing import Self

from vkrun import hooks
from vkrun.backends.protocol import Target
from vkrun.runtime.buffer import Buffer
from vkrun.runtime.engine import Engine
from vkrun.runtime.graph import Graph


class Device:
    """An open device. It closes at the end of a `with`, or when nothing uses it any more.

    `device` is an index or a part of a name; `backend` is "auto", "kompute" or "vulkan". Either
    defaults to its variable, VKRUN_DEVICE or VKRUN_BACKEND. `validate` turns the messages of the
    Khronos validation layer into errors.
    """

    def __init__(
        self, device: int | str | None = None, *, backend: str | None = None, validate: bool = False
    ) -> None:
        self._engine = Engine(device, backend, validate)
        weakref.finalize(self, self._engine.close)
        for hook in hooks.device_opened:
            hook(self)

    @property
    def name(self) -> str:
        return self._engine.info.name

    @property
    def backend(self) -> str:
        """The one in use now: "kompute" or "vulkan"."""
        return self._engine.planner.backend.name

    @property
    def _pinned_to_kompute(self) -> bool:
        return self._engine.choice == "kompute"

    @property
    def _target(self) -> Target:
        """What a kernel may ask of this device."""
        engine = self._engine
        return engine.planner.backend.target if self._pinned_to_kompute else engine.adapter.target

    def buffer(self, source: object) -> Buffer:
        """Device memory with a copy of an array, or with `source` zero bytes."""
        return Buffer(self, source)

    def record(self) -> Graph:
        """Inside `with device.record() as graph`, this thread's launches are recorded, not run."""
        return Graph(self)

    def synchronize(self) -> None:
        """Wait for all queued work."""
        self._engine.synchronize()

    def close(self) -> None:
        self._engine.close()
        self._engine.raise_messages()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<vkrun.Device {self.name} through {self.backend}>"


_defaults: dict[tuple[object, ...], Device] = {}
_default_locks = {os.getpid(): allocate_lock()}


def default_device() -> Device:
    """The device of kernels that were given none: one for each process and choice of variables."""
    process = os.getpid()
    key = process, *map(os.environ.get, ("VKRUN_DEVICE", "VKRUN_BACKEND", "VKRUN_MEMORY"))
    with _default_locks.setdefault(process, allocate_lock()):
        if key not in _defaults or _defaults[key]._engine.closed:
            _defaults[key] = Device()
        return _defaults[key]
