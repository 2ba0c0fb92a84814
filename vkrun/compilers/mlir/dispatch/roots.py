"""The values that the host passes to kernels: arguments, temporaries and loop counters.

Whatever the host's code derives from these roots, views and index arithmetic alike, a kernel
computes again for itself.
"""

import math
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from xdsl.ir import Operation, OpResult, SSAValue

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.ir import memrefs
from vkrun.executable.sizes import Size


class BufferRoot(NamedTuple):
    """A root in memory: a memref, a vector argument, or a result that a kernel has spilled."""

    name: str
    number: int  # Steps know it by this. That of an argument is its position.
    dynamic_sizes: Sequence[Size] = ()
    may_alias: bool = False  # Whether a caller may give the same memory for another argument.
    is_wide: bool = False  # Whether it holds 64-bit indices: all low words, then all high words.
    # If it is too large for one binding, the flat memrefs that hold it. Each is a root of its own.
    parts: Sequence[SSAValue] = ()

    def scalar_count(self, op: Operation, value: SSAValue) -> int | None:
        """Return how many scalars it takes to hold its value, or None if that is dynamic."""
        if ir.is_memref(value):
            return memrefs.scalar_count(op, value.type)
        return math.prod(ir.shape_of(value.type)) * (2 if self.is_wide else 1)


class ScalarRoot(NamedTuple):
    """A root that is passed as a push constant."""

    name: str
    value: Size


Root = BufferRoot | ScalarRoot
Roots = Mapping[SSAValue, Root]


def from_roots(
    values: Iterable[SSAValue], roots: Roots, known: Container[SSAValue]
) -> Iterator[SSAValue]:
    """Yield the values and all that they derive from, back to the roots, each after its inputs.

    Values in `known` are left out, and the caller must add each one that is yielded. A chain of ops
    may be of any length, so this does not recurse.
    """
    waiting = [*values][::-1]
    while waiting:
        value = waiting.pop()
        if value in known:
            continue
        inputs = (
            () if value in roots or not isinstance(value, OpResult) else ir.free_values(value.op)
        )
        if missing := [each for each in inputs if each not in known]:
            waiting += value, *reversed(missing)
        else:
            yield value
