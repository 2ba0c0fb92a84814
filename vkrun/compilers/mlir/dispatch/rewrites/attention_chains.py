"""Finding attention among the linalg ops of a block, however an exporter has spelled it.

That is a product, then any elementwise ops and reductions along its rows, and then a second product
that sums those rows away. Nothing else may read what lies between the two.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from xdsl.ir import Block, Operation, OpResult, SSAValue

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.dispatch import editing
from vkrun.compilers.mlir.dispatch.linalg import fusion, nests
from vkrun.compilers.mlir.dispatch.linalg.fusion import Group, GroupMember
from vkrun.compilers.mlir.dispatch.linalg.nests import Nest, NestAccess
from vkrun.compilers.mlir.dispatch.linalg.scores import ScoreOp, Scores
from vkrun.compilers.mlir.target import CompileTarget

# A workgroup takes 16 queries or more. With fewer in all, it is better to split the keys.
_FEWEST_QUERIES, _FEWEST_IN_ALL = 16, 1024
# A head is narrow. With wider operands, as in two linear layers, computing scores twice never pays.
_MOST_COLUMNS, _MOST_TERMS = 128, 256
_MOST_OPS, _MOST_PASSES = 32, 3
_Axes = Sequence[
    int
]  # For each dimension of a temporary that is longer than 1, that of the scores.


class Attention(NamedTuple):
    """The second product with the ops that are fused into it, and the ops in front of it."""

    group: Group
    scores: Scores

    @property
    def ops(self) -> list[Operation]:
        return [x.nest.op for x in (*(op.member for op in self.scores.ops), *self.group)]


class _MismatchError(Exception):
    """The ops are no attention, or cannot run as one kernel."""


def find(block: Block, target: CompileTarget) -> Iterator[Attention]:
    """Yield each attention that can run at the place of its last op. No memrefs may overlap."""
    order, taken = {op: number for number, op in enumerate(block.ops)}, set[Operation]()
    for op in [] if target.is_cpu else order:
        if (
            op not in taken
            and ir.name_of(op) == "linalg.generic"
            and _is_a_product(nests.nest_of(op))
        ):
            try:
                found = _Chain(op, order).attention()
            except _MismatchError:
                continue
            stored = {x for op in found.ops for x, _, _ in nests.nest_of(op).touched}
            if (
                taken.isdisjoint(found.ops)
                and len(stored - {*found.scores.results}) <= target.max_buffers
            ):
                taken.update(found.ops)
                yield found


class _Chain:
    """Follows the result of one product through the ops after it."""

    def __init__(self, first: Operation, order: dict[Operation, int]) -> None:
        self._first, self._order = nests.nest_of(first), order
        self._axes: dict[SSAValue, _Axes] = {}
        self._loops: dict[Operation, dict[int, int]] = {}  # Each op's loop along each dimension.
        [output], extents = self._first.outputs, self._first.extents
        _require(math.prod(extents[x] or math.inf for x in self._first.reduced) <= _MOST_TERMS)
        self._rank = len(_loops_of(output))
        self._add(self._first, output, range(self._rank))

    def attention(self) -> Attention:
        for nest in self._users_after(self._first.op):
            access = next(x for x in nest.accesses if x.base in self._axes)
            if _is_a_product(nest) and access in nest.inputs:
                return self._ending_in(nest, access)
            self._add(nest, access, self._axes[access.base])
        raise _MismatchError

    def _users_after(self, op: Operation) -> Iterator[Nest]:
        """Yield each later op that uses one of the temporaries which are known by then."""
        while later := [x for x in self._users() if self._position(x) > self._order[op]]:
            op = min(later, key=self._position)
            _require(ir.name_of(op) == "linalg.generic" and op in self._order)
            _require(any(x.base in self._axes for x in nests.nest_of(op).accesses))
            yield nests.nest_of(op)

    def _users(self) -> set[Operation]:
        return {op for value in self._axes for op in editing.users_of(value)}

    def _position(self, op: Operation) -> int:
        """Return the place in the block of an op, or of the op around it."""
        while op not in self._order:
            _require(parent := op.parent_op())
            op = parent or op
        return self._order[op]

    def _add(self, nest: Nest, through: NestAccess, axes: _Axes) -> None:
        """Add an op, and the writers of the temporaries that it starts from."""
        _require(
            len(self._loops) < _MOST_OPS and nest.vectorises and not ir.find(nest.op, "cf.assert")
        )
        loops = self._loops[nest.op] = dict(zip(axes, _loops_of(through), strict=True))
        along = {loop: axis for axis, loop in loops.items()}
        steps = {loop for loop, extent in enumerate(nest.extents) if extent != 1}
        _require(nest is self._first or steps == along.keys())
        for access in nest.accesses:
            is_new = access in nest.outputs and access.base not in self._axes
            if is_new or access.base in self._axes:
                _require(along.keys() >= {*_loops_of(access)})
                own = [along[loop] for loop in _loops_of(access)]
                _require(self._axes.setdefault(access.base, own) == own)
            if is_new:
                base = access.base
                _require(isinstance(base, OpResult) and ir.name_of(base.op) == "memref.alloc")
                if access.reads:
                    writer, written = self._writer_before(nest.op, base)
                    self._add(writer, written, own)

    def _writer_before(self, op: Operation, memref: SSAValue) -> tuple[Nest, NestAccess]:
        """Return the op that gives a result its first value. It must read no array."""
        users = editing.users_of(nests.root_of(memref))
        last = max(
            (x for x in users if self._position(x) < self._order[op]),
            key=self._position,
            default=None,
        )
        _require(last in self._order and ir.name_of(last or op) == "linalg.generic")
        nest = nests.nest_of(last or op)
        _require(len(nest.touched) == len(nest.outputs) == 1 and not nest.reduced)
        _require(nest.outputs[0].base is memref and not nest.outputs[0].reads)
        return nest, nest.outputs[0]

    def _ending_in(self, product: Nest, weights: NestAccess) -> Attention:
        group, values = self._group_of(product), next(x for x in product.inputs if x is not weights)
        [member] = (each for each in group if each.serial)
        loops = dict(zip(_loops_of(weights), self._axes[weights.base], strict=True))
        _require(len(loops) == self._rank and len(member.serial) == 1 and member.serial[0] in loops)
        space = [loops[loop] for loop in (*member.shared, *member.serial) if loop in loops]
        columns = tuple(n for n, loop in enumerate(member.shared) if loop not in loops)
        first = self._loops[self._first.op]
        queries, keys = sorted(self._first.inputs, key=lambda x: first[space[-1]] in x.used_loops)
        rows = tuple(
            n
            for n, loop in enumerate(member.shared)
            if loop in loops
            and loop not in values.used_loops
            and first[loops[loop]] not in keys.used_loops
        )
        sizes = [product.extents[loop] or math.inf for loop in member.shared]
        _require(
            columns and len(space) == self._rank and first[space[-1]] not in queries.used_loops
        )
        _require(all(first[loops[member.shared[n]]] in queries.used_loops for n in rows))
        _require(math.prod(sizes[n] for n in columns) <= _MOST_COLUMNS)
        _require(math.prod(sizes[n] for n in rows) >= _FEWEST_QUERIES)
        _require(math.prod(x for n, x in enumerate(sizes) if n not in columns) >= _FEWEST_IN_ALL)
        found = Attention(group, Scores(*self._score_ops(space), rows, columns))
        source = found.scores.results[weights.base]
        last_pass = source.first_pass
        _require(
            all(op.first_pass <= last_pass < _MOST_PASSES for op in found.scores.ops if op.has_keys)
        )
        _require(self._rows_agree(group, weights, [loops.get(loop) for loop in member.shared]))
        self._check_the_others(found.ops)
        return found

    def _score_ops(self, space: _Axes) -> tuple[list[ScoreOp], dict[SSAValue, ScoreOp]]:
        """Return the ops and each result's last writer, given the order of the dimensions."""
        ops, writers = list[ScoreOp](), dict[SSAValue, ScoreOp]()
        for op in sorted(self._loops, key=self._order.__getitem__):
            nest, loops = nests.nest_of(op), self._loops[op]
            _require({*space[:-1]} <= loops.keys())
            read = [x.base for x in nest.accesses if x.reads and x.base in self._axes]
            _require(writers.keys() >= {*read} and not self._is_reached_otherwise(nest))
            member = GroupMember(nest, [loops[axis] for axis in space if axis in loops])
            ops.append(own := ScoreOp(member, space[-1] in loops, {x: writers[x] for x in read}))
            _require(nest.reduced.isdisjoint(member.shared[: len(space) - 1]))
            ranks = {len(self._axes[x.base]) + own.reduces for x in nest.outputs}
            _require(
                ranks == {len(member.shared)}
                and len({x.base for x in nest.outputs}) == len(nest.outputs)
            )
            if own.reduces:
                starts = (own.sources.get(x.base) for x in nest.outputs)
                _require(
                    nest.combiners and all(x and not (x.sources or x.has_keys) for x in starts)
                )
                _require(all(space[-1] not in self._axes[x.base] for x in nest.outputs))
            writers |= {each.base: own for each in nest.outputs}
        _require(not any(x.base in self._axes for x in self._first.inputs))
        return ops, writers

    def _is_reached_otherwise(self, nest: Nest) -> bool:
        """Return whether an op reaches a temporary through a slice, or from its body."""
        return any(root in self._axes and not (x and x.base is root) for root, x, _ in nest.touched)

    def _group_of(self, product: Nest) -> Group:
        """Return the product with the fill of its result, and the ops that directly follow."""
        group = fusion.start(product)
        try:
            filled = fusion.start(self._writer_before(product.op, product.outputs[0].base)[0])
            group = [*filled, member] if (member := fusion.join(filled, product)) else group
        except _MismatchError:
            pass  # It adds to what some other op has left.
        op = product.op.next_op
        while op and (ir.name_of(op) == "linalg.generic" or _touches_no_memory(op)):
            if ir.name_of(op) == "linalg.generic":
                member = fusion.join(group, nest := nests.nest_of(op))
                if not (member and nest.vectorises) or member.serial:
                    break
                group.append(member)
            op = op.next_op
        return group

    def _rows_agree(self, group: Group, weights: NestAccess, axes: Sequence[int | None]) -> bool:
        """Return whether the ops after the product read only values of their own queries."""
        is_after = False
        for member in group:
            for access in member.nest.accesses:
                if access.base in self._axes and access.value is not weights.value:
                    own = [axes[x] if isinstance(x, int) else x for x in member.indexing(access)]
                    if not (
                        is_after and access in member.nest.inputs and own == self._axes[access.base]
                    ):
                        return False
            is_after |= bool(member.serial)
        return not any(self._is_reached_otherwise(member.nest) for member in group)

    def _check_the_others(self, ops: Sequence[Operation]) -> None:
        """Refuse ops that cannot all wait for the last one, or whose temporaries others need."""
        _require(self._users() <= {*ops})
        touched = [each for op in ops for each in nests.nest_of(op).touched]
        inputs = {root for op in self._loops for root, _, _ in nests.nest_of(op).touched}
        stored = {root for root, _, writes in touched if writes and root not in self._axes}
        _require(stored.isdisjoint(inputs))
        read, written = set[SSAValue](), set[SSAValue]()
        positions = sorted(map(self._order.__getitem__, ops))
        for op in [*self._order][positions[0] : positions[-1] + 1]:
            if ir.name_of(op) not in nests.NAMES:
                _require(_touches_no_memory(op))
                continue
            for root, _, writes in nests.nest_of(op).touched:
                if op in ops:
                    (written if writes else read).add(root)
                else:
                    _require(root not in written and not (writes and root in read))


def _is_a_product(nest: Nest) -> bool:
    are_arrays = all(x.reads and ir.is_memref(x.value) for x in nest.accesses)
    has_terms = any(nest.extents[loop] != 1 for loop in nest.reduced) and 0 not in nest.extents
    return nest.is_a_sum_of_products and are_arrays and has_terms


def _touches_no_memory(op: Operation) -> bool:
    if editing.is_view(op) or ir.name_of(op) in editing.NO_ACCESS:
        return True
    return not (op.regions or any(map(ir.is_memref, op.operands)) or ir.name_of(op) == "func.call")


def _loops_of(access: NestAccess) -> list[int]:
    """Return the loop along each dimension that is longer than 1. Each must have its own."""
    loops = [loop for loop, size in zip(access.loops, access.shape, strict=True) if size != 1]
    found = [loop for loop in dict.fromkeys(loops) if loop is not None]
    _require(found == loops)
    return found


def _require(condition: object) -> None:
    if not condition:
        raise _MismatchError
