"""What a run was measured on."""

import contextlib
import os
import platform
import re
from importlib import metadata
from pathlib import Path
from typing import Any

import vkrun


def forget_settings() -> None:
    """So that vkrun is measured as it is installed, here and in every child."""
    for name in {name for name in os.environ if name.startswith("VKRUN_")} - {"VKRUN_DEVICE"}:
        del os.environ[name]
    # Otherwise a checkout, unlike an installed package, would be compiled at every start.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


def _largest_buffer(device: vkrun.Device) -> int:
    """A power of two, for whole rows of the grid. SwiftShader cannot allocate its own limit."""
    size = 1 << device.engine.target.max_storage_bytes.bit_length() - 1
    while size:
        try:
            return device.buffer(size).nbytes
        except vkrun.UnsupportedError:
            size //= 2
    return size


def describe() -> dict[str, Any]:
    with vkrun.Device(backend="vulkan") as device:
        name, largest_buffer = device.name, _largest_buffer(device)
    info = next(info for info in vkrun.devices() if info.name == name)
    label = name.partition(" Device")[0]
    if name.startswith("llvmpipe") and (mesa := re.search(r"Mesa (\d+\.\d+)", info.driver)):
        label = f"lavapipe {mesa[1]}"
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    versions = {"Python": platform.python_version()}
    for package in ("numpy", "kp", "wgpu", "slangpy"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {
        "label": label,
        "device": name,
        "driver": info.driver,
        "largest_buffer": largest_buffer,
        "processor": model[1] if model else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "versions": versions,
    }
