"""Loops and branches around emulated subgroup ops.

Subgroups may go different ways, but the barriers of the emulation need the whole workgroup. So all
invocations take both arms of a branch, and stay in a loop until the last one is done. Those that
should not be there are inactive, and the converter keeps them from memory.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from xdsl.ir import Operation

from vkrun.compilers.mlir.codegen.converter import Converter
from vkrun.compilers.mlir.codegen.core.vector import Vector
from vkrun.compilers.mlir.codegen.subgroups import emulation


def flow_of(c: Converter, op: Operation) -> "Converter | Lockstep":
    """Return what builds the op's control flow: the converter, or a `Lockstep`."""
    return Lockstep(c) if c.needs_lockstep(op) else c


class Lockstep:
    """It has the converter's methods for control flow."""

    def __init__(self, c: Converter) -> None:
        self._c = c

    def branch(
        self,
        condition: Vector,
        if_true: Callable[[], Sequence[Any] | None],
        if_false: Callable[[], Sequence[Any] | None] = lambda: None,
    ) -> list[Any]:
        if isinstance(condition.lane, int):
            return self._c.branch(condition, if_true, if_false)
        with self._only(condition):
            chosen = if_true() or ()
        with self._only(condition ^ 1):
            return self._select(condition, chosen, if_false() or ())

    def repeat(
        self,
        initial: Sequence[Any],
        test: Callable[[list[Any]], Vector],
        body: Callable[[list[Any]], Sequence[Any]],
    ) -> list[Any]:
        c = self._c

        def state_of(was_in: Vector | None, values: Sequence[Any]) -> list[Any]:
            stays = test([*values]) & was_in if was_in else test([*values])
            return [emulation.anywhere(c, stays), stays, *values]

        def step(state: list[Any]) -> list[Any]:
            _, stays, *values = state
            with self._only(stays):
                following = body(values)
            return state_of(stays, self._select(stays, following, values))

        return c.repeat(state_of(c.active, initial), lambda state: state[0], step)[2:]

    def count(
        self,
        bounds: Sequence[Vector],
        initial: Sequence[Any],
        body: Callable[[Vector, list[Any]], Sequence[Any]],
        comparison: str = "cmpi.slt",
    ) -> list[Any]:
        is_uniform = all(isinstance(each.lane, int) for each in bounds)
        return self._c.count(bounds, initial, body, comparison, None if is_uniform else self.repeat)

    @contextlib.contextmanager
    def _only(self, condition: Vector) -> Iterator[None]:
        outer = self._c.active
        self._c.active = condition & outer if outer else condition
        yield
        self._c.active = outer

    def _select(self, condition: Vector, chosen: Sequence[Any], others: Sequence[Any]) -> list[Any]:
        if not all(isinstance(each, Vector) for each in chosen):
            raise self._c.refusal("a memref cannot be chosen or carried at run time")
        return [condition.choose(a, b) for a, b in zip(chosen, others, strict=True)]
