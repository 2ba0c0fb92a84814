"""Adding buffers and steps to a `DispatchGraph`. Partitioning and strategies both build so."""

import contextlib
import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import cast

from xdsl.ir import Operation, OpResult, SSAValue

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.dispatch.fingerprint import fingerprint_of_groups
from vkrun.compilers.mlir.dispatch.graph import DispatchGraph, RegionDispatch, Step, walk
from vkrun.compilers.mlir.dispatch.host_values import HostValues
from vkrun.compilers.mlir.dispatch.linalg import fusion
from vkrun.compilers.mlir.dispatch.linalg.fusion import Group
from vkrun.compilers.mlir.dispatch.linalg.scores import Scores
from vkrun.compilers.mlir.dispatch.regions import LinalgRegion, Region
from vkrun.compilers.mlir.dispatch.roots import BufferRoot
from vkrun.compilers.mlir.target import CompileTarget
from vkrun.compilers.options import Options
from vkrun.executable.function import Global, GlobalPart, Resource, Transposition
from vkrun.executable.sizes import Size, apply, product
from vkrun.executable.steps import Allocate, Require

_MOST_POINTS = 127 << 24  # Invocations are numbered in 31 bits, and a grid may overhang a little.
_MOST_GROUPS = 65_535  # Every device allows this many along each axis of the grid.
_ELEMENTS = {
    "index",
    *ir.NARROW_FLOATS,
    "f32",
    "f64",
    "i64",
    *(f"i{bits}" for bits in range(1, 33)),
}


