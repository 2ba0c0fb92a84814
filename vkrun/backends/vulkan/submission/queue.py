"""The device's one queue, which takes work in program order and submits it in batches."""

import _thread
import functools
import itertools
import operator
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from vkrun.backends.flush_thread import FlushThread
from vkrun.backends.vulkan.driver import generated_constants as vk
from vkrun.backends.vulkan.driver.api import FOREVER, NULL, check, ffi, new
from vkrun.backends.vulkan.driver.device import LogicalDevice
from vkrun.backends.vulkan.resources.memory import MemoryUse
from vkrun.backends.vulkan.submission.commands import CommandBuffer
from vkrun.backends.vulkan.submission.wait_policy import yield_core
from vkrun.backends.vulkan.submission.waiter import Waiter
from vkrun.base.errors import DeviceError

_BATCH_LENGTH = 128  # The device works on one batch while the next is filled.
_BATCHES_IN_FLIGHT = 8
_BATCHES_KEPT = 24
_SHORT_COMMAND_SECONDS = 1e-4  # Polling for longer commands would take a core from them.
_BURST_SECONDS = 5e-4  # Steps this soon after a submit are collected, since more are likely.

# A function, and what it takes after the command buffer. Equal steps record equal commands: plans
# and slices compare by identity, so a step that names a destroyed one never comes again.
_Call = tuple[Any, ...]
Action = Callable[[], None]


class _Submission:
    """A command buffer with its fence, and what is to be destroyed once it has run."""

    def __init__(self, commands: CommandBuffer) -> None:
        self.commands = commands
        self.fence = ffi.new("VkFence *")
        self.steps: list[_Call] | None = None  # What `commands` holds.
        # The uses of memory that no barrier has followed, before and after those steps.
        self.before: frozenset[MemoryUse] = frozenset()
        self.after: frozenset[MemoryUse] = frozenset()
        self.length = 0  # How many commands were last submitted with its fence.
        self.deferred: deque[Action] = deque()

    def forget(self) -> None:
        self.steps = None
        self.commands.reset()  # Some drivers hold on to what was recorded until then.


