"""Keeping `index` right, which has 32 bits in a kernel and 64 in MLIR's own arithmetic.

Sums and products have the right low bits at any width. So an index matters only where it is
compared, divided, widened or otherwise used. There, one that follows from arguments and ids is
bounded by the host before the launch, and one that follows from data is recomputed in 64 bits.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from xdsl.ir import Block, Operation, SSAValue

from vkrun.base import intervals
from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.codegen import casts
from vkrun.compilers.mlir.codegen.builder import Builder, Part
from vkrun.compilers.mlir.codegen.interface import Interface, Risk
from vkrun.compilers.mlir.codegen.vector import Vector
from vkrun.executable import Expression, Limit

_DATA = Risk.NEGATIVE | Risk.FULL
_LEAST, _MOST = -(1 << 31), (1 << 31) - 1
# By the op's name in the index dialect, its operation on intervals.
_LOW_BITS_SUFFICE = {
    "add": "add",
    "sub": "sub",
    "mul": "mul",
    "shl": "shl",
    "and": "and",
    "or": "or",
    "xor": "or",
    "select": "either",
}
_NEED_ALL_BITS = {
    "divs": "div",
    "divu": "div",
    "ceildivs": "ceildiv",
    "ceildivu": "ceildiv",
    "floordivs": "floordiv",
    "rems": "rem",
    "remu": "rem",
    "shrs": "shr",
    "shru": "shr",
    "mins": "min",
    "maxs": "max",
    "minu": "either",
    "maxu": "either",
}
_READ_UNSIGNED = "divu", "ceildivu", "remu", "shru"
_CASTS = "index_cast", "index_castu", "casts", "castu"
_MOVES = "broadcast", "splat", "shape_cast", "transpose", "from_elements", "interleave", "shuffle"
# These give a number that depends on the width, or add and multiply many lanes at once.
_ALWAYS_WIDE = (
    *("ctlz", "cttz", "ctpop", "addui_extended", "mului_extended", "mulsi_extended", "ipowi"),
    *("reduction", "multi_reduction", "scan", "contract", "outerproduct"),
)
_VALUE_DIALECTS = "arith", "index", "math", "vector"
_FIRST_POSITION = {"extract": 1, "insert": 2, "create_mask": 0}  # Among the operands.
_AXES = (
    *("thread_id", "block_id", "grid_dim", "global_id"),
    *("cluster_id", "cluster_dim", "cluster_block_id"),
)


class _Known(NamedTuple):
    """What is known of one index, or of a vector of them."""

    node: int | None  # Its bounds among the nodes. It is None if the index depends on data.
    fits: bool = True  # False if the host must check that its bounds stay within 32 bits.
    in_64_bits: Callable[[], Vector] | None = None  # Emits it, if its high bits may be lost.
    risk: Risk = Risk.NONE


def _of_64_bits(emit: Callable[[], Vector]) -> _Known:
    """An index that is the low half of some data."""
    return _Known(None, in_64_bits=emit, risk=_DATA | Risk.UNBOUNDED)


class IndexRanges:
    """Follows the index arithmetic of one kernel."""

    def __init__(self, builder: Builder, interface: Interface) -> None:
        self._builder, self._interface = builder, interface
        self._has_i64 = "Int64" in builder.target.capabilities
        self._known: dict[Vector, _Known] = {}
        self._numbers: dict[str, int] = {}
        self._constants: dict[int, intervals.Interval] = {}  # Nodes that no call can change.
        self.nodes: list[list[Any]] = []
        self.limits: dict[object, Limit] = {}
        self.warnings: list[str] = []

    def lower(self, op: Operation, operands: list[Any], pattern: Callable[..., Any]) -> Any:
        """Apply an op's pattern to its operands."""
        dialect, _, name = ir.name_of(op).partition(".")
        name = name.removesuffix("i") if dialect == "arith" else name
        indices = [x for x in operands if _is_index(x)]
        gives_index = [ir.element_of(x.type) for x in op.results if not ir.is_array(x)] == ["index"]
        if not (indices or gives_index):
            return pattern(*operands)
        if gives_index and name in ("shl", "shrs", "shru"):
            self.require(operands[1], _LEAST, 31, "an index has 32 bits, and is shifted by {0}")
        if gives_index and (name in _LOW_BITS_SUFFICE or name in _MOVES):
            return self._combine(name, operands, pattern)
        if name in _CASTS:
            return self._cast(op, name, operands[0], pattern)
        if name == "remu" and _is_power_of_two(operands[1]):
            return self._note(pattern(*operands), _Known(self._between(0, operands[1].lane - 1)))
        for index in indices:
            self._require_fit(index)
        if name == "store" or name.endswith("_write"):
            self.note_stored(operands[:1])
        if name in _READ_UNSIGNED:
            for index in filter(self.is_argument, indices):
                self.require(
                    index, 0, _MOST, "the index {0} is negative, and is read without a sign"
                )
        on_memory = any(map(ir.is_memref, op.operands))
        count = _FIRST_POSITION.get(name, len(operands))
        values = [] if on_memory or dialect not in _VALUE_DIALECTS else operands[:count]
        if self._needs_64_bits(name, values):
            return pattern(*map(self._widened, values), *operands[count:])  # `received` narrows it.
        result = pattern(*operands)
        for each in filter(_is_index, result if isinstance(result, list) else [result]):
            if each not in self._known and dialect != "scf" and name != "dim":
                self._known[each] = self._of_result(op, name, each, values, on_memory)
        return result

    def _needs_64_bits(self, name: str, values: Sequence[Any]) -> bool:
        """For an op on values alone, which may be of any kind."""
        if name in _ALWAYS_WIDE and any(map(_is_index, values)):
            return self._has_64_bits_or_warns()
        is_misread = name in _READ_UNSIGNED and Risk.NEGATIVE in self._risk_of(values)
        return self._can_widen(values) or (is_misread and self._has_i64)

    def _of_result(
        self, op: Operation, name: str, result: Vector, values: Sequence[Any], on_memory: bool
    ) -> _Known:
        if name in _NEED_ALL_BITS:
            node = self._node(_NEED_ALL_BITS[name], *(self._of(each).node for each in values))
            return _Known(node, risk=self._risk_of(values))
        if (node := self._id(op, name)) is not None:
            return _Known(node, fits=name != "global_id")
        known = self._of(result)
        risk = _DATA if on_memory else self._risk_of(values)
        return known if known.node is not None else _Known(None, risk=risk)

    def is_argument(self, index: Vector) -> bool:
        node = self._of(index).node
        if node is None or node in self._constants:
            return False
        operation, low, high = self.nodes[node]
        return bool(operation == "between" and low == high)

    def bounds(self, values: Sequence[Vector]) -> Sequence[Vector]:
        """The start, end and step of a loop: in 64 bits, if one of them may need that."""
        if self._can_widen(values):
            return list(map(self._widened, values))
        _, upper, step = (self._of(each).node for each in values)
        if _is_index(values[0]) and step not in (None, self._between(1, 1)):
            last = self._node("add", self._node("sub", upper, self._between(1, 1)), step)
            self._require_fit(self._note(values[1], _Known(last, fits=False)))
        return values

    def note_stored(self, values: Sequence[Any]) -> None:
        if Risk.UNBOUNDED in self._risk_of(values):
            self._warn("an index in memory has no more")

    def carried(self, op: Operation, values: Sequence[Any]) -> list[Any]:
        """The values that control flow hands on: with 64-bit indices, if any may need them."""
        indices = list(filter(_is_index, values))
        for index in indices:
            self._require_fit(index)
        earlier = self._interface.carriers.get(op, Risk.NONE)
        risk = earlier | self._risk_of(indices) & ~Risk.UNBOUNDED
        # A while loop that doubles an index is common, and its own test keeps that index small.
        if self._can_widen(indices, warns=ir.name_of(op) != "scf.while"):
            risk |= Risk.UNBOUNDED
        self._interface.carriers[op] = risk
        self._interface.stale |= risk != earlier
        return list(map(self._widened, values) if Risk.UNBOUNDED in risk else values)

    def received(self, name: SSAValue, value: Any) -> Any:
        """The inverse of `carried`, for an argument of a region or a result."""
        if not isinstance(value, Vector) or ir.element_of(name.type) != "index":
            return value
        if value.element == "i64":
            return self._narrowed(value)
        owner: Any = name.owner.parent_op() if isinstance(name.owner, Block) else name.owner
        if (risk := self._interface.carriers.get(owner)) and value not in self._known:
            return self._note(value, _Known(None, risk=risk))
        return value

    def note_counter(self, counter: Vector, lower: Vector, upper: Vector) -> None:
        last = self._node("sub", self._of(upper).node, self._between(1, 1))
        node = self._node("either", self._of(lower).node, last)
        self._known[counter] = _Known(node, risk=self._of(lower).risk & Risk.NEGATIVE)

    def require(
        self, value: Vector, least: int, most: int, message: str, is_of_device: bool = False
    ) -> bool:
        """Have each launch refused unless a value is in a range. False if the host cannot tell."""
        node = self._of(value).node
        if node is not None:
            low, high = self._constants.get(node, (least - 1, most))
            if low < least or high > most:
                place = f"line {ir.line_of(self._builder.op)}: {message}"
                self.limits.setdefault(
                    (node, least, most), Limit(node, least, most, place, is_of_device)
                )
        return node is not None

    def _require_fit(self, index: Vector) -> None:
        if not self._of(index).fits:
            self.require(
                index, _LEAST, _MOST, "an index may reach {0:,}, but has 32 bits in a kernel"
            )

    def _combine(self, name: str, operands: list[Vector], pattern: Callable[..., Any]) -> Vector:
        known = [self._of(each) for each in operands if _is_index(each)]
        combine = functools.partial(self._node, _LOW_BITS_SUFFICE.get(name, "either"))
        node = functools.reduce(combine, [each.node for each in known])
        grows = name in ("add", "sub", "mul", "shl")
        risk = self._risk_of(operands) | (Risk.NEGATIVE if name == "sub" else Risk.NONE)
        if node is None and (name in ("mul", "shl") or (grows and Risk.FULL in risk)):
            risk |= Risk.UNBOUNDED
        bounds = [
            self._constants.get(each.node, (-1, -1)) for each in known if each.node is not None
        ]
        if name == "and" and (
            masks := [high for low, high in bounds if low >= 0 and high <= _MOST]
        ):
            return self._note(pattern(*operands), _Known(self._between(0, min(masks))))
        if node is None:
            for operand in filter(_is_index, operands):  # The host cannot check them later.
                self._require_fit(operand)

        def in_64_bits() -> Vector:
            wide: Vector = pattern(*map(self._widened, operands))
            return wide

        fits = not grows and all(each.fits for each in known)
        return self._note(pattern(*operands), _Known(node, fits, in_64_bits, risk))

    def _cast(self, op: Operation, name: str, value: Vector, pattern: Callable[..., Any]) -> Any:
        bits = ir.bits_of(ir.element_of(op.results[0].type) if _is_index(value) else value.element)
        if _is_index(value):
            if bits <= 32:
                is_same = bits == 32 and self._of(value).fits
                return self._note(pattern(value), _Known(self._of(value).node if is_same else None))
            self._require_fit(value)
            return self._widened(value) if self._can_widen([value]) else casts.convert(value, "i64")
        node, is_signed = self._of(value).node, not name.endswith("u")
        if bits < 32:
            return self._note(
                pattern(value), _Known(None, risk=Risk.NEGATIVE if is_signed else Risk.NONE)
            )
        if bits == 32 and is_signed:
            return self._note(
                pattern(value), _Known(node, risk=_DATA if node is None else Risk.NONE)
            )
        if self.require(
            value,
            _LEAST * is_signed,
            _MOST,
            "{0:,} is cast to an index, which has 32 bits in a kernel",
        ):
            return self._note(pattern(value), _Known(node))
        return self._note(
            pattern(value),
            _of_64_bits(lambda: casts.convert(value, "i64", is_signed)),
        )

    def _can_widen(self, values: Sequence[Any], warns: bool = True) -> bool:
        """Whether some of these need 64 bits, and the device has them."""
        if Risk.UNBOUNDED not in self._risk_of(values):
            return False
        return self._has_64_bits_or_warns() if warns else self._has_i64

    def _has_64_bits_or_warns(self) -> bool:
        if not self._has_i64:
            self._warn("this device or backend has no Int64")
        return self._has_i64

    def _warn(self, reason: str) -> None:
        self.warnings.append(
            f"{ir.where(self._builder.op)}: an index is computed from data, and will be wrong if "
            f"it passes 32 bits, since {reason}"
        )

    def _risk_of(self, values: Sequence[Vector]) -> Risk:
        risks = (self._of(each).risk for each in values if _is_index(each))
        return functools.reduce(operator.or_, risks, Risk.NONE)

    def _widened(self, value: Any) -> Any:
        if not _is_index(value):
            return value
        emit = self._of(value).in_64_bits
        return self._builder.once(emit) if emit else casts.convert(value, "i64")

    def _narrowed(self, wide: Vector) -> Vector:
        return self._note(casts.convert(wide, "index"), _of_64_bits(lambda: wide))

    def _note(self, value: Vector, known: _Known) -> Vector:
        value = value.labelled(value.element)  # A pattern may give one of its operands back.
        self._known[value] = known
        return value

    def _of(self, value: Vector) -> _Known:
        if value not in self._known:
            lanes, node = value.lanes.ravel().tolist(), None
            if all(isinstance(lane, int) for lane in lanes):
                node = self._between(min(lanes), max(lanes))
            elif len(lanes) == 1 and isinstance(lanes[0], Part):
                sources = (
                    x.source for x in self._interface.push_constants if x.value is lanes[0].value
                )
                node = next((self._between(source, source) for source in sources), None)
            risk = Risk.NONE
            for number in (lane for lane in lanes if isinstance(lane, int)):
                risk |= Risk.NEGATIVE if number < 0 else Risk.NONE
                risk |= Risk.FULL if abs(number) > _MOST // 2 else Risk.NONE
            self._known[value] = _Known(node, risk=risk)
        return self._known[value]

    def _id(self, op: Operation, name: str) -> int | None:
        lanes = self._interface.emulated_lanes or self._builder.target.subgroup_size
        if name in ("lane_id", "subgroup_size"):
            return self._between(0, lanes)
        if name in ("subgroup_id", "num_subgroups"):
            return self._between(0, lanes * 1024)
        if name not in _AXES:
            return None
        axis = "xyz".index(ir.get(op, "dimension"))
        size, groups = self._interface.local_size[axis], f"grid.{axis}"
        last: dict[str, Expression] = {
            "thread_id": size - 1 if isinstance(size, int) else ["arith.subi", size, 1],
            "block_id": ["arith.subi", groups, 1],
            "grid_dim": groups,
            "global_id": ["arith.subi", ["arith.muli", groups, size], 1],
        }
        return self._between(0, last.get(name, groups))

    def _between(self, low: Expression, high: Expression) -> int:
        number = self._add(["between", low, high])
        if isinstance(low, int) and isinstance(high, int):
            self._constants[number] = low, high
        return number

    def _node(self, operation: str, a: int | None, b: int | None) -> int | None:
        if a is None or b is None:
            return None
        if a in self._constants and b in self._constants:
            return self._between(
                *intervals.OPERATIONS[operation](self._constants[a], self._constants[b])
            )
        return self._add([operation, a, b])

    def _add(self, node: list[Any]) -> int:
        number = self._numbers.setdefault(repr(node), len(self.nodes))
        self.nodes += [node] * (number == len(self.nodes))
        return number


def _is_index(value: object) -> bool:
    return isinstance(value, Vector) and value.element == "index"


def _is_power_of_two(value: Vector) -> bool:
    return (
        not value.shape
        and isinstance(value.lane, int)
        and value.lane > 0
        and value.lane.bit_count() == 1
    )
