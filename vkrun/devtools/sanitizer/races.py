"""Results that change between identical runs."""

from collections.abc import Iterator

import numpy as np

from vkrun.devtools.sanitizer.check import Check, Finding, Inspection, ranges_of, ranges_text
from vkrun.devtools.snapshot import Snapshot
from vkrun.runtime.memref import element_of
from vkrun.values.dtypes import dtype_named


class RaceCheck(Check):
    """Runs the kernel several times on copies of its memory. It adds nothing to the module."""

    def __init__(self, runs: int) -> None:
        self._runs = runs

    def read(self, inspection: Inspection) -> list[Finding]:
        if not inspection.is_safe:
            return []
        first = _run_on_a_copy(inspection)
        for _ in range(self._runs - 1):
            if races := list(_differences(inspection, first, _run_on_a_copy(inspection))):
                return races
        return []


def _run_on_a_copy(inspection: Inspection) -> Snapshot:
    copy = Snapshot(inspection.engine, inspection.launch)
    inspection.engine.execute(copy.launch())
    return copy


def _differences(inspection: Inspection, first: Snapshot, later: Snapshot) -> Iterator[Finding]:
    for index, parameter in enumerate(first.parameters):
        if parameter.written:
            a, b = (np.frombuffer(copy.argument(index), np.uint8) for copy in (first, later))
            element = element_of(inspection.launch.spans[index].format, "") or parameter.element
            width = dtype_named(element).itemsize if element else 1
            changed = np.unique(np.flatnonzero(a != b) // width)
            if changed.size:
                argument, what = inspection.name(index)
                message = (
                    f"{what} changes between identical runs, which is a sign of a race: "
                    f"{ranges_text(changed, 'element' if element else 'byte')}"
                )
                yield Finding("race", message, {"argument": argument, "ranges": ranges_of(changed)})
