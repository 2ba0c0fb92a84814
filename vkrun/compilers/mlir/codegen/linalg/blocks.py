"""A contraction whose operands go through workgroup memory, block by block.

The dimensions that only one operand has are flattened into rows, those of the other into columns,
and the reduced loops into terms. So a convolution runs as a product of matrices too.
"""

import math
from collections.abc import Sequence
from typing import Any

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.codegen import memory
from vkrun.compilers.mlir.codegen.converter import Converter
from vkrun.compilers.mlir.codegen.core.vector import Vector, compute, index, iota
from vkrun.compilers.mlir.codegen.linalg import tiling
from vkrun.compilers.mlir.codegen.linalg.tiles import Tile, addresses_of, extent_of
from vkrun.compilers.mlir.codegen.matrices import matrix_types
from vkrun.compilers.mlir.codegen.matrices.matrix_types import MatrixPlace, MatrixShape
from vkrun.compilers.mlir.codegen.subgroups import collectives
from vkrun.compilers.mlir.dispatch.linalg import work_space
from vkrun.compilers.mlir.dispatch.linalg.fusion import Group
from vkrun.compilers.mlir.dispatch.linalg.schedule import Schedule
from vkrun.compilers.mlir.target import WIDTH

_PADDING = 8  # After each line of a block, so that its columns lie in different banks.


