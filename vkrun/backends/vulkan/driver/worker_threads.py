"""Placing lavapipe's threads on the processor's cores.

Lavapipe gives each of its compute threads an equal part of a dispatch. In a virtual machine, Linux
often wakes them all on one core, and takes milliseconds to move them, so a short dispatch runs at
the speed of one core. Pinning cures that. But waking another core may itself take tens of
microseconds, so tiny launches leave the threads free, and long chains may keep them together.
"""

import contextlib
import enum
import os
import sys
from collections.abc import Iterator
from pathlib import Path

LARGE_BYTES = 256 << 10  # A launch on less is over before another core has woken.
_OWN_NAME, _TASKS = Path("/proc/thread-self/comm"), Path("/proc/self/task")
_SMALL_LAUNCHES_BEFORE_FREEING = 256
_LAST_CORE = 36  # Its place among the fields of a thread's `stat` that follow the name.


class ThreadPlacement(enum.Enum):
    """Where the threads may run."""

    FREE = enum.auto()
    SPREAD = enum.auto()  # Each compute thread has a share of the cores to itself.
    TOGETHER = enum.auto()  # They share one core with the thread that runs the queue.


class WorkerThreads:
    """The threads that the driver starts for one device."""

    def __init__(self, are_wanted: bool) -> None:
        """Take whether the driver has such threads. If it has none, nothing here does anything."""
        self.can_move = are_wanted and os.environ.get("VKRUN_PIN_THREADS") != "0"
        self.placement = ThreadPlacement.FREE
        self._name = f"vkrun-{os.urandom(4).hex()}".encode()
        self._cores: dict[int, list[int]] | None = None  # Those that each thread started with.
        self._small_launches = 0

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """Mark the threads that this one starts meanwhile. They inherit its name."""
        with contextlib.ExitStack() as restore:
            try:
                if self.can_move:
                    usual = _OWN_NAME.read_bytes().removesuffix(b"\n")
                    _OWN_NAME.write_bytes(self._name)
                    restore.callback(_OWN_NAME.write_bytes, usual)
            except OSError:
                self.can_move = False
            yield

    def prepare_for(self, wanted: ThreadPlacement) -> None:
        """Note a launch that wants another placement, and move the threads if that pays."""
        self._small_launches = self._small_launches + 1 if wanted is ThreadPlacement.FREE else 0
        if not 0 < self._small_launches <= _SMALL_LAUNCHES_BEFORE_FREEING:
            self.placement = wanted
            with contextlib.suppress(OSError):  # Only speed depends on it.
                self._move()

    def _move(self) -> None:
        if sys.platform != "linux" or not self.can_move:
            return
        if self._cores is None:  # Those for drawing have taken names of their own by now.
            threads = sorted(int(task.name) for task in _TASKS.iterdir() if self._is_marked(task))
            self._cores = {thread: sorted(os.sched_getaffinity(thread)) for thread in threads}
        if len(self._cores) < 2:
            return
        queue, *workers = self._cores
        shares = dict(self._cores)
        if self.placement is ThreadPlacement.SPREAD:
            for number, thread in enumerate(workers):
                shares[thread] = shares[thread][number :: len(workers)] or shares[thread]
        elif self.placement is ThreadPlacement.TOGETHER:
            fields = (_TASKS / f"{queue}/stat").read_bytes().rpartition(b")")[2].split()
            shares = {thread: [int(fields[_LAST_CORE])] for thread in shares}
        for thread, cores in shares.items():
            os.sched_setaffinity(thread, cores)

    def _is_marked(self, task: Path) -> bool:
        with contextlib.suppress(OSError):  # The thread may just have ended.
            return (task / "comm").read_bytes().strip() == self._name
        return False
