"""Following the axes of a product's result through the ops that read it, and through reshapes."""

import math
from collections.abc import Mapping

from xdsl.ir import Operation, OpResult, SSAValue

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.dispatch import editing
from vkrun.compilers.mlir.dispatch.linalg import nests
from vkrun.compilers.mlir.dispatch.linalg.nests import Nest, NestAccess
from vkrun.compilers.mlir.dispatch.rewrites.matching import MismatchError, require

_MOST_OPS = 32
Axes = tuple[int, ...]  # Some of that result's dimensions, among those that are longer than 1.


def is_a_product(nest: Nest) -> bool:
    """Return whether an op sums products of the elements of two arrays."""
    are_arrays = all(x.reads and ir.is_memref(x.value) for x in nest.accesses)
    has_terms = any(nest.extents[loop] != 1 for loop in nest.reduced) and 0 not in nest.extents
    return nest.is_a_sum_of_products and are_arrays and has_terms


class ScoreAxes:
    """The ops and temporaries that follow from one product. A `MismatchError` ends the search."""

    def __init__(self, first: Nest, order: Mapping[Operation, int]) -> None:
        self.first, self.order = first, order
        self.temporaries: dict[SSAValue, Axes] = {}  # Their axes, as they lie in memory.
        self.ops: dict[Operation, dict[int, Axes]] = {}  # The axes along each of their loops.
        [output] = first.outputs
        self._sizes = [size for size in output.shape if size != 1]
        self.rank = len(self._sizes)
        self._add(first, {loop: (axis,) for axis, loop in enumerate(_loops_of(output))})
        require(not any(nests.root_of(x.value) in self.temporaries for x in first.inputs))

    def follow(self) -> tuple[Nest, NestAccess]:
        """Add each op that uses a temporary, and return the next product with its operand."""
        position = self.order[self.first.op]
        while later := [op for op in self.users() if self._position(op) > position]:
            op = min(later, key=self._position)
            require(op in self.order and ir.name_of(op) == "linalg.generic")
            nest, position = nests.nest_of(op), self.order[op]
            known = [x for x in nest.accesses if nests.root_of(x.value) in self.temporaries]
            require(known)
            widest = max(known, key=lambda x: len(self.temporaries[nests.root_of(x.value)]))
            if is_a_product(nest) and widest in nest.inputs:
                return nest, widest
            along = self.axes_along(widest)
            require(along.keys() == {loop for loop, n in enumerate(nest.extents) if n != 1})
            self._add(nest, along)
        raise MismatchError

    def users(self) -> set[Operation]:
        return {op for value in self.temporaries for op in editing.users_of(value)}

    def axes_of(self, op: Operation) -> set[int]:
        return {axis for axes in self.ops[op].values() for axis in axes}

    def axes_along(self, access: NestAccess) -> dict[int, Axes]:
        """Return the axes along each loop of an access to a temporary. It may merge some."""
        left, found = self.temporaries[self._temporary_of(access)], {}
        for loop, size in zip(_loops_of(access), (n for n in access.shape if n != 1), strict=True):
            counts = range(1, len(left) + 1)
            count = next(
                (n for n in counts if math.prod(self._sizes[x] for x in left[:n]) == size), 0
            )
            require(count)
            found[loop], left = left[:count], left[count:]
        require(not left)
        return found

    def fill_before(self, op: Operation, output: NestAccess) -> Nest:
        """Return the op that gives an output its first value. It must read no array."""
        users = editing.users_of(nests.root_of(output.value))
        earlier = [x for x in users if self._position(x) < self.order[op]]
        last = max(earlier, key=self._position, default=op)
        require(earlier and last in self.order and ir.name_of(last) == "linalg.generic")
        nest = nests.nest_of(last)
        require(
            len(nest.touched) == len(nest.outputs) == 1
            and not (nest.reduced or nest.outputs[0].reads)
        )
        return nest

    def _add(self, nest: Nest, along: dict[int, Axes]) -> None:
        """Add an op and its results, and the fills of those that it starts from."""
        require(len(self.ops) < _MOST_OPS and nest.vectorises and not ir.find(nest.op, "cf.assert"))
        self.ops[nest.op] = along
        for root, access, writes in nest.touched:
            if writes and access and root not in self.temporaries:
                require(along.keys() >= {*_loops_of(access)})
                axes = tuple(axis for loop in _loops_of(access) for axis in along[loop])
                self.temporaries[self._temporary_of(access)] = axes
                if access.reads:
                    fill = self.fill_before(nest.op, access)
                    self._add(fill, self.axes_along(fill.outputs[0]))
        for root, access, _ in nest.touched:
            if root in self.temporaries:
                require(access and self.axes_along(access).items() <= along.items())

    def _temporary_of(self, access: NestAccess) -> SSAValue:
        """Return the allocation of which an operand is a reshape that no dynamic size blurs."""
        root = editing.reshaped(access.value)
        require(isinstance(root, OpResult) and ir.name_of(root.op) == "memref.alloc")
        require(access.base is root or ir.DYNAMIC not in access.shape)
        return root

    def _position(self, op: Operation) -> int:
        """Return the place in the block of an op, or of the op around it."""
        while op not in self.order:
            require(parent := op.parent_op())
            op = parent or op
        return self.order[op]


def _loops_of(access: NestAccess) -> list[int]:
    """Return the loop along each dimension that is longer than 1. Each must have its own."""
    loops = [loop for loop, size in zip(access.loops, access.shape, strict=True) if size != 1]
    found = [loop for loop in dict.fromkeys(loops) if loop is not None]
    require(found == loops)
    return found
