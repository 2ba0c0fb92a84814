"""The state behind a Device: its backend, its lock, and the launch path."""

import contextlib
import os
import weakref
from _thread import allocate_lock, get_ident
from collections import deque
from collections.abc import Callable, Iterator, Sequence

from vkrun.backends import kompute, selection
from vkrun.backends.protocol import Backend, Plan, Pointer, Storage
from vkrun.backends.vulkan.adapter import find_adapters
from vkrun.backends.vulkan.backend import VulkanBackend
from vkrun.backends.vulkan.instance import Instance
from vkrun.backends.vulkan.plan import Plan as VulkanPlan
from vkrun.backends.vulkan.recording import Recording
from vkrun.base.errors import DeviceError, Error, InputError, MissingFeatureError, UnsupportedError
from vkrun.runtime import checks
from vkrun.runtime.interception import Chain, Interceptor, Launch
from vkrun.runtime.launchable import parameters_for
from vkrun.runtime.memref import join, split
from vkrun.runtime.planner import Planner
from vkrun.runtime.program import Program
from vkrun.runtime.recent import Key

_KOMPUTE = "the kompute backend"


class Engine:
    def __init__(self, wanted: int | str | None, backend: str | None, validate: bool) -> None:
        self.choice = selection.setting("VKRUN_BACKEND", selection.BACKENDS, backend) or "auto"
        self._memory_path = selection.setting("VKRUN_MEMORY", ("staged", "import"))
        self._process = os.getpid()
        self._lock = allocate_lock()
        self.closed = False
        self._garbage: deque[Callable[[], None]] = deque()
        self._chain = Chain()
        self.stops_loops: bool | None = None  # Until `loops` has tried it.
        self.storages: set[Storage] = set()
        self.recordings: set[Recording] = set()
        self.recorders: dict[int, tuple[Recording, list[object]]] = {}  # By thread.
        self._instance = Instance(
            validate or selection.setting("VKRUN_VALIDATE", ("0", "1")) == "1"
        )
        try:
            adapters = find_adapters(self._instance)
            self.info = selection.choose([selection.info_of(a) for a in adapters], wanted)
            self.adapter = adapters[self.info.index]
            self.planner = self._first_planner()
            self._instance.raise_messages()
        except BaseException:
            self._instance.close()
            self._instance.raise_messages()
            raise
        _open_engines.add(self)

    @property
    def is_intercepted(self) -> bool:
        return bool(self._chain.interceptors)

    @property
    def is_recording(self) -> bool:
        """On this thread."""
        return get_ident() in self.recorders

    def launch(self, key: Key, pointers: Sequence[Pointer], push: bytes, owners: object) -> None:
        """`owners` keep the program and the arguments alive, should the launch be recorded."""
        with self._lock:
            if ready := self.planner.recent.find(key, pointers):
                plan, triple = ready
                return plan.run(pointers, triple, push)
        program, forms, grid = key
        launch = Launch(program, join(forms, pointers), checks.as_triple(grid, "grid"), push)
        if self.is_recording:
            self._record(launch, owners)
        elif self._chain.interceptors:
            self._chain.run(launch, self.execute)
        else:
            self._execute(launch, pointers, key)
        return None

    def execute(self, launch: Launch) -> bool:
        self._execute(launch, split(launch.spans)[1], None)
        return True

    def check(self, launch: Launch) -> None:
        """Raise what `execute` would, without running anything."""
        with self.locked():
            self._plan(launch)

    def admit(self, program: Program) -> None:
        with self.locked():
            checks.check_program(program, self.adapter.target, self.info.name)
            try:
                self.planner.admit(program)
            except UnsupportedError as refusal:
                self._leave_kompute(str(refusal))

    def intercept(self, interceptor: Interceptor) -> None:
        with self.locked():
            self.planner.recent.clear()
            self._chain.interceptors.append(interceptor)

    def stop_intercepting(self, interceptor: Interceptor) -> None:
        self._chain.interceptors.remove(interceptor)

    def has_queued_work(self) -> bool:
        """Far cheaper than a `synchronize` that finds none."""
        with self._lock:
            backend = self.planner.backend
            return isinstance(backend, VulkanBackend) and backend.queue.is_busy()

    def synchronize(self) -> None:
        with self.locked():
            if isinstance(self.planner.backend, VulkanBackend):  # Kompute queues nothing.
                self.planner.backend.finish()

    def _refuse_after_fork(self) -> None:
        if os.getpid() != self._process:
            raise DeviceError(
                "this device was opened before a fork, and cannot be used in the child: open "
                "devices after forking, or start processes with the 'spawn' method"
            )

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        self._refuse_after_fork()
        with self._lock:
            if self.closed:
                raise InputError("the device is closed")
            try:
                self._collect()
                yield
            finally:
                self._instance.raise_messages()  # They explain a failure better than its status.

    @contextlib.contextmanager
    def vulkan(self, need: str) -> Iterator[VulkanBackend]:
        """Lock the device, for something that only the vulkan backend has."""
        with self.locked():
            if not isinstance(self.planner.backend, VulkanBackend):
                self._leave_kompute(f"it has no {need}")
            assert isinstance(self.planner.backend, VulkanBackend)
            yield self.planner.backend

    def release(self, action: Callable[[], None]) -> None:
        """For finalizers, which may run on any thread at any time, even under the lock."""
        if os.getpid() != self._process or self.closed:
            return
        self._garbage.append(action)
        if self._lock.acquire(blocking=False):
            try:
                self._collect()
            finally:
                self._lock.release()

    def close(self) -> None:
        if os.getpid() != self._process:
            import ctypes

            # Kompute's destructors would wait for the parent's threads, so they must never run.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
            return
        with self._lock:
            if self.closed:
                return
            self._collect()
            self.closed = True
            for recording in self.recordings:
                recording.close()
            self.planner.close()
            self._instance.close()

    def raise_messages(self) -> None:
        self._instance.raise_messages()

    def _collect(self) -> None:
        while self._garbage and not self.closed:
            self._garbage.popleft()()

    def _execute(self, launch: Launch, pointers: Sequence[Pointer], key: Key | None) -> None:
        with self.locked():
            plan = self._plan(launch)
            if 0 in launch.grid:
                return
            self._instance.raise_messages()
            if launch.on_timing and isinstance(plan, VulkanPlan):
                launch.on_timing(plan.measure(pointers, launch.grid, launch.push))
                return
            if key and not (self.recorders or self._chain.interceptors or self._instance.validates):
                self.planner.recent.add(key, pointers, (plan, launch.grid))
            plan.run(pointers, launch.grid, launch.push)

    def _plan(self, launch: Launch, own_plans: dict[object, VulkanPlan] | None = None) -> Plan:
        program, spans, grid, *_ = launch
        for index, span in enumerate(spans):
            if span[0] is not None and span[0] not in self.storages:
                raise InputError(
                    f"argument {index} of {program.title} is a Buffer of another device"
                )
        try:
            return self.planner.prepare(program, spans, grid, own_plans)
        except UnsupportedError as refusal:
            if isinstance(self.planner.backend, VulkanBackend):
                raise
            # What the device itself cannot do is no fault of Kompute's.
            target = self.adapter.target
            parameters = parameters_for(program.name, program.parameters, len(spans))
            checks.check_grid(program, grid, target, self.info.name)
            checks.check_arguments(program, parameters, spans, target, self.info.name)
            self._leave_kompute(str(refusal))
        return self.planner.prepare(program, spans, grid, own_plans)

    def _record(self, launch: Launch, owners: object) -> None:
        recording, kept = self.recorders[get_ident()]
        for index, span in enumerate(launch.spans):
            if span[0] is None:
                raise InputError(
                    f"argument {index} of {launch.program.title} is host memory, which cannot be "
                    "recorded: put it on the device with device.buffer()"
                )
        with self.locked():
            plan = self._plan(launch, recording.plans)
            assert isinstance(plan, VulkanPlan)
            kept.append(owners)
            if 0 not in launch.grid:
                recording.add(plan, launch.grid, launch.push)

    def _first_planner(self) -> Planner:
        if self.choice == "kompute" or (self.choice == "auto" and kompute.is_installed()):
            try:
                return Planner(self._open_kompute(), _KOMPUTE)
            except Error as refusal:
                self._insist_on_vulkan(str(refusal))
        return Planner(VulkanBackend(self.adapter, self._memory_path), self.info.name)

    def _open_kompute(self) -> Backend:
        if self._instance.validates:
            raise UnsupportedError("it discards the validation layer's messages")
        if self._memory_path == "import":
            raise UnsupportedError("it cannot import host memory (VKRUN_MEMORY=import)")
        shares_memory = self.info.kind == "cpu" and self._memory_path != "staged"
        target = self.adapter.featureless_target
        return kompute.KomputeBackend(self.info.index, self.info.name, shares_memory, target)

    def _leave_kompute(self, reason: str) -> None:
        """Kompute holds only caches, so nothing is lost."""
        self._insist_on_vulkan(reason)
        planner = Planner(VulkanBackend(self.adapter, self._memory_path), self.info.name)
        self.planner, planner = planner, self.planner
        planner.close()

    def _insist_on_vulkan(self, reason: str) -> None:
        if self.choice == "kompute":
            raise MissingFeatureError(
                f"Kompute cannot be used: {reason}; choose the vulkan or auto backend"
            ) from None


def notice_fork() -> None:
    """Send every launch on a parent's device down the path that refuses it."""
    for engine in _open_engines:
        if engine._process != os.getpid():
            engine._lock = allocate_lock()
            engine.planner.recent.clear()


_open_engines: "weakref.WeakSet[Engine]" = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=notice_fork)
