"""Emitting ops, and packing lanes into the scalars and short vectors that SPIR-V has."""

import abc
import contextlib
import math
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from xdsl.ir import Block, Operation, OpResult, SSAValue
from xdsl.rewriter import Rewriter

from vkrun.base.errors import InputError, MissingFeatureError
from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.codegen.core import marks
from vkrun.compilers.mlir.target import CompileTarget
from vkrun.compilers.options import Options

# The capabilities with which a device has each type natively.
NATIVE_WITH = {
    "i1": (),
    "i8": ("Int8", "StorageBuffer8BitAccess"),
    "i16": ("Int16", "StorageBuffer16BitAccess"),
    "i32": (),
    "i64": ("Int64",),
    "f16": ("Float16", "StorageBuffer16BitAccess"),
    "f32": (),
    "f64": ("Float64",),
}
ALIGNMENT = 16  # No access gains by being aligned to more elements than this.
_HELD_IN_I32 = {"index", *(f"i{bits}" for bits in range(2, 32))}


@dataclass(frozen=True, slots=True)
class Part:
    """A scalar, or one lane of a vector of `width`."""

    value: SSAValue
    index: int = 0
    width: int = 1


@dataclass(frozen=True, slots=True)
class Sum:
    """`constant + value * factor + ...`, not yet emitted. It shows which addresses are adjacent."""

    terms: tuple[tuple[SSAValue, int], ...]
    constant: int


Lane = Part | Sum | int | float


def is_native(element: str, target: CompileTarget) -> bool:
    """Return whether a device can compute with a type, and store it."""
    return element in NATIVE_WITH and all(x in target.capabilities for x in NATIVE_WITH[element])


def type_of(element: str, width: int) -> str:
    return element if width == 1 else f"vector<{width}x{element}>"


def parts_of(value: SSAValue, width: int) -> list[Lane]:
    return [Part(value, index, width) for index in range(width)]


@dataclass
class Requirements:
    """What a kernel's code turns out to need, and the serialiser then declares."""

    float_modes: Sequence[str]  # Those that the device offers.
    exact_conversions: bool  # Whether integers must be rounded to the nearest float.
    exact_floats: bool = False  # Whether some op must keep to IEEE 754.
    orders_atomics: bool = False  # Whether it can tell in which order its atomics ran.
    has_matrices: bool = False  # Whether it has cooperative matrices.
    capabilities: set[int] = field(default_factory=set)  # Those that MLIR does not deduce.


