"""Checking, before a launch, which values its indices can take."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from vkrun.base import intervals
from vkrun.base.errors import InputError, MissingFeatureError
from vkrun.base.intervals import Interval
from vkrun.executable import Dispatch, Expression, evaluate

_MOST_POINTS = 1 << 24
_ON_ARRAYS: dict[str, Callable[[Any, Any], Any]] = {
    "add": np.add,
    "mul": np.multiply,
    "floordiv": np.floor_divide,
    "ceildiv": lambda a, b: -(-a // b),
    "mod": np.mod,
}


class BrokenAssumptionError(Exception):
    """A call needs the version of its function that has been compiled without assumptions."""


def check_limits(
    dispatch: Dispatch, grid: Sequence[int], variables: Mapping[str, Any], name: str
) -> None:
    known = {**variables, **{f"grid.{axis}": size for axis, size in enumerate(grid)}}
    bounds: list[Interval] = []
    for operation, a, b in dispatch.nodes:
        if operation == "between":
            bounds.append((evaluate(a, known), evaluate(b, known)))
        else:
            bounds.append(intervals.apply(operation, bounds[a], bounds[b]))
    # A broken assumption comes first, since the other version may not have the same limits.
    for limit in sorted(dispatch.limits, key=lambda each: not each.is_assumption):
        for end in bounds[limit.node]:
            if not limit.least <= end <= limit.most:
                if limit.is_assumption:
                    raise BrokenAssumptionError
                error = MissingFeatureError if limit.is_of_device else InputError
                raise error(f"{name}, {limit.message.format(end)}")


def reach_of(index: Expression, extents: Sequence[int], size: int) -> Interval:
    """The least and the greatest index that some loops give. It is exact if it leaves `size`."""
    whole = {str(loop): (0, extent - 1) for loop, extent in enumerate(extents)}
    low, high = _apply(index, whole, lambda x: (x, x), intervals.OPERATIONS)
    used = [loop for loop in whole if repr(loop) in repr(index)]
    # Intervals overshoot where a loop appears twice, as in `i - (i floordiv 4) * 4`.
    if (low < 0 or high >= size) and math.prod(extents[int(x)] for x in used) <= _MOST_POINTS:
        points = np.ix_(*(np.arange(extents[int(loop)]) for loop in used))
        values = _apply(index, dict(zip(used, points, strict=True)), np.int64, _ON_ARRAYS)
        return int(values.min()), int(values.max())
    return low, high


def _apply(
    index: Expression,
    loops: Mapping[str, Any],
    constant: Callable[[int], Any],
    operations: Mapping[str, Callable[[Any, Any], Any]],
) -> Any:
    if isinstance(index, list):
        name, *sides = index
        return operations[name](*(_apply(side, loops, constant, operations) for side in sides))
    return loops[index] if isinstance(index, str) else constant(index)
