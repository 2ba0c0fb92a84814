"""Timing each dispatch of a device."""

import collections
import dataclasses
import struct
import time
from collections.abc import Callable
from typing import NamedTuple

from vkrun.devtools.applications import generated_vulkan as vk
from vkrun.devtools.applications.census import Census
from vkrun.devtools.applications.model.resources import UncapturableError
from vkrun.devtools.applications.process.channel import LayerChannel, LayerCommand, LayerRequest
from vkrun.devtools.applications.sessions.blocks import BlockPlace
from vkrun.devtools.applications.sessions.recordings import CommandRecording, RecordedDispatch
from vkrun.devtools.applications.sessions.session import (
    DeviceSession,
    ReadResult,
    SubmittedDispatch,
)

_QUERIES_PER_POOL = 2048
_PAIR = struct.Struct("=QQ")
_MEMORY_LIMIT = 256 << 20


class DispatchTiming(NamedTuple):
    """When a dispatch ran."""

    number: int
    kernel: str
    process: int
    device: str
    queue: int
    start: float  # In microseconds on the host's monotonic clock, as near as that is known.
    microseconds: float


@dataclasses.dataclass
class _Queries:
    """The two timestamps around a dispatch. They get a place when the command buffer ends."""

    pool: int
    first: int
    place: BlockPlace | None = None


class TimingSession(DeviceSession[_Queries]):
    """Lends the layer pools of timestamps, and has each command buffer copy its own at its end."""

    mode = 2

    def __init__(
        self,
        channel: LayerChannel,
        census: Census,
        process: int,
        on_timing: Callable[[DispatchTiming], None],
    ) -> None:
        super().__init__(channel, census, _MEMORY_LIMIT)
        self._process, self._on_timing = process, on_timing
        self._query_users: dict[int, set[CommandRecording[_Queries]]] = {}  # By pool.
        self._pools_of = collections.defaultdict[CommandRecording[_Queries], set[int]](set)
        self._first_submit: float | None = None
        self._previous: tuple[int, float] | None = None  # A timestamp, and its time on the host.

    def on_lend_queries(self) -> None:
        with self.answering() as words:
            idle = (x for x, users in self._query_users.items() if not users)
            if not (pool := next(idle, 0)) and self.timestamp_bits:
                self.channel.request(LayerRequest.CREATE_QUERY_POOL, _QUERIES_PER_POOL)
                [pool] = self.channel.receive_words(1)
            if pool:
                self._query_users[pool] = set()
                words += pool, _QUERIES_PER_POOL

    def on_timed_dispatch(self, commands: int, pool: int, first: int) -> None:
        recording = self.recording_of(commands)
        if pool in self._query_users:
            self._query_users[pool].add(recording)
            self._pools_of[recording].add(pool)
            probe, refusal = _Queries(pool, first), "its command buffer was never ended"
        else:
            probe, refusal = None, "the device has no timestamps for it"
        recording.steps.append(RecordedDispatch(recording.kernel, probe, (), refusal))

    def on_end_commands(self, commands: int) -> None:
        recording = self.recording_of(commands)
        own = {
            position: step
            for position, step in enumerate(recording.steps)
            if isinstance(step, RecordedDispatch) and step.probe and not step.milestones
        }
        with self.answering() as words:
            try:
                words += self._copy_commands(recording, [x.probe for x in own.values() if x.probe])
            except UncapturableError as error:
                own = {position: step.refused(str(error)) for position, step in own.items()}
            if words:
                end = (recording.mark(words),)
                own = {n: RecordedDispatch(x.kernel, x.probe, end) for n, x in own.items()}
            for position, step in own.items():
                recording.steps[position] = step

    def _copy_commands(
        self, recording: CommandRecording[_Queries], pairs: list[_Queries]
    ) -> list[int]:
        """Give each pair a place, and return one copy for each run of neighbours in a pool."""
        if not pairs:
            return []
        recording.prepare_marker()
        block, start = recording.allocate(_PAIR.size * len(pairs))
        runs: list[list[int]] = []
        for index, pair in enumerate(pairs):
            pair.place = BlockPlace(block, start + index * _PAIR.size)
            if runs and runs[-1][1] == pair.pool and runs[-1][2] + runs[-1][3] == pair.first:
                runs[-1][3] += 2
            else:
                command = LayerCommand.COPY_QUERIES
                runs.append([command, pair.pool, pair.first, 2, block.buffer, pair.place.offset])
        return [LayerCommand.BARRIER, *(word for run in runs for word in run)]

    def prepare_submit(self, recorded: RecordedDispatch[_Queries]) -> RecordedDispatch[_Queries]:
        self._first_submit = self._first_submit or time.monotonic() * 1e6
        return recorded if recorded.milestones else recorded.refused("")

    def save_finished(self, dispatch: SubmittedDispatch[_Queries], read: ReadResult) -> None:
        assert dispatch.probe.place
        start, end = _PAIR.unpack(read(dispatch.probe.place, _PAIR.size))
        # The device's first timestamp is taken to be the time of its first submit.
        earlier, moment = self._previous or (start, self._first_submit or 0)
        self._previous = start, (moment := moment + self._microseconds(earlier, start))
        where = self._process, self.device_name, dispatch.queue
        duration = max(self._microseconds(start, end), 0)
        self.census.saved += 1
        self._on_timing(DispatchTiming(dispatch.number, dispatch.name, *where, moment, duration))

    def _microseconds(self, start: int, end: int) -> float:
        """Return the signed time between two timestamps, whose counter may have wrapped around."""
        half = 1 << max(self.timestamp_bits - 1, 0)
        return ((end - start + half) % (2 * half) - half) * self.nanoseconds_per_tick / 1000

    def release(self, recording: CommandRecording[_Queries]) -> None:
        super().release(recording)
        for pool in self._pools_of.pop(recording, ()):
            self._query_users.get(pool, set()).discard(recording)

    def destroy_own_objects(self) -> None:
        super().destroy_own_objects()
        while self._query_users:
            pool, _ = self._query_users.popitem()
            self.channel.request(LayerRequest.DESTROY_OBJECT, vk.OBJECT_TYPE_QUERY_POOL, pool)

    # The layer reports the host's waits in every mode, and timing needs none of them.
    def on_saw_idle(self, queue: int) -> None: ...
    def on_saw_fence(self, handle: int) -> None: ...
    def on_saw_event(self, handle: int) -> None: ...
    def on_saw_semaphore(self, handle: int, value: int) -> None: ...
