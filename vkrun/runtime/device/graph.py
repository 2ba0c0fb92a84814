"""Recorded launches."""

import weakref
from typing import NoReturn, Self

from vkrun.base.errors import InputError
from vkrun.runtime.device.engine import Engine
from vkrun.runtime.launch.recorders import Recorder


class Graph:
    """Launches that `Device.record` has recorded. A call queues them all, with one submit."""

    _is_timed = False  # Whether the recording has timestamps.

    def __init__(self, engine: Engine) -> None:
        self._engine, self._lease = engine, engine.lease()
        self._recorders = engine.queue.recorders
        self._recorder: Recorder | None = None
        self._is_complete = False  # Whether the `with` block has ended without an exception.

    def __enter__(self) -> Self:
        engine, recorders = self._engine, self._recorders
        if recorders.current or self._is_complete:
            raise InputError("a recording cannot be nested in another, or made twice")
        try:
            with engine.context.using_backend("recording") as backend:
                self._recorder = recorder = Recorder(backend.record(self._is_timed))
                recorders.alive.add(recorder)
                weakref.finalize(self, _discard, engine, recorder).atexit = False
                recorders.start(recorder)
                engine.queue.planner.recent.clear()  # A repeat would run, and not be recorded.
        except BaseException:  # No __exit__ follows a failure here, or an interrupt.
            recorders.stop(self._recorder)
            raise
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self._recorders.stop(self._recorder)
        if kind is None and self._recorder:
            with self._engine.context.locked():
                self._recorder.recording.end()
            self._is_complete = True

    def __call__(self) -> None:
        """Queue the recorded launches."""
        recorder, engine = self._complete_recorder(), self._engine
        if engine.queue.interceptors:
            for step in recorder.steps:
                step()
            return
        with engine.context.locked():
            if recorder.logs:
                engine.queue.planner.instruments.run(recorder.recording.replay, recorder.logs)
            else:
                recorder.recording.replay()

    def __reduce__(self) -> NoReturn:
        raise InputError("a Graph cannot be copied or pickled")

    def _complete_recorder(self) -> Recorder:
        if not (self._recorder and self._is_complete) or self._recorders.current:
            raise InputError(
                "a graph runs only after its `with` block has ended well, and not inside another"
            )
        return self._recorder


class TimedGraph(Graph):
    """A graph with timestamps around its launches, for the tools that time kernels."""

    _is_timed = True

    def measure(self) -> float:
        """Run the launches, wait, and return the seconds that the device took."""
        recorder, instruments = self._complete_recorder(), self._engine.queue.planner.instruments
        with self._engine.context.locked():  # A failed assertion raises, as its time means nothing.
            return instruments.run(recorder.recording.measure, recorder.logs, prints=False)


def _discard(engine: Engine, recorder: Recorder) -> None:
    """Free the recording of a graph that has been dropped."""

    def action() -> None:
        recorders = engine.queue.recorders
        recorders.stop(recorder)  # It is still open if an interrupt cut __exit__ short.
        recorders.alive.discard(recorder)
        recorder.close()

    engine.context.lock.defer(action)
