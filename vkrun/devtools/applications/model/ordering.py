"""Finding the dispatches whose bound ranges overlap while nothing orders them.

These are only candidates for a missing barrier, since a kernel need not touch all that is bound.
A barrier orders a read if it makes one stage wait for the other. For a write it must also name the
write in its source access mask, and cover the bytes. A semaphore and a wait on the host order all
the work before them. A submit alone orders nothing. Destination access masks are not judged.
"""

import bisect
import collections
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from vkrun.devtools.applications import generated_vulkan as vk
from vkrun.devtools.applications.model.sync_steps import (
    COMPUTE,
    INDIRECT,
    BarrierStep,
    BoundUse,
    DispatchStep,
    EventStep,
    SignalStep,
    SyncStep,
    WaitStep,
    destination_stages,
)

Clock = dict[int, int]  # For each queue, the serial number up to which its work is covered.


@dataclasses.dataclass(eq=False)
class _Signal:
    """A signal of a fence, a semaphore or an event. It has a clock once its queue has got there."""

    queue: int
    value: int = 0
    clock: Clock | None = None


@dataclasses.dataclass(eq=False)
class _Semaphore:
    """A semaphore, and its signals that the host has not yet seen, in the order of their values."""

    is_timeline: bool = False
    seen: int = 0
    signals: list[_Signal] = dataclasses.field(default_factory=list)

    def first_from(self, value: int) -> _Signal | None:
        position = bisect.bisect_left(self.signals, value, key=lambda each: each.value)
        return self.signals[position] if position < len(self.signals) else None


class _Wait(NamedTuple):
    """A queue's wait for a semaphore."""

    semaphore: _Semaphore
    value: int
    stages: int


class _SharedUse(NamedTuple):
    """Equal uses by several dispatches that have no barrier between them."""

    serial: int
    queue: int
    use: BoundUse
    dispatches: list[int]


class _OpenUse(NamedTuple):
    """A part of an earlier use, and the stages of one queue that are ordered after it."""

    shared: _SharedUse
    start: int
    end: int
    ordered: int = 0


class BarrierCandidate(NamedTuple):
    """A range in which a dispatch may conflict with the first `earlier_count` in `earlier`."""

    earlier: list[int]
    earlier_count: int
    earlier_use: BoundUse
    later: int
    later_use: BoundUse
    start: int
    end: int


class _QueueState:
    """The steps that a queue has yet to take, and the earlier uses that its work may race with."""

    def __init__(self) -> None:
        self.pending = collections.deque[DispatchStep | BarrierStep | _Signal | _Wait]()
        self.clock: Clock = {}
        self.open: list[_OpenUse] = []
        # Writes that only the read of an indirect grid can still race with. There are many.
        self.open_to_grids: list[_OpenUse] = []
        self.imported = 0  # The last serial number of another queue's that `open` has been given.


