"""Whether an index that a loop or a branch carries needs 64 bits.

It does if some later op reads its high word (`needs_high_word`), and it may leave the range of 32
bits (`IndexRanges`). Both questions are asked of the source, before the loop's body is emitted.
"""

import functools
from collections.abc import Callable, Iterable

import numpy as np
from xdsl.ir import Operation, OpResult, SSAValue, Use

from vkrun.base import integers, intervals
from vkrun.base.intervals import I64, Interval
from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.analysis.forwarding import forwarded
from vkrun.compilers.mlir.codegen.indices import operations
from vkrun.compilers.mlir.codegen.indices.bounds import I32, NATURAL

_ADDRESS_USERS = "memref.load", "memref.store", "memref.atomic_rmw", "vector.load", "vector.store"
_NATURAL_OPS = (
    *("memref.dim", "linalg.index", "vector.step", "gpu.thread_id", "gpu.block_id"),
    *("gpu.block_dim", "gpu.grid_dim", "gpu.lane_id", "gpu.subgroup_id", "gpu.subgroup_size"),
)
_RULES = operations.LOW_BITS_SUFFICE | operations.SIGNED


def holds_indices(value: SSAValue) -> bool:
    return not ir.is_memref(value) and ir.element_of(value.type) == "index"


def needs_high_word(values: Iterable[SSAValue]) -> bool:
    """Return whether any op may read more than the low 32 bits of these, or of what they become."""
    waiting = [*values]
    seen = {*waiting}
    while waiting:
        for use in waiting.pop().uses:
            if (derived := _low_word_receivers(use)) is None:
                return True
            waiting += (x for x in derived if holds_indices(x) and x not in seen)
            seen.update(derived)
    return False


def _low_word_receivers(use: Use) -> list[SSAValue] | None:
    """Return the values that a use passes an index on to, or None if it may read the high word."""
    op, name = use.operation, operations.short_name(use.operation)
    if ir.name_of(op).startswith(operations.VALUE_DIALECTS):
        if name in operations.CASTS:
            return [] if ir.bits_of(ir.element_of(op.results[0].type)) <= 32 else None
        if name in operations.LOW_BITS_SUFFICE and name != "shl":
            return [*op.results]
    if ir.name_of(op) in _ADDRESS_USERS:
        return [] if any(map(ir.is_memref, op.operands[: use.index])) else None
    if name == "for" and use.index < 3:
        return None
    owner = (op.parent_op() if name in ("yield", "condition") else None) or op
    return [target for x, target in forwarded(owner) if x is op.operands[use.index]] or None


class IndexRanges:
    """An interval that holds in every launch, for each index that is defined in one op.

    This is abstract interpretation: the ops are evaluated on intervals until nothing grows.
    `outside` gives the interval of an index that is defined before the op.
    """

    def __init__(self, root: Operation, outside: Callable[[SSAValue], Interval]) -> None:
        self._outside = outside
        self._sources: dict[SSAValue, list[SSAValue]] = {}
        self._found: dict[SSAValue, Interval | None] = {}  # None until some value has reached it.
        for op in root.walk(region_first=True):
            arguments = (x for region in op.regions for block in region.blocks for x in block.args)
            self._found |= dict.fromkeys(filter(holds_indices, (*arguments, *op.results)))
            for source, target in forwarded(op):
                self._sources.setdefault(target, []).append(source)
        before = None
        while before != self._found:
            before = self._found.copy()
            for value in before:
                self._found[value] = self._evaluate(value)

    def of(self, value: SSAValue) -> Interval:
        return self._so_far(value) or I64

    def _so_far(self, value: SSAValue) -> Interval | None:
        return self._found[value] if value in self._found else self._outside(value)

    def _evaluate(self, value: SSAValue) -> Interval | None:
        if value in self._sources:
            reached = [*filter(None, map(self._so_far, [value, *self._sources[value]]))]
            joined = _apply("either", reached) if reached else None
            if joined is None or isinstance(value, OpResult):
                return joined
            # Every cycle has a loop's argument in it, and that can be widened only three times.
            return next(x for x in (NATURAL, I32, I64) if intervals.contains(x, joined))
        op = value.op if isinstance(value, OpResult) else value.owner.parent_op()
        assert op is not None
        is_counter = ir.name_of(op) == "scf.for" and not ir.get(op, "unsignedCmp")
        given = [
            *map(self._so_far, filter(holds_indices, op.operands[: 2 if is_counter else None]))
        ]
        operands = [*filter(None, given)]
        if len(operands) < len(given):
            return None
        return _apply("counter", operands) if is_counter else _of_result(op, operands)


def _of_result(op: Operation, operands: list[Interval]) -> Interval:
    name, constant = operations.short_name(op), ir.get(op, "value")
    if op.regions:
        return I64
    if ir.name_of(op) in _NATURAL_OPS:
        return NATURAL
    if ir.name_of(op) in _ADDRESS_USERS:
        return I32  # An index in memory has 32 bits.
    if not ir.name_of(op).startswith(operations.VALUE_DIALECTS):
        return I64
    if name == "constant" and isinstance(constant, ir.Dense | int):
        lanes = np.ravel(constant.values() if isinstance(constant, ir.Dense) else constant)
        return _apply("either", [(x, x) for x in (integers.wrap(int(x), 64) for x in lanes)])
    if name in operations.CASTS:
        bits = ir.bits_of(ir.element_of(op.operands[0].type))
        return (0, (1 << bits) - 1) if name.endswith("u") and bits < 64 else intervals.of_bits(bits)
    if name in operations.UNSIGNED and all(low >= 0 for low, _ in operands):
        return _apply(operations.UNSIGNED[name], operands)
    if name == "remu" and operands[1][0] >= 0:
        return _apply("counter", [(0, 0), operands[1]])
    return _apply(_RULES[name], operands) if name in _RULES else I64


def _apply(operation: str, operands: list[Interval]) -> Interval:
    return functools.reduce(functools.partial(intervals.apply, operation), operands)