class BlockedProduct:
    """Emits one group. The sides of the product are numbered: 0 is its rows, and 1 its columns."""

    def __init__(self, c: Converter, group: Group, schedule: Schedule) -> None:
        assert schedule.blocking
        self.c, self.group, self.schedule, self.blocking = c, group, schedule, schedule.blocking
        [self.position] = (number for number, member in enumerate(group) if member.serial)
        self.member = member = group[self.position]
        self.batch, *self.sides = work_space.product_loops(member, self.blocking)
        self.operands = sorted(
            member.nest.inputs, key=lambda x: self.sides[0][0] not in x.used_loops
        )
        self.indices = [index(c, 0)] * len(member.nest.extents)
        self.corner: list[Vector] = []  # The first row and column of the workgroup's block.

    def emit(self) -> None:
        """Emit the code in which each workgroup finds its block and computes it."""
        own = tiling.workgroup_number(self.c)
        blocks = tiling.work_space_of(self.c, self.group, self.schedule)
        tiling.each_point(self.c, own, blocks, self._emit_block)

    def _volume(self, loops: Sequence[int]) -> Vector:
        extents = (extent_of(self.c, self.member.nest, loop) for loop in loops)
        return math.prod(extents, start=index(self.c, 1))

    def _spread(
        self, indices: list[Vector], loops: Sequence[int], first: Vector, within: Vector, block: int
    ) -> Vector:
        """Give the loops the flat positions `first + within`. This says which of those exist."""
        c, volume, inside = self.c, self._volume(loops), Vector.of(self.c, 1, "i1")
        last, count = self.member.nest.extents[loops[-1]], within.lanes.size
        if not last or last % count:  # The positions may lie in different lines.
            first, within, count = first + within, index(c, 0), 1
        if not isinstance(volume.lane, int) or volume.lane % block:
            inside, first = first < volume, compute("arith.minsi", first, volume - count)
        point = tiling.point_of(first, [self._volume([loop]) for loop in loops])
        point[-1] += within
        for loop, position in zip(loops, point, strict=True):
            indices[loop] = position
        return inside

    def _emit_block(self, point: list[Vector]) -> None:
        c, blocking, member = self.c, self.blocking, self.member
        for loop, position in zip(self.batch, point, strict=False):
            self.indices[loop] = position
        self.corner = [
            number * size for number, size in zip(point[-2:], blocking.block, strict=True)
        ]
        threads = tiling.point_of(self._own(), [index(c, each) for each in blocking.threads])
        firsts = [thread * side for thread, side in zip(threads, blocking.tile, strict=True)]
        offsets = [iota(c, blocking.tile, side) for side in range(2)]
        indices, inside = self.indices.copy(), Vector.of(c, 1, "i1")
        for each in zip(self.sides, self.corner, firsts, offsets, blocking.block, strict=True):
            loops, corner, first, within, block = each
            inside &= self._spread(indices, loops, corner + first, within, block)
        tile = Tile(c, [indices[x] for x in member.shared], blocking.tile, inside, self.schedule)
        # An invocation past the edge helps to load, but must leave the results of others alone.
        has_results = inside.broadcast(blocking.tile)[0, 0]

        def begin() -> list[Vector]:
            tile.run(self.group[: self.position])
            return [*tile.initial_values(member), *tile.held.values()]

        def end() -> None:
            tile.run(self.group[self.position + 1 :])
            tile.store(self.group)

        initial, *held = c.where(has_results, begin)
        tile.held, c.op = dict(zip(tile.held, held, strict=True)), member.nest.op
        places = [first + within for first, within in zip(firsts, offsets, strict=True)]
        product = self._by_matrices if blocking.matrix else self._in_registers
        tile.hold(member, [product(initial, places)])
        c.where(has_results, end)

    def _own(self) -> Vector:
        return self.c.built_in("LocalInvocationId", 0)

    def _room(self, key: object, element: str, lines: int, length: int) -> MatrixPlace:
        c, stride = self.c, length + _PADDING
        buffer = c.interface.buffer(key, "block", element, lines * stride, "Workgroup")
        return MatrixPlace(buffer, index(c, 0), stride)

    def _each_depth(self, initial: list[Any], body: Any) -> list[Any]:
        """Emit the loop that loads a block of each operand into workgroup memory, and runs `body`.

        `body` takes the two blocks, each with a line for each term, and how many terms exist.
        """
        c, depth, terms = self.c, self.blocking.depth, self._volume(self.member.serial)
        blocks = [
            self._room((self.member.nest.op, side), ir.element_of(access.value.type), depth, length)
            for side, (access, length) in enumerate(
                zip(self.operands, self.blocking.block, strict=True)
            )
        ]

        def step(start: Vector, carried: list[Any]) -> list[Any]:
            for side, block in enumerate(blocks):
                self._load(side, block, start)
            c.barrier(orders_buffers=False)
            is_whole = isinstance(terms.lane, int) and terms.lane % depth == 0
            count = index(c, depth) if is_whole else compute("arith.minsi", terms - start, depth)
            results: list[Any] = body(blocks, count, carried)
            c.barrier(orders_buffers=False)
            return results

        return c.count([index(c, 0), terms, index(c, depth)], initial, step)

    def _load(self, side: int, block: MatrixPlace, start: Vector) -> None:
        """Copy one operand's block to workgroup memory. Neighbours take neighbouring elements."""
        c, access, size = self.c, self.operands[side], self.schedule.workgroup
        loops = self.member.serial, self.sides[side]
        sizes, corner = (self.blocking.depth, self.blocking.block[side]), (start, self.corner[side])
        fast = int(not set(loops[1]).isdisjoint(access.factors[-1]))
        width = min(WIDTH, math.prod(sizes) // size)
        for first in range(0, math.prod(sizes) // width, size):
            number, per_line = self._own() + first, sizes[fast] // width
            firsts, offsets = [number // per_line] * 2, [index(c, 0)] * 2
            firsts[fast], offsets[fast] = number % per_line * width, iota(c, [width], 0)
            indices = self.indices.copy()
            exists, _ = [
                self._spread(indices, loops[n], corner[n] + firsts[n], offsets[n], sizes[n])
                for n in range(2)
            ]
            value = memory.read(c, c.values[access.value].buffer, addresses_of(c, access, indices))
            if self.blocking.matrix:  # It takes every term. A product of -0.0 changes no sum.
                value = exists.choose(value, 0.0 if side else -0.0)
            term, place = (a + b for a, b in zip(firsts, offsets, strict=True))
            memory.write(c, block.buffer, term * block.stride + place, value)

    def _in_registers(self, initial: Vector, places: list[Vector]) -> Vector:
        c, nest = self.c, self.member.nest

        def add_terms(blocks: list[MatrixPlace], count: Vector, carried: list[Any]) -> list[Any]:
            def add_one(term: Vector, carried: list[Any]) -> list[Any]:
                pairs = zip(blocks, places, strict=True)
                factors = [memory.read(c, x.buffer, term * x.stride + place) for x, place in pairs]
                ordered = [factors[self.operands.index(access)] for access in nest.inputs]
                assert nest.body
                return [c.run(nest.body, [*ordered, *carried])[0].broadcast(initial.shape)]

            return c.count([index(c, 0), count, index(c, 1)], carried, add_one)

        total: Vector = self._each_depth([initial], add_terms)[0]
        return total

    def _by_matrices(self, initial: Vector, places: list[Vector]) -> Vector:
        """Return the block's sums, computed by cooperative matrices and read back from memory."""
        assert self.blocking.matrix
        c, (m, n, k), (rows, columns) = self.c, self.blocking.matrix, self.blocking.block
        element = ir.element_of(self.operands[0].value.type)
        shapes = MatrixShape(m, k, element, "AOp"), MatrixShape(k, n, element, "BOp")
        of_sums = MatrixShape(m, n, initial.element, "COp")
        count = self.schedule.workgroup // c.target.subgroup_size
        wide = math.gcd(columns // n, max(count // math.gcd(rows // m, 2), 1))
        each_has = rows // (count // wide), columns // wide
        own = collectives.of_hardware(c, "SubgroupId")
        top, left = own // wide * each_has[0], own % wide * each_has[1]
        tops = [top + offset for offset in range(0, each_has[0], m)]
        lefts = [left + offset for offset in range(0, each_has[1], n)]

        def add_terms(blocks: list[MatrixPlace], _: Vector, sums: list[Any]) -> list[Any]:
            a, b = blocks[0]._replace(is_transposed=True), blocks[1]
            for term in range(0, self.blocking.depth, k):
                firsts = [a._replace(start=x + term * a.stride).load(c, shapes[0]) for x in tops]
                seconds = [b._replace(start=x + term * b.stride).load(c, shapes[1]) for x in lefts]
                pairs = [(first, second) for first in firsts for second in seconds]
                sums = [
                    matrix_types.multiply_add(c, [*shapes, of_sums], [*pair, total])
                    for pair, total in zip(pairs, sums, strict=True)
                ]
            return sums

        zero = c.scalar(-0.0, initial.register_type)
        zeros = (
            [matrix_types.emit(c, "CompositeConstruct", of_sums, [zero])] * len(tops) * len(lefts)
        )
        room = self._room(self.member.nest.op, initial.element, rows, columns)
        corners = [top * room.stride + left for top in tops for left in lefts]
        for corner, total in zip(corners, self._each_depth(zeros, add_terms), strict=True):
            room._replace(start=corner).store(c, total)
        c.barrier(orders_buffers=False)
        return initial + memory.read(c, room.buffer, places[0] * room.stride + places[1])
