"""Proving that a sum of indices is not positive, such as the end of a slice less its source's size.

Intervals alone cannot show that `i + min(16, n - i)` is at most `n`, or that `i` is less than `n`
inside a branch on that. So the sum is kept symbolic, and inequalities that are known to hold are
added to it until its terms cancel.
"""

import collections
import contextlib
import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from xdsl.ir import OpResult, SSAValue

from vkrun.base import intervals
from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.codegen.core.vector import PREDICATES, Vector
from vkrun.compilers.mlir.codegen.indices.bounds import NATURAL
from vkrun.compilers.mlir.codegen.indices.facts import IndexFacts, Known, is_index

# The factor of each index in a sum. That of None is the constant term.
Terms = Mapping[Vector | None, int]
_MOST_CANDIDATES = 24  # The host evaluates each of them before a launch.
_MOST_EXPANSIONS = 64
_NEGATIONS = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt", "eq": "ne", "ne": "eq"}


class Prover:
    """It knows the conditions of the branches around the code that is being emitted."""

    def __init__(self, facts: IndexFacts, values: Mapping[SSAValue, Any]) -> None:
        self._facts, self._bounds, self._values = facts, facts.bounds, values
        self._conditions: list[tuple[SSAValue, bool]] = []

    @contextlib.contextmanager
    def given(self, condition: SSAValue, truth: bool) -> Iterator[None]:
        """Take a condition to have this value, and so each part of it that must have the same."""
        joined, parts = "arith.andi" if truth else "arith.ori", [condition]
        for part in parts:  # The list grows meanwhile.
            if isinstance(part, OpResult) and ir.name_of(part.op) == joined:
                parts += (x for x in part.op.operands if x not in parts)
        outer, self._conditions = self._conditions, self._conditions + [(x, truth) for x in parts]
        yield
        self._conditions = outer

    def is_ordered(self, a: Vector | int, b: Vector | int, gap: int = 0) -> bool:
        """Return whether the kernel may count on `a + gap` being at most `b`."""
        limits, seen = [b], {b}
        for limit in limits:  # The list grows meanwhile, by the operands of each minimum.
            if isinstance(limit, Vector) and (known := self._facts.of(limit)).operation == "mins":
                limits += (x for x in known.operands if x not in seen)
                seen.update(known.operands)
            elif not self._is_not_positive(self._difference(a, limit, gap)):
                return False
        return True

    def _is_not_positive(self, excess: Terms) -> bool:
        found = [*map(self._bound, itertools.islice(self._candidates(excess), _MOST_CANDIDATES))]
        allowed = intervals.I64[0], 0
        if any(self._bounds.is_always_in(each.node, allowed) for each in found):
            return True
        nodes = [each.node for each in found]
        least = functools.reduce(functools.partial(self._bounds.combine, "min"), nodes)
        is_of_data = all(x.from_data or self._bounds.is_constant(x.node) for x in found)
        return self._facts.assume(Known(least, is_of_data), allowed)

    def is_equal(self, a: Vector, b: Vector) -> bool:
        return self.is_ordered(a, b) and self.is_ordered(b, a)

    def holds(self, condition: SSAValue) -> bool:
        """Return whether the kernel may count on a comparison of indices being true."""
        match self._comparison(condition):
            case ("eq", [a, b]):
                return self.is_equal(a, b)
            case ("sge", [a, b]):
                return self.is_ordered(b, a)
            case ("ult", [a, b]):
                return self.is_ordered(0, a) and self.is_ordered(a, b, gap=1)
        return False

    def _comparison(self, condition: SSAValue) -> tuple[str, list[Any]] | None:
        """Return the predicate and the two sides, if the condition compares indices."""
        op: Any = condition.owner
        if not isinstance(condition, OpResult) or ir.name_of(op) not in ("arith.cmpi", "index.cmp"):
            return None
        sides = [self._values.get(each) for each in op.operands]
        predicate = ir.get(op, "pred") or PREDICATES["cmpi"][ir.get(op, "predicate")]
        return (predicate, sides) if all(map(is_index, sides)) else None

    def _candidates(self, excess: Terms) -> Iterator[Terms]:
        """Yield sums that are at least as large as this one, the plainest first."""
        found = [excess]
        guards = [fact for each in self._conditions for fact in self._facts_of_condition(*each)]
        for terms in found:  # The list grows meanwhile.
            yield terms
            for value, factor in terms.items():
                for fact in [*self._facts_of_value(value), *guards] if value else ():
                    own = fact.get(value, 0)
                    if own * factor < 0 and factor % own == 0:
                        candidate = _added(terms, fact, -factor // own)
                        found += [candidate] * (candidate not in found)

    def _facts_of_value(self, value: Vector) -> Iterator[Terms]:
        """Yield sums that are not negative, by the op that has made a value."""
        known = self._facts.of(value)
        if known.operation == "mins":
            yield from (self._difference(each, value) for each in known.operands)
        elif known.operation == "maxs":
            yield from (self._difference(value, each) for each in known.operands)
        elif known.operation == "counter":
            lower, upper = known.operands
            yield from (self._difference(value, lower), self._difference(upper, value, -1))

    def _facts_of_condition(self, condition: SSAValue, truth: bool) -> Iterator[Terms]:
        """Yield sums that are not negative where a condition has this value."""
        if (comparison := self._comparison(condition)) is None:
            return
        predicate, sides = comparison
        order = predicate[-2:] if truth else _NEGATIONS[predicate[-2:]]
        small, large = sides[::-1] if order in ("gt", "ge") else sides
        if order == "ne":
            return
        if predicate[0] == "u":
            if not self._facts.assume(self._facts.of(large), NATURAL):
                return
            yield self._difference(small, 0)
        yield self._difference(large, small, -1 if order in ("lt", "gt") else 0)
        if order == "eq":
            yield self._difference(small, large)

    def _difference(self, a: Vector | int, b: Vector | int, constant: int = 0) -> Terms:
        """Return `a - b + constant`, with sums and multiples written out."""
        terms: dict[Vector | None, int] = collections.Counter({None: constant})
        waiting = [(a, 1), (b, -1)]
        for value, factor in waiting:  # The list grows meanwhile.
            if (number := self._number(value)) is not None:
                terms[None] += factor * number
                continue
            assert isinstance(value, Vector)
            parts = self._parts_of(value) if len(waiting) < _MOST_EXPANSIONS else []
            waiting += ((part, factor * scale) for part, scale in parts)
            terms[value] += 0 if parts else factor
        return {value: factor for value, factor in terms.items() if factor}

    def _number(self, value: Vector | int) -> int | None:
        if isinstance(value, int):
            return value
        low, high = self._bounds.worst[self._facts.of(value).node]
        return low if low == high else None

    def _parts_of(self, value: Vector) -> list[tuple[Vector, int]]:
        """Return the values whose multiples add up to this one, if it is such a sum."""
        known = self._facts.of(value)
        if self._bounds.worst[known.node] == intervals.I64 and known.from_data:
            return []  # It may have wrapped round.
        if known.operation in ("add", "sub"):
            a, b = known.operands
            return [(a, 1), (b, 1 if known.operation == "add" else -1)]
        for a, b in itertools.permutations(known.operands) if known.operation == "mul" else ():
            if (number := self._number(b)) is not None:
                return [(a, number)]
        return []

    def _bound(self, terms: Terms) -> Known:
        bounds, from_data = self._bounds, False
        total = bounds.constant(terms.get(None, 0))
        for value, factor in terms.items():
            if value is not None:
                known = self._facts.of(value)
                term = bounds.combine("mul", known.node, bounds.constant(factor))
                total, from_data = bounds.combine("add", total, term), from_data or known.from_data
        return Known(total, from_data)


def _added(terms: Terms, others: Terms, scale: int) -> Terms:
    sums = {x: terms.get(x, 0) + scale * others.get(x, 0) for x in (*terms, *others)}
    return {value: factor for value, factor in sums.items() if factor}
