"""A contraction whose operands go through workgroup memory, block by block.

The dimensions that only one operand has are flattened into rows, those of the other into columns,
and the reduced loops into terms. So a convolution runs as a product of matrices too.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.codegen import memory
from vkrun.compilers.mlir.codegen.converter import Converter
from vkrun.compilers.mlir.codegen.core.interface import KernelBuffer
from vkrun.compilers.mlir.codegen.core.vector import Vector, compute, index, iota
from vkrun.compilers.mlir.codegen.linalg import operands, tiling
from vkrun.compilers.mlir.codegen.linalg.operands import extent_of
from vkrun.compilers.mlir.codegen.linalg.tiles import Tile
from vkrun.compilers.mlir.codegen.matrices import matrix_types
from vkrun.compilers.mlir.codegen.matrices.matrix_types import MatrixPlace, MatrixShape
from vkrun.compilers.mlir.codegen.subgroups import collectives
from vkrun.compilers.mlir.dispatch.linalg import work_space
from vkrun.compilers.mlir.dispatch.linalg.fusion import Group
from vkrun.compilers.mlir.dispatch.linalg.schedule import PADDING, Schedule
from vkrun.compilers.mlir.target import WIDTH

# It takes the two blocks, how many of their terms exist, and the carried values.
BlockStep = Callable[[list[KernelBuffer], Vector, list[Any]], list[Any]]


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
        self.own = c.built_in("LocalInvocationId", 0)  # This invocation's number.
        # How many of an invocation's rows, and of its columns, lie side by side.
        self.runs = [min(side, WIDTH) for side in self.blocking.tile]
        if self.blocking.matrix:
            self.runs[0] = math.gcd(self.runs[0], self._band() // self.blocking.threads[0])

    def emit(self) -> None:
        """Emit the code in which each workgroup finds its block and computes it."""
        own = tiling.workgroup_number(self.c)
        blocks = tiling.work_space_of(self.c, self.group, self.schedule)
        tiling.each_point(self.c, own, blocks, self.emit_block)

    def volume(self, loops: Sequence[int]) -> Vector:
        extents = (extent_of(self.c, self.member.nest, loop) for loop in loops)
        return math.prod(extents, start=index(self.c, 1))

    def _spread(
        self, indices: list[Vector], loops: Sequence[int], first: Vector, within: Vector, block: int
    ) -> Vector:
        """Give the loops the flat positions `first + within`, and return which of those exist.

        `within` counts along runs of neighbours. A position past the edge repeats the first one,
        which is this invocation's own if it has any.
        """
        c, volume, inside = self.c, self.volume(loops), Vector.of(self.c, 1, "i1")
        last, run = self.member.nest.extents[loops[-1]], 1 + max(within.lanes.flat)
        if not last or last % run:  # The positions may lie in different lines.
            first, within, run = first + within, index(c, 0), 1
        if not isinstance(volume.lane, int) or volume.lane % block:
            nearest = compute("arith.minsi", first.reshape([-1])[0], volume - run)
            inside = first < volume
            first = inside.choose(first, nearest)
        point = tiling.point_of(first, [self.volume([loop]) for loop in loops])
        point[-1] += within
        for loop, position in zip(loops, point, strict=True):
            indices[loop] = position
        return inside

    def locate(self, point: list[Vector]) -> tuple[Tile, list[Vector]]:
        """Return this invocation's tile in a block, and the places of its rows and its columns."""
        c, blocking, member = self.c, self.blocking, self.member
        for loop, position in zip(self.batch, point, strict=False):
            self.indices[loop] = position
        self.corner = [
            number * size for number, size in zip(point[-2:], blocking.block, strict=True)
        ]
        threads = tiling.point_of(self.own, [index(c, each) for each in blocking.threads])
        indices, inside, places = self.indices.copy(), Vector.of(c, 1, "i1"), list[Vector]()
        # Neighbouring invocations have neighbouring runs, so that they use different banks.
        for side, run in enumerate(self.runs):
            steps = iota(c, blocking.tile, side)
            first = (steps // run * blocking.threads[side] + threads[side]) * run
            start, block = self.corner[side] + first, blocking.block[side]
            inside &= self._spread(indices, self.sides[side], start, steps % run, block)
            places.append(first + steps % run)
        own = [indices[loop] for loop in member.shared]
        return Tile(c, own, blocking.tile, inside, self.schedule), places

    def emit_block(self, point: list[Vector]) -> None:
        c, blocking, member = self.c, self.blocking, self.member
        tile, places = self.locate(point)
        # An invocation past the edge helps to load, but must leave the results of others alone.
        has_results = tile.inside.broadcast(blocking.tile)[0, 0]

        def begin() -> list[Vector]:
            tile.run(self.group[: self.position])
            return [*tile.initial_values(member), *tile.held.values()]

        # Matrices keep their sums apart, so there the first values need no registers until the end.
        sums = self._by_matrices(places) if blocking.matrix else None
        initial, *held = c.where(has_results, begin)
        tile.held, c.op = dict(zip(tile.held, held, strict=True)), member.nest.op
        tile.hold(member, [initial + sums if sums else self._in_registers(initial, places)])
        c.where(has_results, lambda: self.finish(tile))

    def finish(self, tile: Tile) -> None:
        """Emit the ops that follow the product, and store their results."""
        tile.run(self.group[self.position + 1 :])
        tile.store(self.group)

    def sums(self, initial: Vector, places: list[Vector]) -> Vector:
        """Return a tile's first values, with all their terms added."""
        if self.blocking.matrix:
            return initial + self._by_matrices(places)
        return self._in_registers(initial, places)

    def workgroup_memory(self, key: object, name: str, element: str, count: int) -> KernelBuffer:
        """Return an array in workgroup memory, which all code with the same key shares."""
        known = self.c.interface.buffers_by_key.get(key)
        return known or self.c.interface.buffer(key, name, element, count, "Workgroup")

    def _band(self) -> int:
        """Return how many rows of sums the subgroups hand over at a time."""
        return self.blocking.band(self.schedule.workgroup // self.c.target.subgroup_size)

    def address(self, side: int, term: Vector, place: Vector) -> Vector:
        """Return where an element of a block lies in workgroup memory.

        Matrices load the terms of a row at once. Otherwise an invocation loads its rows of one
        term, and every fourth line is shifted, so that stores of four terms use different banks.
        """
        if self.blocking.matrix:
            return place * (self.blocking.depth + PADDING) + term
        return term * self.blocking.block[side] + term // WIDTH * PADDING + place

    def each_depth(self, initial: list[Any], body: BlockStep) -> list[Any]:
        """Emit the loop that runs `one_depth` over all the terms."""
        c, terms = self.c, self.volume(self.member.serial)
        bounds = [index(c, 0), terms, index(c, self.blocking.depth)]
        return c.count(bounds, initial, lambda start, x: self.one_depth(start, x, body))

    def one_depth(self, start: Vector, carried: list[Any], body: BlockStep) -> list[Any]:
        """Load both blocks of some terms into workgroup memory, and run `body`."""
        c, blocking, blocks = self.c, self.blocking, list[KernelBuffer]()
        for side, access in enumerate(self.operands):
            key, element = (self.member.nest.op, side), ir.element_of(access.value.type)
            blocks.append(self.workgroup_memory(key, "block", element, blocking.elements_of(side)))
            self.load(side, blocks[-1], start)
        c.barrier(orders_buffers=False)
        left = self.volume(self.member.serial) - start
        results = body(blocks, compute("arith.minsi", left, blocking.depth), carried)
        c.barrier(orders_buffers=False)
        return results

    def load(self, side: int, block: KernelBuffer, start: Vector) -> None:
        """Copy one operand's block to workgroup memory. Neighbours take neighbouring elements."""
        c, access, size = self.c, self.operands[side], self.schedule.workgroup
        loops = self.member.serial, self.sides[side]
        sizes, corner = (self.blocking.depth, self.blocking.block[side]), (start, self.corner[side])
        share = math.prod(sizes) // size
        fast = int(not set(loops[1]).isdisjoint(access.factors[-1]))
        piece = [min(share, WIDTH) if axis == fast else 1 for axis in range(2)]
        if self.blocking.matrix and fast:  # It is transposed in registers, and stored by terms.
            piece, fast = [min(share, WIDTH), min(max(share // WIDTH, 1), WIDTH)], 0
        per_line = sizes[fast] // piece[fast]
        for first in range(0, math.prod(sizes) // math.prod(piece), size):
            line = self.own // per_line + first // per_line
            numbers = [self.own % per_line if axis == fast else line for axis in range(2)]
            firsts = [number * length for number, length in zip(numbers, piece, strict=True)]
            offsets, indices = [iota(c, piece, axis) for axis in range(2)], self.indices.copy()
            exists, _ = [
                self._spread(indices, loops[n], corner[n] + firsts[n], offsets[n], sizes[n])
                for n in range(2)
            ]
            value = operands.read(c, access, indices)
            if self.member.nest.is_a_sum_of_products:  # A product of -0.0 changes no sum.
                value = exists.choose(value, 0.0 if side else -0.0)
            base = self.address(side, firsts[0], firsts[1])
            memory.write(c, block, base + self.address(side, *offsets), value)

    def _in_registers(self, initial: Vector, places: list[Vector]) -> Vector:
        c, nest = self.c, self.member.nest

        def add_one(blocks: list[KernelBuffer], term: Vector, total: Vector) -> Vector:
            addresses = (self.address(side, term, x) for side, x in enumerate(places))
            factors = [memory.read(c, *each) for each in zip(blocks, addresses, strict=True)]
            ordered = [factors[self.operands.index(access)] for access in nest.inputs]
            assert nest.body
            result: Vector = c.run(nest.body, [*ordered, total])[0]
            return result.broadcast(initial.shape)

        def add_terms(blocks: list[KernelBuffer], count: Vector, carried: list[Any]) -> list[Any]:
            if not nest.is_a_sum_of_products:
                bounds = [index(c, 0), count, index(c, 1)]
                return c.count(bounds, carried, lambda term, x: [add_one(blocks, term, *x)])
            for term in range(self.blocking.depth):
                carried = [add_one(blocks, index(c, term), *carried)]
            return carried

        total: Vector = self.each_depth([initial], add_terms)[0]
        return total

    def _by_matrices(self, places: list[Vector]) -> Vector:
        """Return the block's sums, computed by cooperative matrices and read back from memory."""
        assert self.blocking.matrix
        c, (m, n, k), (rows, columns) = self.c, self.blocking.matrix, self.blocking.block
        c.op, [output] = self.member.nest.op, self.member.nest.outputs
        element, total = (ir.element_of(x.value.type) for x in (self.operands[0], output))
        shapes = MatrixShape(m, k, element, "AOp"), MatrixShape(k, n, element, "BOp")
        of_sums, band = MatrixShape(m, n, total, "COp"), self._band()
        wide = self.schedule.workgroup // c.target.subgroup_size // (band // m)
        own = collectives.of_hardware(c, "SubgroupId")
        top = own // wide * m
        tops = [top + offset for offset in range(0, rows, band)]
        lefts = [own % wide * n + offset for offset in range(0, columns, wide * n)]

        def add_terms(blocks: list[KernelBuffer], _: Vector, sums: list[Any]) -> list[Any]:
            def load(side: int, term: int, place: Vector) -> Any:
                start, stride = (
                    self.address(side, index(c, term), place),
                    self.blocking.depth + PADDING,
                )
                return MatrixPlace(blocks[side], start, stride, bool(side)).load(c, shapes[side])

            for term in range(0, self.blocking.depth, k):
                seconds, totals, sums = [load(1, term, x) for x in lefts], iter(sums), []
                for first in (load(0, term, x) for x in tops):
                    sums += (
                        matrix_types.multiply_add(c, [*shapes, of_sums], [first, x, next(totals)])
                        for x in seconds
                    )
            return sums

        zero = c.scalar(-0.0, c.register_type(total))
        zeros = (
            [matrix_types.emit(c, "CompositeConstruct", of_sums, [zero])] * len(tops) * len(lefts)
        )
        sums = iter(self.each_depth(zeros, add_terms))
        # Handing over one band at a time leaves room in workgroup memory for more workgroups.
        stride, each_has, bands = columns + PADDING, band // self.blocking.threads[0], []
        room = self.workgroup_memory(self.member.nest.op, "sums", total, band * stride)
        for _ in tops:
            for left in lefts:
                MatrixPlace(room, top * stride + left, stride).store(c, next(sums))
            c.barrier(orders_buffers=False)
            bands.append(memory.read(c, room, places[0][:each_has] * stride + places[1]))
            c.barrier(orders_buffers=False)
        return bands[0].with_lanes(np.concatenate([each.lanes for each in bands]))
