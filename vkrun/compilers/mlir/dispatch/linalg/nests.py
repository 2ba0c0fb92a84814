"""A linalg op, or a copy, as a nest of loops over memrefs."""

import functools
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from xdsl.ir import Block, Operation, OpResult, SSAValue
from xdsl.ir import affine as af

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.ir import combiners, memrefs

NAMES = ("linalg.generic", "memref.copy", "gpu.memcpy", "gpu.memset")
PAD = "vkrun.pad"  # A view of a memref with a border, which only linalg ops may read.
# A view of a weight that lies in panels: each has all the terms of `PANEL` results, term by term.
PANELS, PANEL = "vkrun.panels", 32
_LANEWISE = (
    "arith.",
    "math.",
    "index.",
    "linalg.index",
    "linalg.yield",
    "memref.load",
    "memref.dim",
    "cf.assert",
)
RESHAPES = "memref.expand_shape", "memref.collapse_shape"
GUESSED_EXTENT = 67  # For a dynamic one, where only speed depends on it.
_MATH_FUNCTION = 12  # About how many additions one takes.


@dataclass(frozen=True, eq=False)
class NestAccess:
    """One operand of a nest, and how the loops index it."""

    value: SSAValue
    map: af.AffineMap
    reads: bool

    @functools.cached_property
    def loops(self) -> list[int | None]:
        """For each dimension, the loop that indexes it directly."""
        return ir.dimensions_of(self.map)

    @functools.cached_property
    def factors(self) -> list[dict[int, int]]:
        """For each dimension, the loops in its index, and about how far a step of each moves it."""
        return [*map(_factors_of, self.map.results)]

    @functools.cached_property
    def used_loops(self) -> set[int]:
        return {loop for factors in self.factors for loop in factors}

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        return ir.shape_of(self.value.type) if ir.is_memref(self.value) else ()

    @functools.cached_property
    def strides(self) -> dict[int, int]:
        """For each loop that it uses, about how many elements a step of that moves it."""
        found, stride = Counter[int](), 1
        stated = memrefs.stated_strides(self.value.type) if self.shape else []
        for factors, size, own in reversed([*zip(self.factors, self.shape, stated, strict=False)]):
            stride = own or stride
            found.update({loop: abs(factor) * stride for loop, factor in factors.items()})
            stride *= size if size > 0 else GUESSED_EXTENT
        return dict(found)

    @property
    def is_padded(self) -> bool:
        """Whether it has a border, whose elements are not in memory."""
        return isinstance(self.value, OpResult) and ir.name_of(self.value.op) == PAD

    @functools.cached_property
    def panel_loop(self) -> int | None:
        """The loop whose steps lie side by side in its panels, if it has any."""
        op = self.value.op if isinstance(self.value, OpResult) else None
        return self.loops[ir.get(op, "axis")] if op and ir.name_of(op) == PANELS else None

    @functools.cached_property
    def element_bytes(self) -> int:
        return ir.dtype_of(ir.element_of(self.value.type)).itemsize

    @functools.cached_property
    def base(self) -> SSAValue:
        """The memref, without the reshapes that only add or drop dimensions of size 1."""
        value = self.value
        while isinstance(value, OpResult) and only_adds_or_drops_ones(value.op):
            value = value.op.operands[0]
        return value


def only_adds_or_drops_ones(op: Operation) -> bool:
    if ir.name_of(op) not in RESHAPES:
        return False
    old, new = ([n for n in ir.shape_of(x.type) if n != 1] for x in (op.operands[0], *op.results))
    return old == new and old.count(ir.DYNAMIC) < 2


def _factors_of(expression: af.AffineExpr) -> dict[int, int]:
    if isinstance(expression, af.AffineDimExpr):
        return {expression.position: 1}
    if not isinstance(expression, af.AffineBinaryOpExpr):
        return {}
    left, right = _factors_of(expression.lhs), expression.rhs
    if expression.kind == af.AffineBinaryOpKind.Mul and isinstance(right, af.AffineConstantExpr):
        return {loop: factor * right.value for loop, factor in left.items()}
    return left | _factors_of(right)


