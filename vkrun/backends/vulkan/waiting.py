"""Submitting commands and waiting for them, with the least delay."""

import functools
import os
import time

from vkrun.backends.vulkan import generated_constants as vk
from vkrun.backends.vulkan.api import FOREVER, Handle, check, ffi
from vkrun.backends.vulkan.commands import CommandBuffer
from vkrun.backends.vulkan.device import LogicalDevice

# Sleeping and waking costs a short launch a quarter of its time, so those are polled for instead.
_POLLING_SECONDS = 150e-6
_POLLS = range(200)  # A poll takes about a microsecond; counting them spares reading the clock.
_RUNS_BETWEEN_FENCES = 1024  # A driver or a layer may keep a record of each run until a fence.
_ACTION = "run the kernel"
_give_way = getattr(os, "sched_yield", int)


class Waiter:
    """Submits one command buffer at a time, and waits for it.

    On a driver that signals fences late, commands end by setting an event, and a rerun watches
    that instead. The results can then be read, but nothing that the commands use may be changed
    or destroyed until `settle`.
    """

    def __init__(self, device: LogicalDevice, queue: Handle) -> None:
        self._device, self._queue, call = device, queue, device.call
        self._fence = fence = device.create("Fence")
        self._event = event = (
            device.create("Event") if device.adapter.quirks.signals_fences_late else 0
        )
        self._unfenced = 0
        self.was_cut_short = False  # After an interrupt, a kernel may still be running.
        self.is_lost = False
        fences = device.handle, 1, ffi.new("VkFence *", fence)
        self._submit = call.QueueSubmit
        self._reset_fence = functools.partial(call.ResetFences, *fences)
        self._wait_for_fence = functools.partial(call.WaitForFences, *fences, 1)
        self._reset_event = functools.partial(call.ResetEvent, device.handle, event)
        self._event_status = functools.partial(call.GetEventStatus, device.handle, event)

    def begin(self, commands: CommandBuffer) -> None:
        """Start recording commands that will be passed to `rerun`."""
        check(self.settle(), _ACTION)
        commands.begin(overlapping=bool(self._event))

    def end(self, commands: CommandBuffer) -> None:
        commands.publish()
        if self._event:
            stage = vk.PIPELINE_STAGE_ALL_COMMANDS_BIT
            self._device.call.CmdSetEvent(commands.handle, self._event, stage)
        commands.end()

    def run(self, commands: CommandBuffer) -> None:
        wait, now = self._wait_for_fence, time.perf_counter
        self.was_cut_short = True
        try:
            result = self._reset_fence() or self._submit(
                self._queue, 1, commands.submission, self._fence
            )
            if not result:
                deadline, result = now() + _POLLING_SECONDS, vk.TIMEOUT
                while result == vk.TIMEOUT and commands.is_short and now() < deadline:
                    _give_way()
                    result = wait(0)
                if result == vk.TIMEOUT:
                    result = wait(FOREVER)
                    commands.is_short = now() < deadline
        except BaseException:  # Interrupted: the device may still be using the caller's memory.
            self._device.call.QueueWaitIdle(self._queue)
            raise
        if result:
            self._fail(result)
        self._unfenced, self.was_cut_short = 0, False

    def rerun(self, commands: CommandBuffer) -> None:
        """Run commands again, which must use none of the caller's own memory."""
        if not (commands.is_short and self._event and self._unfenced < _RUNS_BETWEEN_FENCES):
            return self.run(commands)
        self._unfenced += 1
        self.was_cut_short = True
        if result := self._reset_event() or self._submit(self._queue, 1, commands.submission, 0):
            self._fail(result)
        for _ in _POLLS:
            _give_way()
            if self._event_status() == vk.EVENT_SET:
                self.was_cut_short = False
                return None
        commands.is_short = False
        return check(self.settle(), _ACTION)

    def settle(self) -> int:
        """Wait until the driver has let go of all that was run. Gives the driver's status."""
        if not (self._unfenced or self.was_cut_short):
            return vk.SUCCESS
        result: int = self._device.call.QueueWaitIdle(self._queue)
        self._unfenced, self.was_cut_short = 0, False
        self.is_lost |= result == vk.ERROR_DEVICE_LOST
        return result

    def _fail(self, result: int) -> None:
        self.is_lost |= result == vk.ERROR_DEVICE_LOST
        check(result, _ACTION)

    def close(self) -> None:
        self._device.destroy("Fence", self._fence)
        self._device.destroy("Event", self._event)
