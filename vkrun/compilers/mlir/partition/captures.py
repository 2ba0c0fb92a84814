"""Giving a kernel the values from outside it.

Only roots are passed: arguments, temporaries and the counters of host loops. Whatever the host
code derives from them, views and index arithmetic alike, the kernel works out again for itself.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from xdsl.ir import Operation, OpResult, SSAValue

from vkrun.base import integers, intervals
from vkrun.base.errors import InputError
from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.codegen import memory
from vkrun.compilers.mlir.codegen.converter import Converter
from vkrun.compilers.mlir.codegen.core import casts
from vkrun.compilers.mlir.codegen.core.builder import Part
from vkrun.compilers.mlir.codegen.core.interface import Interface, KernelBuffer
from vkrun.compilers.mlir.codegen.core.vector import PREDICATES, Vector, index
from vkrun.compilers.mlir.codegen.indices import pairs
from vkrun.compilers.mlir.codegen.ops import views
from vkrun.compilers.mlir.ir import memrefs
from vkrun.compilers.mlir.partition import expressions
from vkrun.compilers.mlir.target import CompileTarget
from vkrun.compilers.options import Options
from vkrun.executable.sizes import Size, apply, variable

_ONLY_FROM_ARGUMENTS = "its sizes and bounds must follow from integer arguments and shapes alone"
_ON_DEVICE = variable("unknown to the host")


class Root(NamedTuple):
    """A value that the host passes to kernels."""

    name: str
    buffer: int | None  # The number of its buffer. A scalar has one if it is passed in memory.
    values: Sequence[Size] = ()  # A memref's dynamic sizes, or a scalar itself.
    is_wide: bool = False  # Whether it is an index in memory, whose high words follow its low ones.


def _pushed(c: Converter, name: str, type_: str, source: Size) -> Vector:
    return Vector.of(c, Part(c.interface.push_constant(name, type_, source)), type_)


class Captures:
    """The roots of one function, and how a kernel or the host gets any value from them."""

    def __init__(self, target: CompileTarget, options: Options, function: Operation) -> None:
        self.target, self.options = target, options
        self.roots: dict[SSAValue, Root] = {}
        self._expressions: dict[SSAValue, Size] = {}
        # The sizes of views are worked out like a kernel's, and then read back as expressions.
        self.host = Converter(target, options, function, Interface("", ()))

    def bring(self, c: Converter, values: Iterable[SSAValue]) -> None:
        """Make values from outside a kernel available in it."""
        waiting = [*values][::-1]  # A chain of ops may be too long for recursion.
        while waiting:
            value = waiting.pop()
            if value in c.values:
                continue
            if c is self.host and expressions.is_integer(value):
                c.values[value] = self._stand_in(value)
            elif value in self.roots:
                c.values[value] = self._receive(c, value)
            elif not isinstance(value, OpResult):
                raise ir.refusal(c.op, _ONLY_FROM_ARGUMENTS)
            elif missing := [x for x in ir.free_values(value.op) if x not in c.values]:
                waiting += value, *reversed(missing)
            else:
                c.convert(value.op)
                self._bound_on_host(c, value)

    def _bound_on_host(self, c: Converter, value: OpResult) -> None:
        """Exporters compute sizes in i64, which a kernel would take for data of any size."""
        is_cast = ir.name_of(value.op) == "arith.index_cast" and ir.spelled(value.type) == "index"
        facts = c.indices.facts
        if is_cast and (known := facts.of(c.values[value])).from_data and self.is_on_host(value):
            source = self._expression_of(value)
            node = facts.bounds.between(source, source, facts.bounds.worst[known.node])
            c.values[value] = facts.note(c.values[value], known._replace(node=node))

    def buffer(self, c: Converter, value: SSAValue) -> KernelBuffer:
        if value in c.interface.buffers_by_key:
            return c.interface.buffers_by_key[value]
        lanes = math.prod(ir.shape_of(value.type))
        if isinstance(value, OpResult) and ir.element_of(value.type) == "index":
            lanes *= 2  # Only the kernel that spills it will tell whether it needs its high words.
        count = memrefs.scalar_count(c.op, value.type) if ir.is_memref(value) else lanes
        name, element = self.roots[value].name, ir.element_of(value.type)
        return c.interface.buffer(value, name, element, count, "StorageBuffer")

    def spill(self, c: Converter, value: SSAValue) -> None:
        """Store a kernel's result, so that later kernels can read it."""
        result, facts = c.values[value], c.indices.facts
        is_wide = result.element == "index" and not facts.fits(facts.of(result))
        self.roots[value] = self.roots[value]._replace(is_wide=is_wide)
        count = result.lanes.size
        for number, words in enumerate(pairs.split(facts.widened(result)) if is_wide else [result]):
            addresses = index(c, range(count)) + number * count
            memory.write(c, self.buffer(c, value), addresses, words.reshape([-1]))

    @staticmethod
    def pushed_size(c: Converter, name: str, source: Size) -> Vector:
        """Return a size that the host works out and passes as a push constant."""
        return c.indices.size(_pushed(c, name, "i32", source).labelled("index"))

    def _receive(self, c: Converter, value: SSAValue) -> Vector | memory.View:
        root, shape, element = self.roots[value], ir.shape_of(value.type), ir.element_of(value.type)
        if ir.is_memref(value):
            names = [f"{root.name}_size{axis}" for axis, n in enumerate(shape) if n == ir.DYNAMIC]
            sizes = [self.pushed_size(c, *each) for each in zip(names, root.values, strict=True)]
            return views.whole(c, self.buffer(c, value), value.type, sizes)
        if root.buffer is not None:
            addresses = index(c, range(count := math.prod(shape))).reshape(shape)
            words = memory.read(c, self.buffer(c, value), addresses)
            if not root.is_wide:
                return words
            whole = pairs.join(words, memory.read(c, self.buffer(c, value), addresses + count))
            return c.indices.facts.note_wide(whole, c.indices.bounds.between(*intervals.I64))
        wide = f"{'f' if ir.is_float(element) else 'i'}{max(ir.bits_of(c.carrier(element)), 32)}"
        return casts.convert(_pushed(c, root.name, wide, root.values[0]), element)

    def on_host(self, op: Operation, value: SSAValue) -> Size:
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

    def _expression_of(self, value: SSAValue) -> Size:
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

    def expression(self, op: Operation, size: Vector) -> Size:
        """A value of `self.host` as something that the host can work out at each call."""
        try:
            return self._read_back(size)
        except expressions.NotOnHostError:
            raise ir.refusal(op, _ONLY_FROM_ARGUMENTS) from None

    def _read_back(self, size: Vector) -> Size:
        if isinstance(size.lane, int):
            return size.lane
        passed = {each.value: each.source for each in self.host.interface.push_constants}

        def read_back(value: SSAValue) -> Size:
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
            return apply(name, *map(read_back, value.op.operands))

        return read_back(self.host.scalar(size.lane, size.carrier))
