"""Preparing a case to run, on a device or on the CPU reference."""

import dataclasses
import hashlib
from typing import TYPE_CHECKING

from vkrun.api.loader import load_kernel, load_reference
from vkrun.base import files
from vkrun.base.errors import InputError, NoReferenceError
from vkrun.compilers.options import Options
from vkrun.runtime.device.plain_device import PlainDevice
from vkrun.runtime.kernels.launchable import Runnable
from vkrun.spirv.parsing import MAX_MODULE_BYTES

if TYPE_CHECKING:
    from vkrun.cases.case import Case
    from vkrun.cases.prepared_case import PreparedCase

_MAX_REFERENCE_BYTES = 1 << 32
_MAX_KERNELS = 256


class LoadedKernels:
    """The .spv files that cases have loaded lately. A capture has many cases for each kernel."""

    def __init__(self) -> None:
        self._kernels: dict[object, Runnable] = {}

    def load(self, path: str, device: PlainDevice, options: Options) -> Runnable:
        if files.suffix_of(path) != ".spv" or isinstance(path, files.Inline):
            return load_kernel(path, device, options)
        code = hashlib.sha256(files.read_bytes(path, MAX_MODULE_BYTES)).digest()
        key = code, device, repr(options)
        kernel = self._kernels.pop(key, None) or load_kernel(path, device, options)
        self._kernels[key] = kernel
        if len(self._kernels) > _MAX_KERNELS:
            del self._kernels[next(iter(self._kernels))]
        return kernel


def prepare_case(
    case: "Case", device: PlainDevice, loaded: LoadedKernels | None = None
) -> "PreparedCase":
    """Return a case with its kernels loaded on `device`, and its values parsed.

    Tuning happens here, so that no timeout of a launch counts the search.
    """
    from vkrun.cases.prepared_case import PreparedCase

    def load(path: str, options: Options) -> Runnable:
        return (loaded.load if loaded else load_kernel)(path, device, options)

    ready = PreparedCase(case, load, device.engine.target.max_storage_bytes)
    for each in ready.steps:
        if each.step.options.tune:
            from vkrun.devtools.timing.tuning import TunedFunction

            assert isinstance(each.kernel, TunedFunction)
            each.kernel.tune(each.arguments)
    return ready


def prepare_reference(case: "Case", subgroup_size: int | None) -> "PreparedCase":
    """Return a case with its kernels compiled for the CPU reference, and its values parsed.

    `subgroup_size` is for the steps that ask for none of their own.
    """
    from vkrun.cases.prepared_case import PreparedCase

    def load(path: str, options: Options) -> Runnable:
        size = options.subgroup_size or subgroup_size
        try:
            return load_reference(path, dataclasses.replace(options, subgroup_size=size))
        except InputError as error:
            raise NoReferenceError(str(error)) from None

    return PreparedCase(case, load, _MAX_REFERENCE_BYTES)