class Queue:
    """Collects steps into batches, and reuses a recorded command buffer when a batch repeats.

    A step for an idle device is submitted at once. Those that follow go when the batch is full,
    when something waits for them, or when the device has become idle.
    """

    def __init__(self, device: LogicalDevice, mutex: _thread.LockType) -> None:
        self._device, self._call = device, device.call
        handle = ffi.new("VkQueue *")
        device.call.GetDeviceQueue(device.handle, device.family, 0, handle)
        self._handle = handle[0]
        self._pool = device.create(
            "CommandPool",
            flags=vk.COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT,
            queueFamilyIndex=device.family,
        )
        self.waiter = Waiter(device, self._handle)
        self._steps: list[_Call] = []
        self._further_dispatches = 0  # Those in `_steps` beyond one for each step.
        self._deferred: deque[Action] = deque()
        self._batches: list[_Submission] = []
        self._spare: list[_Submission] = []  # The one that has been unused for longest comes first.
        self._in_flight: deque[_Submission] = deque()
        self._failure = 0
        self._hazards: frozenset[MemoryUse] = frozenset()  # Those that submitted work has left.
        self._submitted_at = 0.0
        self._are_short = True  # Whether the commands of the last batch were worth polling for.
        self._flush_thread = FlushThread(mutex, self._flush_if_idle)

    @property
    def is_lost(self) -> bool:
        return bool(self._failure) or self.waiter.is_lost

    def command_buffer(self) -> CommandBuffer:
        return CommandBuffer(self._device, self._pool)

    def add(self, *step: object) -> None:
        """Queue a step. What it refers to must be destroyed through `defer`."""
        if len(self._steps) + self._further_dispatches >= _BATCH_LENGTH or self._failure:
            self.flush()
        self._steps.append(step)
        if len(self._steps) == 1:
            in_burst = self._in_flight and time.perf_counter() < self._submitted_at + _BURST_SECONDS
            if not in_burst and self._is_idle():
                self.flush()
            elif not self._flush_thread.is_watching:
                self._flush_thread.watch()

    def _is_idle(self) -> bool:
        if not self._in_flight:
            return True
        status = self._call.GetFenceStatus(self._device.handle, self._in_flight[-1].fence[0])
        return bool(status != vk.NOT_READY)

    def _flush_if_idle(self) -> bool:
        has_steps = bool(self._steps)
        if has_steps and self._is_idle():
            self.flush()
        return has_steps

    def add_sequence(self, dispatches: int, *step: object) -> None:
        """Queue a step of many dispatches. They all count towards the length of the batch."""
        self.add(*step)
        self._further_dispatches += dispatches - 1 if self._steps else 0

    def flush(self) -> None:
        self._check(0)
        if self._steps:
            batch = self._take_batch(self._steps)
            if batch.steps is None:
                self._record(batch)
            hand_over = batch.deferred.extend, self._deferred
            clear_steps = (self._steps.clear,), (self._deferred.clear,)
            keep_hazards = setattr, self, "_hazards", batch.after
            self._submit(batch, batch.commands, hand_over, keep_hazards, *clear_steps)
        self._further_dispatches = 0

    def enqueue(self, commands: CommandBuffer) -> None:
        """Submit commands that begin and end with a barrier, behind all that is queued."""
        self.flush()
        self._submit(self._take_batch(None), commands)
        self._hazards = frozenset()

    def is_busy(self) -> bool:
        return bool(self._steps or self._in_flight or self._failure or self.waiter.was_interrupted)

    def idle_waiter(self) -> Waiter:
        """Wait for queued work, and return the waiter, which runs commands at once."""
        if self.is_busy():
            self.finish()
        return self.waiter

    def run_timed(self, commands: CommandBuffer) -> tuple[float, float]:
        """Submit and wait, and return the seconds that each of the two took."""
        self.finish()
        start = time.perf_counter()
        try:
            self.enqueue(commands)
            submitted = time.perf_counter()
        finally:
            self.finish()
        return submitted - start, time.perf_counter() - submitted

    def finish(self) -> None:
        if self.waiter.was_interrupted:
            self._check(self.waiter.wait_until_idle())
        self.flush()
        while self._in_flight:
            self._retire_oldest()
        self._hazards = frozenset()  # A submit sees all that was finished before it.

    def advance(self) -> bool:
        """Wait for the oldest batch. Return False if there is none."""
        self.flush()
        if has_any := bool(self._in_flight):
            self._retire_oldest()
        return has_any

    def defer(self, action: Action) -> None:
        """Run an action that destroys something, once all that is queued now has run."""
        if self._steps:
            self._deferred.append(action)
        elif self._in_flight:
            self._in_flight[-1].deferred.append(action)
        else:
            self._failure = self._failure or self.waiter.wait_until_idle()
            action()

    def reclaim(self) -> None:
        """Wait for queued work, if something is to be freed after it."""
        if self._deferred or any(batch.deferred for batch in self._in_flight):
            self.finish()

    def _take_batch(self, steps: list[_Call] | None) -> _Submission:
        """Return a spare batch that holds these steps, or else an empty one."""
        if len(self._in_flight) >= _BATCHES_IN_FLIGHT:
            self._retire_oldest()
        for wanted in steps, None:
            for batch in self._spare:
                if batch.steps == wanted and (wanted is None or batch.before == self._hazards):
                    return batch
        if len(self._batches) < _BATCHES_KEPT or not self._spare:
            batch, info = _Submission(self.command_buffer()), new("FenceCreateInfo")
            self._batches.append(batch)  # This comes first, so an interrupt loses no fence.
            check(self._call.CreateFence(self._device.handle, info, NULL, batch.fence), "queue")
            self._spare.insert(0, batch)
        self._spare[0].forget()
        return self._spare[0]

    def _record(self, batch: _Submission) -> None:
        commands = batch.commands
        commands.begin(after=self._hazards)
        for record, *arguments in self._steps:
            record(commands, *arguments)
        commands.end(clears_hazards=False)
        batch.before, batch.after = self._hazards, commands.hazards.frozen()
        batch.steps = self._steps.copy()

    def _submit(self, batch: _Submission, commands: CommandBuffer, *first: _Call) -> None:
        batch.length, submit = commands.length, self._call.QueueSubmit
        calls = [
            *first,
            (self._spare.remove, batch),
            (self._call.ResetFences, self._device.handle, 1, batch.fence),
            (submit, self._handle, 1, commands.submission, batch.fence[0]),
            (self._in_flight.append, batch),
        ]
        for part in commands.earlier_submissions:
            calls.insert(-2, (submit, self._handle, 1, part, 0))
        self._check(_uninterrupted(calls))
        self._submitted_at = time.perf_counter()

    def _retire_oldest(self) -> None:
        batch = self._in_flight[0]
        self._check(self._wait_for(batch))
        _uninterrupted([(self._in_flight.remove, batch), (self._spare.append, batch)])
        _drain(batch.deferred)

    def _wait_for(self, batch: _Submission) -> int:
        wait = functools.partial(self._call.WaitForFences, self._device.handle, 1, batch.fence, 1)
        now, poll_seconds = time.perf_counter, _SHORT_COMMAND_SECONDS * batch.length
        polls, start = self._are_short and self._device.adapter.quirks.gains_from_yielding, now()
        while polls and wait(0) == vk.TIMEOUT and now() < start + poll_seconds:
            yield_core()
        result: int = wait(FOREVER)
        # Sleeping slows short commands too, so they get some slack to count as short again.
        self._are_short = now() < start + poll_seconds * (1 if polls else 3)
        return result

    def _check(self, result: int) -> None:
        """Raise if this or any earlier status is a failure, after which no buffer is trusted."""
        self._failure = self._failure or result
        if self._failure:
            name = vk.RESULT_NAMES.get(self._failure, self._failure)
            raise DeviceError(f"queued work was lost ({name}): open a new device")

    def close(self) -> None:
        """Wait for what was submitted. The rest is dropped: nobody could see its results."""
        self._call.QueueWaitIdle(self._handle)
        self._steps.clear()
        self._flush_thread.is_watching = False
        for batch in self._batches:
            batch.forget()
        for batch in (*self._in_flight, *self._batches):
            _drain(batch.deferred)
        _drain(self._deferred)
        for batch in self._batches:
            self._device.destroy("Fence", batch.fence[0])
        self.waiter.close()
        self._device.destroy("CommandPool", self._pool)


def _uninterrupted(calls: list[_Call]) -> int:
    """Call C functions with no chance of a KeyboardInterrupt between them.

    Each returns None or a Vulkan status. The first failure ends them, and is the result.
    """
    return next(filter(None, itertools.starmap(operator.call, calls)), vk.SUCCESS)


def _drain(actions: deque[Action]) -> None:
    while actions:
        actions.popleft()()
