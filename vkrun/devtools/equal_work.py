"""Keeping a sweep on a fixed grid from ranking first a workgroup that did less of the work."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from vkrun.base.errors import InputError
from vkrun.devtools.compare import agrees_roughly
from vkrun.runtime.launchable import Runnable


class WorkDone(NamedTuple):
    """What one combination of a sweep has computed."""

    invocations: int  # In a workgroup.
    outputs: Sequence[Any]
    has_changed: bool  # Whether those differ from what the buffers held before.

    @classmethod
    def of(
        cls, kernels: Sequence[Runnable], before: Sequence[Any], after: Sequence[Any]
    ) -> "WorkDone":
        size = sum(math.prod(each.local_size or ()) for each in kernels)
        return cls(size, after, not all(map(agrees_roughly, after, before)))


def shortfall(work: WorkDone, everyones: Sequence[WorkDone]) -> str | None:
    """Say why a combination cannot be ranked: it must match one with the largest workgroups."""
    most = max(each.invocations for each in everyones)
    largest = [each for each in everyones if each.invocations == most]
    if work.invocations == most:
        return None
    if not any(each.has_changed for each in largest):
        raise InputError(
            "on a fixed grid a smaller workgroup may do less of the work, and these results cannot "
            "show whether it did: give the threads in place of the grid, or inputs that change them"
        )
    if any(all(map(agrees_roughly, work.outputs, each.outputs)) for each in largest):
        return None
    return (
        f"its workgroups of {work.invocations:,} give another result than those of {most:,}, since "
        "the grid is fixed: give the threads in place of the grid"
    )
