"""The checks with which the host keeps linalg ops and slices inside their buffers."""

from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import Operation, SSAValue
from xdsl.ir import affine as af

from vkrun.base.errors import printable
from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.dispatch import layouts
from vkrun.compilers.mlir.dispatch.builder import GraphBuilder
from vkrun.compilers.mlir.dispatch.graph import HostIf
from vkrun.compilers.mlir.dispatch.linalg.nests import Nest
from vkrun.compilers.mlir.ir import memrefs
from vkrun.executable.sizes import Size, apply, loop_index
from vkrun.executable.steps import RequireInside

_AFFINE_OPERATORS = {
    af.AffineBinaryOpKind.Add: "arith.addi",
    af.AffineBinaryOpKind.Mul: "arith.muli",
    af.AffineBinaryOpKind.FloorDiv: "arith.floordivsi",
    af.AffineBinaryOpKind.CeilDiv: "arith.ceildivsi",
    af.AffineBinaryOpKind.Mod: "affine.mod",
}


def check_assertion(graph: GraphBuilder, op: Operation) -> None:
    """Add the check of a `cf.assert` whose condition the host knows."""
    said = printable(ir.get(op, "msg")).replace("{", "{{").replace("}", "}}")
    graph.require(op, "cmpi.ne", graph.host.size(op, op.operands[0]), 0, said)


def check_nest(graph: GraphBuilder, nest: Nest) -> None:
    """Add checks that the sizes of the operands agree, and that every index is inside."""
    op = nest.op
    extents = [graph.host.extent(nest, loop) for loop in range(len(nest.extents))]
    for number, access in enumerate(nest.accesses):
        name = _name_of(graph, access.value) or f"operand {number}"
        for axis, (loop, index) in enumerate(zip(access.loops, access.map.results, strict=True)):
            size = graph.host.dimension(op, access.value, axis)
            subject = f"dimension {axis} of {name}"
            if loop is None:
                subject = f"line {ir.line_of(op)}: {subject}"
                graph.add(RequireInside(_of_affine(index), extents, size, subject))
            elif size != extents[loop]:
                said = subject + " is {0:,}, but the other sizes make it {1:,}"
                graph.require(op, "cmpi.eq", size, extents[loop], said)


def check_slice(graph: GraphBuilder, op: Operation) -> None:
    """Add checks that a `memref.subview` is inside its source, and mark it as checked.

    Only the device knows an offset that is loaded from memory. Such a slice stays unmarked, so each
    kernel that uses it guards it.
    """
    source = _name_of(graph, op.operands[0]) or "its source"
    window = layouts.offsets_sizes_strides(op, graph.host.find)
    axes = zip(graph.host.layout(op.operands[0]).sizes, *window, strict=True)
    for axis, (extent, first, size, step) in enumerate(axes):
        if extent is None or first is None or size is None or step is None:
            return
        graph.require(op, "cmpi.sge", size, 0, "a slice has the size {0:,}")
        said = f"a slice reaches index {{0:,}}, but dimension {axis} of {source} is {{1:,}}"
        with graph.collecting() as checks:
            for end in (first, first + (size - 1) * step):
                graph.require(op, "cmpi.ult", end, extent, said)
        if checks:  # An empty slice has no ends.
            graph.add(HostIf(apply("cmpi.sgt", size, 0), checks))
    op.attributes[memrefs.CHECKED] = UnitAttr()


def _name_of(graph: GraphBuilder, value: SSAValue) -> str | None:
    return f'"{graph.roots[value].name}"' if value in graph.roots else None


def _of_affine(expression: af.AffineExpr) -> Size:
    if isinstance(expression, af.AffineDimExpr):
        return loop_index(expression.position)
    if isinstance(expression, af.AffineConstantExpr):
        return expression.value
    assert isinstance(expression, af.AffineBinaryOpExpr)
    sides = _of_affine(expression.lhs), _of_affine(expression.rhs)
    return apply(_AFFINE_OPERATORS[expression.kind], *sides)
