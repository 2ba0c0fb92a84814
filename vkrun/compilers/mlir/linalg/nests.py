"""A linalg op, or a copy, as a nest of loops over memrefs."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.ir import Block, Operation, OpResult, SSAValue
from xdsl.ir import affine as af

from vkrun.compilers.mlir import ir

NAMES = ("linalg.generic", "memref.copy", "gpu.memcpy", "gpu.memset")
_COMBINERS = {
    *("arith.addi", "arith.muli", "arith.andi", "arith.ori", "arith.xori"),
    *("arith.minsi", "arith.minui", "arith.maxsi", "arith.maxui", "arith.addf", "arith.mulf"),
    *("arith.minimumf", "arith.maximumf", "arith.minnumf", "arith.maxnumf"),
}
_LANEWISE = (
    "arith.",
    "math.",
    "index.",
    "linalg.index",
    "linalg.yield",
    "memref.load",
    "memref.dim",
)


@dataclass(frozen=True)
class NestAccess:
    """One operand of a nest, and how the loops index it."""

    value: SSAValue
    map: af.AffineMap
    reads: bool

    @property
    def loops(self) -> list[int | None]:
        """For each dimension, the loop that indexes it directly."""
        return ir.dimensions_of(self.map)


@dataclass(frozen=True)
class Nest:
    """Loops around a body. Those in `reduced` are not parallel."""

    op: Operation
    inputs: Sequence[NestAccess]
    outputs: Sequence[NestAccess]
    reduced: frozenset[int]
    body: Block | None  # None copies the input.

    @property
    def accesses(self) -> list[NestAccess]:
        return [*self.inputs, *self.outputs]

    @functools.cached_property
    def places(self) -> list[list[tuple[SSAValue, int]]]:
        """For each loop, the memrefs and dimensions that give its extent."""
        return [
            [
                (x.value, axis)
                for x in self.accesses
                for axis, it in enumerate(x.loops)
                if it == loop
            ]
            for loop in range(self.accesses[0].map.num_dims)
        ]

    @functools.cached_property
    def extents(self) -> list[int | None]:
        """How many steps each loop makes, or None where that is dynamic."""
        sizes = ([ir.shape_of(value.type)[axis] for value, axis in each] for each in self.places)
        return [next((size for size in each if size != ir.DYNAMIC), None) for each in sizes]

    @property
    def vectorises(self) -> bool:
        """Whether the body means the same on vectors as on each of their lanes."""
        # A sequential loop that moves along its output may read what its last step has written.
        is_a_scan = any(self.reduced.intersection(output.loops) for output in self.outputs)
        has_lanes = any(ir.lanes_of(access.value.type) for access in self.accesses)
        return not (is_a_scan or has_lanes) and all(
            ir.name_of(op).startswith(_LANEWISE) and not any(map(ir.lanes_of, op.result_types))
            for op in (self.body.walk() if self.body else ())
        )

    @functools.cached_property
    def combiners(self) -> list[str] | None:
        """For each output, the op that folds new terms into it, if the order does not matter."""
        if self.body is None or self.body.last_op is None:
            return None
        names = []
        totals = self.body.args[len(self.inputs) :]
        for total, result in zip(totals, self.body.last_op.operands, strict=True):
            if not (isinstance(result, OpResult) and result.has_one_use() and total.has_one_use()):
                return None
            names.append(ir.name_of(result.op))
            if total not in result.op.operands or names[-1] not in _COMBINERS:
                return None
        return names


def nest_of(op: Operation) -> Nest:
    if ir.name_of(op) != "linalg.generic":
        source, target = (
            op.operands[-2:] if ir.name_of(op) == "memref.copy" else op.operands[::-1][:2]
        )
        identity = af.AffineMap.identity(len(ir.shape_of(target.type)))
        read = identity if ir.is_memref(source) else af.AffineMap(identity.num_dims, 0, ())
        return Nest(
            op,
            [NestAccess(source, read, True)],
            [NestAccess(target, identity, False)],
            frozenset(),
            None,
        )
    body = ir.body_of(op)
    if not op.operands:
        raise ir.refusal(op, "it has no operand to take its loops from")
    operands = zip(op.operands, ir.get(op, "indexing_maps"), body.args, strict=True)
    accesses = [
        NestAccess(value, map_, bool(element.first_use)) for value, map_, element in operands
    ]
    inputs, outputs = ir.segments(op, accesses)
    kinds = ir.get(op, "iterator_types")
    reduced = frozenset(loop for loop, kind in enumerate(kinds) if kind != "parallel")
    return Nest(op, inputs, outputs, reduced, body)
