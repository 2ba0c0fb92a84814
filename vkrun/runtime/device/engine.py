"""The launch path, and the parts of a device that it goes through."""

import _thread
import contextlib
import functools
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Protocol, TypeVar

from vkrun.backends import host
from vkrun.backends.protocol import Backend, IndirectGrid, Launcher, Plan, Pointer, Storage, Work
from vkrun.backends.selection import Selection
from vkrun.backends.starter import is_starter_thread
from vkrun.base.errors import DeviceError, InputError, OutOfMemoryError, UnsupportedError
from vkrun.runtime.arguments.memref import Form, Span, join, split
from vkrun.runtime.device.lifetimes import Lifetimes
from vkrun.runtime.device.locking import DeviceLock
from vkrun.runtime.device.recorders import Recorder, Recorders
from vkrun.runtime.launch import checks
from vkrun.runtime.launch.interception import Chain, Interceptor, Launch
from vkrun.runtime.launch.loop_guard import LoopGuard
from vkrun.runtime.launch.planner import Planner
from vkrun.runtime.launch.program import Program
from vkrun.runtime.launch.recent import Key
from vkrun.runtime.launch.sequence import KernelUse, LaunchSequence

if TYPE_CHECKING:
    from vkrun.runtime.launch.printing import PrintLog

T = TypeVar("T")


