"""Keeping `index` right, which has 32 bits in a kernel and 64 in MLIR's own arithmetic.

Sums and products have the right low bits at any width. So the width matters only where an index is
compared, divided, widened or stored. There its bounds decide: 32 bits are enough if it is known to
fit in them, and otherwise it is computed again, in 64.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from xdsl.ir import Operation

from vkrun.base import integers, intervals
from vkrun.base.intervals import I64, Interval
from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.codegen.core import casts, folding
from vkrun.compilers.mlir.codegen.core.builder import Builder
from vkrun.compilers.mlir.codegen.core.interface import Interface
from vkrun.compilers.mlir.codegen.core.spec import KernelSpec
from vkrun.compilers.mlir.codegen.core.vector import Vector, compute, index
from vkrun.compilers.mlir.codegen.indices import operations, pairs
from vkrun.compilers.mlir.codegen.indices.bounds import I32, NATURAL
from vkrun.compilers.mlir.codegen.indices.facts import TOO_LARGE, IndexFacts, Known, is_index
from vkrun.compilers.mlir.codegen.indices.inequalities import Prover

Pattern = Callable[..., Any]
_COUNTS_OF_BITS = "ctlz", "cttz", "ctpop"
# Their patterns take care of the indices that they are given, and of those that they give.
_LEFT_ALONE = "scf.", "func.", "linalg.", "memref.alloca_scope", "vector.mask", "vector.create_mask"
_IS_NEGATIVE = "the index {0} is negative, and is read without a sign"
_FIRST_POSITION = {"extract": 1, "insert": 2}  # Among the operands.
_AXES = (
    *("thread_id", "block_id", "grid_dim", "global_id"),
    *("cluster_id", "cluster_dim", "cluster_block_id"),
)


class Indices:
    """Follows the index arithmetic of one kernel."""

    def __init__(
        self,
        builder: Builder,
        interface: Interface,
        spec: KernelSpec,
        lanes: int,
        values: dict[Any, Any],
    ) -> None:
        self._builder, self._spec, self._lanes = builder, spec, lanes
        self.facts = IndexFacts(builder, interface)
        self.bounds = self.facts.bounds
        self.prover = Prover(self.facts, values)

    def lower(self, op: Operation, operands: list[Any], pattern: Pattern) -> Any:
        """Apply an op's pattern to its operands, in 64 bits if 32 may not be enough."""
        name = operations.short_name(op)
        gives_index = any(ir.element_of(x.type) == "index" for x in op.results)
        if name in ("mins", "maxs", "exts") and not gives_index:
            return self._on_integers(name, operands, pattern)
        if not (gives_index or any(map(is_index, operands))):
            return pattern(*operands)
        if is_on_memory := any(map(ir.is_memref, op.operands)):
            self._bound_addresses(operands)
        if is_on_memory or ir.name_of(op).startswith(_LEFT_ALONE):
            return pattern(*operands)
        if name == "constant":
            return self._constant(op, pattern)
        if not operands:
            return self._id(op, name, pattern())
        if ir.name_of(op).startswith(operations.VALUE_DIALECTS) and op.results:
            return self._on_values(op, name, operands, pattern)
        for value in operands if ir.name_of(op).startswith("gpu.") and op.results else ():
            self.check_fit(value, "passed to other invocations")
        return pattern(*operands)

    def compute(self, name: str, a: Vector, b: Vector | int) -> Vector:
        """Emit an op of `arith` that vkrun itself adds, as if it stood in the source."""
        operands = [a, b if isinstance(b, Vector) else index(self._builder, b)]
        short = "cmp" if name.startswith("cmpi.") else name.removeprefix("arith.")[:-1]
        return self._arithmetic(short, operands, functools.partial(compute, name))  # type: ignore[no-any-return]

    def is_argument(self, value: Vector) -> bool:
        return self.bounds.is_argument(self.facts.of(value).node)

    def require(self, value: Vector, allowed: Interval, message: str) -> bool:
        """Have the device refuse a launch unless a value is in a range. False if it is data."""
        return self.facts.require(self.facts.of(value), allowed, message, is_of_device=True)

    def saturated(self, value: Vector) -> Vector:
        """Return the nearest index that fits in 32 bits. That is enough to hold against a size."""
        if self.facts.fits(self.facts.of(value)):
            return value
        wide = self.facts.widened(value)
        return _holds_in_32_bits(wide).choose(
            value, (wide < 0).choose(value.constant(I32[0]), I32[1])
        )

    def check_fit(self, value: Any, use: str = "stored") -> None:
        """Have the launch fail if an index is about to lose its high bits."""
        if is_index(value) and not self.facts.fits(self.facts.of(value)):
            message = f"an index does not fit in the 32 bits that it has when it is {use}"
            self._builder.check(_holds_in_32_bits(self.facts.widened(value)), message)

    def loop_bounds(self, bounds: Sequence[Vector], is_signed: bool = True) -> Sequence[Vector]:
        """Return the start, end and step of a loop: in 64 bits, if its counter may need them."""
        if not is_index(bounds[0]):
            return bounds
        _, upper, step = bounds
        past = self.compute("arith.addi", self.compute("arith.subi", upper, 1), step)
        checked = bounds if step.lane == 1 else [*bounds, past]
        fits = all(self.facts.fits(self.facts.of(each)) for each in checked)
        if fits and (is_signed or self.prover.is_ordered(0, upper)):
            return bounds
        return [*map(self.facts.widened, bounds)]

    def counter(self, value: Vector, bounds: Sequence[Vector], is_signed: bool = True) -> Vector:
        """Return the counter of a loop that has these bounds, as its body takes it."""
        if not is_index(bounds[0]):
            return value
        lower, upper, step = bounds
        known = self.facts.merged("counter", [lower, upper])._replace(operation="counter")
        if value.element == ir.WIDE and not is_signed:
            return self.facts.note_wide(value, self.bounds.between(*I64))
        if value.element == ir.WIDE:
            known = known._replace(from_data=True, in_64_bits=lambda *_: value)
        if (unit := math.gcd(self._divisor_of(lower), self._divisor_of(step))) > 1:
            steps = self.bounds.combine("floordiv", known.node, self.bounds.constant(unit))
            known = known._replace(
                node=self.bounds.combine("mul", steps, self.bounds.constant(unit))
            )
        return self.facts.note(
            casts.convert(value, "index"), known._replace(operands=[lower, upper])
        )

    def size(self, value: Vector) -> Vector:
        """Return the same index, which is known not to be negative because it is a size."""
        return self.facts.note(value, self.facts.merged("max", [value, value.constant(0)]))

    def _divisor_of(self, value: Vector) -> int:
        """Return a number that divides an index, as far as the sum in its lane shows one."""
        if not self.facts.fits(self.facts.of(value)):
            return 1
        terms = folding.as_sum(self._builder, value.lane)
        alignments = self._builder.alignments
        return math.gcd(terms.constant, *(n * alignments.get(x, 1) for x, n in terms.terms))

    def _bound_addresses(self, operands: Sequence[Any]) -> None:
        """Have the host check that addresses fit in 32 bits.

        Those from data are the sanitizer's.
        """
        for known in map(self.facts.of, filter(is_index, operands)):
            if not known.from_data:
                self.facts.fits(known)

    def _constant(self, op: Operation, pattern: Pattern) -> Any:
        value = ir.get(op, "value")
        if not isinstance(value, ir.Dense | int):
            return pattern()
        numbers = np.asarray(value.values() if isinstance(value, ir.Dense) else value)
        lanes = [integers.wrap(int(each), 64) for each in numbers.flat]
        wide = Vector.of(self._builder, lanes, ir.WIDE).reshape(numbers.shape)
        known = Known(self.bounds.between(min(lanes), max(lanes)), in_64_bits=lambda: wide)
        return self.facts.note(pairs.split(wide)[0], known)

    def _id(self, op: Operation, name: str, value: Any) -> Any:
        if name in ("lane_id", "subgroup_size"):
            return self.facts.note(value, Known(self.bounds.between(0, self._lanes)))
        if name in ("subgroup_id", "num_subgroups"):
            return self.facts.note(value, Known(self.bounds.between(0, self._lanes * 1024)))
        if name not in _AXES:
            return value
        axis = "xyz".index(ir.get(op, "dimension"))
        size, groups = self._spec.local_size[axis], self._spec.grid[axis]
        count = size if name == "thread_id" else groups
        node = self.bounds.between(count, count, NATURAL)
        if name == "global_id":
            node = self.bounds.combine("mul", node, self.bounds.between(size, size, NATURAL))
        if name != "grid_dim":
            end = self.bounds.combine("add", node, self.bounds.constant(int(name == "cluster_dim")))
            node = self.bounds.combine("counter", self.bounds.constant(0), end)
        if self.bounds.is_constant(node):  # Unlike other indices, it cannot be had in 64 bits.
            self.facts.require(Known(node), I32, TOO_LARGE)
        return self.facts.note(value, Known(node))

    def _on_integers(self, name: str, operands: list[Vector], pattern: Pattern) -> Vector:
        """Follow the ops that clamp a position before it is cast to an index."""
        result: Vector = pattern(*operands)
        if operands[0].element == "i1":
            return result
        node = self.facts.merged(operations.SIGNED.get(name, "either"), operands).node
        return self.facts.note(result, Known(node, from_data=True))

    def _on_values(self, op: Operation, name: str, operands: list[Any], pattern: Pattern) -> Any:
        if name in operations.CASTS:
            element = ir.element_of(op.results[0].type)
            cast = self._to_index if element == "index" else self._from_index
            return cast(operands[0], element, not name.endswith("u"))
        if name == "bitcast":
            raise self._builder.refusal("the bits of an index differ from one target to another")
        count = _FIRST_POSITION.get(name, len(operands))
        values, positions = operands[:count], operands[count:]
        if not any(map(is_index, values)):
            return pattern(*operands)
        return self._arithmetic(name, values, lambda *given: pattern(*given, *positions))

    def _arithmetic(self, name: str, operands: list[Vector], pattern: Pattern) -> Any:
        facts, indices = self.facts, [*filter(is_index, operands)]
        fits = name not in ("shl", "shrs", "shru") or facts.assume(facts.of(operands[1]), (0, 31))
        if name in operations.LOW_BITS_SUFFICE and fits:
            return self._with_low_bits(name, operands, pattern)
        if name == "remu" and self._is_power_of_two(operands[1]):
            return self.compute(
                "arith.andi", operands[0], self.compute("arith.subi", operands[1], 1)
            )
        fits = fits and all(facts.fits(facts.of(each)) for each in indices)
        if name == "cmp":
            return pattern(*operands if fits else map(facts.widened, operands))
        if name in operations.UNSIGNED and all(map(self._is_natural, indices)):
            known = facts.merged(operations.UNSIGNED[name], [*map(self.size, indices)])
        elif name in operations.SIGNED or name == "shl":
            known = facts.merged(operations.SIGNED.get(name, name), indices)
        else:
            known, fits = Known(self._node_of_others(name, indices), from_data=True), False
        known = known._replace(operation=name, operands=operands)
        if fits and facts.fits(known):
            return facts.note(pattern(*operands), known)

        def narrowed(wide: Vector) -> Vector:
            if wide.element != ir.WIDE:
                return wide
            return facts.note(
                pairs.split(wide)[0], known._replace(from_data=True, in_64_bits=lambda *_: wide)
            )

        results = pattern(*map(facts.widened, operands))
        return [*map(narrowed, results)] if isinstance(results, list) else narrowed(results)

    def _with_low_bits(self, name: str, operands: list[Vector], pattern: Pattern) -> Any:
        """Emit an op in 32 bits, and note how to emit it in 64, should a later op need that."""
        known = self.facts.merged(operations.LOW_BITS_SUFFICE[name], [*filter(is_index, operands)])
        known, results = known._replace(operation=name, operands=operands), pattern(*operands)
        if not isinstance(results, list):
            return self.facts.note(results, known._replace(in_64_bits=pattern))
        return [
            self.facts.note(each, known._replace(in_64_bits=lambda *wide, n=n: pattern(*wide)[n]))
            for n, each in enumerate(results)
        ]

    def _node_of_others(self, name: str, operands: list[Vector]) -> int:
        """Return the bounds of a result that is always computed in 64 bits."""
        if name == "remu" and self._is_natural(operands[1]):
            divisor = self.facts.of(operands[1]).node
            return self.bounds.combine("counter", self.bounds.constant(0), divisor)
        return self.bounds.between(*((0, 64) if name in _COUNTS_OF_BITS else I64))

    def _is_natural(self, value: Vector) -> bool:
        """Return whether an index is the same number with and without a sign."""
        known = self.facts.of(value)
        if self.bounds.is_argument(known.node) and not known.from_data:
            return self.facts.require(known, NATURAL, _IS_NEGATIVE)
        return self.bounds.worst[known.node][0] >= 0 or self.prover.is_ordered(0, value)

    def _is_power_of_two(self, value: Vector) -> bool:
        low, high = self.bounds.worst[self.facts.of(value).node]
        return low == high > 0 and low.bit_count() == 1

    def _to_index(self, value: Vector, element: str, is_signed: bool) -> Vector:
        known, bits = self.facts.of(value), ir.bits_of(value.element)
        if bits == 1:
            known = Known(
                self.bounds.between(-1, 1) if is_signed else self.bounds.between(0, 1), True
            )
        elif not (is_signed or bits == 64 or self._is_natural(value)):
            known = Known(self.bounds.between(0, (1 << bits) - 1), from_data=True)
        widen = functools.partial(casts.convert, value, ir.WIDE, is_signed)
        known = Known(known.node, known.from_data, in_64_bits=widen)
        return self.facts.note(casts.convert(value, element, is_signed), known)

    def _from_index(self, value: Vector, element: str, is_signed: bool) -> Vector:
        known, bits = self.facts.of(value), ir.bits_of(element)
        needs_high_word = bits > 32 and not self.facts.fits(known)
        result = casts.convert(self.facts.widened(value) if needs_high_word else value, element)
        if bits > 1 and self.bounds.is_always_in(known.node, intervals.of_bits(bits)):
            return self.facts.note(result, Known(known.node, known.from_data))
        return result.labelled(element)


def _holds_in_32_bits(wide: Vector) -> Vector:
    low, high = pairs.split(wide)
    return high.equals(compute("arith.shrsi", low, 31))
