"""The code of a group of nests, as its schedule lays it out.

Either each invocation computes a small tile of the group's space as vectors, or, for long
reductions, each workgroup shares the loops of one point.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from xdsl.ir import Operation, SSAValue
from xdsl.ir import affine as af

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.codegen import memory, reductions, subgroups
from vkrun.compilers.mlir.codegen.converter import Converter, pattern
from vkrun.compilers.mlir.codegen.vector import Vector, compute, index, iota
from vkrun.compilers.mlir.linalg import fusion, nests
from vkrun.compilers.mlir.linalg.fusion import GroupMember
from vkrun.compilers.mlir.linalg.nests import NestAccess
from vkrun.compilers.mlir.schedule import Schedule

_AFFINE = {
    af.AffineBinaryOpKind.Add: "arith.addi",
    af.AffineBinaryOpKind.Mul: "arith.muli",
    af.AffineBinaryOpKind.FloorDiv: "arith.floordivsi",
    af.AffineBinaryOpKind.CeilDiv: "arith.ceildivsi",
}


def each_point(
    c: Converter, own: Vector, counts: Sequence[Vector], body: Callable[[list[Vector]], None]
) -> None:
    """Run `body` on the point of a row-major space that is numbered `own`, if there is one."""

    def inside() -> None:
        rest, point = own, []
        for count in reversed(counts[1:]):
            point.append(rest % count)
            rest = rest // count
        body([rest, *reversed(point)][: len(counts)])

    c.branch(own < math.prod(counts, start=index(c, 1)), inside)


def workgroup_number(c: Converter) -> Vector:
    """A grid that is too long for x continues along y."""
    row = c.built_in("WorkgroupId", 1) * c.built_in("NumWorkgroups", 0)
    return row + c.built_in("WorkgroupId", 0)


def invocation_number(c: Converter) -> Vector:
    return workgroup_number(c) * c.invocations() + c.built_in("LocalInvocationId", 0)


def extent_of(c: Converter, nest: nests.Nest, loop: int) -> Vector:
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


def tile_counts(c: Converter, group: list[GroupMember], schedule: Schedule) -> list[Vector]:
    """How many tiles there are along each dimension of the group's space."""
    nest, shared = group[0]
    sides = zip(shared, schedule.tile, strict=True)
    return [(extent_of(c, nest, loop) + (side - 1)) // side for loop, side in sides]


def emit(c: Converter, group: list[GroupMember], schedule: Schedule) -> None:
    def emit_tile(point: Sequence[Vector]) -> None:
        nest, shared = group[0]
        shape = [side for side in schedule.tile if side > 1]
        axes, indices, inside = iter(range(len(shape))), [], Vector.of(c, 1, "i1")
        for loop, side, number in zip(shared, schedule.tile, point, strict=True):
            positions = number * side + iota(c, shape, next(axes)) if side > 1 else number
            if (nest.extents[loop] or 1) % side:
                # Lanes past the edge repeat the last element, so only the writes need a mask.
                inside &= positions < extent_of(c, nest, loop)
                positions = compute("arith.minsi", positions, extent_of(c, nest, loop) - 1)
            indices.append(positions)
        _Tile(c, indices, shape, inside, schedule).run(group)

    own = workgroup_number(c) if schedule.cooperative else invocation_number(c)
    each_point(c, own, tile_counts(c, group, schedule), emit_tile)


@pattern("linalg.generic", "memref.copy")
def in_one_invocation(c: Converter, op: Operation, *operands: Any) -> None:
    whole = _Tile(c, [], [], Vector.of(c, 1, "i1"), Schedule(tile=(), workgroup=1))
    whole.run([GroupMember(nests.nest_of(op), [])])


class _Tile:
    """Emits the nests for one tile, and passes results from one to the next in registers."""

    def __init__(
        self,
        c: Converter,
        indices: Sequence[Vector],
        shape: Sequence[int],
        inside: Vector,
        schedule: Schedule,
    ) -> None:
        self.c = c
        self.indices = indices
        self.shape = shape
        self.inside = inside
        self.schedule, self.cooperative = schedule, schedule.cooperative
        self.held: dict[SSAValue, tuple[Vector, Vector]] = {}  # The values, and their addresses.

    def run(self, group: list[GroupMember]) -> None:
        c = self.c
        for member in group:
            c.op = member.nest.op
            self._run_nest(member)
            if self.cooperative and member.is_rowwise and member is not group[-1]:
                c.barrier()
        kept = [value for value in self.held if not fusion.is_private(group, value)]
        writes = self.inside
        if self.cooperative and kept:
            c.barrier()  # The others may still be reading what the first invocation overwrites.
            writes = c.built_in("LocalInvocationId", 0).equals(0)
        for value in kept:
            tile, addresses = self.held[value]
            memory.write(c, c.values[value].buffer, addresses, tile, writes)

    def _run_nest(self, member: GroupMember) -> None:
        c, nest, serial = self.c, member.nest, member.serial
        indices = [index(c, 0)] * len(nest.extents)
        for loop, positions in zip(member.shared, self.indices, strict=True):
            indices[loop] = positions
        held = list(filter(member.is_held, nest.outputs))
        shapes = [[*self.shape, *ir.lanes_of(access.value.type)] for access in held]
        initial = [self._read(x, indices).broadcast(y) for x, y in zip(held, shapes, strict=True)]
        lanewise = self.cooperative or member.is_rowwise
        # The longest loop is the one that a workgroup shares out.
        longest = max(reversed(serial), key=lambda x: nest.extents[x] or math.inf, default=None)
        chunk = 1
        if serial and nest.vectorises and (lanewise or member.accumulates):
            width = self.schedule.vector_width
            chunk = 1 if (nest.extents[serial[-1]] or 1) % width else width

        def loops(depth: int, carried: list[Any]) -> list[Any]:
            if depth == len(serial):
                return self._step(member, indices, carried, chunk, lanewise)
            loop = serial[depth]
            lower, step = index(c, 0), chunk if loop == serial[-1] else 1
            if self.cooperative and loop == longest:
                lower = c.built_in("LocalInvocationId", 0) * step
                step *= self.schedule.workgroup

            def body(position: Vector, carried: list[Any]) -> list[Any]:
                indices[loop] = position
                return loops(depth + 1, carried)

            return c.count([lower, extent_of(c, nest, loop), index(c, step)], carried, body)

        addresses = [self._addresses(access, indices) for access in held]
        if self.cooperative and serial and held:
            names = nest.combiners or []
            neutral = [
                reductions.identity(*x).broadcast([chunk]) for x in zip(names, initial, strict=True)
            ]
            results = []
            for name, start, partial in zip(names, initial, loops(0, neutral), strict=True):
                own = reductions.reduce(name, partial, [0])
                results.append(
                    compute(name, start, subgroups.reduce_workgroup(c, nest.op, name, own))
                )
        else:
            results = loops(0, initial)
        for access, result, address in zip(held, results, addresses, strict=True):
            self.held[access.value] = result, address

    def _step(
        self,
        member: GroupMember,
        start: Sequence[Vector],
        carried: list[Any],
        chunk: int,
        lanewise: bool,
    ) -> list[Any]:
        """`chunk` steps of the innermost loop: as lanes of one vector, or one after another."""
        c, nest, indices = self.c, member.nest, list(start)
        if chunk > 1:
            indices[member.serial[-1]] += iota(c, [chunk, *self.shape], 0)
        inputs = [self._read(access, indices) for access in nest.inputs]

        def at(step: int, values: Sequence[Vector]) -> list[Vector]:
            is_chunked = chunk > 1 and not lanewise
            return [x[step] if is_chunked and len(x.shape) > len(self.shape) else x for x in values]

        for step in range(1 if lanewise else chunk):
            remaining, c.loop_indices = iter(carried), at(step, indices)
            c.loop_extents = [extent_of(c, nest, loop) for loop in range(len(indices))]
            outputs = [
                next(remaining) if member.is_held(access) else self._read(access, indices)
                for access in nest.outputs
            ]
            results = (
                c.run(nest.body, [*at(step, inputs), *outputs]) if nest.body else at(step, inputs)
            )
            c.indices.note_stored(results)
            carried = []
            for access, old, new in zip(nest.outputs, outputs, results, strict=True):
                if member.is_held(access):
                    carried.append(new.broadcast(old.shape))
                else:
                    buffer = c.values[access.value].buffer
                    memory.write(c, buffer, self._addresses(access, indices), new, self.inside)
        return carried

    def _addresses(self, access: NestAccess, indices: Sequence[Vector]) -> Vector:
        view: memory.View = self.c.values[access.value]
        first = view.address([evaluate(self.c, each, indices) for each in access.map.results])
        return first + index(self.c, range(math.prod(view.inner))).reshape(view.inner)

    def _read(self, access: NestAccess, indices: Sequence[Vector]) -> Vector:
        if not access.reads:
            return Vector.of(self.c, 0, ir.element_of(access.value.type)).constant(0)
        if access.value in self.held:
            return self.held[access.value][0]
        source: Vector | memory.View = self.c.values[access.value]
        if isinstance(source, Vector):
            return source
        return memory.read(self.c, source.buffer, self._addresses(access, indices))
