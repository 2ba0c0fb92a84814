"""The kernel for a group of nests.

Either each invocation computes a small tile of the group's space as vectors, or, for long
reductions, each workgroup shares the loops of one point.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from xdsl.ir import Operation, SSAValue

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.codegen import memory, reductions, subgroups
from vkrun.compilers.mlir.codegen.builder import WIDTH
from vkrun.compilers.mlir.codegen.converter import Converter, pattern
from vkrun.compilers.mlir.codegen.vector import Vector, compute, index, iota
from vkrun.compilers.mlir.linalg import fusion, nests
from vkrun.compilers.mlir.linalg.fusion import Member
from vkrun.compilers.mlir.linalg.nests import Access

THREADS = 64
_LONG = 128  # A reduction of this many terms is worth a workgroup.
_VERY_LONG = 1 << 15  # And this many always is: lavapipe 22.3 ends a loop after twice that.
_CONTRACTION_TILE = 8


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
    """A large grid continues along y."""
    row = c.built_in("WorkgroupId", 1) * c.built_in("NumWorkgroups", 0)
    return row + c.built_in("WorkgroupId", 0)


def invocation_number(c: Converter) -> Vector:
    return workgroup_number(c) * THREADS + c.built_in("LocalInvocationId", 0)


class Tiling:
    def __init__(self, group: list[Member]) -> None:
        self.group = group
        self.cooperative = all(map(_can_share, group)) and any(map(_gains_by_sharing, group))
        head = group[0]
        self.tile = [1] * len(head.shared)
        if not self.cooperative and all(x.nest.vectorises and not _is_rowwise(x) for x in group):
            # Each operand of a contraction is reused along one side of a square tile.
            square = any(x.nest.reduced and not _streams(x) for x in group)
            sides = [_CONTRACTION_TILE] * 2 if square else [WIDTH]
            for axis, side in zip(reversed(range(len(self.tile))), sides, strict=False):
                extent = head.nest.extents[head.shared[axis]] or side
                self.tile[axis] = min(
                    extent, WIDTH if extent % side and not extent % WIDTH else side
                )

    def counts(self, c: Converter) -> list[Vector]:
        """How many tiles there are along each dimension."""
        nest, shared = self.group[0]
        sides = zip(shared, self.tile, strict=True)
        return [(nest.extent(c, loop) + (side - 1)) // side for loop, side in sides]

    def emit(self, c: Converter) -> None:
        own = workgroup_number(c) if self.cooperative else invocation_number(c)
        each_point(c, own, self.counts(c), lambda point: self._emit_tile(c, point))

    def _emit_tile(self, c: Converter, point: Sequence[Vector]) -> None:
        nest, shared = self.group[0]
        shape = [side for side in self.tile if side > 1]
        axes, indices, inside = iter(range(len(shape))), [], Vector.of(c, 1, "i1")
        for loop, side, number in zip(shared, self.tile, point, strict=True):
            positions = number * side + iota(c, shape, next(axes)) if side > 1 else number
            if (nest.extents[loop] or 1) % side:
                # Lanes past the edge repeat the last element, so only the writes need a mask.
                inside &= positions < nest.extent(c, loop)
                positions = compute("arith.minsi", positions, nest.extent(c, loop) - 1)
            indices.append(positions)
        _Tile(c, indices, shape, inside, self.cooperative).run(self.group)


@pattern("linalg.generic", "memref.copy")
def in_one_invocation(c: Converter, op: Operation, *operands: Any) -> None:
    _Tile(c, [], [], Vector.of(c, 1, "i1"), cooperative=False).run([Member(nests.nest_of(op), [])])


def _is_rowwise(member: Member) -> bool:
    """Whether it has serial loops, and writes another element at each of their steps."""
    outputs = member.nest.outputs
    direct = all(loop in output.loops for output in outputs for loop in member.serial)
    return direct and bool(member.serial)


def _accumulates(member: Member) -> bool:
    return all(map(member.is_held, member.nest.outputs))


def _streams(member: Member) -> bool:
    """Whether it reads one of its inputs once, as a sum does and a matmul does not."""
    loops = {*member.shared, *member.serial}
    return any(loops <= set(access.loops) for access in member.nest.inputs)


def _can_share(member: Member) -> bool:
    reorders = _accumulates(member) and (not member.serial or member.nest.combiners is not None)
    return member.nest.vectorises and (reorders or _is_rowwise(member))


def _gains_by_sharing(member: Member) -> bool:
    def volume(loops: Sequence[int]) -> float:
        return math.prod(member.nest.extents[loop] or math.inf for loop in loops)

    if not _accumulates(member) or volume(member.serial) < _LONG:
        return False
    if _VERY_LONG < volume(member.serial) < math.inf:
        return True
    along_rows = all(
        x.loops[-1] not in member.shared for x in member.nest.inputs if len(x.loops) > 1
    )
    return (_streams(member) and along_rows) or volume(member.shared) < THREADS


class _Tile:
    """Emits the nests for one tile, and passes results from one to the next in registers."""

    def __init__(
        self,
        c: Converter,
        indices: Sequence[Vector],
        shape: Sequence[int],
        inside: Vector,
        cooperative: bool,
    ) -> None:
        self.c = c
        self.indices = indices
        self.shape = shape
        self.inside = inside
        self.cooperative = cooperative
        self.held: dict[SSAValue, tuple[Vector, Vector]] = {}  # The values, and their addresses.

    def run(self, group: list[Member]) -> None:
        c = self.c
        for member in group:
            c.op = member.nest.op
            self._run_nest(member)
            if self.cooperative and _is_rowwise(member) and member is not group[-1]:
                c.barrier()
        kept = [value for value in self.held if not fusion.is_private(group, value)]
        writes = self.inside
        if self.cooperative and kept:
            c.barrier()  # The others may still be reading what the first invocation overwrites.
            writes = c.built_in("LocalInvocationId", 0).equals(0)
        for value in kept:
            tile, addresses = self.held[value]
            memory.write(c, c.values[value].buffer, addresses, tile, writes)

    def _run_nest(self, member: Member) -> None:
        c, nest, serial = self.c, member.nest, member.serial
        indices = [index(c, 0)] * len(nest.extents)
        for loop, positions in zip(member.shared, self.indices, strict=True):
            indices[loop] = positions
        held = list(filter(member.is_held, nest.outputs))
        initial = [self._read(access, indices).broadcast(self.shape) for access in held]
        lanewise = self.cooperative or _is_rowwise(member)
        # The longest loop is the one that a workgroup shares out.
        longest = max(reversed(serial), key=lambda x: nest.extents[x] or math.inf, default=None)
        chunk = 1
        if serial and nest.vectorises and (lanewise or _accumulates(member)):
            chunk = 1 if (nest.extents[serial[-1]] or 1) % WIDTH else WIDTH

        def loops(depth: int, carried: list[Any]) -> list[Any]:
            if depth == len(serial):
                return self._step(member, indices, carried, chunk, lanewise)
            loop = serial[depth]
            lower, step = index(c, 0), chunk if loop == serial[-1] else 1
            if self.cooperative and loop == longest:
                lower, step = c.built_in("LocalInvocationId", 0) * step, THREADS * step

            def body(position: Vector, carried: list[Any]) -> list[Any]:
                indices[loop] = position
                return loops(depth + 1, carried)

            return c.count([lower, nest.extent(c, loop), index(c, step)], carried, body)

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
        member: Member,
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
            return [
                x[step] if len(x.shape) > len(self.shape) and not lanewise else x for x in values
            ]

        for step in range(1 if lanewise else chunk):
            remaining, c.loop_indices = iter(carried), at(step, indices)
            outputs = [
                next(remaining) if member.is_held(access) else self._read(access, indices)
                for access in nest.outputs
            ]
            results = (
                c.run(nest.body, [*at(step, inputs), *outputs]) if nest.body else at(step, inputs)
            )
            carried = []
            for access, old, new in zip(nest.outputs, outputs, results, strict=True):
                if member.is_held(access):
                    carried.append(new.broadcast(old.shape))
                else:
                    buffer = c.values[access.value].buffer
                    memory.write(c, buffer, self._addresses(access, indices), new, self.inside)
        return carried

    def _addresses(self, access: Access, indices: Sequence[Vector]) -> Vector:
        view: memory.View = self.c.values[access.value]
        return view.address([nests.evaluate(self.c, each, indices) for each in access.map.results])

    def _read(self, access: Access, indices: Sequence[Vector]) -> Vector:
        if not access.reads:
            return Vector.of(self.c, 0, ir.element_of(access.value.type)).constant(0)
        if access.value in self.held:
            return self.held[access.value][0]
        source: Vector | memory.View = self.c.values[access.value]
        if isinstance(source, Vector):
            return source
        return memory.read(self.c, source.buffer, self._addresses(access, indices))
