"""The one queue: work in program order, submitted in batches."""

import time
from collections import deque
from collections.abc import Callable

from vkrun.backends.vulkan import generated_constants as vk
from vkrun.backends.vulkan.api import FOREVER, check, ffi
from vkrun.backends.vulkan.commands import CommandBuffer
from vkrun.backends.vulkan.device import LogicalDevice

_BATCH_LENGTH = 64  # The device works on one batch while the next is recorded.
_BATCHES_IN_FLIGHT = 8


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
        batch, self._open = self._open, None
        if batch is not None:
            batch.commands.end()
            self._submit(batch, batch.commands)

    def enqueue(self, commands: CommandBuffer) -> None:
        """Submit finished commands behind all that is queued, without waiting."""
        self.flush()
        self._submit(self._take_batch(), commands)

    def run(self, commands: CommandBuffer) -> None:
        """Submit finished commands behind all that is queued, and wait."""
        if self._open or self._in_flight:
            self.finish()
        call, device, fence = self._call, self._device.handle, self._fence
        try:
            result = (
                call.ResetFences(device, 1, fence)
                or call.QueueSubmit(self._handle, 1, commands.submission, fence[0])
                or call.WaitForFences(device, 1, fence, 1, FOREVER)
            )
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

    def _submit(self, batch: _Batch, commands: CommandBuffer) -> None:
        check(self._call.ResetFences(self._device.handle, 1, batch.fence), "queue work")
        check(
            self._call.QueueSubmit(self._handle, 1, commands.submission, batch.fence[0]),
            "queue work",
        )
        self._in_flight.append(batch)

    def _retire_oldest(self) -> None:
        batch = self._in_flight[0]
        result = self._call.WaitForFences(self._device.handle, 1, batch.fence, 1, FOREVER)
        self._in_flight.popleft()
        batch.length = 0
        batch.commands.reset()  # Some drivers hold on to what was recorded until then.
        self._spare.append(batch)
        _drain(batch.afterwards)
        check(result, "finish queued work")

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
