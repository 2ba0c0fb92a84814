"""Recorded launches."""

import weakref
from typing import NoReturn, Self

from vkrun.backends.protocol import Recording
from vkrun.base.errors import InputError
from vkrun.runtime.device.engine import Engine, EngineOwner
from vkrun.runtime.device.recorders import Recorder


class Graph:
    """Made by `Device.record`. A call queues all that was recorded, with one submit."""

    def __init__(self, device: EngineOwner, timed: bool = False) -> None:
        self._engine = device._engine
        self._device = device  # A device closes when nothing refers to it any more.
        self._timed = timed
        self._recorder: Recorder | None = None
        self._recording: Recording | None = None  # It is set once the `with` block has ended well.

    def __enter__(self) -> Self:
        engine = self._engine
        if engine.recorders.current or self._recording:
            raise InputError("a recording cannot be nested in another, or made twice")
        try:
            with engine.using_backend("recording") as backend:
                self._recorder = recorder = Recorder(backend.record(self._timed))
                engine.lifetimes.recordings.add(recorder)
                weakref.finalize(self, _discard, engine, recorder).atexit = False
                engine.recorders.start(recorder)
                engine.planner.recent.clear()  # A recent launch would run, and not be recorded.
        except BaseException:  # No __exit__ follows a failure here, or an interrupt.
            engine.recorders.stop(self._recorder)
            raise
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self._engine.recorders.stop(self._recorder)
        if kind is None and self._recorder:
            with self._engine.locked():
                self._recorder.recording.end()
            self._recording = self._recorder.recording

    def __call__(self) -> None:
        recording = self._finished()
        if self._engine.chain.interceptors and self._recorder:
            for step in self._recorder.steps:
                step()
            return
        with self._engine.locked():
            recording.replay()
        if logs := self._recorder and self._recorder.logs:
            self._engine.synchronize()
            for log in logs:
                log.show()

    def __reduce__(self) -> NoReturn:
        raise InputError("a Graph cannot be copied or pickled")

    def _measure(self) -> float:
        recording = self._finished()
        with self._engine.locked():
            seconds = recording.measure()
        for log in self._recorder.logs if self._recorder else ():
            log.show(prints=False)  # A launch whose assertion fails has no meaningful time.
        return seconds

    def _finished(self) -> Recording:
        if self._recording is None or self._engine.recorders.current:
            raise InputError(
                "a graph runs only after its `with` block has ended well, and not inside another"
            )
        return self._recording


def _discard(engine: Engine, recorder: Recorder) -> None:
    def action() -> None:
        engine.recorders.stop(recorder)  # It is still open if an interrupt cut __exit__ short.
        engine.lifetimes.recordings.discard(recorder)
        recorder.close()

    engine.lifetimes.release(action)
    for log in recorder.logs:
        engine.free(log.storage)
