"""The one queue: work in program order, submitted in batches."""

import itertools
import operator
import os
import time
from collections import deque
from collections.abc import Callable

from vkrun.backends.vulkan import generated_constants as vk
from vkrun.backends.vulkan.api import FOREVER, check, ffi
from vkrun.backends.vulkan.commands import CommandBuffer
from vkrun.backends.vulkan.device import LogicalDevice
from vkrun.errors import DeviceError

_BATCH_LENGTH = 128  # The device works on one batch while the next is recorded.
_BATCHES_IN_FLIGHT = 8
# Sleeping and waking costs a short launch a quarter of its time, so those are polled for instead.
_POLLING_SECONDS = 150e-6
_give_way = getattr(os, "sched_yield", int)


class _Batch:
    def __init__(self, device: LogicalDevice, commands: CommandBuffer) -> None:
        self.commands = commands
        self.fence = ffi.new("VkFence *", device.create("Fence"))
        self.length = 0
        self.afterwards: list[Callable[[], None]] = []


class Queue:
    def __init__(self, device: LogicalDevice) -> None:
        self._device, self._call = device, device.call
        handle = ffi.new("VkQueue *")
        device.call.GetDeviceQueue(device.handle, device.family, 0, handle)
        self._handle = handle[0]
        self._pool = device.create(
            "CommandPool",
            flags=vk.COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT,
            queueFamilyIndex=device.family,
        )
        self._fence = ffi.new("VkFence *", device.create("Fence"))
        self._batches: list[_Batch] = []
        self._spare: list[_Batch] = []
        self._in_flight: deque[_Batch] = deque()
        self._open: _Batch | None = None
        self._failure = 0

    def command_buffer(self) -> CommandBuffer:
        return CommandBuffer(self._device, self._pool)

    def batch(self) -> CommandBuffer:
        """Where to record the next piece of queued work."""
        batch = self._open
        if batch is None or batch.length >= _BATCH_LENGTH:
            self.flush()
            batch = self._take_batch()
            batch.commands.begin()
            self._open = batch
        batch.length += 1
        return batch.commands

    def flush(self) -> None:
        if batch := self._open:
            ending = self._call.EndCommandBuffer, batch.commands.handle
            self._submit(batch, batch.commands, ending, (setattr, self, "_open", None))
        self._check(0)

    def enqueue(self, commands: CommandBuffer) -> None:
        """Submit finished commands behind all that is queued, without waiting."""
        self.flush()
        self._submit(self._take_batch(), commands)

    def run(self, commands: CommandBuffer) -> None:
        """Submit finished commands behind all that is queued, and wait."""
        if self._open or self._in_flight or self._failure:
            self.finish()
        call, device, fence = self._call, self._device.handle, self._fence
        wait, now = call.WaitForFences, time.perf_counter
        try:
            result = call.ResetFences(device, 1, fence) or call.QueueSubmit(
                self._handle, 1, commands.submission, fence[0]
            )
            if not result:
                deadline, result = now() + _POLLING_SECONDS, vk.TIMEOUT
                while result == vk.TIMEOUT and commands.is_short and now() < deadline:
                    _give_way()
                    result = wait(device, 1, fence, 1, 0)
                if result == vk.TIMEOUT:
                    result = wait(device, 1, fence, 1, FOREVER)
                    commands.is_short = now() < deadline
        except BaseException:  # Interrupted: the device may still be using the caller's memory.
            call.QueueWaitIdle(self._handle)
            raise
        if result:
            check(result, "run the kernel")

    def run_timed(self, commands: CommandBuffer) -> tuple[float, float]:
        """As `run`; the seconds that the submit and the wait took."""
        self.finish()
        start = time.perf_counter()
        try:
            self.enqueue(commands)
            submitted = time.perf_counter()
        finally:
            self.finish()
        return submitted - start, time.perf_counter() - submitted

    def finish(self) -> None:
        self.flush()
        while self._in_flight:
            self._retire_oldest()

    def afterwards(self, action: Callable[[], None]) -> None:
        """Do something once all that is queued now has run."""
        batch = self._open or (self._in_flight[-1] if self._in_flight else None)
        if batch:
            batch.afterwards.append(action)
        else:
            action()

    def reclaim(self) -> None:
        """Wait, if that frees anything."""
        if any(batch and batch.afterwards for batch in (self._open, *self._in_flight)):
            self.finish()

    def _take_batch(self) -> _Batch:
        if len(self._in_flight) >= _BATCHES_IN_FLIGHT:
            self._retire_oldest()
        if not self._spare:
            self._batches.append(_Batch(self._device, self.command_buffer()))
            return self._batches[-1]
        return self._spare.pop()

    def _submit(self, batch: _Batch, commands: CommandBuffer, *first: tuple[object, ...]) -> None:
        """The steps run as one call into C, so that no KeyboardInterrupt can fall between them."""
        steps = [
            *first,
            (self._call.ResetFences, self._device.handle, 1, batch.fence),
            (self._call.QueueSubmit, self._handle, 1, commands.submission, batch.fence[0]),
            (self._in_flight.append, batch),
        ]
        self._check(next(filter(None, itertools.starmap(operator.call, steps)), 0))

    def _retire_oldest(self) -> None:
        batch = self._in_flight[0]
        self._check(self._call.WaitForFences(self._device.handle, 1, batch.fence, 1, FOREVER))
        self._in_flight.popleft()
        batch.length = 0
        batch.commands.reset()  # Some drivers hold on to what was recorded until then.
        _drain(batch.afterwards)
        self._spare.append(batch)

    def _check(self, result: int) -> None:
        """Once queued work is lost no buffer can be trusted, so the failure stays."""
        self._failure = self._failure or result
        if self._failure:
            name = vk.RESULT_NAMES.get(self._failure, self._failure)
            raise DeviceError(f"queued work was lost ({name}): open a new device")

    def close(self) -> None:
        """Wait for what was submitted. The rest is dropped: nobody could see its results."""
        self._call.QueueWaitIdle(self._handle)
        for batch in self._batches:
            batch.commands.reset()
        for batch in (*self._in_flight, *self._batches):
            _drain(batch.afterwards)
        for fence in (self._fence, *(batch.fence for batch in self._batches)):
            self._device.destroy("Fence", fence[0])
        self._device.destroy("CommandPool", self._pool)


def _drain(actions: list[Callable[[], None]]) -> None:
    due, actions[:] = actions[:], []
    for action in due:
        action()
