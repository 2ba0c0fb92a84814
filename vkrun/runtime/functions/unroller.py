"""Working out, for one call, every launch that an executable makes."""

import itertools
import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple, cast

from vkrun.backends.target import Triple
from vkrun.base import integers
from vkrun.base.errors import InputError, MissingFeatureError, quoted
from vkrun.executable.sizes import GRID, SizeScope, Variable
from vkrun.executable.steps import (
    Allocate,
    Dispatch,
    Fail,
    HostStep,
    If,
    Loop,
    Read,
    Require,
    RequireInside,
    push_format,
)
from vkrun.runtime.functions import index_bounds
from vkrun.runtime.launch.checks import as_triple

_MAX_ITERATIONS = 1 << 24  # Of all the loops of one call. Each keeps its launches in memory.


class SizeError(InputError):
    """The sizes or the integers of a call are not what its function needs, on any device."""


class Temporary(NamedTuple):
    """A temporary buffer, at the size that it has in this call."""

    number: int
    nbytes: int


class UnrolledDispatch(NamedTuple):
    """A dispatch whose expressions have all become numbers."""

    step: Dispatch
    buffers: tuple[int | Temporary, ...]  # An integer is the number of an argument or a global.
    grid: Triple | None  # None leaves it to the caller.
    push: bytes
    spec: tuple[int, ...]


class UnreadError(Exception):
    """The steps cannot go on until some `Read` steps have their values."""

    def __init__(
        self, dispatches: list[UnrolledDispatch], reads: list[tuple[Variable, Temporary]]
    ) -> None:
        """Take the dispatches before those steps, and the variable and the buffer of each."""
        self.dispatches, self.reads = dispatches, reads


def unroll(
    name: str, steps: Sequence[HostStep], scope: SizeScope, callers_grid: Triple | None = None
) -> list[UnrolledDispatch]:
    """Return the dispatches that some steps make, after checking all that they require.

    This launches nothing, so a size that is refused leaves the arguments as they were.
    """
    unroller = _Unroller(quoted(name), callers_grid)
    try:
        unroller.run(steps, scope)
    except (ZeroDivisionError, struct.error) as error:
        raise InputError(f"{quoted(name)} cannot work out a size: {error}") from None
    return unroller.dispatches


class _Unroller:
    """Interprets steps, and collects their dispatches."""

    def __init__(self, name: str, callers_grid: Triple | None) -> None:
        self.dispatches: list[UnrolledDispatch] = []
        self._name, self._callers_grid = name, callers_grid
        self._temporaries: dict[int, Temporary] = {}
        self._iterations = 0

    def run(self, steps: Sequence[HostStep], scope: SizeScope) -> None:
        for position, step in enumerate(steps):
            match step:
                case Read(variable) if variable not in scope.values:
                    run = itertools.takewhile(lambda x: isinstance(x, Read), steps[position:])
                    reads = [(x[0], self._temporaries[x[1]]) for x in cast(Iterable[Read], run)]
                    raise UnreadError(self.dispatches, reads)
                case Dispatch():
                    self._dispatch(step, scope)
                case Allocate(buffer, nbytes):
                    self._temporaries[buffer] = Temporary(buffer, scope.evaluate(nbytes))
                case Require():
                    self._require(step, scope)
                case Fail(message, is_of_device):
                    raise (MissingFeatureError if is_of_device else InputError)(message)
                case RequireInside():
                    self._require_inside(step, scope)
                case If(condition, then, otherwise):
                    self.run(then if scope.evaluate(condition) else otherwise, scope)
                case Loop():
                    self._loop(step, scope)

    def _dispatch(self, step: Dispatch, scope: SizeScope) -> None:
        counts = [*map(scope.evaluate, step.grid or ())]
        if 0 in counts:
            return
        values = [scope.evaluate(each.value) for each in step.push]
        push = struct.pack(push_format(each.type for each in step.push), *values)
        buffers = tuple(self._temporaries.get(number, number) for number in step.buffers)
        grid = as_triple(counts, "grid") if counts else None
        if step.limits and (groups := grid or self._callers_grid) and all(groups):
            with_grid = SizeScope(dict(zip(GRID, groups, strict=True)), scope)
            index_bounds.check_limits(step, with_grid, self._name)
        spec = tuple(map(scope.evaluate, step.spec))
        self.dispatches.append(UnrolledDispatch(step, buffers, grid, push, spec))

    def _loop(self, loop: Loop, scope: SizeScope) -> None:
        start, stop, stride = map(scope.evaluate, (loop.start, loop.stop, loop.stride))
        if stride < 1:
            raise InputError(f"a loop in {self._name} has the step {stride}")
        self._iterations += max(0, -((start - stop) // stride))
        if self._iterations > _MAX_ITERATIONS:
            limit = f"the limit is {_MAX_ITERATIONS:,}"
            raise InputError(
                f"the host loops of {self._name} make {self._iterations:,} steps; {limit}"
            )
        for counter in range(start, stop, stride):
            self.run(loop.steps, SizeScope({loop.variable: counter}, scope))

    def _require(self, step: Require, scope: SizeScope) -> None:
        sides = [scope.evaluate(step.left), scope.evaluate(step.right)]
        if integers.evaluate(step.comparison, sides, 64):
            return
        if step.is_assumption:
            raise index_bounds.BrokenAssumptionError
        raise SizeError(f"{self._name}, {step.message.format(*sides)}")

    def _require_inside(self, step: RequireInside, scope: SizeScope) -> None:
        extents = [*map(scope.evaluate, step.extents)]
        if min(extents, default=1) <= 0:
            return
        size, subject = scope.evaluate(step.size), f"{self._name}, {step.subject}"
        low, high = index_bounds.reach_of(step.position, extents, size)
        if high >= size:
            raise SizeError(f"{subject} is {size:,}, but the other sizes make it {high + 1:,}")
        if low < 0:
            raise SizeError(f"{subject} is indexed at {low:,}")
