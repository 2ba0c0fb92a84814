"""Giving a kernel the values that its region uses from outside, and storing its results."""

import math
from collections.abc import Iterable

from xdsl.ir import OpResult, SSAValue

from vkrun.base import intervals
from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.codegen import memory
from vkrun.compilers.mlir.codegen.converter import Converter
from vkrun.compilers.mlir.codegen.core import casts
from vkrun.compilers.mlir.codegen.core.builder import Part
from vkrun.compilers.mlir.codegen.core.interface import KernelBuffer
from vkrun.compilers.mlir.codegen.core.vector import Vector, index
from vkrun.compilers.mlir.codegen.indices import pairs
from vkrun.compilers.mlir.codegen.ops import views
from vkrun.compilers.mlir.dispatch.host_values import HostValues, not_on_host, truncated
from vkrun.compilers.mlir.dispatch.roots import BufferRoot, Roots, ScalarRoot, from_roots
from vkrun.executable.sizes import Size, apply


class Captures:
    """The outside values of one kernel. It receives roots, and computes all others from those."""

    def __init__(self, c: Converter, roots: Roots) -> None:
        self._c, self._roots, self._host = c, roots, HostValues(roots)
        self._buffers: dict[SSAValue, KernelBuffer] = {}
        self._sizes: dict[Size, Vector] = {}

    def materialize(self, values: Iterable[SSAValue]) -> None:
        """Emit the code that makes these values available in the kernel."""
        c = self._c
        for value in from_roots(values, self._roots, c.values):
            root = self._roots.get(value)
            if isinstance(root, ScalarRoot):
                c.values[value] = self._scalar(value, root)
            elif isinstance(root, BufferRoot):
                receive = self._memref if ir.is_memref(value) else self._loaded
                c.values[value] = receive(value, root)
            elif isinstance(value, OpResult):
                c.convert(value.op)
                self._bound_by_host(value)
            else:
                raise not_on_host(c.op)

    def size(self, name: str, size: Size) -> Vector:
        """Return a size that the host passes as a push constant. Equal sizes share one."""
        if size not in self._sizes:
            pushed = self._pushed(name, "i32", size).labelled("index")
            self._sizes[size] = self._c.indices.size(pushed)
        return self._sizes[size]

    def spill(self, value: SSAValue) -> None:
        """Store a result in its buffer, so that later kernels can read it."""
        c, result = self._c, self._c.values[value]
        is_wide, count = self._buffer_root(value).is_wide, result.lanes.size
        parts = pairs.split(c.indices.facts.widened(result)) if is_wide else [result]
        for number, words in enumerate(parts):
            addresses = index(c, range(count)) + number * count
            memory.write(c, self._buffer(value), addresses, words.reshape([-1]))

    def bindings(self, optional: Iterable[SSAValue]) -> list[KernelBuffer]:
        """Return the buffers that the code uses, and more if they all fit, by their numbers."""
        used = {value for value, buffer in self._buffers.items() if buffer.used}
        more = [value for value in optional if isinstance(self._roots[value], BufferRoot)]
        if len(bound := used.union(more)) > self._c.target.max_buffers:
            bound = used or {more[0]}
        return [*map(self._buffer, sorted(bound, key=lambda x: self._buffer_root(x).number))]

    def _buffer_root(self, value: SSAValue) -> BufferRoot:
        root = self._roots[value]
        assert isinstance(root, BufferRoot)
        return root

    def _buffer(self, value: SSAValue) -> KernelBuffer:
        if value not in self._buffers:
            c, root, element = self._c, self._buffer_root(value), ir.element_of(value.type)
            count = root.scalar_count(c.op, value)
            self._buffers[value] = c.interface.buffer(
                value, root.name, element, count, "StorageBuffer"
            )
            self._buffers[value].parts = [*map(self._buffer, root.parts)]
        return self._buffers[value]

    def _memref(self, value: SSAValue, root: BufferRoot) -> memory.View:
        axes = (axis for axis, size in enumerate(ir.shape_of(value.type)) if size == ir.DYNAMIC)
        named = zip((f"{root.name}_size{axis}" for axis in axes), root.dynamic_sizes, strict=True)
        sizes = [self.size(name, size) for name, size in named]
        return views.whole(self._c, self._buffer(value), value.type, sizes)

    def _loaded(self, value: SSAValue, root: BufferRoot) -> Vector:
        c, shape = self._c, ir.shape_of(value.type)
        addresses = index(c, range(count := math.prod(shape))).reshape(shape)
        words = memory.read(c, self._buffer(value), addresses)
        if not root.is_wide:
            return words
        whole = pairs.join(words, memory.read(c, self._buffer(value), addresses + count))
        return c.indices.facts.note_wide(whole, c.indices.bounds.between(*intervals.I64))

    def _scalar(self, value: SSAValue, root: ScalarRoot) -> Vector:
        element = ir.element_of(value.type)
        if self._c.register_type(element) == ir.WIDE:
            words = truncated(root.value, 32), apply("arith.shrsi", root.value, 32)
            named = zip((root.name, f"{root.name}_high"), words, strict=True)
            return pairs.join(*(self._pushed(name, "i32", x) for name, x in named)).labelled(
                element
            )
        bits = max(ir.bits_of(self._c.register_type(element)), 32)
        pushed = self._pushed(
            root.name, f"{'f' if ir.is_float(element) else 'i'}{bits}", root.value
        )
        return casts.convert(pushed, element)

    def _pushed(self, name: str, type_: str, value: Size) -> Vector:
        return Vector.of(self._c, Part(self._c.interface.push_constant(name, type_, value)), type_)

    def _bound_by_host(self, value: OpResult) -> None:
        """Have the host bound an index that is cast from an integer which it knows.

        Exporters compute sizes in i64, which a kernel would take for data of any size.
        """
        if ir.name_of(value.op) != "arith.index_cast" or ir.spelled(value.type) != "index":
            return
        values, facts = self._c.values, self._c.indices.facts
        known = facts.of(values[value])
        if known.from_data and (size := self._host.find(value)) is not None:
            node = facts.bounds.between(size, size, facts.bounds.worst[known.node])
            values[value] = facts.note(values[value], known._replace(node=node))
