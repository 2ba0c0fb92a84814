"""The path of every launch on a device: recorded, shown to interceptors, planned and run."""

import functools
from collections.abc import Sequence

from vkrun.backends import host
from vkrun.backends.protocol import Backend, IndirectGrid, Plan, Pointer, Work
from vkrun.base.errors import InputError, OutOfMemoryError, UnsupportedError
from vkrun.instruments.settings import DispatchSettings
from vkrun.runtime.arguments.memref import Span, SpanKey, join, split
from vkrun.runtime.context.context import Context
from vkrun.runtime.context.memory import DeviceMemory
from vkrun.runtime.launch import checks
from vkrun.runtime.launch.instrumentation import (
    InstrumentedPlan,
    PlanInstruments,
    backend_plan,
    instrumented_submits,
)
from vkrun.runtime.launch.interception import Interceptor, run_chain
from vkrun.runtime.launch.logs import raise_findings, show_output
from vkrun.runtime.launch.planner import Planner
from vkrun.runtime.launch.program import Program
from vkrun.runtime.launch.recent import Key
from vkrun.runtime.launch.recorders import Recorder, Recorders
from vkrun.runtime.launch.sequence import KernelUse, Labels, LaunchSequence


class LaunchQueue:
    """Takes the launches and copies of one device, and runs or records them in order."""

    def __init__(self, context: Context, memory: DeviceMemory) -> None:
        self._context, self._memory = context, memory
        self._lock, self._backends = context.lock, context.backends
        self._selection = context.selection
        self.recorders = Recorders()
        self.interceptors: list[Interceptor] = []  # In the order in which they see a sequence.
        self._start_planner(self._backends.backend)
        self._backends.on_switch = self._replace_planner

    def _start_planner(self, backend: Backend | None) -> None:
        """Make the planner for the full backend, or for Kompute if there is none."""
        launcher, instruments = backend or self._backends.launcher, PlanInstruments(backend)
        quirks = self._selection.quirks
        if quirks.may_stop_loops or quirks.abandons_subgroups:
            from vkrun.instruments.loop_limit.guard import LoopGuard

            info, max_buffers = self._selection.info, launcher.target.max_storage_buffers
            name = info.driver or info.name
            guard = LoopGuard(name, max_buffers, instruments.address_of, quirks.may_stop_loops)
            instruments.always.append(guard)
            self._context.after_use = instruments.raise_shared
        planner = Planner(launcher, instruments, self._memory.make_room)
        self.planner, self._memory.cache = planner, planner.plans

    def _replace_planner(self, backend: Backend) -> None:
        self.planner.close()
        self._start_planner(backend)

    def launch(
        self,
        key: Key,
        pointers: Sequence[Pointer],
        push: bytes,
        owners: object,
        labels: Labels | None = None,
    ) -> None:
        """Run or record one dispatch. A recording keeps `owners` alive."""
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
        uses = (KernelUse(program, tuple(range(len(span_keys)))),)
        sequence = LaunchSequence(uses, join(span_keys, pointers), ((0, grid, push),), labels)
        if recorder := self.recorders.current:
            return self._record(sequence, key, recorder, owners)
        return self._submit(sequence, pointers, key)

    @property
    def takes_sequences(self) -> bool:
        """Whether `launch_sequence` may be called. Kompute and recordings take single launches."""
        return bool(self._backends.backend) and not self.recorders.current

    def launch_sequence(
        self,
        uses: tuple[KernelUse, ...],
        span_keys: tuple[SpanKey, ...],
        pointers: Sequence[Pointer],
        work: Work,
        labels: Labels,
    ) -> None:
        """Run several dispatches, with one submit if the device can bind all their memory."""
        key = uses, span_keys, tuple([(stage, grid) for stage, grid, _ in work])
        with self._context.locked():
            if ready := self.planner.recent.find(key, pointers):
                return ready[0].run(pointers, work)
        sequence = LaunchSequence(uses, join(span_keys, pointers), work, labels)
        return self._submit(sequence, pointers, key)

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

    def _submit(self, sequence: LaunchSequence, pointers: Sequence[Pointer], key: Key) -> None:
        # A plan has one log for each kernel, which could not keep the text of dispatches apart.
        prints = len(sequence.work) > 1 and any(use.program.prints_text for use in sequence.uses)
        if self.interceptors or prints:
            self._run_intercepted(sequence)
        else:
            self._run(sequence, pointers, key)

    def _run_intercepted(self, sequence: LaunchSequence) -> None:
        stage, grid, push = sequence.work[0]
        if isinstance(grid, IndirectGrid):  # Only a single launch can have one.
            self.validate(sequence)
            sizes = host.ffi.new("uint32_t[3]")
            with self._context.using_backend() as backend:
                backend.read(host.ffi.cast(host.CHAR_POINTER, sizes), *grid, 12)
            sequence = sequence._replace(work=((stage, tuple(sizes), push),))
        run_chain(tuple(self.interceptors), sequence, self._run_and_print)

    def _run_and_print(self, sequence: LaunchSequence) -> bool:
        """Run a sequence with a log for each dispatch that prints. This ends the chain."""
        if not any(use.program.has_messages for use in sequence.uses):
            self._run(sequence, split(sequence.spans)[1])
            return True
        for submit in instrumented_submits(sequence):
            submit.run(lambda part: self._run(part, split(part.spans)[1]))
            for report in submit.reports():
                show_output(report)
                raise_findings(report)
        return True

    def _run(
        self, sequence: LaunchSequence, pointers: Sequence[Pointer], key: Key | None = None
    ) -> None:
        """Plan and run a sequence. With a key, its next repeat can skip the planning."""

        def attempt() -> bool:
            try:
                plan = self._plan(sequence)
            except UnsupportedError:
                if len(sequence.work) == 1:
                    raise
                return False
            if all(0 in grid for _, grid, _ in sequence.work):
                return True
            if key and not (self.recorders or self.interceptors or self._selection.validates):
                self.planner.recent.add(key, pointers, (plan, sequence.work[0][1]))
            if sequence.on_timing and (backend := self._backends.backend):
                sequence.on_timing(backend.measure(backend_plan(plan), pointers, sequence.work))
            else:
                plan.run(pointers, sequence.work)
            return True

        with self._context.locked():
            if sequence.on_timing:
                self._backends.require_backend("timestamps")
            has_run = self._memory.with_room(attempt)
        if not has_run:  # The dispatches may work one by one, since each binds fewer arguments.
            for each in sequence.dispatches():
                self._run(each, split(each.spans)[1])

    def _record(self, launch: LaunchSequence, key: Key, recorder: Recorder, owners: object) -> None:
        [(program, _)], [(_, grid, _)] = launch.uses, launch.work
        for index, span in enumerate(launch.spans):
            if span.storage is None and span.size:
                raise InputError(
                    f"argument {index} of {program.title} is host memory, which cannot be "
                    "recorded: put it on the device with device.buffer()"
                )
        recorder.steps.append(functools.partial(self._run_intercepted, launch))
        with self._context.locked():
            if program.has_messages:  # Each such launch needs its own log, and so its own plan.
                plan = recorder.plans[object()] = self._plan(launch, {})
            elif (known := recorder.checked.get(key)) is None:
                plan = recorder.checked[key] = self._plan(launch, recorder.plans)
            else:
                plan = known
            recorder.logs += plan.logs if isinstance(plan, InstrumentedPlan) else ()
            recorder.owners.append(owners)
            if 0 not in grid:
                recorder.recording.add(backend_plan(plan), launch.work)

    def validate(self, sequence: LaunchSequence) -> None:
        """Refuse a sequence whose grids or arguments are wrong, without compiling anything."""
        launcher, target = self._backends.launcher, self._backends.target
        name = launcher.title if self._backends.is_pinned_to_kompute else self._selection.info.name
        with self._context.locked():
            checks.check_owner(sequence, self._memory.storages)
        checks.check_grids(sequence, target, name)
        checks.check_pointers(sequence)
        checks.check_arguments(sequence, target, name)

    def prepare(self, sequence: LaunchSequence) -> None:
        """Plan a sequence, and so raise all that would keep it from running."""
        with self._context.locked():
            self._plan(sequence)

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

    def admit(self, program: Program) -> None:
        """Refuse a program that the device cannot run, and leave Kompute if only that cannot."""
        if self._backends.is_pinned_to_kompute and program.has_messages and not program.prints_text:
            from vkrun.instruments.printf.instrument import PRINTF

            # Kompute cannot enable the extension for assertions, which the rewrite does not need.
            if instrumented := PRINTF.instrument(program, DispatchSettings()):
                program = program.rewritten(instrumented[0])
        with self._context.locked():
            checks.check_program(program, self._selection.target, self._selection.info.name)
            try:
                self.planner.pipelines.admit(program)
            except UnsupportedError as refusal:
                self._backends.leave_kompute(str(refusal))

    def forget(self, program: Program) -> None:
        """Free all that was made for a program. A finalizer may call this."""
        self._lock.defer(lambda: self.planner.forget(program))

    def intercept(self, interceptor: Interceptor) -> None:
        """Show every later sequence to an interceptor, after those that are there already."""
        with self._context.locked():
            self.planner.recent.clear()
            self.interceptors.append(interceptor)

    def stop_intercepting(self, interceptor: Interceptor) -> None:
        self.interceptors.remove(interceptor)

    def close(self) -> None:
        """Close every recording, plan and pipeline. The caller holds the lock."""
        for recorder in self.recorders.alive:
            recorder.close()
        self.planner.close()
