"""Schedules for drivers that run on the CPU, where a subgroup is the lanes of one register.

There, an address that differs between lanes makes a gather, which takes as long as dozens of
multiplications. One that the whole workgroup shares is a plain load. So a workgroup is one
subgroup, its lanes lie where one operand does not change, and a large tile reuses each gather.
"""

import itertools
import math
from collections.abc import Iterator, Sequence

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.dispatch.linalg.fusion import GroupMember
from vkrun.compilers.mlir.dispatch.linalg.nests import GUESSED_EXTENT, NestAccess
from vkrun.compilers.mlir.dispatch.linalg.schedule import Schedule
from vkrun.compilers.mlir.target import WIDTH, CompileTarget

# About how many cycles these take on lavapipe.
_GATHER, _SCATTER, _LOAD, _ARITHMETIC = 25, 45, 3, 0.7
_LOAD_IN_EACH_LANE = 12
_ITERATION, _CARRYING, _WORKGROUP, _SCALAR_WORKGROUP = 25, 1.5, 300, 40
_COMPILING = 2000  # Each unrolled op delays the first call, which is spread over many calls here.
_SPARE_WORKGROUPS = 1  # At the end of a dispatch, some cores wait for others.
_MOST_UNROLLED, _LARGEST_TILE, _LONGEST_SLICED = 1024, 256, 64
_CACHE_LINE, _IN_DIFFERENT_LINES = 64, 2  # A gather from many lines takes that much longer.
_REGISTERS, _SPILLING = 20, 3  # What is gathered must stay in registers while the slices use it.


def has_a_cheaper_way(member: GroupMember, target: CompileTarget) -> bool:
    """Return whether a row for each lane would spare a product's vector its gather."""
    return target.is_cpu and any(
        access.reads and ir.is_memref(access.value) and not member.dimensions_of(access)
        for access in member.nest.inputs
        if access.used_loops.intersection(member.serial)
    )


def tiles(group: Sequence[GroupMember], target: CompileTarget) -> list[Schedule]:
    model = TileCostModel(group, target)
    return sorted(dict.fromkeys(model.schedules()), key=model.cycles)


