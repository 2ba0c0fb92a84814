"""The dispatches of a compiled function that go to the device together."""

import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from vkrun.runtime.arguments.memref import split
from vkrun.runtime.arguments.parameters import Parameter
from vkrun.runtime.arguments.spans import StridedOverlapError, as_spans
from vkrun.runtime.device.engine import Engine
from vkrun.runtime.functions.signature import CallingConvention
from vkrun.runtime.functions.unroller import Temporary, UnrolledDispatch
from vkrun.runtime.kernels.kernel import Kernel
from vkrun.runtime.kernels.launchable import Grid
from vkrun.runtime.launch.sequence import KernelUse

if TYPE_CHECKING:
    from vkrun.runtime.launch.printing import PrintLog

Memory = dict[int | Temporary, object]  # What each buffer of the dispatches is in one call.
_TEMPORARY = Parameter(None, None, None, written=True, read=True), "a temporary"


class Batch:
    """Dispatches for one submit, and all that they bind."""

    def __init__(
        self,
        dispatches: list[UnrolledDispatch],
        kernel_of: Callable[[UnrolledDispatch], Kernel],
        convention: CallingConvention,
    ) -> None:
        self.dispatches, self._kernel_of = dispatches, kernel_of
        positions: dict[int | Temporary, int] = {}
        stages: dict[KernelUse, int] = {}
        work = []
        for each in dispatches:
            arguments = tuple([positions.setdefault(x, len(positions)) for x in each.buffers])
            use = KernelUse(kernel_of(each).program, arguments)
            if each.grid:
                work.append((stages.setdefault(use, len(stages)), each.grid, each.push))
        self._buffers, self._uses, self._work = list(positions), tuple(stages), tuple(work)
        given = dict[object, tuple[Parameter, str]](
            enumerate(zip(convention.parameters, convention.labels, strict=True))
        )
        self._parameters = [given.get(x, _TEMPORARY)[0] for x in positions]
        self._labels = [given.get(x, _TEMPORARY)[1] for x in positions]
        self._logs: list[PrintLog] = []
        speaking = [use.program for use in stages if use.program.prints]
        # Printed lines are ordered by dispatch, which a log for the whole batch would not show.
        self._is_worth_it = len(work) > 1 - bool(speaking) and all(x.only_asserts for x in speaking)

    def run(self, engine: Engine, memory: Memory, grid: Grid | None, threads: Grid | None) -> None:
        """Launch every dispatch. One without a grid of its own gets the caller's."""
        together = self._is_worth_it and engine.queue.can_launch_together
        if not (together and self._run_together(engine, memory)):
            for dispatch in self.dispatches:
                self.launch(dispatch, memory, grid, threads)

    def launch(
        self,
        dispatch: UnrolledDispatch,
        memory: Memory,
        grid: Grid | None = None,
        threads: Grid | None = None,
    ) -> None:
        """Launch one dispatch on its own."""
        kernel, bound = self._kernel_of(dispatch), map(memory.get, dispatch.buffers)
        kernel(*bound, grid=dispatch.grid or grid, threads=threads, push=dispatch.push or None)

    def _run_together(self, engine: Engine, memory: Memory) -> bool:
        """Run the dispatches as one sequence. Return False if they must be launched one by one."""
        if not self._logs:
            self._add_logs(engine)
        values = [memory[buffer] for buffer in self._buffers]
        try:
            with as_spans(values, self._parameters, self._labels) as spans:
                spans += tuple(log.span for log in self._logs)
                has_run = engine.queue.launch_together(self._uses, *split(spans), self._work)
        except StridedOverlapError:  # It may be that no one dispatch binds both of them.
            return False
        if self._logs:
            engine.context.synchronize()
            _show_first_failure(self._logs)
        return has_run

    def _add_logs(self, engine: Engine) -> None:
        """Each kernel that asserts runs as its twin, which has a log as one more argument."""
        uses, logs = list(self._uses), list["PrintLog"]()
        for number, (program, arguments) in enumerate(uses):
            if program.prints:
                log = engine.queue.log_for(program)
                weakref.finalize(self, engine.memory.free, log.storage).atexit = False
                uses[number] = KernelUse(log.twin, (*arguments, len(self._buffers) + len(logs)))
                logs.append(log)
        if logs:
            self._uses, self._logs = tuple(uses), logs


def _show_first_failure(logs: Sequence["PrintLog"]) -> None:
    """Any later one may only follow from it. Every log is emptied."""
    with contextlib.ExitStack() as afterwards:
        for log in logs:
            afterwards.callback(log.empty)
        for log in logs:
            log.show()