class Engine:
    """The state behind one open device. Each of its parts has one job, and this joins them."""

    def __init__(self, wanted: int | str | None, backend: str | None, validate: bool) -> None:
        self.lock = DeviceLock()
        self.lifetimes = Lifetimes(self.lock)
        self.recorders = Recorders()
        self.chain = Chain()
        self.backend: Backend | None = None  # It is None while launches go through Kompute.
        self.selection = Selection(wanted, backend, validate)
        self.info = self.selection.info
        with self.selection.closed_on_failure():
            kompute = self.selection.open_kompute()
            self.backend = None if kompute else self.selection.open_backend(self.lock.mutex)
            launcher = kompute or self.backend
            assert launcher is not None
            self.planner = self._planner_for(launcher, self.backend)
        _open_engines.add(self)

    def _planner_for(self, launcher: Launcher, backend: Backend | None) -> Planner:
        guard, driver = None, self.info.driver or self.info.name
        if self.selection.quirks.may_stop_loops:
            guard = LoopGuard(driver, backend, launcher.target.max_storage_buffers)
        return Planner(launcher, guard, self._release_kept)

    def launch(self, key: Key, pointers: Sequence[Pointer], push: bytes, owners: object) -> None:
        """Every front end's launch starts here. A recording keeps `owners` alive."""
        with self.lock.mutex:
            if ready := self.planner.recent.find(key, pointers):
                plan, grid = ready
                try:
                    return plan.run(pointers, ((0, grid, push),))
                except OutOfMemoryError:
                    pass  # Nothing has run, and the long path makes room.
        program, forms, grid = key
        if not isinstance(grid, IndirectGrid):
            grid = checks.as_triple(grid, "grid")
        launch = Launch(program, join(forms, pointers), grid, push)
        if recorder := self.recorders.current:
            self._record(launch, key, recorder, owners)
        elif self.chain.interceptors or program.prints:
            self.run_through_chain(launch)
        else:
            self._run(launch, pointers, key)
        return None

    def copy(self, to: Span, origin: Span, owners: object) -> None:
        """Copy device memory in order with the launches, which are either queued or recorded."""
        if origin.storage not in self.lifetimes.storages:
            raise InputError("an argument is a Buffer of another device")
        transfer = to.storage, to.start, origin.storage, origin.start, origin.size
        with self.using_backend() as backend:
            if recorder := self.recorders.current:
                recorder.recording.copy(*transfer)
                recorder.steps.append(functools.partial(self.copy, to, origin, None))
                recorder.owners.append(owners)
            else:
                backend.copy(*transfer)

    def run_through_chain(self, launch: Launch) -> None:
        self.chain.run(self._with_known_grid(launch), self._execute_and_print)

    @property
    def is_usable(self) -> bool:
        """False once the device is closed or lost."""
        return not (self.lock.is_closed or self.planner.launcher.is_lost)

    @property
    def can_launch_together(self) -> bool:
        """Kompute, interceptors and recordings each take launches one by one."""
        return bool(self.backend) and not (self.chain.interceptors or self.recorders.current)

    def launch_together(
        self,
        uses: tuple[KernelUse, ...],
        forms: tuple[Form, ...],
        pointers: Sequence[Pointer],
        work: Work,
    ) -> bool:
        """Run several dispatches as one plan. If this gives False, nothing has run."""
        key = uses, forms, tuple([(stage, grid) for stage, grid, _ in work])
        with self.locked():
            plan, _ = self.planner.recent.find(key, pointers) or (None, None)
            if plan is None:
                try:
                    plan = self._plan(LaunchSequence(uses, join(forms, pointers), work))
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
        with self.using_backend() as backend:
            backend.read(host.ffi.cast(host.CHAR_POINTER, sizes), *launch.grid, 12)
        return launch._replace(grid=tuple(sizes))

    def _execute_and_print(self, launch: Launch) -> bool:
        if not launch.program.prints:
            return self.execute(launch)
        self.check(launch)
        log = self.log_for(launch.program)
        try:
            self.execute(log.added_to(launch))
            self.synchronize()
            log.show()
        finally:
            self.free(log.storage)
        return True

    def log_for(self, program: Program) -> "PrintLog":
        from vkrun.runtime.launch.printing import PrintLog

        if self._asserts_through_kompute(program):
            return PrintLog(None, program)
        with self.using_backend("printf") as backend:
            log = PrintLog(backend, program)
            assert log.storage is not None
            self.lifetimes.storages.add(log.storage)
        return log

    def _asserts_through_kompute(self, program: Program) -> bool:
        """Return whether a program's log must do without the `vulkan` backend."""
        return self.selection.is_pinned_to_kompute and program.prints and program.only_asserts

    def free(self, storage: Storage | None) -> None:
        """Free any storage once queued work is done with it. A finalizer may call this."""
        if storage is None:
            return

        def action() -> None:
            self.lifetimes.storages.discard(storage)
            self.planner.plans.forget(storage)
            assert self.backend is not None
            self.backend.free(storage)

        self.lifetimes.release(action)

    def check(self, launch: Launch) -> None:
        """Raise what `execute` would, without running anything."""
        if self._asserts_through_kompute(launch.program):
            launch = self.log_for(launch.program).added_to(launch)
        with self.locked():
            self._plan(_alone(launch))

    def _run(self, launch: Launch, pointers: Sequence[Pointer], key: Key | None) -> None:
        sequence = _alone(launch)

        def attempt() -> None:
            plan = self._plan(sequence)
            if 0 in launch.grid:
                return
            self._remember(key, pointers, plan, launch.grid)
            if launch.on_timing and self.backend:
                launch.on_timing(self.backend.measure(plan, pointers, sequence.work))
            else:
                plan.run(pointers, sequence.work)

        with self.locked():
            if launch.on_timing:
                self._require_backend("timestamps")
            self.with_room(attempt)

    def with_room(self, attempt: Callable[[], T]) -> T:
        """If memory runs out, make room and try once more. The caller holds the lock."""
        try:
            return attempt()
        except OutOfMemoryError:
            self._release_kept()
        return attempt()

    def _release_kept(self) -> None:
        """Drop the kept launches of every open device, since they may all share one card."""
        self.planner.plans.clear()
        for other in list(_open_engines):
            if other is not self:
                other.lifetimes.release(other.planner.plans.clear)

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
        with self.locked():
            if (plan := recorder.checked.get(key)) is None:
                plan = recorder.checked[key] = self._plan(_alone(launch), recorder.plans)
            recorder.owners.append(owners)
            if 0 not in launch.grid:
                recorder.recording.add(plan, ((0, launch.grid, launch.push),))

    def _plan(self, sequence: LaunchSequence, own_plans: dict[object, Plan] | None = None) -> Plan:
        self._refuse_if_lost()
        checks.check_owner(sequence, self.lifetimes.storages)
        try:
            plan = self.planner.prepare(sequence, own_plans)
        except UnsupportedError as refusal:
            if self.backend:
                raise
            # Leaving Kompute is no use if the device itself cannot run this.
            checks.check_grids(sequence, self.selection.target, self.info.name)
            checks.check_arguments(sequence, self.selection.target, self.info.name)
            self._leave_kompute(str(refusal))
            plan = self.planner.prepare(sequence, own_plans)
        self.selection.raise_messages()  # A module that the layer rejects must not run.
        return plan

    def _refuse_if_lost(self) -> None:
        if self.backend is None and self.planner.launcher.is_lost:  # A backend sees to it itself.
            raise DeviceError("the device was lost: open a new device")

    def _remember(
        self, key: Key | None, pointers: Sequence[Pointer], plan: Plan, grid: object
    ) -> None:
        """Let the next such launch skip its checks, unless something must see every launch."""
        if key and not (self.recorders or self.chain.interceptors or self.selection.validates):
            self.planner.recent.add(key, pointers, (plan, grid))

    def admit(self, program: Program) -> None:
        """Refuse a program that the device cannot run, and leave Kompute if only that cannot."""
        if self._asserts_through_kompute(program):
            from vkrun.runtime.launch.printing import instrumented

            program, _ = instrumented(program)
        with self.locked():
            checks.check_program(program, self.selection.target, self.info.name)
            try:
                self.planner.pipelines.admit(program)
            except UnsupportedError as refusal:
                self._leave_kompute(str(refusal))

    def forget(self, program: Program) -> None:
        """Free all that was made for a program. A finalizer may call this."""
        self.lifetimes.release(lambda: self.planner.forget(program))
        if program.prints:
            from vkrun.runtime.launch.printing import printing_twin

            if twin := printing_twin(program):
                self.forget(twin)

    def intercept(self, interceptor: Interceptor) -> None:
        with self.locked():
            self.planner.recent.clear()
            self.chain.interceptors.append(interceptor)

    def stop_intercepting(self, interceptor: Interceptor) -> None:
        self.chain.interceptors.remove(interceptor)

    def has_queued_work(self) -> bool:
        """This is far cheaper than a `synchronize` that finds none."""
        with self.lock.mutex:
            return self.backend is not None and self.backend.has_queued_work()

    def synchronize(self) -> None:
        with self.locked():
            if self.backend:  # Kompute queues nothing.
                self.backend.finish()

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        self.lock.refuse_if_inherited()
        with self.lock.mutex:
            self.lock.refuse_if_closed()
            try:
                self.lifetimes.collect()
                yield
                if guard := self.planner.loop_guard:
                    guard.report()  # Queued work may have ended meanwhile.
            finally:
                self.selection.raise_messages()  # They explain a failure better than its status.

    @contextlib.contextmanager
    def using_backend(self, need: str = "device memory") -> Iterator[Backend]:
        """Lock the device, for something that Kompute does not have."""
        with self.locked():
            yield self._require_backend(need)

    def _require_backend(self, need: str) -> Backend:
        return self.backend or self._leave_kompute(f"it has no {need}")

    def _leave_kompute(self, reason: str) -> Backend:
        """Move to the full backend for good. Kompute holds only caches, so no data is lost."""
        self._refuse_if_lost()
        self.selection.refuse_if_pinned(reason)
        backend, kompute = self.selection.open_backend(self.lock.mutex), self.planner
        planner = self._planner_for(backend, backend)
        self.planner, self.backend = planner, backend  # No interrupt can part these two.
        kompute.close()
        return backend

    def abandon(self) -> None:
        """Close, from a finalizer."""
        if is_starter_thread():
            _thread.start_new_thread(self.close, ())
        else:
            self.close()

    def close(self) -> None:
        if self.lock.is_inherited:
            import ctypes

            # Kompute's destructors would wait for the parent's threads, so they must never run.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
            return
        with self.lock.mutex:
            if self.lock.is_closed:
                return
            self.lifetimes.collect()
            self.lock.is_closed = True
            for recording in self.lifetimes.recordings:
                recording.close()
            self.planner.close()
            self.selection.close()


class EngineOwner(Protocol):
    """A device, to the files that the device's own file imports."""

    _engine: Engine


def _alone(launch: Launch) -> LaunchSequence:
    use = KernelUse(launch.program, tuple(range(len(launch.spans))))
    return LaunchSequence((use,), launch.spans, ((0, launch.grid, launch.push),))


def notice_fork() -> None:
    """Send every launch on a parent's device down the path that refuses it."""
    for engine in _open_engines:
        if engine.lock.is_inherited:
            engine.lock.renew()
            engine.planner.recent.clear()


_open_engines: "weakref.WeakSet[Engine]" = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=notice_fork)
