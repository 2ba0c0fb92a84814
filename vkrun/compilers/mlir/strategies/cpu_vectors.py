"""Schedules for a driver on the CPU that loads what neighbouring lanes read with one instruction.

A workgroup is one subgroup, whose lanes lie side by side in memory: along a dimension of the
result, or along the terms of a reduction. So the code is what one would write with the processor's
own vectors, and `spirv.passes.lane_accesses` has the driver see that.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

from vkrun.compilers.mlir.dispatch.linalg import fusion
from vkrun.compilers.mlir.dispatch.linalg.fusion import GroupMember
from vkrun.compilers.mlir.dispatch.linalg.nests import GUESSED_EXTENT, PANEL, NestAccess
from vkrun.compilers.mlir.dispatch.linalg.schedule import Schedule
from vkrun.compilers.mlir.target import WIDTH, CompileTarget

# About how many cycles these take on lavapipe.
_ARITHMETIC, _LOAD, _INSERTION, _SHUFFLED_LOAD, _GATHER, _SCATTER = 0.5, 0.5, 0.7, 2, 16, 26
_UNALIGNED_LOAD = 3.5
_LATENCY, _ITERATION, _CARRYING, _EXCHANGE, _WORKGROUP = 4, 12, 0.7, 2, 120
# For each level of the cache, what stays there, and the cycles for one of its lines to come.
_CACHES = (24 << 10, 0.0), (512 << 10, 2.0), (math.inf, 5.0)
_LINE = 64
_COMPILING = 600  # Each unrolled op delays the first call, which is spread over many calls here.
_OPS_OF_A_LOAD = 4
_FINALISTS = 8
_REPETITION, _MOST_REPEATS, _ENOUGH_WORKGROUPS = 25, 32, 64
_LONG_BLOCK = 20_000  # With so many steps, starting a workgroup takes little of its time.
_MOST_TOTALS, _MOST_RESULTS, _WORK_OF_AN_ITERATION, _LARGEST_WINDOW = 24, 8, 192, 25
_SIDES, _SIDES_ALONG_LANES = (1, 2, 4, 6, 8, 12, 16), (1, 2, 3, 4, 7, 8, 16)


def schedules(group: Sequence[GroupMember], target: CompileTarget, copies: int) -> list[Schedule]:
    """Return the schedules for a group whose bodies vectorise, the most promising first."""
    model = _VectorCostModel(group, target.subgroup_size, copies)
    cycles = functools.cache(model.cycles)
    layouts = filter(model.can_emit, dict.fromkeys([*model.along_results(), *model.along_terms()]))
    best = sorted((model.repeated(model.unrolled(x)) for x in layouts), key=cycles)[:_FINALISTS]
    return sorted(dict.fromkeys(x for each in best for x in model.variants(each)), key=cycles)


def _extents(member: GroupMember, loops: Sequence[int]) -> list[int]:
    return [member.nest.extents[loop] or GUESSED_EXTENT for loop in loops]


class _VectorCostModel:
    """Lists the schedules of one group, and guesses the time of each."""

    def __init__(self, group: Sequence[GroupMember], lanes: int, copies: int) -> None:
        self.group, self.lanes, self.copies = group, lanes, copies
        self.main = max(group, key=lambda x: math.prod(_extents(x, x.serial)))
        self.extents = _extents(self.main, self.main.shared)
        self.may_overlap = fusion.may_overlap_tiles(group)
        self.has_rows = not all(member.accumulates for member in group)
        held = {x.base for member in group for x in member.nest.outputs if member.is_held(x)}
        self.loads = {
            member.nest: [
                x for x in member.nest.inputs if x.reads and x.shape and x.base not in held
            ]
            for member in group
        }
        self.stores = {
            x.base: (member, x)
            for member in group
            for x in member.nest.outputs
            if member.is_held(x) and not fusion.is_private(group, x.base)
        }
        panels = (x.panel_loop for x in self.loads[self.main.nest] if x.panel_loop is not None)
        contiguous = [*map(self.main.shared.index, panels)]
        contiguous += (x for member in group for x in member.contiguous_dimensions)
        inward = [*reversed(range(len(self.extents)))]
        reusing = (  # Along these, a tile reads an operand once for several results.
            next((axis for axis in inward if axis not in self.main.dimensions_of(x)), None)
            for x in self.loads[self.main.nest]
            if self.main.serial and self.main.dimensions_of(x)
        )
        self.axes = [x for x in dict.fromkeys([*contiguous, *reusing, *inward]) if x is not None][
            :3
        ]

    def along_results(self) -> Iterator[Schedule]:
        """Yield the schedules in which each lane has results of its own."""
        if not self.axes:
            yield Schedule((), self.lanes)
        most = 1 if self.has_rows else _MOST_TOTALS if self.main.serial else _MOST_RESULTS
        for axis, spread in self._spreads():
            for other in [x for x in self.axes if x != axis] or [axis]:
                for a, b in itertools.product(_SIDES_ALONG_LANES, _SIDES):
                    tile = self._sides({other: b, axis: a}, spread)
                    if math.prod(tile) <= most:
                        yield Schedule(tile, self.lanes, spread=spread)

    def along_terms(self) -> Iterator[Schedule]:
        """Yield the schedules in which the lanes share the terms of a reduction."""
        ones = (1,) * len(self.extents)
        single = Schedule(ones, self.lanes, shared_by="subgroup", spread=ones)
        if not (self.main.serial and all(member.can_be_shared for member in self.group)):
            return
        loop = self.main.shared_loop(single)
        if self.axes and loop is not None and _extents(self.main, [loop])[0] < self.lanes:
            return  # Some lanes would have no term.
        yield single
        space, inputs = set(range(len(ones))), self.main.nest.inputs
        is_alone = sum(bool(member.serial) for member in self.group) == 1 and not self.has_rows
        # Each lane reads for the whole block, so it must not read what one lane holds or writes.
        if not is_alone or any(
            x.shape and self.main.is_held(x) and self.main.dimensions_of(x) == space for x in inputs
        ):
            return
        for first, second in itertools.permutations([*self.axes, -1], 2):
            for block in (1, 8), (2, 4), (4, 4), (4, 6), (2, 8), (1, 4), (1, 2):
                sides = self._sides(dict(zip((first, second), block, strict=True)), ones)
                spread = self._owners(sides)
                tile = tuple(side // own for side, own in zip(sides, spread, strict=True))
                yield Schedule(tile, self.lanes, shared_by="subgroup", spread=spread)

    def can_emit(self, schedule: Schedule) -> bool:
        """Return whether its edges can be handled. Without overlap, only one may be ragged."""
        return self.may_overlap or len(self._ragged_axes(schedule)) < (
            1 if schedule.shared_by else 2
        )

    def _spreads(self) -> Iterator[tuple[int, tuple[int, ...]]]:
        """Yield each way to lay the lanes out, with the axis along which neighbours lie."""
        for axis in self.axes[:2]:
            yield axis, self._layout({axis: self.lanes})
            outer = next((x for x in self.axes if x != axis), None)
            if outer is not None and self.extents[axis] % self.lanes:
                for lanes in self.lanes // 2, self.lanes // 4:
                    sides = {axis: lanes, outer: self.lanes // max(lanes, 1)}
                    if lanes > 1 and not any(self._known(x) % n for x, n in sides.items()):
                        yield axis, self._layout(sides)

    def _owners(self, sides: Sequence[int]) -> tuple[int, ...]:
        """Return how to spread a block over as many lanes as its sides allow."""
        spread, left = list[int](), self.lanes
        for side in reversed(sides):
            spread.insert(0, math.gcd(side, left))
            left //= spread[0]
        return tuple(spread)

    def _known(self, axis: int) -> int:
        return self.main.nest.extents[self.main.shared[axis]] or 1

    def _layout(self, numbers: Mapping[int, int]) -> tuple[int, ...]:
        return tuple(numbers.get(axis, 1) for axis in range(len(self.extents)))

    def _sides(self, wanted: Mapping[int, int], spread: Sequence[int]) -> tuple[int, ...]:
        triples = zip(self._layout(wanted), self.extents, spread, strict=True)
        return tuple(min(side, max(extent // lanes, 1)) for side, extent, lanes in triples)

    def _ragged_axes(self, schedule: Schedule) -> list[int]:
        pairs = enumerate(zip(schedule.spread or (), schedule.block, strict=True))
        return [axis for axis, (lanes, side) in pairs if lanes > 1 and self._known(axis) % side]

    def unrolled(self, schedule: Schedule) -> Schedule:
        """Return a schedule with its unrolling, in an order that reads the largest operand once."""
        if not (self.main.serial and schedule.spread is not None):
            return schedule
        totals = math.prod(schedule.block if schedule.shared_by else schedule.tile)
        work = self.main.nest.work_by_loops.get(frozenset(range(len(self.main.nest.extents))), 1)
        wanted = min(max(_WORK_OF_AN_ITERATION // (totals * work), 1), 8)
        *outer, inner = _extents(self.main, self.main.serial)
        steps: tuple[int, ...] = (max(n for n in (1, 2, 4, 8) if n <= wanted),)
        if inner < self.lanes and not schedule.shared_by:  # The window of a convolution.
            is_small = outer and outer[-1] * inner <= _LARGEST_WINDOW
            steps = (outer[-1], inner) if is_small else (inner,)
        largest = max(self.loads[self.main.nest], key=_bytes_of, default=None)
        others = (x for x in self.axes if largest and x not in self.main.dimensions_of(largest))
        return schedule._replace(steps=steps, fastest=next(others, None))

    def repeated(self, schedule: Schedule) -> Schedule:
        """Return a schedule whose workgroups take several blocks, if those are short and many."""
        if schedule.spread is None:
            return schedule
        volume = math.prod(schedule.block) * math.prod(_extents(self.main, self.main.serial))
        blocks = math.prod(self._counts(schedule))
        repeats = min(blocks // _ENOUGH_WORKGROUPS, _MOST_REPEATS)
        is_short = volume < _LONG_BLOCK
        return schedule._replace(repeats=repeats) if is_short and repeats > 3 else schedule

    def _counts(self, schedule: Schedule) -> list[int]:
        return [-(-n // side) for n, side in zip(self.extents, schedule.block, strict=True)]

    def variants(self, schedule: Schedule) -> Iterator[Schedule]:
        """Yield a schedule, and the same in other orders and with less unrolling."""
        yield schedule
        if self.main.serial and schedule.spread is not None:
            yield from (schedule._replace(fastest=x) for x in self.axes if schedule.block[x] > 1)
            for halvings in (
                (1, 2) if len(schedule.steps) == 1 and schedule.steps[0] in (4, 8) else ()
            ):
                yield schedule._replace(steps=(schedule.steps[0] >> halvings,))

    def cycles(self, schedule: Schedule) -> float:
        """Return about how long a call takes, with a share of the time to compile it."""
        if schedule.spread is None:
            return math.inf  # One lane does it all.
        counts, ops = self._counts(schedule), 0.0
        cycles = _WORKGROUP / schedule.repeats + _REPETITION * (schedule.repeats > 1)
        for member in self.group:
            own_cycles, own_ops = self._cost_of(member, schedule, counts)
            cycles, ops = cycles + own_cycles, ops + own_ops
        for member, access in self.stores.values():
            sides = dict(zip(member.shared, schedule.block, strict=True))
            scatters = -(-math.prod(schedule.tile) // (1 + _is_paired(member, access, schedule)))
            cycles += scatters * _SCATTER + _lines(access, sides)
            ops += math.prod(schedule.tile) * _OPS_OF_A_LOAD
        if not self.may_overlap and (ragged := self._ragged_axes(schedule)):
            edge = sum(map(len, self.loads.values())) * math.prod(schedule.tile) * _GATHER
            edge *= math.prod(_extents(self.main, self.main.serial))
            cycles, ops = (
                cycles + edge / counts[ragged[0]],
                ops * (1 + 1 / schedule.tile[ragged[0]]),
            )
        return (math.prod(counts) + 1) * cycles * self.copies + ops * _COMPILING

    def _cost_of(
        self, member: GroupMember, schedule: Schedule, counts: Sequence[int]
    ) -> tuple[float, float]:
        """Return the cycles that one workgroup spends in an op, and how many ops its code has."""
        nest, shared_loop = member.nest, member.shared_loop(schedule)
        lanes = dict(zip(member.shared, schedule.spread or (), strict=True))
        tile = dict(zip(member.shared, schedule.tile, strict=True))
        if shared_loop is not None:
            lanes, tile = (
                {shared_loop: self.lanes},
                dict(zip(member.shared, schedule.block, strict=True)),
            )
        steps, totals = member.unrolling(schedule), math.prod(tile.values())
        serial = dict(zip(member.serial, _extents(member, member.serial), strict=True))
        unrolled = math.prod(steps.values())
        trips = math.prod(-(-n // lanes.get(loop, 1)) for loop, n in serial.items()) / unrolled
        whole = serial | dict(zip(member.shared, schedule.block, strict=True))
        sides, work = tile | steps, nest.work_by_loops.items()
        ops = float(sum(n * math.prod(sides.get(x, 1) for x in loops) for loops, n in work))
        arithmetic, loading, waiting, vectors = ops * _ARITHMETIC, 0.0, 0.0, 0
        for access in self.loads[nest]:
            count = math.prod(sides.get(loop, 1) for loop in access.strides)
            loading += count * self._cost_of_a_load(access, member, lanes, whole)
            vectors += count * bool(lanes.keys() & access.strides) * (1 + access.is_padded)
            ops += count
            waiting += self._cost_of_lines(access, member, schedule, whole, counts)
        lookups = sum(access is None for _, access, _ in nest.touched) * totals * unrolled
        stores = sum(not member.is_held(x) for x in nest.outputs) * unrolled
        step = max(arithmetic, loading) + 0.3 * min(arithmetic, loading)
        step += lookups * _SHUFFLED_LOAD + stores * _SCATTER / min(unrolled, 2)
        if member.serial:
            chain = unrolled * _LATENCY if shared_loop is None else 0
            step = max(step, chain) + (_ITERATION + totals * _CARRYING) * (trips > 1)
        busy = step * trips + _EXCHANGE * (totals + _LATENCY) * (shared_loop is not None)
        if shared_loop is not None and serial[shared_loop] % self.lanes:
            tail = len(self.loads[nest]) * math.sqrt(totals) * _GATHER
            busy += tail * math.prod(serial.values()) / serial[shared_loop]
        # LLVM's time grows with the square of the loads in a block, which each have all lanes.
        ops += (vectors + lookups + stores) * _OPS_OF_A_LOAD + (vectors + lookups) ** 2 / 4
        return max(busy, waiting) + 0.5 * min(busy, waiting), ops

    def _cost_of_a_load(
        self,
        access: NestAccess,
        member: GroupMember,
        lanes: Mapping[int, int],
        block: Mapping[int, int],
    ) -> float:
        if access.panel_loop is not None and block[access.panel_loop] != PANEL:
            return _GATHER
        moves = tuple((n, access.strides[x]) for x, n in lanes.items() if x in access.strides)
        offsets = _offsets(moves)
        runs = 1 + sum(b != a + 1 for a, b in itertools.pairwise(offsets))
        is_clamped = any(
            lanes[loop] > 1 and (member.nest.extents[loop] or 0) < block[loop]
            for loop in lanes.keys() & access.strides.keys() & {*member.shared}
        )
        if not (is_clamped or access.is_padded):
            slides = len(offsets) > 1 and None in access.loops  # It often straddles two lines.
            insertions = 1 if offsets == [*range(0, 2 * self.lanes, 2)] else runs - 1
            return (_UNALIGNED_LOAD if slides else _LOAD) + insertions * _INSERTION
        windows = offsets[-1] // self.lanes + 1
        return _SHUFFLED_LOAD * windows if windows <= 2 else _GATHER

    def _cost_of_lines(
        self,
        access: NestAccess,
        member: GroupMember,
        schedule: Schedule,
        block: Mapping[int, int],
        counts: Sequence[int],
    ) -> float:
        """Return the cycles that a workgroup waits for an operand to come from the caches."""
        lines, size = _lines(access, block), _bytes_of(access)
        axes = [axis for axis in schedule.workgroup_axes if counts[axis] > 1]
        # It is used again once the workgroups have gone along all the faster axes that it has.
        live = lines * _LINE
        for axis in reversed(axes):
            if member.shared[axis] not in access.strides:
                is_near = live <= _CACHES[0][0] and _crowds_the_cache(access, block)
                size = _CACHES[1][0] if is_near else min(live, size)
                break
            live *= counts[axis]
        return lines * next(cycles for room, cycles in _CACHES if size <= room)


@functools.cache
def _offsets(moves: tuple[tuple[int, int], ...]) -> list[int]:
    """Return the distinct offsets of lanes, from how many lie along each loop and its stride."""
    ranges = (range(0, number * stride, stride or 1) or [0] for number, stride in moves)
    return sorted({*map(sum, itertools.product(*ranges))})


def _is_paired(member: GroupMember, store: NestAccess, schedule: Schedule) -> bool:
    """Return whether a scatter can take two elements in each lane, from a neighbour or its own."""
    sides = zip(member.shared, schedule.spread or (), schedule.tile, strict=True)
    return not schedule.shared_by and any(
        store.strides.get(loop) == 1 and (lanes > 1 or own % WIDTH == 0)
        for loop, lanes, own in sides
    )


def _bytes_of(access: NestAccess) -> float:
    return math.prod(n if n > 0 else GUESSED_EXTENT for n in access.shape) * access.element_bytes


def _lines(access: NestAccess, sides: Mapping[int, int]) -> float:
    """Return about how many lines of the cache a block of an operand touches."""
    run, rows = 1, 1
    for loop, stride in sorted(access.strides.items(), key=lambda pair: pair[1]):
        if stride * access.element_bytes <= max(run * access.element_bytes, _LINE) and rows == 1:
            run += stride * (sides.get(loop, 1) - 1)
        else:
            rows *= sides.get(loop, 1)
    return rows * max(run * access.element_bytes / _LINE, 1)


def _crowds_the_cache(access: NestAccess, sides: Mapping[int, int]) -> bool:
    """Return whether more of its rows fall into one set of the first cache than that can hold."""
    return any(
        sides.get(loop, 1) * math.gcd(stride * access.element_bytes, 4096) > 8 * 4096
        for loop, stride in access.strides.items()
    )
