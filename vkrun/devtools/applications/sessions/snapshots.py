"""Taking snapshots of the memory around each dispatch of a device, and making records of them."""

import dataclasses
import functools
from typing import Protocol

from vkrun.base.errors import Error
from vkrun.devtools.applications.census import Census
from vkrun.devtools.applications.model.arguments import (
    BoundMemory,
    find_arguments,
    grid_memory,
)
from vkrun.devtools.applications.model.descriptors import BoundState, DescriptorTable
from vkrun.devtools.applications.model.modules import ModuleCache
from vkrun.devtools.applications.model.ordering import BarrierCandidate, OrderTracker
from vkrun.devtools.applications.model.resources import (
    AppMemory,
    BufferRange,
    ImageLayers,
    ResourceTable,
    UncapturableError,
)
from vkrun.devtools.applications.model.sync_steps import (
    BarrierStep,
    DispatchStep,
    EventStep,
    SyncStep,
)
from vkrun.devtools.applications.process.channel import LayerChannel, LayerCommand, LayerRequest
from vkrun.devtools.applications.process.messages import integers_in
from vkrun.devtools.applications.sessions.copies import CopyPlanner, CopyReader, MemoryCopy
from vkrun.devtools.applications.sessions.probes import (
    GRID,
    Grid,
    SnapshotProbe,
    descriptors_of,
    record_of,
    uses_of,
    versions_of,
)
from vkrun.devtools.applications.sessions.recordings import CommandRecording, RecordedDispatch
from vkrun.devtools.applications.sessions.session import (
    DeviceSession,
    ReadResult,
    SubmittedDispatch,
)
from vkrun.devtools.capture.record import DispatchRecord
from vkrun.spirv.interface import NO_SET

_MAX_SETS = 64
_CONDITIONAL = "it is under conditional rendering, so it may not have run"


class RecordSink(Protocol):
    """What takes the dispatches of every device."""

    census: Census
    modules: ModuleCache
    memory_limit: int
    candidates: list[BarrierCandidate] | None  # None if missing barriers are not looked for.

    def save(
        self, dispatch: SubmittedDispatch[SnapshotProbe], device: str, record: DispatchRecord
    ) -> bool:
        """Save a record, and return whether that was done. Its memory is valid only meanwhile."""

    def miss(self, number: int, name: str, reason: str) -> None:
        """Count a chosen dispatch that has no record."""


@dataclasses.dataclass
class _RecordingState:
    """What is needed of a command buffer only while it is being recorded."""

    planner: CopyPlanner
    bound: BoundState = dataclasses.field(default_factory=BoundState)
    is_conditional: bool = False
    matches: int = 0  # How many of its dispatches match the user's patterns.