@dataclass(frozen=True, eq=False)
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

    def volume(self, loops: Iterable[int]) -> float:
        """Return how many steps some loops make together. Dynamic ones are endless."""
        return math.prod(self.extents[loop] or math.inf for loop in loops)

    @functools.cached_property
    def touched(self) -> list[tuple[SSAValue, NestAccess | None, bool]]:
        """Each buffer, its access (None from inside the body), and whether that may write."""
        found: list[tuple[SSAValue, NestAccess | None, bool]] = [
            (root_of(x.value), x, x in self.outputs) for x in self.accesses if ir.is_memref(x.value)
        ]
        for op in self.body.walk() if self.body else ():
            if ir.name_of(op) != "memref.dim":
                writes = ir.name_of(op) != "memref.load"
                found += ((root_of(x), None, writes) for x in filter(ir.is_memref, op.operands))
        return found

    @property
    def work(self) -> int:
        """About how many additions one step is worth."""
        return 1 if self.is_a_sum_of_products else sum(self.work_by_loops.values())

    @functools.cached_property
    def work_by_loops(self) -> dict[frozenset[int], int]:
        """That work, by the loops that it depends on. Along the others, a tile does it once."""
        every, found = frozenset(range(len(self.extents))), Counter[frozenset[int]]()
        arguments = zip(self.body.args if self.body else (), self.accesses, strict=False)
        loops: dict[SSAValue, frozenset[int]] = {
            value: frozenset(x.used_loops) if x in self.inputs else every for value, x in arguments
        }
        for op in [*self.body.walk()][:-1] if self.body else ():
            name = ir.name_of(op)
            own = frozenset([ir.get(op, "dim")] if name == "linalg.index" else ())
            own = own.union(*(loops.get(x, ()) for x in op.operands))
            loops |= dict.fromkeys(op.results, own)
            # An index, and a check of one, is mostly the same along a row of the tile.
            has_index = any(ir.spelled(x.type) == "index" for x in (*op.operands, *op.results))
            is_fused = name == "arith.mulf" and ir.get(op, "fastmath", "") in ("contract", "fast")
            if not (has_index or is_fused or name in ("cf.assert", "arith.constant")):
                found[own] += _MATH_FUNCTION if name.startswith("math.") else 1
        return found

    @functools.cached_property
    def is_a_sum_of_products(self) -> bool:
        """Whether it only multiplies its two inputs, maybe widened, and adds, in one rounding."""
        if self.body is None or len(self.inputs) != 2 or self.combiners != ["arith.addf"]:
            return False
        steps = [op for op in self.body.ops if ir.name_of(op) != "arith.extf"][:-1]
        if [*map(ir.name_of, steps)] != ["arith.mulf", "arith.addf"]:
            return False
        factors = {
            x.op.operands[0] if isinstance(x, OpResult) and x.op.operands else x
            for x in steps[0].operands
        }
        may_fuse = all(ir.get(x, "fastmath", "") in ("contract", "fast") for x in steps)
        return (
            may_fuse
            and factors == {*self.body.args[:2]}
            and steps[0].results[0] in steps[1].operands
        )

    @functools.cached_property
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
            if total not in result.op.operands or names[-1] not in combiners.NAMES:
                return None
            if ir.spelled(total.type) == "index" and names[-1] in ("arith.addi", "arith.muli"):
                return None  # Each step checks that the total still fits in 32 bits.
        return names


def root_of(value: SSAValue) -> SSAValue:
    """Return the buffer that a memref is a view of."""
    sources = filter(ir.is_memref, value.op.operands) if isinstance(value, OpResult) else ()
    return next(map(root_of, sources), value)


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
