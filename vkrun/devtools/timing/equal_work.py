"""Checking that each combination of a sweep on a fixed grid has done all of the work."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from vkrun.base.errors import InputError
from vkrun.devtools.compare.differences import agrees_roughly
from vkrun.runtime.kernels.launchable import Runnable


class WorkDone(NamedTuple):
    """What one combination of a sweep has computed."""

    invocations: int  # In a workgroup.
    outputs: Sequence[Any]
    has_changed: bool  # Whether those differ from what the buffers held before.
    untouched: Sequence[Any]  # For each output, a mask of the elements that kept their bits.

    @classmethod
    def of(
        cls, kernels: Sequence[Runnable], before: Sequence[Any], after: Sequence[Any]
    ) -> "WorkDone":
        size = sum(math.prod(each.local_size or ()) for each in kernels)
        untouched = [
            new.view(f"V{new.itemsize}") == old.view(f"V{old.itemsize}")
            for new, old in zip(after, before, strict=True)
        ]
        return cls(size, after, not all(map(agrees_roughly, after, before)), untouched)

    def is_part_of(self, other: "WorkDone") -> bool:
        """Return whether it differs from the other only in elements that it has left alone."""
        if [x.shape for x in self.outputs] != [x.shape for x in other.outputs]:
            return False
        completed = map(np.where, self.untouched, other.outputs, self.outputs)
        is_equal = all(map(agrees_roughly, self.outputs, other.outputs))
        return not is_equal and all(map(agrees_roughly, completed, other.outputs))


def why_unranked(work: WorkDone, all_work: Sequence[WorkDone]) -> str | None:
    """Return why a combination cannot be ranked, or None if it can.

    It must match one with the largest workgroups, and leave out nothing that another computes.
    """
    most = max(each.invocations for each in all_work)
    largest = [each for each in all_work if each.invocations == most]
    if work.invocations == most:
        if not (work.has_changed and any(map(work.is_part_of, all_work))):
            return None
        return (
            "it leaves elements as they were that another combination computes, and the grid is "
            "fixed: give a grid that is large enough for all, or the expected result"
        )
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