class SnapshotSession(DeviceSession[SnapshotProbe]):
    """Has the layer copy what a dispatch uses before it, and what it may write after it."""

    mode = 1

    def __init__(self, channel: LayerChannel, sink: RecordSink) -> None:
        self._sink, self._resources = sink, ResourceTable()
        self._descriptors = DescriptorTable(self._resources)
        self._order = OrderTracker([] if sink.candidates is None else sink.candidates)
        self._states: dict[CommandRecording[SnapshotProbe], _RecordingState] = {}
        self._unsubmitted = 0  # How many matching dispatches have been recorded but not submitted.
        # The objects that each command buffer copies though its dispatches may not use them, and
        # those of them that the application has destroyed. Each is a type and a handle.
        self._held: dict[CommandRecording[SnapshotProbe], set[tuple[int, int]]] = {}
        self._deferred: list[tuple[int, int]] = []
        super().__init__(channel, sink.census, sink.memory_limit)

    def receivers(self) -> list[object]:
        return [*super().receivers(), self._resources, self._descriptors, self._order]

    def _state(self, commands: int) -> _RecordingState:
        if (recording := self.recording_of(commands)) not in self._states:
            self._states[recording] = _RecordingState(CopyPlanner(recording))
        return self._states[recording]

    def _drop_state(self, recording: CommandRecording[SnapshotProbe]) -> None:
        if state := self._states.pop(recording, None):
            self._unsubmitted -= state.matches

    def release(self, recording: CommandRecording[SnapshotProbe]) -> None:
        super().release(recording)
        self._drop_state(recording)
        self._held.pop(recording, None)

    def destroy_unused(self) -> None:
        super().destroy_unused()
        for each in [x for x in self._deferred if not self._holders_of(x)]:
            self._deferred.remove(each)
            self.channel.request(LayerRequest.DESTROY_OBJECT, *each)

    def _holders_of(self, wanted: tuple[int, int]) -> list[CommandRecording[SnapshotProbe]]:
        return [recording for recording, held in self._held.items() if wanted in held]

    def on_may_destroy(self, kind: int, handle: int, can_defer: int) -> None:
        self.on_destroy(kind, handle)
        with self.answering() as words:
            self.destroy_unused()
            holders = self._holders_of((kind, handle)) if handle else []
            # Memory that was imported may go as soon as the call returns.
            while any(each.unread for each in holders) and self.wait_for_progress():
                pass
            if holders and can_defer:
                self._deferred.append((kind, handle))
                words.append(True)

    def finish(self, error: Exception | None) -> None:
        super().finish(error)
        self._order.finish()

    def miss(self, number: int, name: str, reason: str) -> None:
        self._sink.miss(number, name, reason)

    def on_destroy(self, kind: int, handle: int) -> None:
        for table in self.kernels, self._resources, self._descriptors, self._order:
            table.destroy(kind, handle)

    def on_dynamic_offsets(self, commands: int, *, data: bytes) -> None:
        self._state(commands).bound.dynamic_offsets = integers_in(data, "I")

    def on_bind_sets(self, commands: int, first: int, *, data: bytes) -> None:
        self._descriptors.bind(self._state(commands).bound, first, integers_in(data))

    def on_bind_descriptor_buffers(self, commands: int, first: int, count: int) -> None:
        self._state(commands).bound.sets |= dict.fromkeys(
            range(first, first + min(count, _MAX_SETS))
        )

    def on_push_descriptors(
        self,
        commands: int,
        layout: int,
        number: int,
        binding: int,
        element: int,
        kind: int,
        *,
        data: bytes,
    ) -> None:
        pushed = self._descriptors.pushed_set(self._state(commands).bound, layout, number)
        pushed.write(binding, element, self._descriptors.decode(kind, data))

    def on_push_constants(self, commands: int, offset: int, *, data: bytes) -> None:
        self._state(commands).bound.write_push_constants(offset, data)

    def on_condition(self, commands: int, is_conditional: int) -> None:
        self._state(commands).is_conditional = bool(is_conditional)

    def on_overwrite(self, commands: int, handle: int) -> None:
        planner = self._state(commands).planner
        if buffer := self._resources.buffers.get(handle):
            planner.forget(buffer.memory, buffer.offset, buffer.size)
        else:
            planner.forget()

    def on_generated_commands(self, commands: int, has_dispatches: int) -> None:
        super().on_generated_commands(commands, has_dispatches)
        self._state(commands).planner.forget()

    def on_execute_commands(self, commands: int, secondary: int) -> None:
        state, steps = self._state(commands), self.recording_of(commands).steps
        first = len(steps)
        super().on_execute_commands(commands, secondary)
        state.planner.forget()
        for position, step in enumerate(steps[first:], first):
            if isinstance(step, RecordedDispatch):
                self._count_match(state, step.kernel.name)
                steps[position] = step.refused(_CONDITIONAL) if state.is_conditional else step
        self._drop_state(self.recording_of(secondary))

    def on_submit_commands(self, queue: int, commands: int, can_follow: int) -> None:
        super().on_submit_commands(queue, commands, can_follow)
        self._drop_state(self.recording_of(commands))

    def on_submit(self, queue: int, fence: int) -> None:
        super().on_submit(queue, fence)
        self._order.end_submit(queue, fence)

    def on_set_event(self, commands: int, event: int) -> None:
        self._add_step(commands, EventStep(event))

    def on_barrier(self, commands: int, event: int, source: int, access: int, to: int) -> None:
        self._add_barrier(commands, BarrierStep.of(event, source, access, to, None))

    def on_buffer_barrier(
        self,
        commands: int,
        event: int,
        source: int,
        access: int,
        to: int,
        handle: int,
        offset: int,
        size: int,
    ) -> None:
        ranges = []
        if buffer := self._resources.buffers.get(handle):
            covered = BufferRange.within(buffer, offset, size)
            ranges.append((buffer.memory, covered.start, covered.start + covered.size))
        self._add_barrier(commands, BarrierStep.of(event, source, access, to, ranges))

    def on_image_barrier(
        self,
        commands: int,
        event: int,
        source: int,
        access: int,
        to: int,
        handle: int,
        level: int,
        level_count: int,
        layer: int,
        layer_count: int,
    ) -> None:
        image = self._resources.images.get(handle)
        levels, layers = range(level, level + level_count), range(layer, layer + layer_count)
        ranges = ImageLayers(image, levels, layers) if image else ()
        self._add_barrier(commands, BarrierStep.of(event, source, access, to, ranges))

    def _add_barrier(self, commands: int, barrier: BarrierStep) -> None:
        if barrier.event:  # The host may have written memory before it set the event.
            self._state(commands).planner.forget()
        self._add_step(commands, barrier)

    def _add_step(self, commands: int, step: BarrierStep | EventStep) -> None:
        if self._sink.candidates is not None:
            self.recording_of(commands).steps.append(step)

    def on_dispatch(self, commands: int, x: int, y: int, z: int, has_base: int) -> None:
        refusal = "its first workgroup is not the origin, which a case cannot say" * bool(has_base)
        self._dispatch(commands, (x, y, z), refusal)

    def on_dispatch_indirect(self, commands: int, handle: int, offset: int) -> None:
        buffer = self._resources.buffers.get(handle)
        if buffer and buffer.is_copyable and offset + GRID.size <= buffer.size:
            self._dispatch(commands, grid_memory(BufferRange(buffer, offset, GRID.size)))
        else:
            self._dispatch(commands, (0, 0, 0), "its grid cannot be copied")

    def _dispatch(self, commands: int, grid: Grid | BoundMemory, refusal: str = "") -> None:
        recording, state = self.recording_of(commands), self._state(commands)
        with self.answering() as words:
            refusal = (
                self._filter(recording, state) or refusal or _CONDITIONAL * state.is_conditional
            )
            if not refusal:
                try:
                    recording.steps.append(self._plan(recording, state, grid, words))
                except (UncapturableError, Error) as error:
                    refusal = str(error)
            if refusal:
                words.clear()
                state.planner.forget()
                recording.steps.append(RecordedDispatch(recording.kernel, None, (), refusal))

    def _count_match(self, state: _RecordingState, kernel: str) -> bool:
        matches = self.census.matches(kernel)
        state.matches += matches
        self._unsubmitted += matches
        return matches

    def _filter(self, recording: CommandRecording[SnapshotProbe], state: _RecordingState) -> str:
        """Return a reason to copy nothing if a dispatch is not expected to be chosen.

        Its number is known only when it is submitted. If it then is chosen, the user sees this.
        """
        if not self._count_match(state, recording.kernel.name):
            return "it was named only after it had been recorded: leave out --kernel"
        if self.census.is_after_last(state.matches):
            return "it was recorded after the last that --count allows"
        # One that may run again will have later numbers, so it is copied while there is room.
        is_roomy = not recording.runs_once and self.blocks.busy_bytes < self.blocks.limit // 2
        if self.census.is_before_first(self._unsubmitted) and not is_roomy:
            return "it was submitted after others that were recorded later: lower --skip"
        return ""

    def _plan(
        self,
        recording: CommandRecording[SnapshotProbe],
        state: _RecordingState,
        grid: Grid | BoundMemory,
        words: list[int],
    ) -> RecordedDispatch[SnapshotProbe]:
        """Add the commands around a dispatch to `words`, and return the dispatch."""
        kernel, sets = self._sink.modules.reflect(recording.kernel), dict(state.bound.sets)
        bound = find_arguments(kernel, sets, state.bound.push, self._resources)
        if not bound.all_memory:
            raise UncapturableError("it has no memory, so a case could expect nothing of it")
        probe = SnapshotProbe(bound, grid, (), (), sets, versions_of(sets))
        outputs = [each for each in bound.all_memory if each.memory.is_written]
        recording.prepare_marker()
        first, second = [int(LayerCommand.BARRIER)], [int(LayerCommand.BARRIER)]
        before = state.planner.copy(probe.inputs, first)
        for storage, start, size, *_ in (each.memory for each in outputs):
            state.planner.forget(storage, start, size)
        after = state.planner.copy(outputs, second)
        if held := [x for each in probe.inputs if each.is_speculative for x in each.objects()]:
            self._held.setdefault(recording, set()).update(held)
        recording.mark(first)
        end = recording.mark(second)
        words += *first, LayerCommand.OWN_COMMAND, *second
        return RecordedDispatch(
            recording.kernel, probe._replace(before=before, after=after), (end,)
        )

    def prepare_submit(
        self, recorded: RecordedDispatch[SnapshotProbe]
    ) -> RecordedDispatch[SnapshotProbe]:
        probe = recorded.probe
        if probe is None or versions_of(probe.sets) == probe.versions:
            return recorded
        try:
            kernel = self._sink.modules.reflect(recorded.kernel)
            now = find_arguments(kernel, probe.sets, probe.bound.push, self._resources)
        except (UncapturableError, Error) as error:
            return recorded.refused(str(error))
        settled = {NO_SET, *(n for n, each in probe.sets.items() if each and each.is_pushed)}
        if descriptors_of(now, settled) != descriptors_of(probe.bound, settled):
            return recorded.refused("its descriptors were updated after it had been recorded")
        return recorded

    def note_step(self, queue: int, step: SubmittedDispatch[SnapshotProbe] | SyncStep) -> None:
        if self._sink.candidates is None:
            return
        if isinstance(step, SubmittedDispatch):
            self._order.add_step(queue, DispatchStep(step.number, uses_of(step.probe)))
        else:
            self._order.add_step(queue, step)

    def save_finished(self, dispatch: SubmittedDispatch[SnapshotProbe], read: ReadResult) -> None:
        probe = dispatch.probe
        record = record_of(probe, CopyReader(read), probe.before, [*probe.before, *probe.after])
        self._sink.save(dispatch, self.device_name, record)

    def save_started(
        self, dispatch: SubmittedDispatch[SnapshotProbe], read: ReadResult | None
    ) -> bool:
        before = dispatch.probe.before if read else self._mapped_inputs(dispatch.probe)
        if before is None:
            return False
        reader = CopyReader(read or functools.partial(self.blocks.read, refreshes=False))
        return self._sink.save(
            dispatch, self.device_name, record_of(dispatch.probe, reader, before)
        )

    def _mapped_inputs(self, probe: SnapshotProbe) -> list[MemoryCopy] | None:
        """Return the inputs of a dispatch that has not started, if all their memory is mapped."""
        copies = []
        for (storage, start, *_), source, texels, _ in probe.inputs:
            if not isinstance(source, bytes):
                assert isinstance(storage, AppMemory)
                mapped, end = storage.mapped, start + source.size
                if not mapped.start <= start < end <= mapped.stop:
                    return None
                data = memoryview(bytearray(source.size))
                self.channel.read_host_memory(storage.host_address + start - mapped.start, data)
                source = bytes(data)
            copies.append(MemoryCopy(storage, start, len(source), source, texels))
        return copies
