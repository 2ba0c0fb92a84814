"""Adding up the device time of an application's kernels, and writing a trace of its dispatches."""

import array
import json
from typing import Any, NamedTuple, TextIO

from vkrun.devtools.applications.census import Census
from vkrun.devtools.applications.process.channel import LayerChannel
from vkrun.devtools.applications.sessions.timestamps import DispatchTiming, TimingSession


class KernelTime(NamedTuple):
    """The device time of one kernel, in microseconds. The fields are the keys of `bench --json`.

    A driver may compile a kernel inside its first dispatch, so that stands apart from the others.
    """

    kernel: str
    dispatches: int
    total_us: float
    first_us: float
    others_us: float  # Their sum.
    median_us: float | None  # Of the others.


class TraceWriter:
    """Writes events in the JSON format that Perfetto opens, each as soon as it is known."""

    def __init__(self, file: TextIO, start: float) -> None:
        """Begin a trace, whose time 0 is `start`, in microseconds on the monotonic clock."""
        self._file, self._start, self._separator = file, start, ""
        self._tracks: dict[tuple[int, str, int], int] = {}
        file.write('{"displayTimeUnit": "ms", "traceEvents": [\n')

    def add(self, timing: DispatchTiming) -> None:
        place = timing.process, timing.device, timing.queue
        if place not in self._tracks:
            self._tracks[place] = track = len(self._tracks) + 1
            name = {"name": f"queue {track}, on {timing.device}"}
            self._write(name="thread_name", ph="M", pid=timing.process, tid=track, args=name)
        self._write(
            name=timing.kernel,
            cat="dispatch",
            ph="X",
            ts=round(max(timing.start - self._start, 0), 3),
            dur=round(timing.microseconds, 3),
            pid=timing.process,
            tid=self._tracks[place],
            args={"dispatch": timing.number},
        )

    def _write(self, **event: Any) -> None:
        self._file.write(self._separator + json.dumps(event))
        self._separator = ",\n"

    def finish(self) -> None:
        self._file.write("\n]}\n")


class ApplicationTimes:
    """Takes the timings of every device."""

    def __init__(self, census: Census, trace: TraceWriter | None) -> None:
        self._census, self._trace = census, trace
        self._microseconds: dict[str, array.array[float]] = {}

    def new_session(self, channel: LayerChannel, process: int) -> TimingSession:
        return TimingSession(channel, self._census, process, self._add)

    def _add(self, timing: DispatchTiming) -> None:
        if timing.kernel not in self._microseconds:
            self._microseconds[timing.kernel] = array.array("d")
        self._microseconds[timing.kernel].append(timing.microseconds)
        if self._trace:
            self._trace.add(timing)

    def by_kernel(self) -> list[KernelTime]:
        """Return the kernels, with the one that has taken longest first."""
        kernels = []
        for name, (first, *others) in self._microseconds.items():
            median = _median(others) if others else None
            kernels.append(
                KernelTime(name, 1 + len(others), first + sum(others), first, sum(others), median)
            )
        return sorted(kernels, key=lambda each: -_steady_total(each))


def _steady_total(kernel: KernelTime) -> float:
    """Return a kernel's time as if its first dispatch had been like the others."""
    return kernel.total_us if kernel.median_us is None else kernel.others_us + kernel.median_us


def _median(values: list[float]) -> float:
    """Return the median. Importing `statistics` would add to the time of a short program."""
    ordered, middle = sorted(values), len(values) // 2
    return (ordered[middle] + ordered[~middle]) / 2
