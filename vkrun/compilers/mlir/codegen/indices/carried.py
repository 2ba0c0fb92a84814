"""The indices that a loop or a branch carries, each in 32 bits or in a pair of words."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from xdsl.ir import Operation, SSAValue

from vkrun.base import intervals
from vkrun.base.intervals import I64, Interval
from vkrun.compilers.mlir.codegen.core.vector import Vector
from vkrun.compilers.mlir.codegen.indices import widths
from vkrun.compilers.mlir.codegen.indices.bounds import I32
from vkrun.compilers.mlir.codegen.indices.facts import IndexFacts, Known


class CarriedValues:
    """The values of one op's control flow, which line up with its results.

    A loop also gives the `arguments` by which its body takes them.
    """

    def __init__(
        self,
        facts: IndexFacts,
        lowered: Mapping[SSAValue, Any],
        op: Operation,
        arguments: Sequence[SSAValue] = (),
    ) -> None:
        self._facts, self._lowered, self._op = facts, lowered, op
        self._is_loop = bool(arguments)
        self._sent: dict[int, list[Vector]] = {}
        self._ranges: dict[int, Interval] = {}  # Only where an op reads the high word.
        for position, result in enumerate(op.results):
            receivers = [*arguments[position : position + 1], result]
            if widths.holds_indices(result):
                self._sent[position] = []
                if widths.needs_high_word(receivers):
                    self._ranges[position] = self._analysis.of(receivers[0])

    @functools.cached_property
    def _analysis(self) -> widths.IndexRanges:
        return widths.IndexRanges(self._op, self._range_before)

    def _range_before(self, value: SSAValue) -> Interval:
        """Return the range of an earlier index. The host is asked to check the op's operands."""
        known = self._facts.of(self._lowered[value])
        low, high = self._facts.bounds.worst[known.node]
        fits = value in self._op.operands and self._facts.fits(known)
        return (max(low, I32[0]), min(high, I32[1])) if fits else (low, high)

    def _is_wide(self, position: int) -> bool:
        return not intervals.contains(I32, self._ranges.get(position, I32))

    def send(self, values: Sequence[Any]) -> list[Any]:
        """Return the values as the control flow holds them."""
        held = list(values)
        for position, sent in self._sent.items():
            sent.append(values[position])
            if self._is_wide(position):
                held[position] = self._facts.widened(values[position])
        return held

    def receive(self, held: Sequence[Any]) -> list[Any]:
        """Return the values that the control flow gives, as later ops take them."""
        values, facts = list(held), self._facts
        for position, sent in self._sent.items():
            if self._is_loop:
                node = facts.bounds.between(*self._ranges.get(position, I64))
            else:
                node = facts.merged("either", sent).node
            if self._is_wide(position):
                values[position] = facts.note_wide(held[position], node)
            else:
                values[position] = facts.note(held[position], Known(node, from_data=True))
        return values
