"""Launches recorded once, to be replayed with one submit, or a few if they are long."""

from vkrun.backends.protocol import Work
from vkrun.backends.vulkan.driver.device import LogicalDevice
from vkrun.backends.vulkan.plans.plan import VulkanPlan
from vkrun.backends.vulkan.resources.memory import Slice
from vkrun.backends.vulkan.submission.queue import Queue
from vkrun.backends.vulkan.submission.stopwatch import Stopwatch


class VulkanRecording:
    """One command buffer, which may be submitted again while it still runs."""

    def __init__(self, device: LogicalDevice, queue: Queue, timed: bool) -> None:
        self._queue = queue
        self._stopwatch = Stopwatch(device) if timed else None
        self.commands = queue.command_buffer()
        self.commands.begin(overlapping=True)
        self.commands.barrier()  # Anything may have been queued before it.
        if self._stopwatch:
            self._stopwatch.start(self.commands)

    def add(self, plan: VulkanPlan, work: Work) -> None:
        plan.record(self.commands, work)

    def copy(self, to: Slice, to_offset: int, origin: Slice, origin_offset: int, size: int) -> None:
        self.commands.copy(to, to_offset, origin, origin_offset, size)

    def end(self) -> None:
        if self._stopwatch:
            self._stopwatch.stop(self.commands)
        self.commands.end()

    def replay(self) -> None:
        self._queue.enqueue(self.commands)

    def measure(self) -> float:
        assert self._stopwatch is not None
        self._queue.idle_waiter().run(self.commands)
        return self._stopwatch.seconds()

    def close(self) -> None:
        self._queue.defer(self.commands.close)
        if self._stopwatch:
            self._queue.defer(self._stopwatch.close)
