"""Which device, and which backend."""

import os
from typing import NamedTuple

from vkrun.backends.vulkan.adapter import KINDS, Adapter, find_adapters
from vkrun.backends.vulkan.instance import Instance
from vkrun.base.errors import InputError, UnsupportedError, quoted

BACKENDS = ("auto", "kompute", "vulkan")


class DeviceInfo(NamedTuple):
    index: int  # type: ignore[assignment]
    name: str
    kind: str  # "discrete", "integrated", "virtual", "cpu" or "other".
    driver: str
    vulkan_version: tuple[int, int]


def info_of(adapter: Adapter) -> DeviceInfo:
    return DeviceInfo(adapter.index, adapter.name, adapter.kind, adapter.driver, adapter.version)


def devices() -> list[DeviceInfo]:
    """Every Vulkan device on this machine."""
    instance = Instance(validate=False)
    try:
        return [info_of(adapter) for adapter in find_adapters(instance)]
    finally:
        instance.close()


def setting(variable: str, choices: tuple[str, ...], given: str | None = None) -> str | None:
    """`given`, or else the environment variable."""
    value = given or os.environ.get(variable) or None
    if value is not None and value not in choices:
        origin = variable.removeprefix("VKRUN_").lower() if given else variable
        raise InputError(
            f"{origin} is {quoted(str(value))}; it must be one of: {', '.join(choices)}"
        )
    return value


def choose(present: list[DeviceInfo], wanted: int | str | None) -> DeviceInfo:
    """By index, or by a part of the device's or the driver's name."""
    if wanted is None:
        wanted = os.environ.get("VKRUN_DEVICE", "")
    text = str(wanted.index if isinstance(wanted, DeviceInfo) else wanted).strip().lower()
    if text.lstrip("-").isdecimal():
        matches = [info for info in present if str(info.index) == text]
    else:
        text = text.replace("lavapipe", "llvmpipe")  # The driver goes by both names.
        matches = [info for info in present if text in f"{info.name} {info.driver}".lower()]
    if not matches:
        known = "; ".join(f"{info.index}: {info.name}" for info in present)
        raise UnsupportedError(f"no device matches {quoted(str(wanted))}; there are: {known}")
    # Of two CPU drivers, lavapipe has the more features.
    return min(
        matches, key=lambda i: (list(KINDS.values()).index(i.kind), "llvmpipe" not in i.name)
    )
