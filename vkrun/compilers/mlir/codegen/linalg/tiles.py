"""The code of one tile: its nests in turn, with results passed on in registers."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xdsl.ir import SSAValue

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.codegen.converter import Converter
from vkrun.compilers.mlir.codegen.core.vector import Vector, compute, index
from vkrun.compilers.mlir.codegen.linalg import loops, operands, partial_results
from vkrun.compilers.mlir.codegen.linalg.loops import UnrolledSteps
from vkrun.compilers.mlir.codegen.linalg.operands import extent_of
from vkrun.compilers.mlir.codegen.ops import reductions
from vkrun.compilers.mlir.dispatch.linalg import fusion
from vkrun.compilers.mlir.dispatch.linalg.fusion import GroupMember
from vkrun.compilers.mlir.dispatch.linalg.nests import NestAccess
from vkrun.compilers.mlir.dispatch.linalg.schedule import Schedule
from vkrun.compilers.mlir.target import WIDTH

_ENOUGH_TOTALS = 8  # With fewer, each step of a reduction waits for the one before.


def cut(value: Vector, axis: int, start: int, length: int) -> Vector:
    """Return a slice of a value that may be broadcast along the axis, which counts from the end."""
    if len(value.shape) < -axis or value.shape[axis] == 1:
        return value
    return value[(..., slice(start, start + length), *[slice(None)] * (-axis - 1))]


class Tile:
    """Some points of a group's space. Its indices broadcast to its shape."""

    def __init__(
        self,
        c: Converter,
        indices: Sequence[Vector],
        shape: Sequence[int],
        inside: Vector,
        schedule: Schedule,
    ) -> None:
        self.c, self.indices, self.shape, self.inside = c, indices, shape, inside
        self.schedule = schedule
        self.held: dict[SSAValue, Vector] = {}  # The results so far, by their buffers.
        self.block = self  # If invocations share a loop, the tiles of them all.

    @property
    def sliced_axis(self) -> int:
        """The axis of the shape, from the end, that is the schedule's sliced dimension."""
        return -sum(side > 1 for side in self.schedule.tile[self.schedule.sliced :])

    def run(self, members: Sequence[GroupMember], waits: bool = False) -> None:
        """Emit each op on the tile.

        With `waits`, a barrier follows each that has shared its loops.
        """
        for member in members:
            self.c.op = member.nest.op
            self.hold(member, self._run_loops(member, self.initial_values(member)))
            if waits and member.serial and member is not members[-1]:
                self.c.barrier()

    def store(self, group: Sequence[GroupMember]) -> None:
        c, writes = self.c, self.inside
        kept = [value for value in self.held if not fusion.is_private(group, value)]
        if self.schedule.shared_by and kept:
            owners = math.prod(self.schedule.spread or ())
            is_reread = not fusion.overwritten_after_reading(group).isdisjoint(kept)
            if is_reread and owners < self.schedule.workgroup:
                c.barrier()  # The others may still be reading what the first one overwrites.
            if owners < self.schedule.workgroup:
                writes &= c.built_in("LocalInvocationId", 0) < owners
        last = {x.base: (member, x) for member in group for x in member.nest.outputs}
        for value in kept:
            member, access = last[value]
            operands.write(c, access, self.indices_of(member), self.held[value], writes)

    def indices_of(self, member: GroupMember) -> list[Vector]:
        """Return the index of each loop of the nest. Those that are not the tile's are 0."""
        indices = [index(self.c, 0)] * len(member.nest.extents)
        for loop, positions in zip(member.shared, self.indices, strict=True):
            indices[loop] = positions
        return indices

    def initial_values(self, member: GroupMember) -> list[Vector]:
        return [
            self._read(x, self.indices_of(member)).broadcast(
                [*self.shape, *ir.lanes_of(x.value.type)]
            )
            for x in filter(member.is_held, member.nest.outputs)
        ]

    def hold(self, member: GroupMember, results: Sequence[Vector]) -> None:
        held = filter(member.is_held, member.nest.outputs)
        self.held.update(zip((access.base for access in held), results, strict=True))

    def _run_loops(self, member: GroupMember, initial: list[Vector]) -> list[Vector]:
        c, nest, schedule, block = self.c, member.nest, self.schedule, self.block
        steps = member.unrolling(schedule)
        # With no tile to fill the lanes of a vector, each takes a part of one reduction.
        is_plain = schedule.spread is None and not schedule.has_remainder_loop
        fills_lanes = is_plain and len(steps) == 1 and not self.shape
        is_split = schedule.shared_by or (fills_lanes and nest.combiners)
        if not (initial and member.serial and is_split):
            return self.emit_loops(member, initial, member.is_rowwise)
        named = list(zip(nest.combiners or [], initial, strict=True))
        as_lanes = schedule.spread is None and not self.shape
        shape = [math.prod(steps.values())] if as_lanes else block.shape
        neutral = [reductions.identity(*each).broadcast(shape) for each in named]
        results: list[Vector] = []
        for (name, start), own in zip(
            named, block.emit_loops(member, neutral, as_lanes), strict=True
        ):
            own = reductions.reduce(name, own, [0]) if as_lanes else own
            total = partial_results.combine(c, (nest.op, len(results)), name, own, schedule)
            results.append(compute(name, start, total))
        return results

    def emit_loops(
        self, member: GroupMember, initial: list[Vector], as_lanes: bool
    ) -> list[Vector]:
        """Emit an op's serial loops.

        Unrolled steps are the lanes of one vector, or else run in turn.
        """

        def iteration(steps: Mapping[int, UnrolledSteps], carried: list[Vector]) -> list[Vector]:
            ranges = (range(0, x.number * x.stride, x.stride) for x in steps.values())
            offsets = np.array([*itertools.product(*ranges)], object)
            if self.schedule.spread is None or as_lanes or len(offsets) == 1:
                return self._unrolled(member, steps, offsets, carried, as_lanes)
            if math.prod(self.shape) < _ENOUGH_TOTALS and self.schedule.shared_by:
                return self._summed_first(member, steps, offsets, carried)
            for own in offsets:  # Each step loads just what it needs, which spares registers.
                carried = self._unrolled(member, steps, own[None], carried, False)
            return carried

        return loops.emit(self.c, member, self.schedule, initial, iteration)

    def _summed_first(
        self,
        member: GroupMember,
        steps: Mapping[int, UnrolledSteps],
        offsets: NDArray[Any],
        carried: list[Vector],
    ) -> list[Vector]:
        """Combine the terms of some steps with each other, and only then with the totals."""
        named = list(zip(member.nest.combiners or [], carried, strict=True))
        shape = [len(offsets), *self.shape]
        neutral = [reductions.identity(*each).broadcast(shape) for each in named]
        terms = self._unrolled(member, steps, offsets, neutral, True)
        pairs = zip(named, terms, strict=True)
        return [compute(name, total, reductions.reduce(name, x, [0])) for (name, total), x in pairs]

    def _unrolled(
        self,
        member: GroupMember,
        steps: Mapping[int, UnrolledSteps],
        offsets: NDArray[Any],
        carried: list[Vector],
        as_lanes: bool,
    ) -> list[Vector]:
        """Emit some steps of the serial loops. `offsets` has a row for each."""
        c, nest, indices, count = self.c, member.nest, self.indices_of(member), len(offsets)
        shape = [count, *[1] * len(self.shape)] if count > 1 else []
        for (loop, (first, number, _)), column in zip(steps.items(), offsets.T, strict=True):
            indices[loop] = first + index(c, column).reshape(shape) if number > 1 else first
        if self.schedule.sliced is None or not (member.serial and member.accumulates):
            inputs = [self._read(access, indices) for access in nest.inputs]
            return self._apply(member, indices, inputs, carried, 1 if as_lanes else count)
        # A CPU has few registers, so each slice takes all its steps before the next one loads.
        axis, loop = self.sliced_axis, member.shared[self.schedule.sliced]
        common = {x: self._read(x, indices) for x in nest.inputs if loop not in x.used_loops}
        parts = []
        for part in self._slices(member, loop):
            own = [cut(each, axis, *part) for each in indices]
            inputs = [
                common[x]
                if x in common
                else cut(self._read(x, own), axis, *part)
                if x.base in self.held
                else self._read(x, own)
                for x in nest.inputs
            ]
            parts.append(
                self._apply(member, own, inputs, [cut(x, axis, *part) for x in carried], count)
            )
        return [
            whole.with_lanes(np.concatenate([each.lanes for each in pieces], axis))
            for whole, *pieces in zip(carried, *parts, strict=True)
        ]

    def _slices(self, member: GroupMember, loop: int) -> Iterator[tuple[int, int]]:
        """Yield the start and the length of each slice.

        Elements that lie side by side stay together.
        """
        side = self.shape[self.sliced_axis]
        is_contiguous = any(x.loops[-1:] == [loop] for x in member.nest.inputs)
        length = WIDTH if is_contiguous or self.sliced_axis == -1 else 1
        return ((start, min(length, side - start)) for start in range(0, side, length))

    def _apply(
        self,
        member: GroupMember,
        indices: Sequence[Vector],
        inputs: Sequence[Vector],
        carried: list[Vector],
        count: int,
    ) -> list[Vector]:
        """Emit the body `count` times. If that is several, the steps are the inputs' first axis."""
        c, nest = self.c, member.nest

        def at(step: int, values: Sequence[Vector]) -> list[Vector]:
            return [x[step] if count > 1 and len(x.shape) > len(self.shape) else x for x in values]

        c.loop_extents = [extent_of(c, nest, loop) for loop in range(len(indices))]
        are_held = [*map(member.is_held, nest.outputs)]
        for step in range(count):
            remaining, c.loop_indices = iter(carried), at(step, indices)
            outputs = [
                next(remaining) if is_held else self._read(access, indices)
                for access, is_held in zip(nest.outputs, are_held, strict=True)
            ]
            results = (
                c.run(nest.body, [*at(step, inputs), *outputs]) if nest.body else at(step, inputs)
            )
            for each in results:
                c.indices.check_fit(each)
            carried = []
            for access, is_held, old, new in zip(
                nest.outputs, are_held, outputs, results, strict=True
            ):
                if is_held:
                    carried.append(new.broadcast(old.shape))
                else:
                    operands.write(c, access, indices, new, self.inside)
        return carried

    def _read(self, access: NestAccess, indices: Sequence[Vector]) -> Vector:
        if not access.reads:
            return Vector.of(self.c, 0, ir.element_of(access.value.type)).constant(0)
        if access.base in self.held:
            return self.held[access.base]
        return operands.read(self.c, access, indices)
