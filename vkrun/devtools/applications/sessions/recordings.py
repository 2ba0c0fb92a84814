"""What has been recorded into a command buffer, and where its results will be.

Each command buffer has a marker: a word of a block, which the device raises after each part of the
work. So the host can tell how far it has come without waiting, even after the process has died.
"""

import dataclasses
from typing import Generic, NamedTuple, TypeVar

from vkrun.base.integers import round_up
from vkrun.devtools.applications import generated_vulkan as vk
from vkrun.devtools.applications.model.kernels import AppKernel
from vkrun.devtools.applications.model.resources import UncapturableError
from vkrun.devtools.applications.model.sync_steps import BarrierStep, EventStep
from vkrun.devtools.applications.process.channel import LayerCommand
from vkrun.devtools.applications.sessions.blocks import BlockPlace, BlockPool, SnapshotBlock

P = TypeVar("P")
MARKER_BYTES = 4
_ALIGNMENT = 64  # It suits a texel of any format.
_MAX_GROWN_BYTES = 32 << 20


class Milestone(NamedTuple):
    """A point at which a dispatch's results are whole: when a marker has reached a value."""

    marker: BlockPlace
    value: int
    # Where each block's contents have been moved since the previous milestone.
    moves: dict[SnapshotBlock, BlockPlace]


@dataclasses.dataclass(frozen=True)
class RecordedDispatch(Generic[P]):
    """A dispatch in a command buffer. `probe` says what the layer has recorded around it."""

    kernel: AppKernel
    probe: P | None
    milestones: tuple[Milestone, ...] = ()
    refusal: str = ""  # Why it has no probe.

    def refused(self, reason: str) -> "RecordedDispatch[P]":
        return RecordedDispatch(self.kernel, None, (), self.refusal or reason)


class CommandRecording(Generic[P]):
    """The contents of a command buffer, from one begin to the next reset."""

    def __init__(self, pool: BlockPool, flags: int = 0) -> None:
        self._pool = pool
        self.runs_once = bool(flags & vk.COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT)
        self.is_simultaneous = bool(flags & vk.COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT)
        self.kernel = AppKernel()
        self.steps: list[RecordedDispatch[P] | BarrierStep | EventStep] = []
        self.has_generated_dispatches = False
        self.markers: list[BlockPlace] = []  # Its own, and those of its secondary command buffers.
        self.unread = 0  # How many of its submitted dispatches have yet to be read.
        self._marker: BlockPlace | None = None
        self.last_milestone: Milestone | None = None  # After it, the device writes no block.
        self._own: dict[SnapshotBlock, int] = {}  # How many bytes of each are used.
        self._borrowed: dict[SnapshotBlock, int] = {}  # Those of its secondary command buffers.
        self._named: list[SnapshotBlock] = []

    def allocate(self, size: int) -> BlockPlace:
        """Return room for some results."""
        size = round_up(size, _ALIGNMENT)
        block = next((x for x, used in self._own.items() if used + size <= len(x.view)), None)
        if block is None:
            grown = min(sum(self._own.values()), _MAX_GROWN_BYTES)
            block = self._pool.acquire(size, grown)
            block.users += 1
            self._named.append(block)
            self._own[block] = 0
        self._own[block] += size
        return BlockPlace(block, self._own[block] - size)

    def prepare_marker(self) -> BlockPlace:
        """Return the marker. It is allocated before anything else, so `mark` cannot fail later."""
        if self._marker is None:
            self._marker = self.allocate(MARKER_BYTES)
            self._pool.clear(self._marker, MARKER_BYTES)
            self.markers.append(self._marker)
        return self._marker

    def mark(self, commands: list[int]) -> Milestone:
        """Add commands that raise the marker once all before them has ended."""
        value = self.last_milestone.value + 1 if self.last_milestone else 1
        self.last_milestone = Milestone(marker := self.prepare_marker(), value, {})
        commands += LayerCommand.BARRIER, *_fill(marker, value), LayerCommand.BARRIER
        return self.last_milestone

    def include(self, inner: "CommandRecording[P]") -> list[int]:
        """Add the steps of a command buffer that runs here, and return the commands to follow it.

        One that may be running more than once overwrites its own results, so they are moved here.
        """
        self.has_generated_dispatches |= inner.has_generated_dispatches
        if not (inner.is_simultaneous and inner.markers):
            self.steps += inner.steps
            self.markers += inner.markers
            self._borrowed |= inner.used_blocks()
            return []
        try:
            self.prepare_marker()
            moves = {block: self.allocate(used) for block, used in inner.used_blocks().items()}
        except UncapturableError as error:
            self.steps += inner.refused_steps(str(error))
            return []
        commands: list[int] = [LayerCommand.BARRIER]
        for block, used in inner.used_blocks().items():
            to, offset = moves[block]
            commands += LayerCommand.COPY_BUFFER, block.buffer, to.buffer, 0, offset, used
        moved = self.mark(commands)._replace(moves=moves)
        for marker in inner.markers:
            commands += _fill(marker, 0)
        self.steps += [
            dataclasses.replace(x, milestones=(*x.milestones, moved))
            if isinstance(x, RecordedDispatch) and x.probe
            else x
            for x in inner.steps
        ]
        return [*commands, LayerCommand.BARRIER]

    def used_blocks(self) -> dict[SnapshotBlock, int]:
        """Return how many bytes it writes of each block."""
        return self._own | self._borrowed

    def recycle_blocks(self) -> None:
        """Let others use its blocks, since it will not run again."""
        for block in self._own:
            self._pool.recycle(block)
        self._own, self.markers = {}, []
        self.steps = self.refused_steps("its command buffer was no longer valid")

    def refused_steps(self, reason: str) -> list[RecordedDispatch[P] | BarrierStep | EventStep]:
        """Return its steps, in which no dispatch has results."""
        return [x.refused(reason) if isinstance(x, RecordedDispatch) else x for x in self.steps]

    def release(self) -> None:
        """Give up its blocks for good, since the command buffer has been reset."""
        self.steps = []
        self.recycle_blocks()
        for block in self._named:
            block.users -= 1
        self._named = []


def _fill(marker: BlockPlace, value: int) -> tuple[int, ...]:
    return LayerCommand.FILL_BUFFER, marker.block.buffer, marker.offset, MARKER_BYTES, value
