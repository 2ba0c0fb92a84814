"""Run, test and time Vulkan compute kernels.

The public names are those in `__all__` here, in `vkrun.testing` and in `vkrun.mgpu`. Each is
imported on first use, so that a host pays only for what it calls.
"""

from typing import TYPE_CHECKING, Any

from vkrun.base.errors import (
    CheckError,
    DeviceError,
    Error,
    InputError,
    KernelWarning,
    UnsupportedError,
)

if TYPE_CHECKING:
    from vkrun.api.device import Device
    from vkrun.api.loader import load, loads, reference
    from vkrun.api.reflection import reflect
    from vkrun.api.sweep import sweep
    from vkrun.backends.selection import devices
    from vkrun.devtools.timing.measurements import bench
    from vkrun.runtime.arguments.memref import MemRef
    from vkrun.runtime.device.buffer import Buffer
    from vkrun.runtime.device.graph import Graph

__version__ = "0.1.0"
__all__ = [
    "Buffer",
    "CheckError",
    "Device",
    "DeviceError",
    "Error",
    "Graph",
    "InputError",
    "KernelWarning",
    "MemRef",
    "UnsupportedError",
    "bench",
    "devices",
    "load",
    "loads",
    "reference",
    "reflect",
    "sweep",
]
_HOMES = {
    "Buffer": "runtime.device.buffer",
    "Device": "api.device",
    "Graph": "runtime.device.graph",
    "MemRef": "runtime.arguments.memref",
    "devices": "backends.selection",
    "bench": "devtools.timing.measurements",
    "sweep": "api.sweep",
    "load": "api.loader",
    "loads": "api.loader",
    "reference": "api.loader",
    "reflect": "api.reflection",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'vkrun' has no attribute {name!r}")
    from vkrun.base.collector import collector_paused

    with collector_paused():  # Imports make no garbage, so looking for it only wastes time.
        home = __import__(f"vkrun.{_HOMES[name]}", fromlist=[name])
    value = globals()[name] = getattr(home, name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
