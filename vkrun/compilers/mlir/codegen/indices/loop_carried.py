"""Indices that a loop or a branch hands on.

Each has 32 bits until some later op turns out to need more of them. The kernel is then generated
again, and carries that index in 64 bits.
"""

import functools
from collections.abc import Sequence
from typing import Any

from vkrun.base import intervals
from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.codegen.core import casts
from vkrun.compilers.mlir.codegen.core.vector import Vector
from vkrun.compilers.mlir.codegen.indices.bounds import I32, NATURAL
from vkrun.compilers.mlir.codegen.indices.facts import IndexFacts, Known, is_index


class Carrier:
    """The values of one branch. `key` identifies it in every attempt at the kernel."""

    def __init__(self, facts: IndexFacts, key: object) -> None:
        self._facts, self._interface, self._key = facts, facts.interface, key
        self._handed: dict[int, list[Vector]] = {}

    def hand_on(self, values: Sequence[Any]) -> list[Any]:
        """Return the values as the control flow holds them."""
        held = list(values)
        for position, value in enumerate(values):
            if is_index(value):
                self._note(position, value)
                if (self._key, position) in self._interface.wide_carried:
                    held[position] = self._facts.widened(value)
        return held

    def receive(self, held: Sequence[Any]) -> list[Any]:
        """Return the values that the control flow gives, as later ops take them."""
        values = list(held)
        for position in self._handed:
            value, node = held[position], self._node_of(position)
            if value.element == ir.WIDE:
                values[position] = self._facts.note_wide(value, node)
            else:
                widen = functools.partial(self._carry_wide, position, value)
                values[position] = self._facts.note(value, Known(node, True, in_64_bits=widen))
        return values

    def _note(self, position: int, value: Vector) -> None:
        self._handed.setdefault(position, []).append(value)

    def _node_of(self, position: int) -> int:
        return self._facts.merged("either", self._handed[position]).node

    def _carry_wide(self, position: int, value: Vector) -> Vector:
        self._interface.wide_carried.add((self._key, position))
        self._interface.stale = True
        return casts.convert(value, ir.WIDE)  # It only lets this attempt come to an end.


class LoopCarrier(Carrier):
    """The values of one loop. Their bounds are guessed, and raised until the body keeps to them."""

    def _note(self, position: int, value: Vector) -> None:
        known, guesses = self._facts.of(value), self._interface.carried_bounds
        key = self._key, position
        earlier = guesses.get(key, NATURAL)
        if earlier == intervals.I64 or not self._facts.fits(known):
            guesses[key] = intervals.I64
        else:
            guesses[key] = I32 if self._facts.bounds.worst[known.node][0] < 0 else earlier
        self._interface.stale |= position in self._handed and guesses[key] != earlier
        super()._note(position, value)

    def _node_of(self, position: int) -> int:
        return self._facts.bounds.between(*self._interface.carried_bounds[self._key, position])
