"""Working out, for one call, every launch that an executable makes."""

import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from vkrun.backends.target import Triple
from vkrun.base import integers
from vkrun.base.errors import InputError, quoted
from vkrun.executable import (
    Allocate,
    Dispatch,
    Executable,
    HostStep,
    Loop,
    Require,
    RequireInside,
    evaluate,
    push_format,
)
from vkrun.runtime.functions import ranges
from vkrun.runtime.launch.checks import as_triple


class SizeError(InputError):
    """The sizes or the integers of a call are not what its function needs, on any device."""


class Temporary(NamedTuple):
    """A buffer of the executable's own, at the size that it has in this call."""

    number: int
    nbytes: int
    contents: bytes | str | None


class UnrolledDispatch(NamedTuple):
    """A dispatch whose expressions have all become numbers."""

    module: int
    buffers: tuple[int | Temporary, ...]  # An integer is the position of an argument.
    grid: Triple | None  # None leaves it to the caller.
    push: bytes
    spec: tuple[int, ...]
    step: Dispatch


def unroll(
    executable: Executable, variables: dict[str, Any], callers_grid: Triple | None
) -> list[UnrolledDispatch]:
    """This runs nothing, so a size that is refused leaves the arguments as they were."""
    name, dispatches = quoted(executable.name), []
    temporaries: dict[int, Temporary] = {}
    try:
        for step in _flattened(executable.steps, variables, name):
            if isinstance(step, Allocate):
                nbytes = evaluate(step.nbytes, variables)
                temporaries[step.buffer] = Temporary(step.buffer, nbytes, step.contents)
                continue
            sizes = tuple(evaluate(size, variables) for size in step.grid or ())
            if 0 not in sizes:
                values = [evaluate(source, variables) for _, source in step.push]
                push = struct.pack(push_format(type_ for type_, _ in step.push), *values)
                buffers = tuple(temporaries.get(number, number) for number in step.buffers)
                grid = as_triple(sizes, "grid") if sizes else None
                if step.limits and (groups := grid or callers_grid) and all(groups):
                    ranges.check_limits(step, groups, variables, name)
                spec = tuple(evaluate(each, variables) for each in step.spec)
                dispatches.append(UnrolledDispatch(step.module, buffers, grid, push, spec, step))
    except (ZeroDivisionError, struct.error) as error:
        raise InputError(f"{name} cannot work out a size: {error}") from None
    return dispatches


def _flattened(
    steps: Sequence[HostStep], variables: dict[str, Any], name: str
) -> Iterator[Allocate | Dispatch]:
    for step in steps:
        if isinstance(step, Loop):
            lower, upper, stride = (evaluate(bound, variables) for bound in step.bounds)
            if stride < 1:
                raise InputError(f"a loop in {name} has the step {stride}")
            for variables[step.variable] in range(lower, upper, stride):
                yield from _flattened(step.steps, variables, name)
        elif isinstance(step, Require):
            sides = [evaluate(side, variables) for side in step.sides]
            if not integers.evaluate(step.comparison, sides, 64):
                if step.is_assumption:
                    raise ranges.BrokenAssumptionError
                raise SizeError(f"{name}, {step.message.format(*sides)}")
        elif isinstance(step, RequireInside):
            extents = [evaluate(extent, variables) for extent in step.extents]
            if all(extents):
                _require_inside(step, extents, evaluate(step.size, variables), name)
        else:
            yield step


def _require_inside(step: RequireInside, extents: list[int], size: int, name: str) -> None:
    low, high = ranges.reach_of(step.position, extents, size)
    if high >= size:
        raise SizeError(
            f"{name}, {step.subject} is {size:,}, but the other sizes make it {high + 1:,}"
        )
    if low < 0:
        raise SizeError(f"{name}, {step.subject} is indexed at {low:,}")
