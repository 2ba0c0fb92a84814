"""Following one device: its command buffers, its submits, and the work that has finished."""

import abc
import collections
import contextlib
import dataclasses
import struct
import sys
import time
from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple

from vkrun.base.errors import as_error, printable
from vkrun.devtools.applications import generated_vulkan as vk
from vkrun.devtools.applications.census import Census
from vkrun.devtools.applications.model.kernels import AppKernelTable
from vkrun.devtools.applications.model.sync_steps import SignalStep, SyncStep, WaitStep
from vkrun.devtools.applications.process.channel import LayerChannel, LayerRequest
from vkrun.devtools.applications.process.messages import MessageReader, MessageRouter
from vkrun.devtools.applications.sessions.blocks import BlockPlace, BlockPool
from vkrun.devtools.applications.sessions.recordings import (
    MARKER_BYTES,
    CommandRecording,
    Milestone,
    P,
    RecordedDispatch,
)

# How long a dispatch runs before its inputs are saved, and how long a full pool waits for room.
PATIENCE_SECONDS = 2.0
ReadResult = Callable[[BlockPlace, int], memoryview]  # Takes a place as it was recorded.


@dataclasses.dataclass(eq=False)
class SubmittedDispatch(Generic[P]):
    """One run of a recorded dispatch that the user has chosen."""

    number: int
    name: str
    probe: P
    recorded: RecordedDispatch[P]
    recording: CommandRecording[P]
    queue: int
    submit: int  # A number for the call that has submitted it.
    has_saved_inputs: bool = False


class _Execution(NamedTuple):
    """A command buffer in a submit."""

    commands: int
    can_follow: bool  # Whether the layer can add one of its own behind it.


class _Follower(NamedTuple, Generic[P]):
    """A command buffer of the layer's, which moves the results of the application's aside."""

    recording: CommandRecording[P]
    handle: int
    pool: int


