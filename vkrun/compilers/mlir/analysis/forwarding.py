"""The values that loops, branches, calls and launches pass on unchanged."""

import itertools
from collections.abc import Iterator, Sequence

from xdsl.ir import Operation, SSAValue

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.ir import launches

_YIELD_RESULTS = "scf.if", "scf.index_switch", "scf.execute_region", "memref.alloca_scope"
_Edges = list[tuple[Sequence[SSAValue], Sequence[SSAValue]]]


def forwarded(op: Operation) -> Iterator[tuple[SSAValue, SSAValue]]:
    """Yield each value that a loop or a branch passes on unchanged, and the one that it becomes."""
    name, blocks = ir.name_of(op), [block for region in op.regions for block in region.blocks]
    yields = [block.last_op.operands if block.last_op else () for block in blocks]
    edges: _Edges = []
    if name == "scf.for":
        edges += itertools.product([op.operands[3:], yields[0]], [blocks[0].args[1:], op.results])
    elif name == "scf.while":
        edges += itertools.product([op.operands, yields[1]], [blocks[0].args])
        edges += itertools.product([yields[0][1:]], [blocks[1].args, op.results])
    elif name in _YIELD_RESULTS:
        edges += itertools.product(yields, [op.results])
    return _pairs(edges)


def passed(op: Operation) -> Iterator[tuple[SSAValue, SSAValue]]:
    """Yield the same for the arguments and results of a call, a launch or a warp."""
    name, edges = ir.name_of(op), _Edges()
    if name == "func.call":
        if block := ir.lookup(op, ir.get(op, "callee")).regions[0].first_block:
            returned = block.last_op.operands if block.last_op else ()
            edges += (op.operands, block.args), (returned, op.results)
    elif name == "gpu.launch_func":
        edges.append((launches.arguments_of(op), ir.body_of(launches.kernel_of(op)).args))
    elif name == "gpu.launch":
        edges.append((launches.sizes_of(op).block, ir.body_of(op).args[9:]))
    elif name == "gpu.warp_execute_on_lane_0":
        edges.append((op.operands[1:], ir.body_of(op).args))
    return _pairs(edges)


def _pairs(edges: _Edges) -> Iterator[tuple[SSAValue, SSAValue]]:
    return (pair for sources, targets in edges for pair in zip(sources, targets, strict=False))
