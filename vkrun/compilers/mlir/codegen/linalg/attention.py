"""An attention as one kernel: a product whose first operand is computed block by block.

A workgroup takes a block of queries. It goes over the keys once for their maximum and their sum,
and once more to weight the values. So each score is computed twice, but never stored, and each
weight is rounded just as the ops say.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from xdsl.ir import SSAValue

from vkrun.compilers.mlir.codegen import memory
from vkrun.compilers.mlir.codegen.converter import Converter
from vkrun.compilers.mlir.codegen.core.interface import KernelBuffer
from vkrun.compilers.mlir.codegen.core.vector import Vector, compute, index
from vkrun.compilers.mlir.codegen.linalg.blocks import BlockedProduct, BlockStep
from vkrun.compilers.mlir.codegen.linalg.tiles import Tile
from vkrun.compilers.mlir.codegen.math.functions import exponential
from vkrun.compilers.mlir.codegen.ops import reductions
from vkrun.compilers.mlir.dispatch.linalg.fusion import Group
from vkrun.compilers.mlir.dispatch.linalg.nests import root_of
from vkrun.compilers.mlir.dispatch.linalg.schedule import Schedule
from vkrun.compilers.mlir.dispatch.linalg.scores import ScoreOp, Scores

_Results = dict[SSAValue, Vector]  # Those of one op, by their temporaries.


class FusedAttention(BlockedProduct):
    """Emits the group of the second product, and the ops in front of it."""

    def __init__(self, c: Converter, group: Group, scores: Scores, schedule: Schedule) -> None:
        super().__init__(c, group, schedule)
        self._scores, first = scores, scores.product
        self._first = BlockedProduct(c, [first.member], schedule._replace(blocking=schedule.scores))
        # An invocation must have the same queries in both products.
        self.runs[0] = self._first.runs[0] = math.gcd(self.runs[0], self._first.runs[0])
        self._point: list[Vector] = []  # The workgroup's batch, and its block of queries.
        self._totals: dict[ScoreOp, _Results] = {}  # Of the reductions whose pass is over.
        self._known: dict[ScoreOp, _Results] = {}  # For the current block of keys.
        self._tile: Tile  # This invocation's scores in that block.
        self._places: list[Vector]

    def emit_block(self, point: list[Vector]) -> None:
        self._point = point[:-1]
        for number in range(self._weights.first_pass):
            self._pass(number, [], lambda _, carried: carried)
        super().emit_block(point)

    @property
    def _weights(self) -> ScoreOp:
        return self._scores.results[root_of(self.operands[0].value)]

    def each_depth(self, initial: list[Any], body: BlockStep) -> list[Any]:
        def step(start: Vector, carried: list[Any]) -> list[Any]:
            return self.one_depth(start, carried, body)

        return self._pass(self._weights.first_pass, initial, step)

    def load(self, side: int, block: KernelBuffer, start: Vector) -> None:
        if side:
            super().load(side, block, start)
            return
        weights = self._results_of(self._weights)[root_of(self.operands[0].value)]
        addresses = self.address(0, self._places[1], self._places[0])
        memory.write(self.c, block, addresses, self._tile.inside.choose(weights, -0.0))
        self.c.op = self.member.nest.op

    def finish(self, tile: Tile) -> None:
        self._enter(index(self.c, 0))
        after, results = self.group[self.position + 1 :], self._scores.results
        views = {x.base: root_of(x.value) for member in after for x in member.nest.inputs}
        read = {view: self._results_of(results[x])[x] for view, x in views.items() if x in results}
        tile.held |= read
        tile.run(after)
        tile.held = {x: value for x, value in tile.held.items() if x not in read}
        tile.store(self.group)

    def _enter(self, start: Vector) -> None:
        """Start on the block of keys from this one on."""
        self._tile, self._places = self._first.locate([*self._point, start // self.blocking.depth])
        self._known = {}

    def _pass(
        self, number: int, initial: list[Any], body: Callable[[Vector, list[Any]], list[Any]]
    ) -> list[Any]:
        """Emit a loop over the blocks of keys, which also does the reductions of that pass."""
        c, ops = self.c, [x for x in self._scores.ops if x.reduces and x.first_pass == number]
        self._enter(index(c, 0))
        starts = {op: self._identities(op) for op in ops}

        def unpacked(flat: Sequence[Vector]) -> dict[ScoreOp, _Results]:
            values = iter(flat)
            return {op: {x: next(values) for x in own} for op, own in starts.items()}

        def step(start: Vector, carried: list[Any]) -> list[Any]:
            self._enter(start)
            old, new = unpacked(carried[len(initial) :]), dict[ScoreOp, _Results]()
            for op in ops:
                new[op] = (
                    self._with_powers(op, old, new) if op.maximum else self._with_terms(op, old[op])
                )
            return [*body(start, carried[: len(initial)]), *_flat(new)]

        bounds = [index(c, 0), self.volume(self.member.serial), index(c, self.blocking.depth)]
        results = c.count(bounds, [*initial, *_flat(starts)], step)
        self._enter(index(c, 0))
        parts = unpacked(results[len(initial) :])
        for op in ops:
            self._totals[op] = self._total_of(op, parts)
        return results[: len(initial)]

    def _results_of(self, op: ScoreOp) -> _Results:
        """Return an op's results for this invocation's queries, and for its keys if it has any."""
        if op.reduces:
            return self._totals[op]
        if op not in self._known:
            tile = self._tile_for(op)
            if op.member.serial:
                self.c.op, [initial] = op.member.nest.op, tile.initial_values(op.member)
                tile.hold(op.member, [self._first.sums(initial, self._places)])
            else:
                tile.run([op.member])
            self._known[op] = _outputs(op, tile)
        return self._known[op]

    def _tile_for(self, op: ScoreOp, given: _Results | None = None) -> Tile:
        """Return a tile that holds what an op reads."""
        whole, first = self._tile, self._first.member
        sizes, indices = [self._first.volume([loop]) for loop in first.shared], list[Vector]()
        for outer, *merged in op.axes:
            indices.append(whole.indices[outer])
            for axis in merged:
                indices[-1] = indices[-1] * sizes[axis] + whole.indices[axis]
        shape = whole.shape if op.has_keys else (whole.shape[0], 1)
        tile = Tile(self.c, indices, shape, whole.inside, whole.schedule)
        read = {x: self._results_of(source)[x] for x, source in op.sources.items()} | (given or {})
        views = ((x.base, root_of(x.value)) for x in op.member.nest.accesses)
        tile.held = {view: read[root] for view, root in views if root in read}
        return tile

    def _combiners(self, op: ScoreOp) -> dict[SSAValue, str]:
        return dict(zip(op.outputs, op.member.nest.combiners or (), strict=True))

    def _identities(self, op: ScoreOp) -> _Results:
        shape = self.blocking.tile[0], 1
        return {
            x: reductions.identity(name, self._results_of(op.sources[x])[x]).broadcast(shape)
            for x, name in self._combiners(op).items()
        }

    def _terms_of(self, op: ScoreOp) -> _Results:
        """Return what a reduction takes from each score. A key past the last gives the identity."""
        identities = self._identities(op)
        (tile := self._tile_for(op, identities)).run([op.member])
        return {x: tile.inside.choose(own, identities[x]) for x, own in _outputs(op, tile).items()}

    def _with_terms(self, op: ScoreOp, parts: _Results) -> _Results:
        """Return an invocation's own parts of a reduction, with its current keys."""
        self._known[op] = terms = self._terms_of(op)
        pairs = self._combiners(op).items()
        return {x: compute(name, parts[x], _along_keys(name, terms[x])) for x, name in pairs}

    def _with_powers(
        self, op: ScoreOp, old: dict[ScoreOp, _Results], new: dict[ScoreOp, _Results]
    ) -> _Results:
        """Return the same for a sum of `exp(x - max(x))`, against the maximum so far."""
        assert op.maximum
        [(temporary, total)], [scores] = old[op].items(), self._known[op.maximum].values()
        [before], [after] = old[op.maximum].values(), new[op.maximum].values()
        best = (after > -math.inf).choose(after, 0)
        powers = self._tile.inside.choose(exponential(scores - best), 0)
        return {temporary: _rescaled(total, before, best) + _along_keys("arith.addf", powers)}

    def _total_of(self, op: ScoreOp, parts: dict[ScoreOp, _Results]) -> _Results:
        """Combine the parts of all invocations that have the same queries, in a fixed order."""
        c, totals, (rows, width) = self.c, {}, (self.blocking.block[0], self.blocking.threads[1])
        for temporary, name in self._combiners(op).items():
            part, first = parts[op][temporary], self._places[0] * width
            if op.maximum:
                part = _rescaled(
                    part, *parts[op.maximum].values(), *self._totals[op.maximum].values()
                )
            room = self.workgroup_memory(
                ("parts", part.element), "parts", part.element, rows * width
            )
            memory.write(c, room, first + self.own % width, part)
            c.barrier(orders_buffers=False)
            everyones = memory.read(c, room, first + index(c, range(width)))
            c.barrier(orders_buffers=False)
            start = self._results_of(op.sources[temporary])[temporary]
            totals[temporary] = compute(name, start, _along_keys(name, everyones))
        return totals


def _outputs(op: ScoreOp, tile: Tile) -> _Results:
    return {root_of(each.value): tile.held[each.base] for each in op.member.nest.outputs}


def _flat(parts: dict[ScoreOp, _Results]) -> list[Vector]:
    return [value for results in parts.values() for value in results.values()]


def _along_keys(name: str, terms: Vector) -> Vector:
    return reductions.reduce(name, terms, [1]).reshape([-1, 1])


def _rescaled(total: Vector, old: Vector, new: Vector) -> Vector:
    """Return a sum of `exp(x - old)` as one of `exp(x - new)`. At first, `old` may be NaN."""
    return total * exponential((old > -math.inf).choose(old, -math.inf) - new)
