"""Giving a kernel the values from outside it.

Only roots are passed: arguments, temporaries and the counters of host loops. Whatever the host
code derives from them, views and index arithmetic alike, the kernel works out again for itself.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from xdsl.ir import Operation, OpResult, SSAValue

from vkrun.base import integers
from vkrun.base.errors import InputError
from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.codegen import casts, memory, views
from vkrun.compilers.mlir.codegen.builder import Part
from vkrun.compilers.mlir.codegen.converter import Converter
from vkrun.compilers.mlir.codegen.interface import Interface, KernelBuffer
from vkrun.compilers.mlir.codegen.vector import PREDICATES, Vector, index
from vkrun.compilers.mlir.frontend import memrefs
from vkrun.compilers.mlir.partition import expressions
from vkrun.compilers.mlir.target import CompileTarget
from vkrun.executable import Expression

_ONLY_FROM_ARGUMENTS = "its sizes and bounds must follow from integer arguments and shapes alone"
_ON_DEVICE = "unknown to the host"


class Root(NamedTuple):
    """A value that the host passes to kernels."""

    name: str
    buffer: int | None  # The number of its buffer. A scalar has one if it is passed in memory.
    values: Sequence[Expression] = ()  # A memref's dynamic sizes, or a scalar itself.


class Captures:
    """The roots of one function, and how a kernel or the host gets any value from them."""

    def __init__(self, target: CompileTarget, function: Operation) -> None:
        self.target = target
        self.roots: dict[SSAValue, Root] = {}
        self._expressions: dict[SSAValue, Expression] = {}
        # The sizes of views are worked out like a kernel's, and then read back as expressions.
        self.host = Converter(target, function, Interface("", ()))

    def bring(self, c: Converter, values: Iterable[SSAValue]) -> None:
        """Make values from outside a kernel available in it."""
        for value in values:
            if value in c.values:
                continue
            if value in self.roots and not (c is self.host and expressions.is_integer(value)):
                c.values[value] = self._receive(c, value)
            elif c is self.host and expressions.is_integer(value):
                c.values[value] = self._stand_in(value)
            else:
                if not isinstance(value, OpResult):
                    raise ir.refusal(c.op, _ONLY_FROM_ARGUMENTS)
                self.bring(c, ir.free_values(value.op))
                c.convert(value.op)

    def buffer(self, c: Converter, value: SSAValue) -> KernelBuffer:
        if value in c.interface.buffers_by_key:
            return c.interface.buffers_by_key[value]
        lanes = math.prod(ir.shape_of(value.type))
        count = memrefs.scalar_count(c.op, value.type) if ir.is_memref(value) else lanes
        name, element = self.roots[value].name, ir.element_of(value.type)
        return c.interface.buffer(value, name, element, count, "StorageBuffer")

    def spill(self, c: Converter, value: SSAValue) -> None:
        """Store a kernel's result, so that later kernels can read it."""
        lanes = c.values[value].reshape([-1])
        memory.write(c, self.buffer(c, value), index(c, range(lanes.shape[0])), lanes)

    def _receive(self, c: Converter, value: SSAValue) -> Vector | memory.View:
        root, shape, element = self.roots[value], ir.shape_of(value.type), ir.element_of(value.type)

        def pushed(name: str, type_: str, source: Expression) -> Vector:
            return Vector.of(c, Part(c.interface.push_constant(name, type_, source)), type_)

        if ir.is_memref(value):
            names = [f"{root.name}_size{axis}" for axis, n in enumerate(shape) if n == ir.DYNAMIC]
            sizes = [pushed(name, "i32", x) for name, x in zip(names, root.values, strict=True)]
            return views.whole(
                c, self.buffer(c, value), value.type, [x.labelled("index") for x in sizes]
            )
        if root.buffer is not None:
            return memory.read(
                c, self.buffer(c, value), index(c, range(math.prod(shape))).reshape(shape)
            )
        wide = f"{'f' if ir.is_float(element) else 'i'}{max(ir.bits_of(c.carrier(element)), 32)}"
        return casts.convert(pushed(root.name, wide, root.values[0]), element)

    def on_host(self, op: Operation, value: SSAValue) -> Expression:
        try:
            return self._expression_of(value)
        except expressions.NotOnHostError:
            raise ir.refusal(op, _ONLY_FROM_ARGUMENTS) from None

    def is_on_host(self, value: SSAValue) -> bool:
        try:
            self._expression_of(value)
        except (expressions.NotOnHostError, InputError):
            return False
        return True

    def _expression_of(self, value: SSAValue) -> Expression:
        if value not in self._expressions:
            if value in self.roots and self.roots[value].buffer is None:
                [found] = self.roots[value].values
            elif value in self.roots or not isinstance(value, OpResult):
                raise expressions.NotOnHostError
            elif ir.name_of(value.op) == "memref.dim" or any(map(ir.is_memref, value.op.results)):
                self.bring(self.host, value.op.operands)
                self.host.convert(value.op)
                found = self._read_back(self.host.values[value])
            else:
                found = expressions.of_result(value, self._expression_of)
            self._expressions[value] = found
        return self._expressions[value]

    def _stand_in(self, value: SSAValue) -> Vector:
        """An integer, as an index for `self.host`. One that only the device knows is marked so."""
        try:
            source = self._expression_of(value)
        except expressions.NotOnHostError:
            source = _ON_DEVICE
        if isinstance(source, int) and source == integers.wrap(source, 32):
            return index(self.host, source)
        return index(self.host, Part(self.host.interface.push_constant("", "i32", source)))

    def expression(self, op: Operation, size: Vector) -> Expression:
        """A value of `self.host` as something that the host can work out at each call."""
        try:
            return self._read_back(size)
        except expressions.NotOnHostError:
            raise ir.refusal(op, _ONLY_FROM_ARGUMENTS) from None

    def _read_back(self, size: Vector) -> Expression:
        if isinstance(size.lane, int):
            return size.lane
        passed = {each.value: each.source for each in self.host.interface.push_constants}

        def read_back(value: SSAValue) -> Expression:
            if passed.get(value) == _ON_DEVICE:
                raise expressions.NotOnHostError
            if value in passed:
                return passed[value]
            assert isinstance(value, OpResult)
            name = ir.name_of(value.op)
            if name == "arith.constant":
                return integers.wrap(ir.get(value.op, "value"), ir.bits_of(str(value.type)))
            if name == "arith.cmpi":
                name = f"cmpi.{PREDICATES['cmpi'][ir.get(value.op, 'predicate')]}"
            if name not in integers.OPERATIONS:
                raise expressions.NotOnHostError
            return [name, *map(read_back, value.op.operands)]

        return read_back(self.host.scalar(size.lane, size.carrier))
