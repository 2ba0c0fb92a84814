"""What is known of each index in a kernel, and what the host is asked to check about it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from vkrun.base import intervals
from vkrun.base.intervals import Interval
from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.codegen.core import casts
from vkrun.compilers.mlir.codegen.core.builder import Builder, Part
from vkrun.compilers.mlir.codegen.core.interface import Interface
from vkrun.compilers.mlir.codegen.core.vector import Vector
from vkrun.compilers.mlir.codegen.indices.bounds import I32, IndexBounds
from vkrun.executable.steps import Limit

TOO_LARGE = "an index may reach {0:,}, but has 32 bits in a kernel"


class Known(NamedTuple):
    """What is known of one integer, or of a vector of them."""

    node: int  # The bounds of the value that it would have in 64 bits.
    from_data: bool = False  # If so, the bounds may be far from every value that it really takes.
    operation: str = ""  # The op that has made it, by its name in the index dialect.
    operands: Sequence[Any] = ()
    # This emits it in 64 bits, from its operands in 64 bits. It is None if 32 must be enough.
    in_64_bits: Callable[..., Vector] | None = None


def is_index(value: object) -> bool:
    return isinstance(value, Vector) and value.element == "index"


class IndexFacts:
    """The table of one kernel's integers."""

    def __init__(self, builder: Builder, interface: Interface) -> None:
        self.builder, self._interface, self.bounds = builder, interface, IndexBounds()
        self._known: dict[Vector, Known] = {}

    def note(self, value: Vector, known: Known) -> Vector:
        """Return a copy of the vector, of which this is known. The original keeps its own facts."""
        value = value.labelled(value.element)
        self._known[value] = known
        return value

    def note_wide(self, wide: Vector, node: int) -> Vector:
        """Return the low word of an index that has been computed in 64 bits."""
        return self.note(casts.convert(wide, "index"), Known(node, True, in_64_bits=lambda: wide))

    def of(self, value: Vector) -> Known:
        """Return what is known of an index.

        With no note, it is a constant, an argument or any data.
        """
        if value not in self._known:
            lanes, bits = value.lanes.ravel().tolist(), ir.bits_of(value.element)
            pushed = lanes[0].value if len(lanes) == 1 and isinstance(lanes[0], Part) else None
            sources = [x.source for x in self._interface.push_constants if x.value is pushed]
            if all(isinstance(lane, int) for lane in lanes):
                known = Known(self.bounds.between(min(lanes), max(lanes)))
            elif sources:
                worst = intervals.of_bits(max(bits, 32))
                known = Known(self.bounds.between(sources[0], sources[0], worst))
            else:
                known = Known(self.bounds.between(*intervals.of_bits(bits)), from_data=True)
            self._known[value] = known
        return self._known[value]

    def merged(self, operation: str, values: Sequence[Vector]) -> Known:
        """Return the bounds of the result of an operation of `base.intervals`."""
        known = [*map(self.of, values)]
        node = functools.reduce(
            functools.partial(self.bounds.combine, operation), [each.node for each in known]
        )
        return Known(node, any(each.from_data for each in known))

    def assume(self, known: Known, allowed: Interval) -> bool:
        """Return whether the kernel may count on a value being in a range.

        It may if that is so in every launch, or if the host can tell that it is so in this one.
        Where the host finds otherwise, it has the function compiled again without assumptions.
        """
        node, bounds = known.node, self.bounds
        if bounds.is_always_in(node, allowed):
            return True
        is_hopeless = known.from_data and not intervals.contains(allowed, bounds.usual[node])
        if bounds.is_constant(node) or is_hopeless or not self.builder.options.makes_assumptions:
            return False
        bounds.add_limit(Limit(node, *allowed, "", is_assumption=True))
        return True

    def fits(self, known: Known) -> bool:
        """Return whether 32 bits are enough for an index.

        They are for one that follows from ids and arguments, since the host refuses other launches.
        """
        if known.from_data or self.bounds.is_constant(known.node):
            return self.assume(known, I32)
        return self.require(known, I32, TOO_LARGE)

    def require(
        self, known: Known, allowed: Interval, message: str, is_of_device: bool = False
    ) -> bool:
        """Have each launch refused unless a value is in a range. False if the host cannot tell."""
        if known.from_data:
            return self.bounds.is_always_in(known.node, allowed)
        place = f"line {ir.line_of(self.builder.op)}: {message}"
        self.bounds.add_limit(Limit(known.node, *allowed, place, is_of_device))
        return True

    def widened(self, value: Any) -> Any:
        """Return an index in 64 bits, and any other value as it is."""
        if not is_index(value):
            return value
        emitted, waiting = self.builder.emitted, [value]
        while waiting:  # A chain of ops may be too long for recursion.
            last = waiting[-1]
            known = self.of(last)
            if last in emitted:
                waiting.pop()
            elif self.fits(known) or known.in_64_bits is None:
                emitted[last] = casts.convert(last, ir.WIDE)
            elif missing := [x for x in known.operands if is_index(x) and x not in emitted]:
                waiting += missing
            else:
                operands = (emitted[x] if is_index(x) else x for x in known.operands)
                emitted[last] = known.in_64_bits(*operands)
        return emitted[value]
