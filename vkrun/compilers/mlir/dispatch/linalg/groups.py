"""Sorting a run of nests into groups, each of which becomes one dispatch."""

from collections.abc import Callable

from vkrun.compilers.mlir.dispatch.linalg import fusion
from vkrun.compilers.mlir.dispatch.linalg.fusion import Group, GroupMember
from vkrun.compilers.mlir.dispatch.linalg.nests import Nest

_MOST_OPEN = 8  # Earlier groups take no more nests, so that the time grows linearly.
_MOST_BUFFERS = 16  # More gain little, even on a device that can bind them.


class Grouper:
    """A nest may join an earlier group, if that group can wait for all the later ones."""

    def __init__(self, allows: Callable[[Group], bool], most_buffers: int) -> None:
        """Start with no groups. `allows` has the last word on each that is about to be formed."""
        self._allows = allows
        self._most_buffers = min(most_buffers, _MOST_BUFFERS)
        self._open: list[Group] = []

    def add(self, nest: Nest) -> list[Group]:
        """Add a nest, and return the groups that are now finished, in their order."""
        joined: Group = []
        for position in reversed(range(len(self._open))):
            group, later = self._open[position], self._open[position + 1 :]
            member = fusion.join(group, nest)
            if member is None or any(fusion.must_precede(group, x) for x in later if x):
                continue
            merged = _merged(group, member, joined) if joined else [*group, member]
            if merged and _is_worth_it(merged, self._most_buffers) and self._allows(merged):
                joined = merged
                del self._open[position]
        self._open.append(joined or fusion.start(nest))
        finished, self._open = self._open[:-_MOST_OPEN], self._open[-_MOST_OPEN:]
        return finished

    def finish(self) -> list[Group]:
        finished, self._open = self._open, []
        return finished


def _merged(group: Group, member: GroupMember, joined: Group) -> Group | None:
    """Merge two groups that one nest could each join, as `member` and as the last of `joined`."""
    *others, last = joined
    if sorted(member.shared) != sorted(last.shared) or fusion.must_precede(group, others):
        return None
    order = [last.shared.index(loop) for loop in member.shared]
    turned = [x._replace(shared=[x.shared[axis] for axis in order]) for x in others]
    # What has no loops, such as a fill, belongs right in front of the op that uses it.
    return [*turned, *group, member] if _has_no_loops(group) else [*group, *turned, member]


def _has_no_loops(group: Group) -> bool:
    return not any(member.serial for member in group)


def _is_worth_it(group: Group, most_buffers: int) -> bool:
    """Return whether a group is worth one kernel. Other loops would cost a contraction its tile."""
    looping = [member for member in group if member.serial]
    if len(looping) > 1 and any(x.accumulates and x.reuses_its_inputs for x in looping):
        return False
    return len(fusion.stored_buffers(group)) <= most_buffers
