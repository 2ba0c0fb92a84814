"""The path of every launch on a device: recorded, shown to interceptors, planned and run."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from vkrun.backends import host
from vkrun.backends.protocol import Backend, IndirectGrid, Plan, Pointer, Work
from vkrun.base.errors import InputError, OutOfMemoryError, UnsupportedError
from vkrun.runtime.arguments.memref import Span, SpanKey, join, split
from vkrun.runtime.context.context import Context
from vkrun.runtime.context.memory import DeviceMemory
from vkrun.runtime.launch import checks
from vkrun.runtime.launch.interception import Chain, Interceptor, Launch
from vkrun.runtime.launch.loop_guard import LoopGuard
from vkrun.runtime.launch.planner import Planner
from vkrun.runtime.launch.program import Program
from vkrun.runtime.launch.recent import Key
from vkrun.runtime.launch.recorders import Recorder, Recorders
from vkrun.runtime.launch.sequence import KernelUse, LaunchSequence

if TYPE_CHECKING:
    from vkrun.runtime.launch.printing import PrintLog


class LaunchQueue:
    """Takes the launches and copies of one device, and runs or records them in order."""

    def __init__(self, context: Context, memory: DeviceMemory) -> None:
        self._context, self._memory = context, memory
        self._lock, self._backends = context.lock, context.backends
        self._selection = context.selection
        self.recorders = Recorders()
        self.chain = Chain()
        self._start_planner(self._backends.backend)
        self._backends.on_switch = self._replace_planner

    def _start_planner(self, backend: Backend | None) -> None:
        """Make the planner for the full backend, or for Kompute if there is none."""
        launcher, info, guard = backend or self._backends.launcher, self._selection.info, None
        if self._selection.quirks.may_stop_loops:
            guard = LoopGuard(
                info.driver or info.name, backend, launcher.target.max_storage_buffers
            )
        planner = Planner(launcher, guard, self._memory.make_room)
        self.planner, self._memory.cache = planner, planner.plans
        self._context.after_use = guard.report if guard else None

    def _replace_planner(self, backend: Backend) -> None:
        self.planner.close()
        self._start_planner(backend)

    def launch(self, key: Key, pointers: Sequence[Pointer], push: bytes, owners: object) -> None:
        """Every front end's launch starts here. A recording keeps `owners` alive."""
        with self._lock.mutex:
            if ready := self.planner.recent.find(key, pointers):
                plan, grid = ready
                try:
                    return plan.run(pointers, ((0, grid, push),))
                except OutOfMemoryError:
                    pass  # Nothing has run, and the long path makes room.
        program, span_keys, grid = key
        if not isinstance(grid, IndirectGrid):
            grid = checks.as_triple(grid, "grid")
        launch = Launch(program, join(span_keys, pointers), grid, push)
        if recorder := self.recorders.current:
            self._record(launch, key, recorder, owners)
        elif self.chain.interceptors or program.prints:
            self.run_through_chain(launch)
        else:
            self._run(launch, pointers, key)
        return None

    def copy(self, to: Span, origin: Span, owners: object) -> None:
        """Copy device memory in order with the launches, which are either queued or recorded."""
        if origin.storage not in self._memory.storages:
            raise InputError("an argument is a Buffer of another device")
        transfer = to.storage, to.start, origin.storage, origin.start, origin.size
        with self._context.using_backend() as backend:
            if recorder := self.recorders.current:
                recorder.recording.copy(*transfer)
                recorder.steps.append(functools.partial(self.copy, to, origin, None))
                recorder.owners.append(owners)
            else:
                backend.copy(*transfer)

    def run_through_chain(self, launch: Launch) -> None:
        self.chain.run(self._with_known_grid(launch), self._execute_and_print)

    @property
    def can_launch_together(self) -> bool:
        """Kompute, interceptors and recordings each take launches one by one."""
        return bool(self._backends.backend) and not (
            self.chain.interceptors or self.recorders.current
        )

    def launch_together(
        self,
        uses: tuple[KernelUse, ...],
        span_keys: tuple[SpanKey, ...],
        pointers: Sequence[Pointer],
        work: Work,
    ) -> bool:
        """Run several dispatches as one plan. If this gives False, nothing has run."""
        key = uses, span_keys, tuple([(stage, grid) for stage, grid, _ in work])
        with self._context.locked():
            plan, _ = self.planner.recent.find(key, pointers) or (None, None)
            if plan is None:
                try:
                    plan = self._plan(LaunchSequence(uses, join(span_keys, pointers), work))
                except UnsupportedError:
                    return False  # They may work one by one, since each binds fewer arguments.
                self._remember(key, pointers, plan, None)
            plan.run(pointers, work)
        return True

    def execute(self, launch: Launch) -> bool:
        """Run a launch without showing it to any interceptor. This is the end of their chain."""
        _, pointers = split(launch.spans)
        self._run(launch, pointers, None)
        return True

    def _with_known_grid(self, launch: Launch) -> Launch:
        if not isinstance(launch.grid, IndirectGrid):
            return launch
        self.check(launch)
        sizes = host.ffi.new("uint32_t[3]")
        with self._context.using_backend() as backend:
            backend.read(host.ffi.cast(host.CHAR_POINTER, sizes), *launch.grid, 12)
        return launch._replace(grid=tuple(sizes))

    def _execute_and_print(self, launch: Launch) -> bool:
        if not launch.program.prints:
            return self.execute(launch)
        self.check(launch)
        log = self.log_for(launch.program)
        try:
            self.execute(log.added_to(launch))
            self._context.synchronize()
            log.show()
        finally:
            self._memory.free(log.storage)
        return True

    def log_for(self, program: Program) -> "PrintLog":
        from vkrun.runtime.launch.printing import PrintLog

        if self._asserts_through_kompute(program):
            return PrintLog(None, program)
        with self._context.using_backend("printf") as backend:
            log = PrintLog(backend, program)
            assert log.storage is not None
            self._memory.storages.add(log.storage)
        return log

    def _asserts_through_kompute(self, program: Program) -> bool:
        """Return whether a program's log must do without the `vulkan` backend."""
        return self._backends.is_pinned_to_kompute and program.prints and program.only_asserts

    def check(self, launch: Launch) -> None:
        """Raise what `execute` would, without running anything."""
        if self._asserts_through_kompute(launch.program):
            launch = self.log_for(launch.program).added_to(launch)
        with self._context.locked():
            self._plan(_alone(launch))

    def _run(self, launch: Launch, pointers: Sequence[Pointer], key: Key | None) -> None:
        sequence = _alone(launch)

        def attempt() -> None:
            plan = self._plan(sequence)
            if 0 in launch.grid:
                return
            self._remember(key, pointers, plan, launch.grid)
            if launch.on_timing and self._backends.backend:
                launch.on_timing(self._backends.backend.measure(plan, pointers, sequence.work))
            else:
                plan.run(pointers, sequence.work)

        with self._context.locked():
            if launch.on_timing:
                self._backends.require_backend("timestamps")
            self._memory.with_room(attempt)

    def _record(self, launch: Launch, key: Key, recorder: Recorder, owners: object) -> None:
        for index, span in enumerate(launch.spans):
            if span.storage is None and span.size:
                raise InputError(
                    f"argument {index} of {launch.program.title} is host memory, which cannot be "
                    "recorded: put it on the device with device.buffer()"
                )
        recorder.steps.append(functools.partial(self.run_through_chain, launch))
        if launch.program.prints:
            recorder.logs.append(log := self.log_for(launch.program))
            launch, key = log.added_to(launch), (log, (), None)
        with self._context.locked():
            if (plan := recorder.checked.get(key)) is None:
                plan = recorder.checked[key] = self._plan(_alone(launch), recorder.plans)
            recorder.owners.append(owners)
            if 0 not in launch.grid:
                recorder.recording.add(plan, ((0, launch.grid, launch.push),))

    def _plan(self, sequence: LaunchSequence, own_plans: dict[object, Plan] | None = None) -> Plan:
        self._backends.refuse_if_lost()
        checks.check_owner(sequence, self._memory.storages)
        try:
            plan = self.planner.prepare(sequence, own_plans)
        except UnsupportedError as refusal:
            if self._backends.backend:
                raise
            # Leaving Kompute is no use if the device itself cannot run this.
            checks.check_grids(sequence, self._selection.target, self._selection.info.name)
            checks.check_arguments(sequence, self._selection.target, self._selection.info.name)
            self._backends.leave_kompute(str(refusal))
            plan = self.planner.prepare(sequence, own_plans)
        self._selection.raise_messages()  # A module that the layer rejects must not run.
        return plan

    def _remember(
        self, key: Key | None, pointers: Sequence[Pointer], plan: Plan, grid: object
    ) -> None:
        """Let the next such launch skip its checks, unless something must see every launch."""
        if key and not (self.recorders or self.chain.interceptors or self._selection.validates):
            self.planner.recent.add(key, pointers, (plan, grid))

    def admit(self, program: Program) -> None:
        """Refuse a program that the device cannot run, and leave Kompute if only that cannot."""
        if self._asserts_through_kompute(program):
            from vkrun.runtime.launch.printing import instrumented

            program, _ = instrumented(program)
        with self._context.locked():
            checks.check_program(program, self._selection.target, self._selection.info.name)
            try:
                self.planner.pipelines.admit(program)
            except UnsupportedError as refusal:
                self._backends.leave_kompute(str(refusal))

    def forget(self, program: Program) -> None:
        """Free all that was made for a program. A finalizer may call this."""
        self._lock.defer(lambda: self.planner.forget(program))
        if program.prints:
            from vkrun.runtime.launch.printing import printing_twin

            if twin := printing_twin(program):
                self.forget(twin)

    def intercept(self, interceptor: Interceptor) -> None:
        with self._context.locked():
            self.planner.recent.clear()
            self.chain.interceptors.append(interceptor)

    def stop_intercepting(self, interceptor: Interceptor) -> None:
        self.chain.interceptors.remove(interceptor)

    def close(self) -> None:
        """Close every recording, plan and pipeline. The caller holds the lock."""
        for recorder in self.recorders.alive:
            recorder.close()
        self.planner.close()


def _alone(launch: Launch) -> LaunchSequence:
    use = KernelUse(launch.program, tuple(range(len(launch.spans))))
    return LaunchSequence((use,), launch.spans, ((0, launch.grid, launch.push),))
