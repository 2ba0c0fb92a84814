"""What an instrument is: a rewrite of a kernel, one more buffer, and how to read that back.

module, layout = instrument.instrument(kernel, settings)
words = ...  # `layout.nbytes` zero bytes, bound after the kernel's own bindings.
for run in range(layout.runs):
    layout.prepare(words, run)
    ...  # Dispatch the module, and wait for it.
report = layout.decode(words)
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

from vkrun.base.errors import Error
from vkrun.instruments.findings import Finding
from vkrun.instruments.footprint import Footprint
from vkrun.instruments.settings import DispatchSettings, KernelMemory
from vkrun.spirv.kernel import KernelModule
from vkrun.spirv.module import Module

if TYPE_CHECKING:
    from numpy import uint32
    from numpy.typing import NDArray


class Report(NamedTuple):
    """What a log says about a dispatch."""

    findings: Sequence[Finding] = ()
    unchecked: Sequence[str] = ()  # What an instrument could not look at.
    output: str = ""  # What the kernel has printed.
    error: Error | None = None  # Why the dispatch has failed, if that is no fault of the kernel.
    # For each argument whose writes were all seen: an element for each byte, 0 if nothing wrote it.
    written: Mapping[int, "NDArray[uint32]"] = {}
    touched: Sequence[tuple[KernelMemory, Footprint]] = ()  # Its arguments, then other buffers.


NOTHING_TO_REPORT = Report()


def merge_reports(reports: Iterable[Report]) -> Report:
    """Return one report that holds what several instruments say about the same dispatch."""
    merged = NOTHING_TO_REPORT
    for each in reports:
        merged = Report(
            [*merged.findings, *each.findings],
            [*merged.unchecked, *each.unchecked],
            merged.output + each.output,
            merged.error or each.error,
            {**merged.written, **each.written},
            [*merged.touched, *each.touched],
        )
    return merged


class LogLayout(Protocol):
    """Describes the buffer that an instrumented kernel writes to. `words` views that as uint32."""

    nbytes: int
    runs: int  # How often to dispatch. Each run then does a part of the grid.
    # How often to do all those runs. Each pass starts from the same memory, and `run` counts on.
    passes: int
    # Whether one log serves all dispatches, and is read whenever the host next looks and its
    # first word is not 0. Any other log makes the host wait for its dispatch.
    is_shared: bool

    def prepare(self, words: memoryview, run: int) -> None:
        """Make the log ready for a run. It holds zeros, or what the previous run has left."""

    def decode(self, words: memoryview) -> Report:
        """Return what the log says after the last run. The words are not changed."""


class Instrument(Protocol):
    """Adds code to kernels that writes what they do to a log."""

    def instrument(
        self, kernel: KernelModule, settings: DispatchSettings
    ) -> tuple[Module, LogLayout] | None:
        """Return the module to run in the kernel's place and its log's layout, if it needs any.

        Dispatches that need the same code get the same `Module` object, so it is compiled once.
        """
