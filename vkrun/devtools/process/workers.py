"""Running many tasks in a few child processes, each of which keeps its device and its kernels."""

import contextlib
import itertools
import os
import tempfile
from collections.abc import Callable, Generator, Iterable
from multiprocessing import connection
from typing import Any, Generic, TypeVar

from vkrun.base.errors import DeviceError, Error
from vkrun.devtools.process import children, isolation

T = TypeVar("T")
R = TypeVar("R")


def run_tasks(
    work: Callable[[T], R], tasks: Iterable[T], jobs: int = 1, timeout: float | None = None
) -> Generator[tuple[T, R | Error], None, None]:
    """Yield each task with its result or its error, in order. `jobs` children share the tasks.

    Each child has its own copy of `work`, which may keep state. A task that crashes, hangs or loses
    the device costs only itself, since a new child takes over. A task is taken from `tasks` only
    when a child is free. `timeout` only serves to explain a fault.
    """
    numbered, results, wanted = enumerate(tasks), dict[int, tuple[T, Any]](), 0
    with tempfile.TemporaryDirectory(prefix="vkrun-") as folder, contextlib.ExitStack() as stack:
        paths = (os.path.join(folder, str(number)) for number in range(jobs))
        idle, busy = list[_Worker[T]](), dict[Any, _Worker[T]]()
        while True:
            for number, task in itertools.islice(numbered, jobs - len(busy)):
                if not idle:
                    idle.append(stack.enter_context(contextlib.closing(_Worker(work, next(paths)))))
                worker = idle.pop()
                busy[worker.start(number, task)] = worker
            while wanted in results:
                yield results.pop(wanted)
                wanted += 1
            if not busy:
                return
            for ready in connection.wait(list(busy)):
                worker = busy.pop(ready)
                result = worker.finish(timeout)
                if worker.may_retry:
                    busy[worker.start(worker.number, worker.task)] = worker
                else:
                    results[worker.number] = worker.task, result
                    idle.append(worker)


class _Worker(Generic[T]):
    """A place for one child at a time."""

    number: int
    task: T

    def __init__(self, work: Callable[[T], object], report_path: str) -> None:
        self._work, self._report_path = work, report_path
        self._child: children.LastingChild | None = None
        self._is_new = True
        self.may_retry = False  # Whether an earlier task may have caused the last one's crash.

    def start(self, number: int, task: T) -> Any:
        """Send a task, and return the connection that will have its answer."""
        self.number, self.task, self._is_new = number, task, self._child is None
        if self._child is None:
            with open(self._report_path, "wb"):
                self._child = children.LastingChild(_serve, (self._work, self._report_path))
        with contextlib.suppress(OSError):  # If it has died meanwhile, `finish` finds that.
            self._child.connection.send(task)
        return self._child.connection

    def finish(self, timeout: float | None) -> object:
        """Return the task's result, or its error."""
        assert self._child is not None
        try:
            status, answer = 0, self._child.connection.recv_bytes()
        except (EOFError, OSError):
            status = self._child.wait()
            with open(self._report_path, "rb") as report:
                answer = report.read()
        self.may_retry = not (answer or self._is_new)
        try:
            return isolation.result_of(status, answer, timeout)
        except Error as error:
            if isinstance(error, DeviceError):
                self.close()
            return error

    def close(self) -> None:
        if self._child:
            self._child.close()
        self._child = None


def _serve(parent: Any, arguments: tuple[Callable[[Any], object], str]) -> None:
    work, report_path = arguments
    isolation.become_child(os.open(report_path, os.O_WRONLY))
    while True:
        task = parent.recv()
        parent.send_bytes(isolation.answer_of(lambda: work(task)))  # noqa: B023
