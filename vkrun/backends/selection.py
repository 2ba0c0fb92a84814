"""Choosing a device, and opening backends on it. Only this module names a concrete backend."""

import _thread
import contextlib
import os
from collections.abc import Iterator
from typing import NamedTuple

from vkrun.backends import kompute
from vkrun.backends.protocol import Backend, Launcher
from vkrun.backends.quirks import quirks_of
from vkrun.backends.vulkan.backend import VulkanBackend
from vkrun.backends.vulkan.driver.adapter import KINDS, Adapter, find_adapters
from vkrun.backends.vulkan.driver.instance import Instance
from vkrun.backends.vulkan.headroom import Headroom
from vkrun.base.errors import Error, InputError, MissingFeatureError, UnsupportedError, quoted
from vkrun.spirv.passes import reconvergence

BACKENDS = ("auto", "kompute", "vulkan")


class DeviceInfo(NamedTuple):
    """One device, as `vkrun.devices` lists it."""

    index: int  # type: ignore[assignment]
    name: str
    kind: str  # "discrete", "integrated", "virtual", "cpu" or "other".
    driver: str
    vulkan_version: tuple[int, int]


def _info_of(adapter: Adapter) -> DeviceInfo:
    return DeviceInfo(adapter.index, adapter.name, adapter.kind, adapter.driver, adapter.version)


def devices() -> list[DeviceInfo]:
    """Return every Vulkan device on this machine."""
    instance = Instance(validate=False)
    try:
        return [_info_of(adapter) for adapter in find_adapters(instance)]
    finally:
        instance.close()


def setting(variable: str, choices: tuple[str, ...], given: str | None = None) -> str | None:
    """Return `given`, or else the environment variable. It must be one of the choices, or unset."""
    value = given or os.environ.get(variable) or None
    if value is not None and value not in choices:
        origin = variable.removeprefix("VKRUN_").lower() if given else variable
        raise InputError(
            f"{origin} is {quoted(str(value))}; it must be one of: {', '.join(choices)}"
        )
    return value


def choose(present: list[DeviceInfo], wanted: int | str | None) -> DeviceInfo:
    """Return the best device with this index, or with this text in its name or its driver's."""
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
    kinds = list(KINDS.values())
    return min(
        matches, key=lambda i: (kinds.index(i.kind), not quirks_of(i.kind, i.name).is_preferred)
    )


has_kompute = kompute.is_installed


class Selection:
    """The chosen device, on which it opens backends. It owns the Vulkan instance."""

    def __init__(self, wanted: int | str | None, backend: str | None, validate: bool) -> None:
        self._choice = setting("VKRUN_BACKEND", BACKENDS, backend) or "auto"
        self.is_pinned_to_kompute = self._choice == "kompute"
        self._memory_path = setting("VKRUN_MEMORY", ("staged", "import"))
        self.validates = validate or setting("VKRUN_VALIDATE", ("0", "1")) == "1"
        self._instance = Instance(self.validates)
        self.has_layers = self._instance.has_layers
        with self.closed_on_failure():
            adapters = find_adapters(self._instance)
            self.info = choose([_info_of(adapter) for adapter in adapters], wanted)
            self._adapter = adapters[self.info.index]
            self.driver_version: int = self._adapter.properties.driverVersion
            self.quirks = self._adapter.quirks
            self.target = self._adapter.target  # What the device can do on its best backend.

    def open_kompute(self) -> Launcher | None:
        """Open Kompute. Return None if it is not wanted, or if `auto` finds it unusable."""
        if self._choice == "vulkan" or (self._choice == "auto" and not has_kompute()):
            return None
        try:
            if self.validates:
                raise UnsupportedError("it discards the validation layer's messages")
            if self._memory_path == "import":
                raise UnsupportedError("it cannot import host memory (VKRUN_MEMORY=import)")
            setup = kompute.KomputeSetup(
                self._index_for_kompute(),
                self.info.name,
                self._adapter.featureless_target,
                self.quirks.needs_no_host_barrier and self._memory_path != "staged",
                self.quirks.is_dependable,
                may_decline=not self.is_pinned_to_kompute,
                varies_subgroups=not self.quirks.is_dependable
                and (
                    self.target.max_sized_subgroups > 0
                    or reconvergence.is_offered(self.target.features)
                ),
            )
            return kompute.KomputeLauncher(setup, Headroom(self._adapter))
        except Error as refusal:
            self.refuse_if_pinned(str(refusal))
            return None

    def _index_for_kompute(self) -> int:
        """Return the index of the device among those that Kompute sees.

        Kompute does not ask for portability drivers, and aborts if it then finds no device.
        """
        names: list[str] = []
        with (
            contextlib.suppress(UnsupportedError),
            contextlib.closing(Instance(validate=False, sees_portability=False)) as instance,
        ):
            names = [adapter.name for adapter in find_adapters(instance)]
        index, name = self.info.index, self.info.name
        if name not in names:
            raise UnsupportedError(f"it cannot see {name}, which has a portability driver")
        return index if names[index : index + 1] == [name] else names.index(name)

    def open_backend(self, mutex: _thread.LockType) -> Backend:
        return VulkanBackend(self._adapter, self._memory_path, mutex)

    def refuse_if_pinned(self, reason: str) -> None:
        """Raise the reason for leaving Kompute, if the user has explicitly chosen that backend."""
        if self.is_pinned_to_kompute:
            raise MissingFeatureError(
                f"Kompute cannot be used: {reason}; choose the vulkan or auto backend"
            ) from None

    def raise_messages(self) -> None:
        """Raise what the validation layer has reported since the last call."""
        self._instance.raise_messages()

    @contextlib.contextmanager
    def closed_on_failure(self) -> Iterator[None]:
        """Close the instance if the block raises, while nothing else owns it yet."""
        try:
            yield
            self.raise_messages()
        except BaseException:
            self.close()
            self.raise_messages()
            raise

    def close(self) -> None:
        self._instance.close()
