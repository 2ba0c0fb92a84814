"""The steps that a queue takes: dispatches, barriers, events and semaphores, with their stages."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from vkrun.devtools.applications import generated_vulkan as vk

# The classes of stages that matter here. Any two stages of one class count as the same.
INDIRECT, COMPUTE, _TRANSFER, _OTHER = 1, 2, 4, 8
_EVERY_STAGE = INDIRECT | COMPUTE | _TRANSFER | _OTHER
_CLASSES = {
    vk.PIPELINE_STAGE_2_DRAW_INDIRECT_BIT: INDIRECT,
    vk.PIPELINE_STAGE_2_COMPUTE_SHADER_BIT: COMPUTE,
    vk.PIPELINE_STAGE_2_ALL_TRANSFER_BIT: _TRANSFER,
    vk.PIPELINE_STAGE_2_COPY_BIT: _TRANSFER,
    vk.PIPELINE_STAGE_2_CLEAR_BIT: _TRANSFER,
    vk.PIPELINE_STAGE_2_BLIT_BIT: _TRANSFER,
    vk.PIPELINE_STAGE_2_RESOLVE_BIT: _TRANSFER,
    vk.PIPELINE_STAGE_2_ALL_GRAPHICS_BIT: INDIRECT | _OTHER,
    vk.PIPELINE_STAGE_2_ALL_COMMANDS_BIT: _EVERY_STAGE,
    vk.PIPELINE_STAGE_2_HOST_BIT: 0,
    vk.PIPELINE_STAGE_2_TOP_OF_PIPE_BIT: 0,
    vk.PIPELINE_STAGE_2_BOTTOM_OF_PIPE_BIT: 0,
}
_SHADER_WRITES = (
    vk.ACCESS_2_SHADER_WRITE_BIT
    | vk.ACCESS_2_SHADER_STORAGE_WRITE_BIT
    | vk.ACCESS_2_MEMORY_WRITE_BIT
)


def _classes_of(mask: int) -> int:
    classes = 0
    while mask:
        classes |= _CLASSES.get(mask & -mask, _OTHER)
        mask &= mask - 1
    return classes


def source_stages(mask: int) -> int:
    """Return the classes that a barrier waits for: those named, and those logically earlier."""
    classes = _EVERY_STAGE if mask & vk.PIPELINE_STAGE_2_BOTTOM_OF_PIPE_BIT else _classes_of(mask)
    return classes | INDIRECT * bool(classes & (COMPUTE | _OTHER))


def destination_stages(mask: int) -> int:
    """Return the classes that a barrier holds back: those named, and those logically later."""
    classes = _EVERY_STAGE if mask & vk.PIPELINE_STAGE_2_TOP_OF_PIPE_BIT else _classes_of(mask)
    return classes | (COMPUTE | _OTHER) * bool(classes & INDIRECT)


class BoundUse(NamedTuple):
    """A range that a dispatch may read or write."""

    storage: object
    start: int
    end: int
    writes: bool
    stage: int  # COMPUTE, or INDIRECT for its grid.


class DispatchStep(NamedTuple):
    """A dispatch, by the number that it has in the run."""

    number: int
    uses: Sequence[BoundUse]


class BarrierStep(NamedTuple):
    """One barrier of the application's."""

    source: int
    destination: int
    flushes_writes: bool
    ranges: Iterable[tuple[object, int, int]] | None  # None covers all memory.
    event: int = 0  # If given, it orders only what came before that event was set.

    @classmethod
    def of(
        cls,
        event: int,
        source_mask: int,
        access: int,
        destination_mask: int,
        ranges: Iterable[tuple[object, int, int]] | None,
    ) -> "BarrierStep":
        """Return a barrier that has these masks of Vulkan's."""
        stages = source_stages(source_mask), destination_stages(destination_mask)
        return cls(*stages, bool(access & _SHADER_WRITES), ranges, event)


class EventStep(NamedTuple):
    """The setting of an event."""

    event: int


class WaitStep(NamedTuple):
    """A batch's wait for a semaphore."""

    semaphore: int
    value: int
    stage_mask: int


class SignalStep(NamedTuple):
    """A batch's signal of a semaphore."""

    semaphore: int
    value: int


SyncStep = BarrierStep | EventStep | WaitStep | SignalStep
