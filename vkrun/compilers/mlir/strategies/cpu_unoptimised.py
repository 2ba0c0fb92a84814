"""Schedules for a driver on the CPU whose compiler optimises nothing, as SwiftShader's does.

There every value lives on the stack, and every load is a gather, whether or not the lanes share its
address. So the time follows the count of instructions, and square tiles need the fewest. Starting a
workgroup takes as long as 300 multiplications, so each has many subgroups.
"""

import itertools
import math
from collections.abc import Iterator, Sequence

from vkrun.compilers.mlir.dispatch.linalg.fusion import GroupMember
from vkrun.compilers.mlir.dispatch.linalg.nests import NestAccess
from vkrun.compilers.mlir.dispatch.linalg.schedule import WORKGROUP, Schedule
from vkrun.compilers.mlir.strategies.cpu import (
    TileCostModel,
    elements_of,
    moves_vectors,
    side_in_memory,
)
from vkrun.compilers.mlir.target import WIDTH, CompileTarget

# About how many cycles these take on SwiftShader.
_ADDRESS, _ELEMENT, _ROW, _ARITHMETIC, _CARRYING, _ITERATION = 20, 20, 8, 4, 8, 60
_SUBGROUP, _WORKGROUP = 150, 1300
_COMPILING = 0.15  # Its register allocator takes the square of a kernel's cycles.
_ENOUGH_WORKGROUPS = 32  # It deals them out in 16 batches.
_MOST_UNROLLED, _LARGEST_TILE = 1200, 256
_LARGEST_WITHOUT_LOOPS = 16  # A larger tile then shares no load, and its rows crowd the cache.


def tiles(group: Sequence[GroupMember], target: CompileTarget) -> list[Schedule]:
    model = _UnoptimisedCostModel(group, target)
    return sorted(dict.fromkeys(map(model.widened, model.schedules())), key=model.cycles)


class _UnoptimisedCostModel(TileCostModel):
    """Lists the schedules of one group, and counts the instructions of each."""

    def schedules(self) -> Iterator[Schedule]:
        main, every = self.main, range(len(self.extents))
        contiguous = (x for member in self.group for x in member.contiguous_dimensions)
        axes = [*dict.fromkeys([*contiguous, *reversed(every)])][:3]
        unrollings, sliceable = [*self.unrollings()], [*filter(self._can_slice, every)]
        largest = _LARGEST_TILE if main.serial else _LARGEST_WITHOUT_LOOPS
        for sides in itertools.product(*(self.sides(axis, 16) for axis in axes)):
            tile = self.tile(dict(zip(axes, sides, strict=True)))
            for steps in unrollings if math.prod(tile) <= largest else ():
                if math.prod(tile) * math.prod(steps) > _MOST_UNROLLED:
                    continue
                sliced = next((axis for axis in sliceable if tile[axis] > WIDTH), None)
                across = tuple(axis for axis in every if axis != sliced)
                yield Schedule(
                    tile, self.lanes, steps, None, across if main.serial else None, sliced
                )

    def _can_slice(self, axis: int) -> bool:
        """Return whether slices along an axis would load nothing twice. They compile faster."""
        main, loop = self.main, self.main.shared[axis]
        is_direct = all(loop in x.loops or loop not in x.used_loops for x in main.nest.inputs)
        return is_direct and bool(main.serial) and main.reuses_its_inputs and len(main.shared) > 1

    def widened(self, schedule: Schedule) -> Schedule:
        """Return a schedule with the largest workgroups of which there are enough."""
        sizes = (schedule._replace(workgroup=WORKGROUP >> halvings) for halvings in range(4))
        return next((x for x in sizes if self._fills_its_workgroups(x)), schedule)

    def _fills_its_workgroups(self, schedule: Schedule) -> bool:
        workgroups, subgroups = self._counts(schedule)
        is_full = subgroups * self.lanes >= 0.7 * workgroups * schedule.workgroup
        return workgroups >= _ENOUGH_WORKGROUPS and is_full

    def _counts(self, schedule: Schedule) -> tuple[int, int]:
        """Return how many workgroups there are, and how many subgroups have any work."""
        counts = [-(-n // side) for n, side in zip(self.extents, schedule.tile, strict=True)]
        rows = 1 if schedule.sliced is None else counts[schedule.sliced]
        each = math.prod(counts) // rows
        return rows * -(-each // schedule.workgroup), rows * -(-each // self.lanes)

    def cycles(self, schedule: Schedule) -> float:
        volume, each, code = math.prod(schedule.tile), float(_SUBGROUP), 0.0
        for member, loads in zip(self.group, self.loads, strict=True):
            steps = member.unrolling(schedule)
            sizes = dict(zip(member.shared, schedule.tile, strict=True)) | steps
            lookups = sum(access is None for _, access, _ in member.nest.touched)
            work = member.nest.work * _ARITHMETIC + lookups * (_ADDRESS + _ELEMENT)
            step: float = volume * math.prod(steps.values()) * work
            step += sum(_cost_of(access, sizes) for access in loads)
            trips = 1.0
            for loop, extent in zip(
                member.serial, self.extents_of(member, member.serial), strict=True
            ):
                if steps.get(loop) != extent:
                    trips *= -(-extent // steps.get(loop, 1))
                    each += trips * (_ITERATION + volume * _CARRYING)
            each, code = each + trips * step, code + step
        last = self.group[-1]
        sizes = dict(zip(last.shared, schedule.tile, strict=True))
        stores = sum(_cost_of(access, sizes) for access in last.nest.outputs)
        workgroups, subgroups = self._counts(schedule)
        busy = (subgroups + subgroups / max(workgroups, 1)) * (each + stores)
        return busy + workgroups * _WORKGROUP + (code + stores) ** 2 * _COMPILING


def _cost_of(access: NestAccess, sizes: dict[int, int]) -> float:
    """Return the cycles that it takes to move the elements of one step."""
    addresses = 1 / WIDTH if moves_vectors(access, sizes) else 1
    rows = 1 / side_in_memory(access, sizes)
    return elements_of(access, sizes) * (_ELEMENT + _ADDRESS * addresses + _ROW * rows)
