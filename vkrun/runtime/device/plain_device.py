"""A Vulkan device, as programs see it."""

from collections.abc import Sequence
from typing import Any, Self

from vkrun.backends.selection import Selection
from vkrun.runtime.device.buffer import Buffer, empty, new_buffer
from vkrun.runtime.device.engine import Engine
from vkrun.runtime.device.graph import Graph


class PlainDevice:
    """An open device with no tool attached. `vkrun.Device` adds those that are asked for."""

    def __init__(self, selection: Selection) -> None:
        self.engine = Engine(selection)  # For vkrun's own code.
        self._lease = self.engine.lease()

    @property
    def name(self) -> str:
        """The name that the driver gives the device."""
        return self.engine.info.name

    @property
    def backend(self) -> str:
        """The backend in use now: "kompute" or "vulkan"."""
        return self.engine.backends.launcher.name

    def buffer(self, source: object) -> Buffer:
        """Return new device memory.

        Args:
            source: An array to copy, whose shape and type the buffer takes, or a number of bytes,
                which are all zero.
        """
        return new_buffer(self.engine, source)

    def empty(self, shape: int | Sequence[int], dtype: Any = "float64") -> Buffer:
        """Return new device memory for an array, as `numpy.empty` does on the host.

        Args:
            shape: The length of each axis.
            dtype: The type of the elements, in any form that NumPy takes.
        """
        return empty(self.engine, shape, dtype)

    def record(self) -> Graph:
        """Return a graph. Inside `with` it, this thread's launches are recorded and not run."""
        return Graph(self.engine)

    def synchronize(self) -> None:
        """Wait for all queued work."""
        self.engine.context.synchronize()

    def close(self) -> None:
        """Wait for submitted work, and free all that is on the device."""
        self.engine.close()
        self.engine.selection.raise_messages()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<vkrun.Device {self.name} through {self.backend}>"
