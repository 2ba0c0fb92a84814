"""Vulkan's loader, and small helpers for calling it through cffi."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from vkrun.backends.vulkan.driver import generated_constants as vk
from vkrun.backends.vulkan.driver import generated_ffi
from vkrun.base.errors import DeviceError, InputError, OutOfMemoryError, UnsupportedError

ffi: Any = generated_ffi.ffi
NULL: Any = ffi.NULL
Handle = Any
FOREVER = 2**64 - 1

_EXHAUSTED = (vk.ERROR_OUT_OF_HOST_MEMORY, vk.ERROR_OUT_OF_DEVICE_MEMORY, vk.ERROR_TOO_MANY_OBJECTS)


def _loader_names() -> list[str]:
    if sys.platform == "win32":
        return ["vulkan-1.dll"]
    if sys.platform == "darwin":  # macOS looks in none of these folders by itself.
        roots = filter(None, [os.environ.get("VULKAN_SDK"), "/opt/homebrew", "/usr/local"])
        return ["libvulkan.1.dylib", *(f"{root}/lib/libvulkan.1.dylib" for root in roots)]
    return ["libvulkan.so.1"]


@functools.cache
def loader() -> Any:
    for name in _loader_names():
        with contextlib.suppress(OSError):
            return ffi.dlopen(name)
    raise UnsupportedError(
        f"the Vulkan loader ({_loader_names()[0]}) cannot be loaded: install it, and a driver "
        "(Debian: libvulkan1 and mesa-vulkan-drivers)"
    )


class Commands:
    """Vulkan's commands by their names without "vk", each looked up on first use."""

    def __init__(self, look_up: Callable[[Handle, bytes], Any], handle: Handle) -> None:
        self._look_up = look_up
        self._handle = handle

    def __getattr__(self, name: str) -> Any:
        address = self._look_up(self._handle, f"vk{name}".encode())
        if address == NULL:
            raise UnsupportedError(f"the Vulkan driver has no vk{name}")
        command = ffi.cast(f"PFN_vk{name.replace('AddressKHR', 'Address')}", address)
        setattr(self, name, command)
        return command


def check(result: int, action: str) -> None:
    """Raise vkrun's error for a VkResult that is a failure. `action` says what was tried."""
    if result >= 0:
        return
    name = vk.RESULT_NAMES.get(result, result)
    if result in _EXHAUSTED:
        raise OutOfMemoryError(f"the device has no memory left to {action} ({name})")
    if result == vk.ERROR_VALIDATION_FAILED:
        raise InputError(f"the validation layer refused to {action}")
    if result == vk.ERROR_DEVICE_LOST:
        raise DeviceError(f"the device was lost: it could not {action} ({name})")
    raise DeviceError(f"the driver failed to {action} ({name})")


def new(name: str, **fields: object) -> Any:
    """Return a Vk`name` with its sType set, which keeps alive whatever its fields point to."""
    if f"Vk{name}" in vk.STRUCTURE_TYPES:
        fields["sType"] = vk.STRUCTURE_TYPES[f"Vk{name}"]
    return keep_alive(ffi.new(f"Vk{name} *", fields), fields)


def keep_alive(data: Any, referents: object) -> Any:
    """Return `data` as an object that keeps `referents` alive."""
    # The destructor only holds the referents. One written in Python could swallow an interrupt.
    return ffi.gc(data, {0: referents}.get)


def strings(names: list[str]) -> Any:
    texts = [ffi.new("char[]", name.encode()) for name in names]
    return keep_alive(ffi.new("char *[]", texts), texts)


def text(characters: Any) -> str:
    return str(ffi.string(characters).decode(errors="replace"))


def enumerate_all(name: str, command: Any, *arguments: object) -> Any:
    """Return the array of Vk`name` from a command that first counts and then fills."""
    count = ffi.new("uint32_t *")
    check(command(*arguments, count, NULL) or 0, f"list Vk{name}")
    structure_type = vk.STRUCTURE_TYPES.get(f"Vk{name}")
    blanks = [{"sType": structure_type}] * count[0] if structure_type else count[0]
    items = ffi.new(f"Vk{name}[]", blanks)
    check(command(*arguments, count, items) or 0, f"list Vk{name}")
    return items
