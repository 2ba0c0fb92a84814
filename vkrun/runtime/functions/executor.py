"""Running an `Executable` on a device."""

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence

from vkrun.backends.target import Triple
from vkrun.base import files
from vkrun.base.errors import InputError, quoted
from vkrun.executable.function import Executable, Signature
from vkrun.executable.sizes import SizeScope, Variable
from vkrun.executable.steps import Dispatch, HostStep, Read, dispatches_in, steps_in
from vkrun.runtime.device.buffer import Buffer
from vkrun.runtime.device.plain_device import PlainDevice
from vkrun.runtime.functions import aliases
from vkrun.runtime.functions.call_plans import CallPlan, CallPlanner
from vkrun.runtime.functions.data_sizes import read_sizes
from vkrun.runtime.functions.globals import GlobalLoader
from vkrun.runtime.functions.index_bounds import BrokenAssumptionError
from vkrun.runtime.functions.kernel_table import KernelTable
from vkrun.runtime.functions.mlir_function import Runner
from vkrun.runtime.kernels.launchable import Grid
from vkrun.runtime.launch import checks


class Executor(Runner):
    """An executable that is loaded on a device. For each call it chooses which steps to run."""

    def __init__(
        self,
        executable: Executable,
        device: PlainDevice,
        *,
        loader: GlobalLoader | None = None,
        subgroup_size: int | None = None,
        origin: files.Path | None = None,
    ) -> None:
        """Check that the device can run the executable, upload its globals and run its load steps.

        `loader` must be given if a global is a `Resource`. The rest is as for `KernelTable`.
        """
        self.executable, self._engine = executable, device.engine
        self._check_features()
        self.kernels = KernelTable(executable, device, subgroup_size, origin)
        self.planner = self._planner_of(executable.steps, executable.signature)
        self.convention = self.planner.convention
        self._globals = (loader or GlobalLoader(self._engine)).load(executable)
        mutable = (part for each in executable.globals if each.is_mutable for part in each.parts)
        self.state = [self._globals[part.buffer] for part in mutable]  # What calls may change.
        if executable.load_steps:
            self._run_load_steps()
        self._lock = threading.Lock()  # Calls share the temporaries.
        self._has_reads = any(isinstance(step, Read) for step in steps_in(executable.steps))
        self._has_limits_on_grid = False
        for each in dispatches_in(executable.steps):
            if each.grid is None:
                entry = self.kernels.program(each.module).entry
                self.local_size, self.reads_yz = entry.local_size, entry.reads_yz
                self._has_limits_on_grid = bool(each.limits)

    def run(self, arguments: tuple[object, ...], grid: Grid | None, threads: Grid | None) -> None:
        groups = None
        if self._has_limits_on_grid and self.local_size:
            if isinstance(grid, Buffer):  # Only the host can bound its indices.
                grid = grid.numpy().view("u4").tolist()
            title = f"kernel {quoted(self.executable.name)}"
            groups = checks.chosen_grid(title, grid, threads, self.local_size)
        with self._lock:
            self.plan(arguments, groups).run(self._engine, arguments, grid, threads)

    def dynamic_sizes(self, inputs: tuple[object, ...]) -> dict[int, list[int]]:
        scope, found = SizeScope(self.convention.variables(inputs) | self._read_sizes(inputs)), {}
        for result in self.convention.results:
            if (sizes := result.evaluate_sizes(scope)) is None:
                what, name = self.convention.labels[result.argument], quoted(self.executable.name)
                raise InputError(
                    f"the shape of {what} of {name} does not follow from the shapes and integers "
                    "of its inputs: give it that argument too"
                )
            found[result.argument] = [max(size, 0) for size in sizes]  # The call will say why.
        return found

    def plan(self, arguments: Sequence[object], grid: Triple | None = None) -> CallPlan:
        """Return the plan of a call: that of the main steps if they are right for it."""
        read = self._read_sizes(arguments)
        plan = self.planner.plan(arguments, grid, self._globals, read)
        pairs = self.executable.no_alias_pairs
        if pairs and any(aliases.overlap(arguments[a], arguments[b]) for a, b in pairs):
            plan = None
        if plan is None and self._fallback_planner:
            plan = self._fallback_planner.plan(arguments, grid, self._globals, read)
        if plan is None:
            name = quoted(self.executable.name)
            raise InputError(
                f"{name} was not compiled for these sizes, or for memrefs that overlap"
            )
        return plan

    def launchers(self, arguments: Sequence[object]) -> list[tuple[Dispatch, Callable[[], None]]]:
        """Return each dispatch of a call, with a function that launches it on its own."""
        plan = self.plan(arguments)
        memory = plan.bind(self._engine, arguments)
        return [
            (dispatch.step, functools.partial(batch.launch, dispatch, memory))
            for batch in plan.batches
            for dispatch in batch.dispatches
        ]

    def _read_sizes(self, arguments: Sequence[object]) -> dict[Variable, int]:
        """Return the sizes of a call that depend on its data."""
        if not self._has_reads:
            return {}
        with contextlib.suppress(BrokenAssumptionError):
            return read_sizes(self.planner, self.kernels, arguments, self._globals)
        with contextlib.suppress(BrokenAssumptionError):
            if planner := self._fallback_planner:
                return read_sizes(planner, self.kernels, arguments, self._globals)
        raise InputError(f"{quoted(self.executable.name)} was not compiled for these sizes")

    @functools.cached_property
    def _fallback_planner(self) -> CallPlanner | None:
        """The planner of the fallback steps, whose kernels most functions never need."""
        steps = self.executable.fallback_steps
        return None if steps is None else self._planner_of(steps, self.executable.signature)

    def _planner_of(self, steps: Sequence[HostStep], signature: Signature) -> CallPlanner:
        return CallPlanner(self.executable.name, signature, steps, self.kernels)

    def _check_features(self) -> None:
        target, needed = self._engine.selection.target, self.executable.features
        if target.emulates:  # Each kernel's own check tells whether its additions can be emulated.
            needed = [each for each in needed if each != "AtomicFloat32AddEXT"]
        title = f"kernel {quoted(self.executable.name)}"
        checks.check_capabilities(title, needed, target, self._engine.info.name)

    def _run_load_steps(self) -> None:
        """Run the load steps, and then free the globals that only they use."""
        executable, engine = self.executable, self._engine
        plan = self._planner_of(executable.load_steps, Signature()).plan(
            (), None, self._globals, {}
        )
        if plan is None:
            raise InputError(f"the load steps of {quoted(executable.name)} break an assumption")
        with engine.queue.recorders.paused():
            plan.run(engine, (), None, None)
        later = dispatches_in([*executable.steps, *(executable.fallback_steps or ())])
        used = {buffer for each in later for buffer in each.buffers}
        self._globals = {number: x for number, x in self._globals.items() if number in used}
