"""The memory of an instrument's log, and what the user gets to see of its report."""

import os
import sys

from vkrun.backends import host
from vkrun.backends.protocol import Backend
from vkrun.base.errors import CheckError
from vkrun.instruments.findings import format_findings
from vkrun.instruments.protocol import LogLayout, Report
from vkrun.runtime.arguments.memref import Span

_ALIGNMENT = 256  # No device asks for more, so no plan depends on where a log happens to lie.


class Log:
    """A buffer for a layout. Unless a backend is given, it is host memory."""

    def __init__(self, layout: LogLayout, backend: Backend | None = None) -> None:
        self.layout, self._backend, size = layout, backend, layout.nbytes
        if backend:
            storage = backend.allocate(size, host_visible=True)
            self.span, memory = Span(storage, 0, size), host.ffi.buffer(storage.pointer, size)
            memory[:] = bytes(size)
            self.words = memoryview(memory).cast("I")
        else:
            memory = host.ffi.new("char[]", size + _ALIGNMENT)
            skipped = -(address := host.address_of(memory)) % _ALIGNMENT
            self.span = Span(None, address + skipped, size)
            self.words = memoryview(host.ffi.buffer(memory))[skipped : skipped + size].cast("I")

    def close(self) -> None:
        """Free its device memory. The caller holds the device's lock."""
        if self._backend:
            self._backend.free(self.span.storage)


def show_output(report: Report) -> None:
    """Print what a kernel has printed, and raise if its dispatch has failed."""
    if report.output and sys.stdout is not None:
        if os.name == "posix":
            import ctypes

            ctypes.CDLL(None).fflush(None)  # What a host program has printed comes first.
        sys.stdout.write(report.output)
        sys.stdout.flush()
    if report.error:
        raise report.error


def raise_findings(report: Report) -> None:
    if report.findings:
        raise CheckError(format_findings(report.findings), report.findings)
