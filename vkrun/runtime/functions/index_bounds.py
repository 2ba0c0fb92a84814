"""Checking, before a launch, which values its indices can take."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from vkrun.base import intervals
from vkrun.base.errors import InputError, MissingFeatureError
from vkrun.base.intervals import Interval
from vkrun.executable import sizes
from vkrun.executable.steps import Between, Dispatch

_MAX_POINTS = 1 << 24
# Each operator of an affine expression, on intervals and on arrays.
_AFFINE: dict[str, tuple[Callable[..., Interval], Callable[..., NDArray[np.int64]]]] = {
    "arith.addi": (intervals.OPERATIONS["add"], np.add),
    "arith.muli": (intervals.OPERATIONS["mul"], np.multiply),
    "arith.floordivsi": (intervals.OPERATIONS["floordiv"], np.floor_divide),
    "arith.ceildivsi": (intervals.OPERATIONS["ceildiv"], lambda a, b: -(-a // b)),
    "affine.mod": (intervals.OPERATIONS["mod"], np.mod),
}


class BrokenAssumptionError(Exception):
    """A call needs its function's fallback steps, which were compiled without assumptions."""


def check_limits(dispatch: Dispatch, scope: sizes.SizeScope, name: str) -> None:
    """Raise unless each index of a dispatch stays in the range that its kernel counts on."""
    bounds: list[Interval] = []
    for each in dispatch.bounds:
        if isinstance(each, Between):
            bounds.append((scope.evaluate(each.low), scope.evaluate(each.high)))
        else:
            bounds.append(intervals.apply(each.operation, bounds[each.left], bounds[each.right]))
    # A broken assumption comes first, since the fallback steps may not have the same limits.
    for limit in sorted(dispatch.limits, key=lambda each: not each.is_assumption):
        for end in bounds[limit.bound]:
            if not limit.least <= end <= limit.most:
                if limit.is_assumption:
                    raise BrokenAssumptionError
                error = MissingFeatureError if limit.is_of_device else InputError
                raise error(f"{name}, {limit.message.format(end)}")


def reach_of(index: sizes.Size, extents: Sequence[int], size: int) -> Interval:
    """Return bounds on the index that some loops give. They are exact if they leave `size`."""
    extent_of = {sizes.loop_index(loop): extent for loop, extent in enumerate(extents)}
    low, high = sizes.interpret(
        index,
        lambda leaf: (leaf, leaf) if isinstance(leaf, int) else (0, extent_of[leaf] - 1),
        lambda operator, operands: _AFFINE[operator][0](*operands),
    )
    used = [each for each in sizes.walk([index]) if isinstance(each, sizes.Variable)]
    if (low >= 0 and high < size) or math.prod(extent_of[x] for x in used) > _MAX_POINTS:
        return low, high
    # Intervals overshoot where a loop appears twice, as in `i - (i floordiv 4) * 4`.
    points = dict(zip(used, np.ix_(*(np.arange(extent_of[x]) for x in used)), strict=True))
    values = sizes.interpret(
        index,
        lambda leaf: np.array(leaf) if isinstance(leaf, int) else points[leaf],
        lambda operator, operands: _AFFINE[operator][1](*operands),
    )
    return int(values.min()), int(values.max())
