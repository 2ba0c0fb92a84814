"""The code of one tile: its nests in turn, with results passed on in registers."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from xdsl.ir import SSAValue
from xdsl.ir import affine as af

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.codegen import memory
from vkrun.compilers.mlir.codegen.converter import Converter
from vkrun.compilers.mlir.codegen.core.vector import Vector, compute, index
from vkrun.compilers.mlir.codegen.ops import reductions
from vkrun.compilers.mlir.codegen.subgroups import collectives
from vkrun.compilers.mlir.dispatch.linalg import fusion
from vkrun.compilers.mlir.dispatch.linalg.fusion import GroupMember
from vkrun.compilers.mlir.dispatch.linalg.nests import Nest, NestAccess
from vkrun.compilers.mlir.dispatch.linalg.schedule import Schedule
from vkrun.compilers.mlir.target import WIDTH

_AFFINE = {
    af.AffineBinaryOpKind.Add: "arith.addi",
    af.AffineBinaryOpKind.Mul: "arith.muli",
    af.AffineBinaryOpKind.FloorDiv: "arith.floordivsi",
    af.AffineBinaryOpKind.CeilDiv: "arith.ceildivsi",
}


def extent_of(c: Converter, nest: Nest, loop: int) -> Vector:
    value, axis = nest.places[loop][0]
    size: Vector = c.values[value].sizes[axis]
    return size if nest.extents[loop] is None else index(c, nest.extents[loop])


def evaluate(c: Converter, expression: af.AffineExpr, indices: Sequence[Vector]) -> Vector:
    if isinstance(expression, af.AffineDimExpr):
        return indices[expression.position]
    if isinstance(expression, af.AffineConstantExpr):
        return index(c, expression.value)
    assert isinstance(expression, af.AffineBinaryOpExpr)
    a, b = (evaluate(c, side, indices) for side in (expression.lhs, expression.rhs))
    if expression.kind == af.AffineBinaryOpKind.Mod:
        return a - compute("arith.floordivsi", a, b) * b
    return compute(_AFFINE[expression.kind], a, b)


def addresses_of(c: Converter, access: NestAccess, indices: Sequence[Vector]) -> Vector:
    view: memory.View = c.values[access.value]
    first = view.address([evaluate(c, each, indices) for each in access.map.results])
    return (
        first + index(c, range(math.prod(view.inner))).reshape(view.inner) if view.inner else first
    )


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
            if not fusion.overwritten_after_reading(group).isdisjoint(kept):
                c.barrier()  # The others may still be reading what the first one overwrites.
            writes = c.built_in("LocalInvocationId", 0).equals(0)
        last = {x.base: (member, x) for member in group for x in member.nest.outputs}
        for value in kept:
            member, access = last[value]
            addresses = addresses_of(c, access, self.indices_of(member))
            memory.write(c, c.values[access.value].buffer, addresses, self.held[value], writes)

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
        c, nest, schedule = self.c, member.nest, self.schedule
        steps = member.unrolling(schedule)
        # With no tile to fill the lanes of a vector, each takes a part of one reduction.
        fills_lanes = len(steps) == 1 and not self.shape and not schedule.has_remainder_loop
        is_split = schedule.shared_by or (fills_lanes and nest.combiners)
        has_partial_results = initial and member.serial and is_split
        if not has_partial_results:
            return self._loops(member, steps, initial, member.is_rowwise)
        named = list(zip(nest.combiners or [], initial, strict=True))
        lanes = [math.prod(steps.values())]
        neutral = [reductions.identity(*each).broadcast(lanes) for each in named]
        results: list[Vector] = []
        for (name, start), partial in zip(
            named, self._loops(member, steps, neutral, True), strict=True
        ):
            total = reductions.reduce(name, partial, [0])
            if schedule.shared_by == "subgroup":
                total = collectives.reduce_subgroup(c, name, total)
            elif schedule.shared_by:
                total = collectives.reduce_workgroup(c, (nest.op, len(results)), name, total)
            results.append(compute(name, start, total))
        return results

    def _loops(
        self, member: GroupMember, steps: dict[int, int], initial: list[Vector], as_lanes: bool
    ) -> list[Vector]:
        """Emit an op's serial loops.

        Unrolled steps are the lanes of one vector, or else run in turn.
        """
        c, nest, serial, indices = self.c, member.nest, member.serial, self.indices_of(member)

        def loops(depth: int, steps: dict[int, int], carried: list[Any]) -> list[Any]:
            if depth == len(serial):
                return self._unrolled(member, indices, steps, carried, as_lanes)
            loop = serial[depth]
            whole_loop, step = (index(c, 0), extent_of(c, nest, loop)), steps.get(loop, 1)
            lower, upper = c.loop_windows.get((nest.op, loop), whole_loop)

            def body(position: Vector, carried: list[Any], steps: Any = steps) -> list[Any]:
                indices[loop] = position
                return loops(depth + 1, steps, carried)

            if self.schedule.shared_by and loop == member.longest:
                lower += c.built_in("LocalInvocationId", 0) * step
                return c.count(
                    [lower, upper, index(c, step * self.schedule.workgroup)], carried, body
                )
            if step == nest.extents[loop]:
                return body(lower, carried)
            if (nest.extents[loop] or 1) % step == 0:
                return c.count([lower, upper, index(c, step)], carried, body)
            whole = upper // step * step
            carried = c.count([lower, whole, index(c, step)], carried, body)
            rest = functools.partial(body, steps={**steps, loop: 1})
            return c.count([whole, upper, index(c, 1)], carried, rest)

        return loops(0, steps, initial)

    def _unrolled(
        self,
        member: GroupMember,
        start: Sequence[Vector],
        steps: dict[int, int],
        carried: list[Vector],
        as_lanes: bool,
    ) -> list[Vector]:
        c, nest, indices = self.c, member.nest, list(start)
        offsets = np.array([*itertools.product(*map(range, steps.values()))], object)
        count = len(offsets)
        for number, loop in enumerate(steps if count > 1 else ()):
            indices[loop] += index(c, offsets[:, number]).reshape([count, *[1] * len(self.shape)])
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
                    buffer = c.values[access.value].buffer
                    memory.write(c, buffer, addresses_of(c, access, indices), new, self.inside)
        return carried

    def _read(self, access: NestAccess, indices: Sequence[Vector]) -> Vector:
        if not access.reads:
            return Vector.of(self.c, 0, ir.element_of(access.value.type)).constant(0)
        if access.base in self.held:
            return self.held[access.base]
        source: Vector | memory.View = self.c.values[access.value]
        if isinstance(source, Vector):
            return source
        return memory.read(self.c, source.buffer, addresses_of(self.c, access, indices))
