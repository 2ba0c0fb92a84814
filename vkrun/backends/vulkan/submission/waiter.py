"""Submitting commands and waiting for them, with the least delay."""

import functools

from vkrun.backends.vulkan.driver import generated_constants as vk
from vkrun.backends.vulkan.driver.api import FOREVER, Handle, check, ffi
from vkrun.backends.vulkan.driver.device import LogicalDevice
from vkrun.backends.vulkan.submission.commands import CommandBuffer
from vkrun.backends.vulkan.submission.wait_policy import yield_core

_POLLS = range(1000)  # A poll takes about a microsecond; counting them spares reading the clock.
_RUNS_BETWEEN_FENCES = 1024  # A driver or a layer may keep a record of each run until a fence.
_ACTION = "run the kernel"


class Waiter:
    """Submits one command buffer at a time, and waits for it.

    On a driver that signals fences late, commands end by setting an event, and a repeat watches
    that instead. The results can then be read, but nothing that the commands use may be changed
    or destroyed until `wait_until_idle`.
    """

    def __init__(self, device: LogicalDevice, queue: Handle) -> None:
        self._device, self._queue, call = device, queue, device.call
        self._fence = fence = device.create("Fence")
        self._event = event = (
            device.create("Event") if device.adapter.quirks.signals_fences_late else 0
        )
        self._unfenced = 0
        self.was_interrupted = False  # After an interrupt, a kernel may still be running.
        self.is_lost = False
        fences = device.handle, 1, ffi.new("VkFence *", fence)
        self._submit = call.QueueSubmit
        self._reset_fence = functools.partial(call.ResetFences, *fences)
        self._wait_for_fence = functools.partial(call.WaitForFences, *fences, 1)
        self._reset_event = functools.partial(call.ResetEvent, device.handle, event)
        self._event_status = functools.partial(call.GetEventStatus, device.handle, event)

    def begin(self, commands: CommandBuffer) -> None:
        """Start recording commands that may be repeated."""
        check(self.wait_until_idle(), _ACTION)
        commands.begin(overlapping=bool(self._event))

    def end(self, commands: CommandBuffer) -> None:
        commands.barrier_for_host()
        if self._event:
            stage = vk.PIPELINE_STAGE_ALL_COMMANDS_BIT
            self._device.call.CmdSetEvent(commands.handle, self._event, stage)
        commands.end()

    def run(self, commands: CommandBuffer, repeats: bool = False) -> None:
        """Submit commands and wait. `repeats` says that they are unchanged and import nothing."""
        wait_policy = commands.wait_policy
        if not wait_policy.runs_left:
            return wait_policy.run_trial(functools.partial(self._run, commands, repeats))
        wait_policy.runs_left -= 1
        return self._run(commands, repeats, wait_policy.polls)

    def _run(self, commands: CommandBuffer, repeats: bool, polls: bool) -> None:
        self.was_interrupted = True
        if not (polls and repeats and self._event and self._unfenced < _RUNS_BETWEEN_FENCES):
            return self._run_with_fence(commands, polls)
        self._unfenced += 1
        if result := self._reset_event() or self._submit(self._queue, 1, commands.submission, 0):
            self._fail(result)
        status = self._event_status
        for _ in _POLLS:
            yield_core()
            if status() == vk.EVENT_SET:
                self.was_interrupted = False
                return None
        return check(self.wait_until_idle(), _ACTION)

    def _run_with_fence(self, commands: CommandBuffer, polls: bool) -> None:
        wait = self._wait_for_fence
        try:
            if commands.earlier_submissions:
                result = self._reset_fence() or self._submit_in_parts(commands)
            else:
                result = self._reset_fence() or self._submit(
                    self._queue, 1, commands.submission, self._fence
                )
            if not result:
                for _ in _POLLS if polls else ():
                    yield_core()
                    if (result := wait(0)) != vk.TIMEOUT:
                        break
                else:
                    result = wait(FOREVER)
        except BaseException:  # Interrupted: the device may still be using the caller's memory.
            self._device.call.QueueWaitIdle(self._queue)
            raise
        if result:
            self._fail(result)
        self._unfenced, self.was_interrupted = 0, False

    def _submit_in_parts(self, commands: CommandBuffer) -> int:
        """Return the driver's status. A failure after the first part loses the device.

        The work has then half run, so the caller must not try it again.
        """
        for number, part in enumerate((*commands.earlier_submissions, commands.submission)):
            fence = self._fence if part is commands.submission else 0
            if result := self._submit(self._queue, 1, part, fence):
                self._device.call.QueueWaitIdle(self._queue)  # It may use the caller's memory.
                return vk.ERROR_DEVICE_LOST if number else int(result)
        return vk.SUCCESS

    def wait_until_idle(self) -> int:
        """Wait until the driver has let go of all that was run, and return its status."""
        if not (self._unfenced or self.was_interrupted):
            return vk.SUCCESS
        result: int = self._device.call.QueueWaitIdle(self._queue)
        self._unfenced, self.was_interrupted = 0, False
        self.is_lost |= result == vk.ERROR_DEVICE_LOST
        return result

    def _fail(self, result: int) -> None:
        self.is_lost |= result == vk.ERROR_DEVICE_LOST
        check(result, _ACTION)

    def close(self) -> None:
        self._device.destroy("Fence", self._fence)
        self._device.destroy("Event", self._event)
