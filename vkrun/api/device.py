"""The device that users open, and the one of kernels that were given none."""

import os
from _thread import allocate_lock

from vkrun.backends import selection
from vkrun.runtime.device.plain_device import PlainDevice


class Device(PlainDevice):
    """An open device. It closes at the end of a `with`, or when nothing uses it any more.

    Args:
        device: An index, or a part of a name. The default is VKRUN_DEVICE, or else the best one.
        backend: "auto", "kompute" or "vulkan". The default is VKRUN_BACKEND, or else "auto".
        validate: Whether to run under the Khronos validation layer, whose messages become errors.
        check: Whether to run the sanitizer, whose findings raise `CheckError`. "nan" also finds
            where a NaN is first made. The default is VKRUN_CHECK.
    """

    def __init__(
        self,
        device: int | str | None = None,
        *,
        backend: str | None = None,
        validate: bool = False,
        check: bool | str | None = None,
    ) -> None:
        given = str(int(check)) if isinstance(check, int) else check
        checks = selection.setting("VKRUN_CHECK", ("0", "1", "nan"), given) or "0"
        super().__init__(selection.Selection(device, backend, validate))
        if folder := os.environ.get("VKRUN_CAPTURE"):
            from vkrun.devtools.capture import interceptor

            interceptor.attach(self.engine, folder)
        if checks != "0":
            from vkrun.devtools.check import checker

            self.engine.is_checked = True
            checker.attach(self.engine, seeks_nans=checks == "nan")


_defaults: dict[tuple[object, ...], Device] = {}
_default_locks = {os.getpid(): allocate_lock()}


def default_device() -> Device:
    """Return the default device. There is one for each process and choice of variables."""
    process = os.getpid()
    key = (
        process,
        *map(os.environ.get, ("VKRUN_DEVICE", "VKRUN_BACKEND", "VKRUN_MEMORY", "VKRUN_CHECK")),
    )
    with _default_locks.setdefault(process, allocate_lock()):
        if key not in _defaults or not _defaults[key].engine.is_usable:
            _defaults[key] = Device()
        return _defaults[key]
