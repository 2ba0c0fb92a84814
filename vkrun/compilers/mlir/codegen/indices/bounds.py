"""The least and the greatest value of each integer in a kernel, as a graph for the host.

A node stands for an interval. The host evaluates the nodes before each launch, when it knows the
arguments and the grid, and holds them against the kernel's limits.
"""

from vkrun.base import intervals
from vkrun.base.intervals import Interval
from vkrun.executable.sizes import Size
from vkrun.executable.steps import Between, Bound, Combine, Limit

I32, NATURAL = intervals.of_bits(32), (0, intervals.of_bits(32)[1])
_USUAL = 16  # It stands for any argument or size, in guessing whether a limit can hold at all.


class IndexBounds:
    """The nodes and the limits of one kernel, as a `Dispatch` has them."""

    def __init__(self) -> None:
        self.nodes: list[Bound] = []
        self.limits: dict[object, Limit] = {}
        self.worst: list[Interval] = []  # For each node, an interval that holds in every launch.
        self.usual: list[Interval] = []  # For each node, its interval in a small launch.
        self._numbers: dict[Bound, int] = {}
        self._constants: set[int] = set()

    def between(self, low: Size, high: Size, worst: Interval = I32) -> int:
        """Return the node of a value whose ends the host knows. `worst` holds in every launch."""
        if isinstance(low, int) and isinstance(high, int):
            self._constants.add(node := self._add(Between(low, high), (low, high), (low, high)))
            return node
        return self._add(Between(low, high), worst, (_USUAL if low == high else 0, _USUAL))

    def constant(self, number: int) -> int:
        return self.between(number, number)

    def combine(self, operation: str, a: int, b: int) -> int:
        """Return the node of the result of an operation of `base.intervals` on two nodes."""
        worst = intervals.apply(operation, self.worst[a], self.worst[b])
        if self.is_constant(a) and self.is_constant(b):
            return self.between(*worst)
        usual = intervals.apply(operation, self.usual[a], self.usual[b])
        return self._add(Combine(operation, a, b), worst, usual)

    def is_constant(self, node: int) -> bool:
        """Return whether the node has the same interval in every launch."""
        return node in self._constants

    def is_argument(self, node: int) -> bool:
        bound = self.nodes[node]
        return isinstance(bound, Between) and bound.low == bound.high and not self.is_constant(node)

    def is_always_in(self, node: int, allowed: Interval) -> bool:
        return intervals.contains(allowed, self.worst[node])

    def add_limit(self, limit: Limit) -> None:
        """Have the host check a limit before each launch, unless no launch can break it."""
        if not self.is_always_in(limit.bound, (limit.least, limit.most)):
            self.limits.setdefault((*limit[:3], limit.is_assumption), limit)

    def _add(self, node: Bound, worst: Interval, usual: Interval) -> int:
        number = self._numbers.setdefault(node, len(self.nodes))
        if number == len(self.nodes):
            self.nodes.append(node)
            self.worst.append(worst)
            self.usual.append(usual)
        return number