class TileCostModel:
    """Lists the schedules of one group, and guesses the time of each."""

    def __init__(self, group: Sequence[GroupMember], target: CompileTarget) -> None:
        self.group, self.lanes = group, target.subgroup_size
        self.has_scalar_code = target.has_scalar_code
        self.uniform = _LOAD if target.has_scalar_code else _LOAD_IN_EACH_LANE
        self.main = max(group, key=lambda x: math.prod(self.extents_of(x, x.serial)))
        self.extents = self.extents_of(self.main, self.main.shared)
        written = {x.base for member in group for x in member.nest.outputs}
        self.loads = [
            [
                x
                for x in member.nest.inputs
                if x.reads and ir.is_memref(x.value) and x.base not in written
            ]
            for member in group
        ]

    @staticmethod
    def extents_of(member: GroupMember, loops: Sequence[int]) -> list[int]:
        return [member.nest.extents[loop] or GUESSED_EXTENT for loop in loops]

    def schedules(self) -> Iterator[Schedule]:
        main, axes = self.main, range(len(self.extents))
        unrollings = list(self.unrollings())
        yield Schedule(self.tile({}), self.lanes)
        contiguous = (x for member in self.group for x in member.contiguous_dimensions)
        first, second, *_ = dict.fromkeys([*contiguous, *reversed(axes), -1, -2])
        for a, b in itertools.product(self.sides(first, 16), self.sides(second, 16)):
            for steps in unrollings:
                if a * b * math.prod(steps) <= _MOST_UNROLLED // 4 and a * b <= _LARGEST_TILE // 4:
                    yield Schedule(self.tile({first: a, second: b}), self.lanes, steps)
                    # For a mere copy, scalar code may beat the gathers.
                    if self.has_scalar_code and not main.serial:
                        yield Schedule(self.tile({first: a, second: b}), 1, steps)
        for uniform in self.loads[self.group.index(main)] if main.serial else ():
            across = tuple(x for x in axes if x not in main.dimensions_of(uniform))
            own = [x for x in axes if x not in across]
            for along, sliced in itertools.product(across[-2:], own[-2:] or [-1]):
                for a, b in itertools.product(self.sides(along, 8), self._long_sides(sliced)):
                    tile, which = self.tile({along: a, sliced: b}), sliced if b > 1 else None
                    for steps in unrollings if a * b <= _LARGEST_TILE else ():
                        if a * b * math.prod(steps) <= _MOST_UNROLLED:
                            yield Schedule(tile, self.lanes, steps, None, across, which)

    def tile(self, sides: dict[int, int]) -> tuple[int, ...]:
        return tuple(sides.get(axis, 1) for axis in range(len(self.extents)))

    def sides(self, axis: int, most: int) -> list[int]:
        extent = self.extents[axis] if axis >= 0 else 1
        return sorted({min(side, extent) for side in (1, 2, 4, 8, 16) if side <= most})

    def _long_sides(self, axis: int) -> list[int]:
        extent = self.extents[axis] if axis >= 0 else 1
        even = WIDTH * -(-extent // (WIDTH * -(-extent // _LONGEST_SLICED)))
        return sorted({min(side, extent) for side in (4, 8, 16, 32, even)})

    def unrollings(self) -> Iterator[tuple[int, ...]]:
        *outer, inner = self.extents_of(self.main, self.main.serial) or [1]
        if inner >= 2 * WIDTH:
            yield from ((n,) for n in (WIDTH, 2 * WIDTH, 4 * WIDTH) if n == WIDTH or inner % n == 0)
        else:  # The window of a convolution.
            yield (inner,)
            yield from ((n, inner) for n in outer[-1:] if n < 2 * WIDTH)

    def cycles(self, schedule: Schedule) -> float:
        counts = [-(-n // side) for n, side in zip(self.extents, schedule.tile, strict=True)]
        across = range(len(counts)) if schedule.across is None else schedule.across
        spread, volume = math.prod(counts[axis] for axis in across), math.prod(schedule.tile)
        workgroups = math.prod(counts) // spread * -(-spread // schedule.workgroup)
        across = across if schedule.workgroup > 1 else ()
        each, unrolled = float(_WORKGROUP if across else _SCALAR_WORKGROUP), 0.0
        for member, loads in zip(self.group, self.loads, strict=True):
            steps = member.unrolling(schedule)
            sizes = dict(zip(member.shared, schedule.tile, strict=True)) | steps
            varying = [member.shared[axis] for axis in across if counts[axis] > 1]
            ops = float(volume * math.prod(steps.values()) * member.nest.work)
            looked_up = sum(access is None for _, access, _ in member.nest.touched)
            gathered = (elements_of(x, sizes) for x in loads if x.used_loops.intersection(varying))
            spills = (
                self.has_scalar_code and schedule.sliced is not None and sum(gathered) > _REGISTERS
            )
            step = ops * _ARITHMETIC * (_SPILLING if spills else 1) + (
                _ITERATION + volume * _CARRYING
            ) * bool(member.serial)
            step += looked_up * volume / 2 * (_GATHER if varying else self.uniform)
            for access in loads:
                moves = _moves(access, sizes)
                step += moves * self._cost_of(access, varying, _GATHER)
                ops += moves * WIDTH
            serial = math.prod(self.extents_of(member, member.serial))
            each += step * serial / math.prod(steps.values())
            is_rolled = schedule.sliced is not None and not member.serial
            unrolled += (
                ops * min(WIDTH / schedule.tile[schedule.sliced or 0], 1) if is_rolled else ops
            )
        last = self.group[-1]
        sizes = dict(zip(last.shared, schedule.tile, strict=True))
        for access in last.nest.outputs:
            unrolled += _moves(access, sizes) * WIDTH * (schedule.sliced is None)
            each += _moves(access, sizes) * self._cost_of(access, varying, _SCATTER)
        return (
            workgroups + _SPARE_WORKGROUPS
        ) * each + unrolled * _COMPILING * self.uniform / _LOAD

    def _cost_of(self, access: NestAccess, varying: list[int], of_lanes: int) -> float:
        """Return the cost of an access.

        Neighbouring lanes lie along the last of the loops that vary.
        """
        if access.used_loops.isdisjoint(varying):
            return self.uniform
        return of_lanes * (1 if varying[-1] in access.factors[-1] else _IN_DIFFERENT_LINES)


def elements_of(access: NestAccess, sizes: dict[int, int]) -> int:
    """Return how many different elements one step touches, given the sizes of its loops."""
    count = 1
    for factors in access.factors:
        reach = 1 + sum(abs(factor) * (sizes.get(loop, 1) - 1) for loop, factor in factors.items())
        count *= min(reach, math.prod(sizes.get(loop, 1) for loop in factors))
    return count


def _moves(access: NestAccess, sizes: dict[int, int]) -> float:
    """Return how many instructions move the elements of one step.

    Each has at most eight bytes a lane.
    """
    count = elements_of(access, sizes)
    side = side_in_memory(access, sizes)
    # Taking only a part of each line of the cache makes more of them pass through it.
    waste = 1 + 0.1 * (side * access.element_bytes < _CACHE_LINE)
    if moves_vectors(access, sizes):
        return waste * count / min(8 // access.element_bytes, WIDTH)
    return waste * count


def side_in_memory(access: NestAccess, sizes: dict[int, int]) -> int:
    """Return how many elements of one step lie side by side."""
    loop = access.loops[-1] if access.loops else None
    return 1 if loop is None else sizes.get(loop, 1)


def moves_vectors(access: NestAccess, sizes: dict[int, int]) -> bool:
    """Return whether the elements of one step form whole, aligned vectors."""
    row = access.shape[-1] if access.shape else 1
    return side_in_memory(access, sizes) % WIDTH == 0 and row > 0 and row % WIDTH == 0
