"""Keeping lavapipe's compute threads on different cores.

Lavapipe gives each of its threads an equal part of a dispatch. In a virtual machine, Linux often
wakes them all on one core, and takes milliseconds to move them. A short dispatch then runs at the
speed of one core. But waking a second core makes a tiny launch half as slow again, so the threads
are pinned only while launches are large.
"""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

_OWN_NAME = Path("/proc/thread-self/comm")
LARGE_BYTES = 256 << 10  # A launch on less is over before another core has woken.
_SMALL_LAUNCHES_BEFORE_FREEING = 256


class WorkerThreads:
    """The threads that the driver starts for one device."""

    def __init__(self, are_wanted: bool) -> None:
        """Take whether the driver has such threads. If it has none, nothing here does anything."""
        self._name = f"vkrun-{os.urandom(4).hex()}\n"
        self._are_wanted = are_wanted and os.environ.get("VKRUN_PIN_THREADS") != "0"
        self._cores: dict[int, list[int]] | None = None  # Those that each thread started with.
        self._small_launches = 0
        self.are_spread = False  # Whether each has a share of the cores to itself.

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """Mark the threads that this one starts meanwhile. They inherit its name."""
        with contextlib.ExitStack() as restore:
            with contextlib.suppress(OSError):
                if self._are_wanted:
                    usual = _OWN_NAME.read_bytes().removesuffix(b"\n")
                    _OWN_NAME.write_text(self._name.strip())
                    restore.callback(_OWN_NAME.write_bytes, usual)
            yield

    def prepare_for(self, is_large: bool) -> None:
        """Note a launch that `are_spread` does not suit, and move the threads if that pays."""
        self._small_launches = 0 if is_large else self._small_launches + 1
        if is_large or self._small_launches > _SMALL_LAUNCHES_BEFORE_FREEING:
            self.are_spread = is_large
            with contextlib.suppress(OSError):  # Only speed depends on it.
                self._move()

    def _move(self) -> None:
        if sys.platform != "linux" or not self._are_wanted:
            return
        if self._cores is None:
            # The first runs the queue. Those for drawing have names of their own.
            threads = sorted(filter(self._is_marked, map(int, os.listdir("/proc/self/task"))))[1:]
            self._cores = {thread: sorted(os.sched_getaffinity(thread)) for thread in threads}
        for number, (thread, cores) in enumerate(self._cores.items()):
            share = cores[number :: len(self._cores)] if self.are_spread else cores
            os.sched_setaffinity(thread, share or cores)

    def _is_marked(self, thread: int) -> bool:
        with contextlib.suppress(FileNotFoundError):  # Another thread may just have ended.
            return Path(f"/proc/self/task/{thread}/comm").read_bytes() == self._name.encode()
        return False
