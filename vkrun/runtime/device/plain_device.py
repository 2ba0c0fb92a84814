"""A Vulkan device, as programs see it."""

import weakref
from collections.abc import Sequence
from typing import Any, Self

from vkrun.backends.target import Target
from vkrun.runtime.device.buffer import Buffer, empty
from vkrun.runtime.device.engine import Engine
from vkrun.runtime.device.graph import Graph


class PlainDevice:
    """An open device with no tool attached. `vkrun.Device` adds those that are asked for."""

    _checks = False  # Whether the sanitizer sees its launches, which then need their lines.

    def __init__(
        self, device: int | str | None = None, *, backend: str | None = None, validate: bool = False
    ) -> None:
        self._engine = Engine(device, backend, validate)
        weakref.finalize(self, self._engine.abandon)

    @property
    def name(self) -> str:
        return self._engine.info.name

    @property
    def backend(self) -> str:
        """The one in use now: "kompute" or "vulkan"."""
        return self._engine.planner.launcher.name

    @property
    def _pinned_to_kompute(self) -> bool:
        return self._engine.selection.is_pinned_to_kompute

    @property
    def _target(self) -> Target:
        """What a kernel may ask of this device."""
        engine = self._engine
        return (
            engine.planner.launcher.target if self._pinned_to_kompute else engine.selection.target
        )

    def buffer(self, source: object) -> Buffer:
        """Device memory with a copy of an array, or with `source` zero bytes."""
        return Buffer(self, source)

    def empty(self, shape: int | Sequence[int], dtype: Any = "float64") -> Buffer:
        """Return device memory for an array of this shape and NumPy type."""
        return empty(self, shape, dtype)

    def record(self) -> Graph:
        """Inside `with device.record() as graph`, this thread's launches are recorded, not run."""
        return Graph(self)

    def synchronize(self) -> None:
        """Wait for all queued work."""
        self._engine.synchronize()

    def close(self) -> None:
        self._engine.close()
        self._engine.selection.raise_messages()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<vkrun.Device {self.name} through {self.backend}>"
