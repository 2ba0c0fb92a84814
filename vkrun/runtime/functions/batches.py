"""The dispatches of a compiled function that go to the device together."""

import copy
from collections.abc import Callable, Iterable

from vkrun.instruments.settings import ArgumentLabel
from vkrun.runtime.arguments.memref import split
from vkrun.runtime.arguments.parameters import Parameter
from vkrun.runtime.arguments.spans import StridedOverlapError, as_spans
from vkrun.runtime.device.engine import Engine
from vkrun.runtime.functions.signature import CallingConvention
from vkrun.runtime.functions.unroller import Temporary, UnrolledDispatch
from vkrun.runtime.kernels.kernel import Kernel
from vkrun.runtime.kernels.launchable import Grid
from vkrun.runtime.launch.sequence import KernelUse, Labels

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
        self.dispatches, self._kernel_of, self._convention = dispatches, kernel_of, convention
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
        self._names = [given.get(x, _TEMPORARY)[1] for x in positions]
        self._labels = self._labels_of(positions)
        self._labelled: dict[object, Kernel] = {}  # For the dispatches that are launched alone.

    def run(self, engine: Engine, memory: Memory, grid: Grid | None, threads: Grid | None) -> None:
        """Launch every dispatch. One without a grid of its own gets the caller's."""
        if len(self._work) > 1 and engine.queue.takes_sequences:
            values = [memory[buffer] for buffer in self._buffers]
            try:
                with as_spans(values, self._parameters, self._names) as spans:
                    launch = engine.queue.launch_sequence
                    return launch(self._uses, *split(spans), self._work, self._labels)
            except StridedOverlapError:
                pass  # It may be that no one dispatch binds both of the arrays.
        for dispatch in self.dispatches:
            self.launch(dispatch, memory, grid, threads)
        return None

    def launch(
        self,
        dispatch: UnrolledDispatch,
        memory: Memory,
        grid: Grid | None = None,
        threads: Grid | None = None,
    ) -> None:
        """Launch one dispatch on its own."""
        key = dispatch.step.module, dispatch.spec, dispatch.buffers
        if (kernel := self._labelled.get(key)) is None:
            original = self._kernel_of(dispatch)
            kernel = self._labelled[key] = copy.copy(original)
            kernel.original, kernel.labels = original, self._labels_of(dispatch.buffers)
        bound = map(memory.get, dispatch.buffers)
        kernel(*bound, grid=dispatch.grid or grid, threads=threads, push=dispatch.push or None)

    def _labels_of(self, buffers: Iterable[int | Temporary]) -> Labels:
        """Return a label for each of these buffers that is an argument of the function."""
        names = self._convention.labels
        return {
            position: ArgumentLabel(buffer, names[buffer])
            for position, buffer in enumerate(buffers)
            if isinstance(buffer, int) and buffer < len(names)
        }