class OrderTracker:
    """Follows the queues of one device, and collects `candidates`."""

    def __init__(self, candidates: list[BarrierCandidate]) -> None:
        self._candidates = candidates
        self._queues = collections.defaultdict[int, _QueueState](_QueueState)
        self._serial = 0
        self._unfinished: list[_SharedUse] = []  # Those that the host has not seen end.
        self._mergeable: dict[tuple[int, BoundUse], _SharedUse] = {}
        self._semaphores = collections.defaultdict[int, _Semaphore](_Semaphore)
        self._fences: dict[int, _Signal] = {}
        self._events: dict[int, _Signal] = {}

    def destroy(self, kind: int, handle: int) -> None:
        if kind == vk.OBJECT_TYPE_SEMAPHORE:
            self._semaphores.pop(handle, None)

    def add_step(self, queue: int, step: DispatchStep | SyncStep) -> None:
        """Add a step to the submit that is being reported."""
        if isinstance(step, EventStep):
            self._events[step.event] = _Signal(queue)
            self._queues[queue].pending.append(self._events[step.event])
        elif isinstance(step, WaitStep):
            self._add_wait(queue, *step)
        elif isinstance(step, SignalStep):
            self._add_signal(queue, *step)
        else:
            self._queues[queue].pending.append(step)

    def end_submit(self, queue: int, fence: int) -> None:
        if fence:
            self._fences[fence] = _Signal(queue)
            self._queues[queue].pending.append(self._fences[fence])
        self._advance()

    def finish(self) -> None:
        """Take the steps that still wait for a signal which was never seen."""
        self.on_saw_idle(0)

    def on_semaphore(self, handle: int, is_timeline: int, value: int) -> None:
        self._semaphores[handle] = _Semaphore(bool(is_timeline), value)

    def _add_wait(self, queue: int, handle: int, value: int, stages: int) -> None:
        semaphore = self._semaphores[handle]
        if (
            not semaphore.is_timeline
        ):  # It waits for the last signal, unless that came from outside.
            signals, semaphore.signals = semaphore.signals[-1:], []
            semaphore, value = _Semaphore(signals=signals), len(signals)
        self._queues[queue].pending.append(_Wait(semaphore, value, destination_stages(stages)))

    def _add_signal(self, queue: int, handle: int, value: int) -> None:
        semaphore = self._semaphores[handle]
        if not semaphore.is_timeline:
            semaphore.signals, value = [], 1
        bisect.insort(semaphore.signals, signal := _Signal(queue, value), key=lambda x: x.value)
        self._queues[queue].pending.append(signal)

    def on_host_signal(self, handle: int, value: int) -> None:
        signal = _Signal(0, value, {})
        bisect.insort(self._semaphores[handle].signals, signal, key=lambda each: each.value)
        self._advance()

    def on_saw_semaphore(self, handle: int, value: int) -> None:
        semaphore = self._semaphores[handle]
        if value > semaphore.seen:
            reached = semaphore.first_from(value)
            value = reached.value if reached else value
            self._observe([each for each in semaphore.signals if each.value <= value])
            semaphore.signals = [each for each in semaphore.signals if each.value > value]
            semaphore.seen = value
            self._advance()

    def on_saw_fence(self, handle: int) -> None:
        if signal := self._fences.pop(handle, None):
            self._observe([signal])

    def on_saw_event(self, handle: int) -> None:
        if signal := self._events.get(handle):
            self._observe([signal])

    def on_saw_idle(self, queue: int) -> None:
        signals = [_Signal(each) for each in self._queues if queue in (0, each)]
        for signal in signals:
            self._queues[signal.queue].pending.append(signal)
        self._observe(signals)

    def _observe(self, signals: Sequence[_Signal]) -> None:
        """Forget the work before these signals, which the host has seen: nothing races with it."""
        self._advance()
        ended: Clock = {}
        for signal in signals:
            while signal.clock is None:  # What it waits for was signalled from outside.
                self._queues[signal.queue].pending.popleft()
                self._advance()
            _merge(ended, signal.clock)

        def is_running(shared: _SharedUse) -> bool:
            return shared.serial > ended.get(shared.queue, 0)

        self._mergeable.clear()
        self._unfinished = list(filter(is_running, self._unfinished))
        for state in self._queues.values():
            state.open = [each for each in state.open if is_running(each.shared)]
            state.open_to_grids = [x for x in state.open_to_grids if is_running(x.shared)]

    def _advance(self) -> None:
        """Take every step that no semaphore holds back. A wait may come before its signal."""
        has_moved = True
        while has_moved:
            has_moved = False
            for queue, state in self._queues.items():
                if state.pending:
                    self._import_uses(queue, state)
                while state.pending and self._take(queue, state, state.pending[0]):
                    state.pending.popleft()
                    has_moved = True
                    state.imported = self._serial

    def _import_uses(self, queue: int, state: _QueueState) -> None:
        first = bisect.bisect_right(self._unfinished, state.imported, key=lambda x: x.serial)
        others = [each for each in self._unfinished[first:] if each.queue != queue]
        state.open += [_OpenUse(each, each.use.start, each.use.end) for each in others]
        state.imported = self._serial
        self._mergeable.clear()

    def _take(
        self, queue: int, state: _QueueState, step: DispatchStep | BarrierStep | _Signal | _Wait
    ) -> bool:
        """Take one step, and return whether it could be taken."""
        if isinstance(step, DispatchStep):
            self._dispatch(queue, state, step)
            return True
        self._mergeable.clear()
        if isinstance(step, _Signal):
            step.clock = {**state.clock, queue: self._serial}
        elif isinstance(step, BarrierStep):
            self._barrier(queue, state, step)
        elif step.value > step.semaphore.seen:
            signal = step.semaphore.first_from(step.value)
            if signal is None or signal.clock is None:
                return False
            self._wait(state, signal.clock, step.stages)
        return True

    def _dispatch(self, queue: int, state: _QueueState, step: DispatchStep) -> None:
        self._serial += 1
        uses = list(dict.fromkeys(step.uses))
        for use in uses:
            earlier = state.open + state.open_to_grids if use.stage == INDIRECT else state.open
            for (_, _, other, dispatches), start, end, _ in earlier:
                if other.storage is use.storage and (use.writes or other.writes):
                    start, end = max(start, use.start), min(end, use.end)
                    if start < end:
                        pair = dispatches, len(dispatches), other, step.number, use
                        self._candidates.append(BarrierCandidate(*pair, start, end))
        for use in uses:
            if (shared := self._mergeable.get((queue, use))) is None:
                shared = self._mergeable[queue, use] = _SharedUse(self._serial, queue, use, [])
                self._unfinished.append(shared)
                state.open.append(_OpenUse(shared, use.start, use.end))
            shared.dispatches.append(step.number)

    def _barrier(self, queue: int, state: _QueueState, barrier: BarrierStep) -> None:
        last = self._serial
        if barrier.event:
            signal = self._events.get(barrier.event)
            last = (signal.clock or {}).get(queue, 0) if signal else 0
        if barrier.destination & INDIRECT and barrier.source & ~INDIRECT:
            state.open_to_grids = [x for x in state.open_to_grids if x.shared.serial > last]
        parts = []
        for each in state.open:
            serial, own_queue, use, _ = each.shared
            is_chained = barrier.source & each.ordered
            is_named = own_queue == queue and barrier.source & use.stage
            ordered = each._replace(ordered=each.ordered | barrier.destination)
            if serial > last or not (is_chained or is_named):
                parts.append(each)
            elif is_chained or not use.writes:
                parts.append(ordered)
            else:
                parts += _split(each, ordered, barrier) if barrier.flushes_writes else [each]
        _keep_open(state, parts)

    def _wait(self, state: _QueueState, clock: Clock, stages: int) -> None:
        _merge(state.clock, clock)

        def is_covered(each: _OpenUse) -> bool:
            return each.shared.serial <= clock.get(each.shared.queue, 0)

        if stages & INDIRECT:
            state.open_to_grids = [each for each in state.open_to_grids if not is_covered(each)]
        parts = [x._replace(ordered=x.ordered | stages) if is_covered(x) else x for x in state.open]
        _keep_open(state, parts)


def _merge(clock: Clock, other: Clock) -> None:
    for queue, serial in other.items():
        clock[queue] = max(clock.get(queue, 0), serial)


def _split(write: _OpenUse, ordered: _OpenUse, barrier: BarrierStep) -> list[_OpenUse]:
    """Return the parts of a write: as `ordered` where the barrier covers it, and else as it was."""
    if barrier.ranges is None:
        return [ordered]
    for storage, start, end in barrier.ranges:  # No two have the same storage.
        start, end = max(start, write.start), min(end, write.end)
        if storage is write.shared.use.storage and start < end:
            covered = ordered._replace(start=start, end=end)
            parts = write._replace(end=start), covered, write._replace(start=end)
            return [each for each in parts if each.start < each.end]
    return [write]


def _keep_open(state: _QueueState, parts: list[_OpenUse]) -> None:
    state.open = [each for each in parts if not each.ordered & COMPUTE]
    state.open_to_grids += [
        x for x in parts if x.ordered & (COMPUTE | INDIRECT) == COMPUTE and x.shared.use.writes
    ]
