"""A schedule, as a plain value that can be printed, searched and cached."""

import itertools
import math
import operator
from typing import Literal, NamedTuple

from vkrun.compilers.mlir.target import WIDTH

WORKGROUP = 64
PADDING = 8  # The elements by which lines in workgroup memory are shifted, to use different banks.


class Blocking(NamedTuple):
    """A contraction as a product of matrices, whose blocks go through workgroup memory."""

    rows: tuple[int, ...]  # The dimensions of the group's space that only the first operand has.
    columns: tuple[int, ...]
    threads: tuple[int, int]  # How a workgroup's invocations lie along the rows and the columns.
    tile: tuple[int, int]  # What each of them computes.
    depth: int  # How many terms are in workgroup memory at once.
    matrix: tuple[int, int, int] | None = None  # The M, N and K of cooperative matrices.

    @property
    def block(self) -> tuple[int, int]:
        return self.threads[0] * self.tile[0], self.threads[1] * self.tile[1]

    def elements_of(self, side: int) -> int:
        """Return how much workgroup memory the block of an operand takes. Side 0 has the rows."""
        if self.matrix:
            return self.block[side] * (self.depth + PADDING)
        return self.block[side] * self.depth + self.depth // WIDTH * PADDING

    def band(self, subgroups: int) -> int:
        """Return how many rows the subgroups cover, if they lie along the columns first."""
        assert self.matrix
        return self.matrix[0] * subgroups // math.gcd(self.block[1] // self.matrix[1], subgroups)


class Schedule(NamedTuple):
    """Each invocation computes one tile, unless a workgroup shares the loops of one point."""

    tile: tuple[int, ...]  # Its side along each dimension of the group's space.
    workgroup: int = WORKGROUP  # How many invocations a workgroup has.
    steps: tuple[int, ...] = (WIDTH,)  # How many steps of the innermost loops are taken at once.
    shared_by: Literal["subgroup", "workgroup"] | None = None  # Who shares the loops of a point.
    # The dimensions along which the tiles of one workgroup differ. None is all of them.
    across: tuple[int, ...] | None = None
    sliced: int | None = None  # A dimension along which the tile is worked on in slices.
    blocking: Blocking | None = None
    scores: Blocking | None = None  # In an attention, that of the queries times the keys.
    # How many invocations lie side by side along each dimension. They take turns, element by
    # element, and also in a loop that they share.
    spread: tuple[int, ...] | None = None
    fastest: int | None = None  # The dimension along which workgroups follow each other.
    repeats: int = 1  # How many blocks a workgroup computes in turn, which spares starting others.

    @property
    def block(self) -> tuple[int, ...]:
        """The sides of what the invocations that lie side by side compute together."""
        return tuple(map(operator.mul, self.tile, self.spread or itertools.repeat(1)))

    @property
    def has_remainder_loop(self) -> bool:
        """Whether a second loop takes the steps that unrolling leaves. Only large tiles gain."""
        return (self.across is not None or self.spread is not None) and len(self.steps) == 1

    @property
    def is_flat(self) -> bool:
        """Whether each invocation has a point of the work space, and not each workgroup."""
        return self.across is self.spread is None and not self.shared_by and not self.blocking

    @property
    def points_per_workgroup(self) -> int:
        return self.workgroup if self.is_flat else self.repeats

    @property
    def workgroup_axes(self) -> list[int]:
        """The dimensions along which workgroups differ. -1 stands for all of `across` together."""
        if self.across is None:
            return sorted(range(len(self.tile)), key=lambda axis: axis == self.fastest)
        last = [] if self.sliced is None else [self.sliced]
        taken = *self.across, *last
        return [*(axis for axis in range(len(self.tile)) if axis not in taken), -1, *last]

    def __str__(self) -> str:
        def sizes(numbers: tuple[int, ...]) -> str:
            return "x".join(map(str, numbers or (1,)))

        if blocking := self.blocking:
            how = f"{sizes(blocking.tile)} in each invocation"
            how = f"{sizes(blocking.matrix)} cooperative matrices" if blocking.matrix else how
            how += ", with no scores stored" * bool(self.scores)
            return f"blocks of {sizes((*blocking.block, blocking.depth))}, {how}"
        in_turn = f", {self.repeats} in turn" if self.repeats > 1 else ""
        unrolled = f"unrolled {sizes(self.steps)}{in_turn}"
        if self.shared_by:
            results = "result" if math.prod(self.block) == 1 else f"block of {sizes(self.block)}"
            return f"a {self.shared_by} of {self.workgroup} for each {results}, {unrolled}"
        if self.spread is not None:
            return f"blocks of {sizes(self.block)}, over {sizes(self.spread)} lanes, {unrolled}"
        along = f" along {'+'.join(f'd{axis}' for axis in self.across)}" if self.across else ""
        return f"tiles of {sizes(self.tile)}, workgroups of {self.workgroup}{along}, {unrolled}"
