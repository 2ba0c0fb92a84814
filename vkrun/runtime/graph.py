"""Recorded launches."""

import functools
import weakref
from _thread import get_ident
from typing import TYPE_CHECKING, NoReturn, Self

from vkrun.backends.vulkan.recording import Recording
from vkrun.base.errors import InputError, KernelWarning
from vkrun.runtime.engine import Engine

if TYPE_CHECKING:
    from vkrun.runtime.device import Device

_NEED = "recording"


class Graph:
    """Made by `Device.record`. A call queues all that was recorded, with one submit."""

    def __init__(self, device: "Device", timed: bool = False) -> None:
        self._device = device
        self._engine = device._engine
        self._timed = timed
        self._owners: list[object] = []  # The kernels and buffers that it uses.
        self._recording: Recording | None = None

    def __enter__(self) -> Self:
        engine = self._engine
        if engine.is_recording or self._recording:
            raise InputError("a recording cannot be nested in another, or made twice")
        self._thread = get_ident()
        try:
            with engine.vulkan(_NEED) as backend:
                recording = backend.record(self._timed)
                engine.recordings.add(recording)
                discard = functools.partial(_discard, engine, recording, self._owners)
                weakref.finalize(self, engine.release, discard).atexit = False
                engine.recorders[self._thread] = recording, self._owners
                engine.planner.recent.clear()  # So that every launch is seen.
        except BaseException:  # Such as an interrupt: no __exit__ will follow.
            engine.recorders.pop(self._thread, None)
            raise
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        recording, _ = self._engine.recorders.pop(self._thread)
        if kind is None:
            with self._engine.locked():
                recording.end()
            self._recording = recording

    def __call__(self) -> None:
        recording = self._finished()
        if self._engine.is_intercepted:
            import warnings

            warnings.warn("the launches of a graph are not captured", KernelWarning, stacklevel=2)
        with self._engine.locked():
            recording.replay()

    def __reduce__(self) -> NoReturn:
        raise InputError("a Graph cannot be copied or pickled")

    def _measure(self) -> float:
        recording = self._finished()
        with self._engine.locked():
            return recording.measure()

    def _finished(self) -> Recording:
        if self._recording is None or self._engine.is_recording:
            raise InputError(
                "a graph runs only after its `with` block has ended well, and not inside another"
            )
        return self._recording


def _discard(engine: Engine, recording: Recording, owners: list[object]) -> None:
    for thread, (unfinished, _) in list(engine.recorders.items()):
        if unfinished is recording:  # An interrupt came just as __exit__ began.
            del engine.recorders[thread]
    engine.recordings.discard(recording)
    recording.close()
    owners.clear()
