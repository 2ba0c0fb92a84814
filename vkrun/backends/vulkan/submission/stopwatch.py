"""Timing on the device, with timestamp queries."""

from vkrun.backends.vulkan.driver import generated_constants as vk
from vkrun.backends.vulkan.driver.api import check, ffi
from vkrun.backends.vulkan.driver.device import LogicalDevice
from vkrun.backends.vulkan.submission.commands import CommandBuffer
from vkrun.base.errors import UnsupportedError

_WHEN_ALL_IS_DONE = vk.PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT


def elapsed_seconds(start: int, stop: int, valid_bits: int, nanoseconds_per_tick: float) -> float:
    """Return the time between two timestamps, whose counter wraps around after its valid bits."""
    return (stop - start) % (1 << valid_bits) * nanoseconds_per_tick * 1e-9


class Stopwatch:
    """Two timestamps, to be put around some commands."""

    def __init__(self, device: LogicalDevice) -> None:
        if not device.timestamp_bits:
            raise UnsupportedError(f"{device.adapter.name} has no timestamps on its compute queue")
        self._device = device
        self._pool = device.create("QueryPool", queryType=vk.QUERY_TYPE_TIMESTAMP, queryCount=2)

    def start(self, commands: CommandBuffer) -> None:
        self._device.call.CmdResetQueryPool(commands.handle, self._pool, 0, 2)
        self._device.call.CmdWriteTimestamp(commands.handle, _WHEN_ALL_IS_DONE, self._pool, 0)

    def stop(self, commands: CommandBuffer) -> None:
        self._device.call.CmdWriteTimestamp(commands.handle, _WHEN_ALL_IS_DONE, self._pool, 1)

    def seconds(self) -> float:
        device, ticks = self._device, ffi.new("uint64_t[2]")
        flags = vk.QUERY_RESULT_64_BIT | vk.QUERY_RESULT_WAIT_BIT
        result = device.call.GetQueryPoolResults(
            device.handle, self._pool, 0, 2, 16, ticks, 8, flags
        )
        check(result, "read timestamps")
        period = device.adapter.properties.limits.timestampPeriod
        return elapsed_seconds(ticks[0], ticks[1], device.timestamp_bits, period)

    def close(self) -> None:
        self._device.destroy("QueryPool", self._pool)