class DeviceSession(abc.ABC, Generic[P]):
    """The `Peer` of one device. A subclass decides what to record around each dispatch."""

    mode: int  # The `Mode` of layer.h.

    def __init__(self, channel: LayerChannel, census: Census, memory_limit: int) -> None:
        self.channel, self.census = channel, census
        self.kernels = AppKernelTable()
        self.blocks = BlockPool(channel, memory_limit, self.wait_for_progress)
        self.device_name, self.nanoseconds_per_tick, self.timestamp_bits = "", 0.0, 0
        self.router = MessageRouter(self, *self.receivers())
        self._reader = MessageReader()
        self._recordings: dict[int, CommandRecording[P]] = {}
        self._pools = collections.defaultdict[int, set[int]](set)
        self._followers: dict[CommandRecording[P], list[_Follower[P]]] = {}
        self._orphans: list[_Follower[P]] = []  # Those whose command buffer has been reset.
        self._families: dict[int, int] = {}
        self._next_submit = collections.defaultdict[int, list[SyncStep | _Execution]](list)
        self._submits = collections.Counter[int]()
        self._running: dict[int, collections.deque[SubmittedDispatch[P]]] = {}
        self._spent: dict[CommandRecording[P], None] = {}  # Submitted, and never to run again.
        self._last_progress = time.monotonic()
        self._is_asked = False  # Whether the layer is waiting for an answer.

    def receivers(self) -> list[object]:
        """Return the other objects that take messages."""
        return [self.kernels]

    @abc.abstractmethod
    def save_finished(self, dispatch: SubmittedDispatch[P], read: ReadResult) -> None:
        """Take the results of a dispatch."""

    def save_started(self, dispatch: SubmittedDispatch[P], read: ReadResult | None) -> bool:
        """Save the inputs of a dispatch that may never end, and return whether that was done.

        Without `read`, it has not started. The application's own memory then holds its inputs.
        """
        return False

    def prepare_submit(self, recorded: RecordedDispatch[P]) -> RecordedDispatch[P]:
        """Return a dispatch as it is when it is submitted."""
        return recorded

    def note_step(self, queue: int, step: SubmittedDispatch[P] | SyncStep) -> None:
        """Take note of a chosen dispatch or a barrier, in the order of their submits."""

    def miss(self, number: int, name: str, reason: str) -> None:
        """Count a chosen dispatch that has no results."""
        self.census.missed.add(number, name, reason)

    def release(self, recording: CommandRecording[P]) -> None:
        """Give up what a command buffer has used, since it has been reset."""
        recording.release()
        self._spent.pop(recording, None)
        self._orphans += self._followers.pop(recording, ())

    def destroy_own_objects(self) -> None:
        """Have the layer destroy what it has made, before the application destroys the device."""
        while self._recordings:
            self.release(self._recordings.popitem()[1])
        self.destroy_unused()
        self.blocks.close()

    def recording_of(self, handle: int) -> CommandRecording[P]:
        if handle not in self._recordings:
            self._recordings[handle] = CommandRecording(self.blocks)
        return self._recordings[handle]

    @contextlib.contextmanager
    def answering(self) -> Iterator[list[int]]:
        """Yield the words of the answer to a question. Until it is sent, requests can be made."""
        self._is_asked, words = True, list[int]()
        try:
            yield words
        finally:
            self._is_asked = False
        self.channel.answer(words)

    def receive(self, data: bytes) -> None:
        for message in self._reader.feed(data):
            self.router.deliver(message)

    def tick(self) -> float:
        self._collect()
        is_busy = any(self._running.values())
        return time.monotonic() - self._last_progress if is_busy else 0

    def finish(self, error: Exception | None) -> None:
        if error:
            self.census.add_fault(
                f"{self.device_name} was not followed to its end: {as_error(error)}"
            )
        self._abandon("the program ended")

    def on_device(self, period: int, timestamp_bits: int, *, data: bytes) -> None:
        self.device_name = printable(data.decode(errors="replace"))
        [self.nanoseconds_per_tick] = struct.unpack("=f", struct.pack("=I", period & 0xFFFFFFFF))
        self.timestamp_bits = min(timestamp_bits, 64)
        self.census.devices.append(self.device_name)

    def on_mode(self) -> None:
        self.channel.answer([self.mode])

    def on_destroy(self, kind: int, handle: int) -> None:
        self.kernels.destroy(kind, handle)

    def on_queue(self, queue: int, family: int) -> None:
        self._families[queue] = family

    def on_command_buffer(self, handle: int, pool: int) -> None:
        self._pools[pool].add(handle)

    def on_free_commands(self, handle: int, pool: int) -> None:
        self._pools[pool].discard(handle)
        self.on_reset_commands(handle)

    def on_reset_command_pool(self, pool: int, is_destroyed: int) -> None:
        for handle in self._pools.pop(pool, ()) if is_destroyed else self._pools[pool]:
            self.on_reset_commands(handle)

    def on_reset_commands(self, handle: int) -> None:
        if recording := self._recordings.pop(handle, None):
            self._collect()
            self.release(recording)

    def on_begin_commands(self, handle: int, flags: int) -> None:
        self.on_reset_commands(handle)
        self._recordings[handle] = CommandRecording(self.blocks, flags)

    def on_bind_kernel(self, commands: int, kind: int, handle: int) -> None:
        self.recording_of(commands).kernel = self.kernels.find(kind, handle)

    def on_generated_commands(self, commands: int, has_dispatches: int) -> None:
        self.recording_of(commands).has_generated_dispatches |= bool(has_dispatches)

    def on_execute_commands(self, commands: int, secondary: int) -> None:
        with self.answering() as words:
            if commands != secondary:
                words += self.recording_of(commands).include(self.recording_of(secondary))

    def on_submit_commands(self, queue: int, commands: int, can_follow: int) -> None:
        self._next_submit[queue].append(_Execution(commands, bool(can_follow)))

    def on_submit_wait(self, queue: int, semaphore: int, value: int, stages: int) -> None:
        self._next_submit[queue].append(WaitStep(semaphore, value, stages))

    def on_submit_signal(self, queue: int, semaphore: int, value: int) -> None:
        self._next_submit[queue].append(SignalStep(semaphore, value))

    def on_submit(self, queue: int, fence: int) -> None:
        listed = self._next_submit.pop(queue, [])
        self._submits[queue] += 1
        with self.answering() as words:
            self._collect()  # A command buffer that runs again is about to lose its results.
            self.destroy_unused()
            for step in listed:
                if isinstance(step, _Execution):
                    words.append(
                        self._submit(queue, self.recording_of(step.commands), step.can_follow)
                    )
                else:
                    self.note_step(queue, step)
            if not any(words):
                words.clear()

    def on_submit_failed(self, queue: int) -> None:
        with self.answering():
            running = self._running.get(queue)
            while running and running[-1].submit == self._submits[queue]:
                self._give_up(running.pop(), "its submit failed")

    def on_poll(self) -> None:
        with self.answering():
            self._collect()

    def on_device_lost(self) -> None:
        with self.answering():
            self._abandon("the device was lost")

    def on_close(self) -> None:
        with self.answering():
            self._abandon("the device was destroyed")
            self.destroy_own_objects()

    def _submit(self, queue: int, recording: CommandRecording[P], can_follow: bool) -> int:
        """Give a command buffer's dispatches numbers. Return its follower's handle, or 0."""
        if recording.has_generated_dispatches:
            self.census.add_fault("dispatches that the device generates itself are not seen")
        handle, refusal = 0, ""
        if recording.is_simultaneous and recording.markers:
            if follower := can_follow and self._idle_follower(queue, recording):
                recording, handle, _ = follower
            else:
                refusal = "its command buffer may be running twice, and nothing could follow it"
        for marker in () if refusal else recording.markers:
            self.blocks.clear(marker, MARKER_BYTES)
        if not any(self._running.values()):
            self._last_progress = time.monotonic()
        if recording.runs_once and recording.last_milestone:
            self._spent[recording] = None
        running = self._running.setdefault(queue, collections.deque())
        for step in recording.steps:
            if not isinstance(step, RecordedDispatch):
                self.note_step(queue, step)
            elif number := self.census.submit(name := step.kernel.name):
                step = step.refused(refusal) if refusal else self.prepare_submit(step)
                if step.probe is None:
                    self.miss(number, name, step.refusal)
                    continue
                place = queue, self._submits[queue]
                running.append(SubmittedDispatch(number, name, step.probe, step, recording, *place))
                recording.unread += 1
                self.note_step(queue, running[-1])
        return handle

    def _idle_follower(self, queue: int, recording: CommandRecording[P]) -> _Follower[P] | None:
        """Return a command buffer that moves a recording's results to a free place."""
        followers = self._followers.setdefault(recording, [])
        for follower in followers:
            markers = follower.recording.markers
            if not follower.recording.unread and all(map(self._marker_value, markers)):
                return follower
        moved = CommandRecording[P](self.blocks)
        if not (commands := moved.include(recording)):
            moved.release()
            return None
        family = self._families.get(queue, 0)
        self.channel.request(LayerRequest.RECORD_COMMAND_BUFFER, family, *commands)
        handle, pool = self.channel.receive_words(2)
        if not handle:
            moved.release()
            return None
        followers.append(_Follower(moved, handle, pool))
        return followers[-1]

    def destroy_unused(self) -> None:
        """Have the layer destroy what only command buffers that are now reset have used."""
        for follower in self._orphans:
            self.channel.request(
                LayerRequest.DESTROY_OBJECT, vk.OBJECT_TYPE_COMMAND_POOL, follower.pool
            )
            follower.recording.release()
        self._orphans = []

    def _marker_value(self, marker: BlockPlace) -> int:
        return int.from_bytes(self.blocks.read(marker, MARKER_BYTES, self._is_asked), sys.byteorder)

    def _has_reached(self, milestone: Milestone) -> bool:
        return self._marker_value(milestone.marker) >= milestone.value

    def _reader_at(self, dispatch: SubmittedDispatch[P], milestone: int) -> ReadResult:
        """Return a function that reads a dispatch's results where they are at a milestone."""

        def read(place: BlockPlace, size: int) -> memoryview:
            for _, _, moves in dispatch.recorded.milestones[1 : milestone + 1]:
                block, offset = moves[place.block]
                place = BlockPlace(block, offset + place.offset)
            return self.blocks.read(place, size, self._is_asked)

        return read

    def _collect(self) -> bool:
        """Save the dispatches that have finished, and return whether there were any."""
        if not (self._is_asked or self.blocks.are_all_shared):
            return False
        has_moved = False
        for running in self._running.values():
            while running:
                milestones = running[0].recorded.milestones
                if not self._has_reached(milestones[-1]):
                    break
                self.save_finished(running[0], self._reader_at(running[0], len(milestones) - 1))
                running.popleft().recording.unread -= 1
                has_moved = True
        for recording in [each for each in self._spent if not each.unread]:
            if recording.last_milestone and self._has_reached(recording.last_milestone):
                recording.recycle_blocks()
                del self._spent[recording]
                has_moved = True
        if has_moved:
            self._last_progress = time.monotonic()
        elif time.monotonic() - self._last_progress > PATIENCE_SECONDS:
            self._save_started_dispatches()  # vkrun itself may be killed before they end.
        return has_moved

    def wait_for_progress(self) -> bool:
        """Wait until some work ends, but not for long: the work may be waiting for the host."""
        while not self._collect():
            waited = time.monotonic() - self._last_progress
            if waited > PATIENCE_SECONDS or not (self._spent or any(self._running.values())):
                return False
            time.sleep(0.001)
        return True

    def _last_milestone(self, dispatch: SubmittedDispatch[P]) -> int | None:
        """Return the last milestone that a dispatch has reached, or None if it has not finished."""
        milestones = list(enumerate(dispatch.recorded.milestones))
        return next((n for n, each in reversed(milestones) if self._has_reached(each)), None)

    def _save_started_dispatches(self) -> None:
        """Save the inputs of the dispatch that each queue is in the middle of."""
        for running in self._running.values():
            current = next((each for each in running if self._last_milestone(each) is None), None)
            if current and not current.has_saved_inputs:
                marker, value, _ = current.recorded.milestones[0]
                if self._marker_value(marker) == value - 1:
                    read = self._reader_at(current, 0)
                    current.has_saved_inputs = self.save_started(current, read)

    def _abandon(self, cause: str) -> None:
        """Save what can be saved of the work that will never go on, and count the rest."""
        if self._is_asked or self.blocks.are_all_shared:
            for running in self._running.values():
                while running and (reached := self._last_milestone(running[0])) is not None:
                    self.save_finished(running[0], self._reader_at(running[0], reached))
                    running.popleft().recording.unread -= 1
            self._save_started_dispatches()
        for running in self._running.values():
            if running and self._is_asked and not running[0].has_saved_inputs:
                running[0].has_saved_inputs = self.save_started(running[0], None)
            while running:
                self._give_up(running.popleft(), cause)

    def _give_up(self, dispatch: SubmittedDispatch[P], cause: str) -> None:
        dispatch.recording.unread -= 1
        if dispatch.has_saved_inputs:
            self.census.unfinished.append(
                f"dispatch {dispatch.number} ({dispatch.name}) had not finished when {cause}"
            )
        else:
            self.miss(dispatch.number, dispatch.name, f"{cause} before it had run")