class GraphBuilder:
    """Starts from the buffers of a graph, and gives a new graph with the steps that are added."""

    def __init__(self, base: DispatchGraph, target: CompileTarget, options: Options) -> None:
        self.target, self.options = target, options
        self.roots = dict(base.roots)
        self.host = HostValues(self.roots)
        self._base = base
        self._globals = [*base.globals]
        self._steps: list[Step] = []

    def copies_of(self, region: LinalgRegion) -> int:
        """Return how many regions of the function would share a region's kernel."""
        return self._copies[region.fingerprint.digest] or 1

    @functools.cached_property
    def _copies(self) -> Counter[str]:
        regions = (step for step in walk(self._base.steps) if isinstance(step, LinalgRegion))
        return Counter(region.fingerprint.digest for region in regions)

    def finish(self) -> DispatchGraph:
        """Return the graph that has been built."""
        return dataclasses.replace(
            self._base, roots=self.roots, steps=self._steps, globals=self._globals
        )

    def add(self, *steps: Step) -> None:
        """Append steps."""
        self._steps += steps

    @contextlib.contextmanager
    def collecting(self) -> Iterator[list[Step]]:
        """Send the steps that are added meanwhile to a list, such as the body of a loop."""
        outer, self._steps = self._steps, []
        yield self._steps
        self._steps = outer

    def require(self, op: Operation, comparison: str, left: Size, right: Size, said: str) -> None:
        """Add a check of each call, unless no call can fail it. `said` may name {0} and {1}."""
        if apply(comparison, left, right) != 1:
            self.add(Require(comparison, left, right, f"line {ir.line_of(op)}: {said}"))

    def add_temporary(self, op: Operation, value: SSAValue, is_wide: bool = False) -> None:
        """Give a result of an op a buffer that lasts for one call."""
        self.add(Allocate(*self._add_buffer(op, value, "temporary", is_wide)))

    def add_global(self, op: Operation, contents: bytes | Resource | None = None) -> None:
        """Give a memref of a static size a buffer that lasts as long as the loaded function.

        One without contents is for steps at load to write.
        """
        number, nbytes = self._add_buffer(op, op.results[0], "constant")
        assert isinstance(nbytes, int)
        if nbytes > self.target.max_buffer_bytes and contents is not None:
            self._globals.append(Global(self._split(op, nbytes), contents))
        elif nbytes:
            self._globals.append(Global([GlobalPart(number, nbytes)], contents))
        else:
            self.add(Allocate(number, 0))

    def _split(self, op: Operation, nbytes: int) -> list[GlobalPart]:
        """Spread a constant over as many buffers as it takes, and return those."""
        whole, limit = op.results[0], self.target.max_buffer_bytes
        element, values, parts = ir.element_of(whole.type), list[SSAValue](), []
        for start in range(0, nbytes, limit):
            count = min(limit, nbytes - start) // ir.dtype_of(element).itemsize
            values += ir.create("memref.get_global", (), [f"memref<{count}x{element}>"]).results
            number, size = self._add_buffer(op, values[-1], "constant")
            parts.append(GlobalPart(number, cast(int, size)))
        self.roots[whole] = cast(BufferRoot, self.roots[whole])._replace(parts=values)
        return parts

    def add_mutable_global(self, op: Operation, contents: bytes | Resource | None) -> None:
        """Give a `memref.get_global` a buffer that keeps what each call writes."""
        number, nbytes = self._add_buffer(op, op.results[0], name := ir.get(op, "name")[-1])
        assert isinstance(nbytes, int)
        if nbytes:
            self._globals.append(Global([GlobalPart(number, nbytes)], contents, True, name))
        else:
            self.add(Allocate(number, 0))

    def is_weight(self, memref: SSAValue) -> bool:
        """Return whether a memref is a whole constant in one buffer, whose contents are at hand."""
        own = self._global_of(memref)
        return own is not None and own.contents is not None and not own.is_mutable

    def add_transposed(self, value: OpResult, weight: SSAValue, layout: Transposition) -> None:
        """Give a memref a buffer that holds a weight in another layout."""
        original = self._global_of(weight)
        assert original is not None
        self.add_global(value.op, original.contents)
        self._globals[-1] = self._globals[-1]._replace(transposes=layout)

    def _global_of(self, memref: SSAValue) -> Global | None:
        root = self.roots.get(memref)
        number = root.number if isinstance(root, BufferRoot) else None
        return next((x for x in self._globals if x.parts[0].buffer == number), None)

    def linalg_region(self, group: Group, scores: Scores | None = None) -> LinalgRegion:
        """Return the region of some fused ops."""
        before = [[op.member for op in scores.ops]] if scores else []
        fingerprint = fingerprint_of_groups([*before, group], self.roots)
        return LinalgRegion(group, fingerprint, self.no_alias_pairs(group), scores)

    def no_alias_pairs(self, group: Group) -> frozenset[tuple[int, int]]:
        """Return the pairs of arguments that must not overlap, if these ops share a kernel."""
        pairs = ((self.roots.get(a), self.roots.get(b)) for a, b in fusion.reordered_pairs(group))
        return frozenset(
            (a.number, b.number)
            for a, b in pairs
            if isinstance(a, BufferRoot)
            and isinstance(b, BufferRoot)
            and a.may_alias
            and b.may_alias
        )

    def add_flat_dispatch(
        self, region: Region, space: Sequence[Size], per_workgroup: int, workgroup_size: int
    ) -> None:
        """Add a dispatch whose workgroups each take some points of a space, in row-major order.

        A grid that is too long for x continues along y.
        """
        points = product(space)
        said = "it takes {0:,} invocations; the limit is {1:,}"
        self.require(region.op, "cmpi.sle", points, _MOST_POINTS, said)
        groups = apply("arith.ceildivsi", points, per_workgroup)
        x, y = (apply(name, groups, _MOST_GROUPS) for name in ("arith.minsi", "arith.ceildivsi"))
        self.add(RegionDispatch(region, (x, y, 1), (workgroup_size, 1, 1)))

    def _add_buffer(
        self, op: Operation, value: SSAValue, name: str, is_wide: bool = False
    ) -> tuple[int, Size]:
        """Make a value a root in memory, and return the buffer's number and its bytes."""
        element = checked_element(op, value)
        indices = (x for x in op.operands if ir.is_memref(value) and ir.spelled(x.type) == "index")
        sizes = [self.host.size(op, each) for each in indices]
        self.roots[value] = buffer = BufferRoot(name, len(self.roots), sizes, is_wide=is_wide)
        count: Size | None = buffer.scalar_count(op, value)
        if count is None:
            layout = self.host.layout(value)
            rows, stride = layout.sizes[0], layout.strides[0]
            assert rows is not None and stride is not None
            count = rows * stride * math.prod(ir.lanes_of(value.type))
        return buffer.number, count * ir.dtype_of(element).itemsize


def checked_element(op: Operation, value: SSAValue) -> str:
    """Return the type of a value's scalars, or refuse an op if no buffer can hold those."""
    if (element := ir.element_of(value.type)) not in _ELEMENTS:
        raise ir.refusal(op, f"the type {element} is not supported")
    return element
