"""The recordings of a device, and which threads are making them."""

import contextlib
from _thread import get_ident
from collections.abc import Callable, Iterator

from vkrun.backends.protocol import Plan, Recording
from vkrun.runtime.launch.logs import Log


class Recorder:
    """A recording, with all that must live as long as it does."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.plans: dict[object, Plan] = {}  # They are its own, since a cache may drop a plan.
        self.checked: dict[object, Plan] = {}  # The plan of each launch that it has seen.
        self.logs: list[Log] = []  # Those of the launches that print or assert. Plans own them.
        # Each runs one launch or copy. That is for interceptors, which must see every launch.
        self.steps: list[Callable[[], None]] = []
        self.owners: list[object] = []  # The kernels and buffers that it uses.

    def close(self) -> None:
        self.recording.close()
        for plan in self.plans.values():
            plan.close()
        self.owners.clear()
        self.steps.clear()


class Recorders:
    """The open recorder of each thread that has one."""

    def __init__(self) -> None:
        self._by_thread: dict[int, Recorder] = {}
        self.alive: set[Recorder] = set()  # Every one that has not been closed.

    def __bool__(self) -> bool:
        return bool(self._by_thread)

    @property
    def current(self) -> Recorder | None:
        return self._by_thread.get(get_ident())

    def start(self, recorder: Recorder) -> None:
        self._by_thread[get_ident()] = recorder

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Have this thread's launches run meanwhile, even if it is recording."""
        recorder = self._by_thread.pop(get_ident(), None)
        try:
            yield
        finally:
            if recorder:
                self.start(recorder)

    def stop(self, recorder: Recorder | None) -> None:
        """Stop a recorder, whichever thread started it."""
        for thread, each in list(self._by_thread.items()):
            if each is recorder:
                del self._by_thread[thread]