class Builder(abc.ABC):
    """Appends to a block, and never emits the same pure op twice where the first is in scope."""

    def __init__(self, target: CompileTarget, options: Options, op: Operation) -> None:
        self.target, self.options = target, options
        self.op = op  # The user's op that is being lowered.
        self.is_fast = options.fast_math  # Whether that op may depart from IEEE 754.
        self.requirements = Requirements(target.float_modes, not options.fast_math)
        self.marks: dict[marks.Mark, int] = {}  # Each with its number.
        self._line = 0  # The line of the last mark.
        self.prologue = Block()  # Constants and variables, which every block may use.
        self.block = Block()
        self.alignments: dict[SSAValue, int] = {}  # For some integers, a divisor of ALIGNMENT.
        self._declared: dict[object, SSAValue] = {}
        self.emitted: ChainMap[object, Any] = ChainMap()  # The results that are in scope.

    def refusal(self, reason: str) -> InputError:
        return ir.refusal(self.op, reason)

    def unsupported(self, reason: str) -> MissingFeatureError:
        return MissingFeatureError(f"{ir.where(self.op)}: {ir.name_of(self.op)} {reason}")

    def require(self, capability: str) -> None:
        if capability not in self.target.capabilities:
            raise self.unsupported(f"needs the capability {capability}, which this device lacks")

    def register_type(self, element: str) -> str:
        """Return the type that holds `element` in registers: itself, a 32-bit type, or a pair."""
        if element == "f64":
            self.require("Float64")
        if is_native(element, self.target) or element == ir.WIDE:
            return element
        if element == "i64":
            return ir.WIDE
        if element in ir.NARROW_FLOATS:
            return "f32"
        if element in _HELD_IN_I32:
            return "i32"
        raise self.refusal(f"the type {element} is not supported")

    def emit(
        self,
        name: str,
        operands: Sequence[SSAValue] = (),
        results: Sequence[str] = (),
        blocks: Sequence[Block] = (),
        **attributes: str,
    ) -> Sequence[OpResult]:
        self._mark_line()
        op = ir.create(name, operands, results, attributes, blocks, self.op.location)
        self.block.add_op(op)
        return op.results

    def mark(self, mark: marks.Mark, arguments: Sequence[SSAValue] = ()) -> None:
        """Emit a source line, or a message with its arguments, as `marks` explains."""
        number = self.literal(self.marks.setdefault(mark, len(self.marks)), "i32")
        for role, value in *((marks.ARGUMENT, x) for x in arguments), (marks.NUMBER, number):
            variable = self.variable(ir.spelled(value.type), location=f"{role} : i32")
            self.emit("spirv.Store", [variable, value])

    def _mark_line(self) -> None:
        line = ir.line_of(self.op)
        if line not in (0, self._line) and self.block is not self.prologue:
            self._line = line
            self.mark(marks.SourceLine(line))

    def variable(self, type_: str, key: object = None, **attributes: str) -> SSAValue:
        """Return a pointer to a variable of the invocation's own."""
        attributes["storage_class"] = "#spirv.storage_class<Function>"
        return self.declare("spirv.Variable", f"!spirv.ptr<{type_}, Function>", key, **attributes)

    def pure(
        self, name: str, operands: Sequence[SSAValue], result: str, **attributes: str
    ) -> SSAValue:
        key = (name, *operands, result, *attributes.values())
        value: SSAValue | None = self.emitted.get(key)
        if value is None:
            [value] = self.emit(name, operands, [result], (), **attributes)
            self.emitted[key] = value
        return value

    def declare(self, name: str, result: str, key: object = None, **attributes: str) -> SSAValue:
        """Return the result of an op without operands. It is emitted once, at the top."""
        key = (name, result, key, *attributes.values())
        if key not in self._declared:
            op = ir.create(name, (), [result], attributes, (), self.op.location)
            self.prologue.add_op(op)
            self._declared[key] = op.results[0]
        return self._declared[key]

    @contextlib.contextmanager
    def nested(self, argument_types: Sequence[str] = ()) -> Iterator[Block]:
        """Emit into a new block, for a region of the op that is emitted next."""
        self._mark_line()  # A region on one line then needs no mark, and stays free of effects.
        block = Block(arg_types=[ir.attribute(each) for each in argument_types])
        with self._inside(block, self.emitted.new_child()):
            yield block

    def replace(self, op: Operation, emit: Callable[[], Sequence[SSAValue]]) -> None:
        """Put other code in the place of an emitted op. `emit` returns the new results."""
        self._line = ir.line_of(self.op)  # The new code takes the line of the old.
        with self._inside(block := Block(), ChainMap()):
            results = emit()
        Rewriter.replace_op(op, [block.detach_op(each) for each in list(block.ops)], results)

    @contextlib.contextmanager
    def _inside(self, block: Block, scope: ChainMap[object, Any]) -> Iterator[None]:
        outer, self.block, self.emitted = (self.block, self.emitted), block, scope
        yield
        self.block, self.emitted = outer

    def pack(self, lanes: Sequence[Lane], register_type: str) -> SSAValue:
        """Return one value with these lanes, reusing whole vectors where it can."""
        if len(lanes) == 1:
            return self.scalar(lanes[0], register_type)
        result = type_of(register_type, len(lanes))
        parts = [lane for lane in lanes if isinstance(lane, Part) and lane.width > 1]
        sources = list({part.value: part.width for part in parts}.items())
        if len(parts) < len(lanes) or len(sources) > 2:
            scalars = [self.scalar(lane, register_type) for lane in lanes]
            return self.pure("vector.from_elements", scalars, result)
        (first, width), (second, _) = sources[0], sources[-1]
        mask = [part.index + (0 if part.value is first else width) for part in parts]
        if mask == list(range(width)):
            return first
        listed = f"array<i64: {', '.join(map(str, mask))}>"
        return self.pure("vector.shuffle", [first, second], result, mask=listed)

    def scalar(self, lane: Lane, register_type: str = "i32") -> SSAValue:
        if isinstance(lane, Part):
            if lane.width == 1:
                return lane.value
            position = f"array<i64: {lane.index}>"
            return self.pure(
                "vector.extract", [lane.value], register_type, static_position=position
            )
        if isinstance(lane, Sum):
            return self._total(lane)
        if ir.is_float(register_type) and not self.is_fast and not 0 < abs(lane) < math.inf:
            return self.hidden(lane, register_type)  # Drivers would fold `x * 0.0` and `x + 0.0`.
        return self.literal(lane, register_type)

    def hidden(self, number: float, register_type: str) -> SSAValue:
        """Return a float that is exact in f32, computed so that the driver cannot know it."""
        key = "hidden", repr(number), register_type
        if key not in self._declared:
            with self._inside(self.prologue, ChainMap()):
                bits = self.literal(np.float32(number).view(np.int32).item(), "i32")
                word = self.pure("arith.addi", [bits, self.hidden_zero()], "i32")
                value = self.pure("arith.bitcast", [word], "f32")
                if register_type != "f32":
                    value = self.pure("spirv.FConvert", [value], register_type)
            self._declared[key] = value
        return self._declared[key]

    @abc.abstractmethod
    def hidden_zero(self) -> SSAValue:
        """Return an i32 that is 0 in every launch."""

    @abc.abstractmethod
    def in_pairs(self, name: str, operands: Sequence[Any], element: str) -> Any:
        """Emit an op that takes or gives integers of 64 bits, in pairs of words."""

    @abc.abstractmethod
    def check(self, condition: Any, message: str) -> None:
        """Have the launch fail with a message, unless every lane of a condition is true."""

    def literal(self, lane: float, register_type: str) -> SSAValue:
        literal = str(lane)
        if ir.is_float(register_type):
            dtype = ir.dtype_of(register_type)
            literal = hex(np.array(lane, dtype).view(f"u{dtype.itemsize}").item())
        return self.declare("arith.constant", register_type, value=f"{literal} : {register_type}")

    def alignment(self, lane: Lane) -> int:
        """Return the largest divisor of ALIGNMENT that is known to divide an integer."""
        if isinstance(lane, Part):
            return self.alignments.get(lane.value, 1)
        if isinstance(lane, Sum):
            products = (self.alignments.get(value, 1) * factor for value, factor in lane.terms)
            return math.gcd(ALIGNMENT, lane.constant, *products)
        return math.gcd(ALIGNMENT, int(lane))

    def _total(self, lane: Sum) -> SSAValue:
        addends = [
            value if factor == 1 else self.pure("arith.muli", [value, self.scalar(factor)], "i32")
            for value, factor in lane.terms
        ]
        total, *rest = addends + ([self.scalar(lane.constant)] if lane.constant else [])
        for addend in rest:
            total = self.pure("arith.addi", [total, addend], "i32")
        self.alignments[total] = self.alignment(lane)
        return total
