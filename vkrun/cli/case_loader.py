"""Loading case after case in one child process, on devices that stay open."""

import argparse
from typing import TYPE_CHECKING

from vkrun.api.cases import LoadedKernels, prepare_case
from vkrun.cases.case import Case
from vkrun.cases.prepared_case import PreparedCase
from vkrun.cli import flags

if TYPE_CHECKING:
    from vkrun.api.device import Device


class CaseLoader:
    """Opens each device when it is first needed, so the parent of the children opens none."""

    def __init__(self, arguments: argparse.Namespace, check: bool | None = None) -> None:
        self._arguments, self._check = arguments, check
        self._devices: dict[int | None, Device] = {}
        self._kernels = LoadedKernels()

    def device(self, index: int | None = None) -> "Device":
        """Return the device with this index, or else the one that the flags choose."""
        if index not in self._devices or not self._devices[index].engine.is_usable:
            self._devices[index] = flags.open_device(self._arguments, index, self._check)
        return self._devices[index]

    def prepare(self, case: Case, index: int | None = None) -> PreparedCase:
        return prepare_case(case, self.device(index), self._kernels)
