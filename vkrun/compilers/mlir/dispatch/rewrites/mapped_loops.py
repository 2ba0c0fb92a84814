"""Parallel loops that are mapped to workgroups, and the loops in them to invocations, as launches.

What lies between the two kinds of loop happens once for a workgroup: in its first invocation, and
between barriers.
"""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

from xdsl.dialects import builtin
from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.ir import memrefs

_AXES = "x", "y", "z", *(f"linear_dim_{number}" for number in range(10))
_MOST_INVOCATIONS, _MOST_GROUPS, _MOST_SHARED_BYTES = 256, 65_535, 16 << 10
_ALLOCATIONS = "memref.alloc", "memref.alloca"
_ONLY_READ = "memref.load", "memref.dim", "vector.load", "vector.transfer_read", "memref.dealloc"
_INDEX = builtin.IndexType()


def is_mapped(op: Operation) -> bool:
    return _order(op, "block") is not None


def _order(op: Operation, level: str) -> list[int] | None:
    """Return the loop's dimensions from the fastest on, if it is mapped to this level."""
    mapping: Any = op.attributes.get("mapping")
    if ir.name_of(op) != "scf.parallel" or op.results or not isinstance(mapping, builtin.ArrayAttr):
        return None
    found = [re.fullmatch(rf"#gpu\.(?:{level})<(\w+)>", str(each)) for each in mapping.data]
    axes = [_AXES.index(each[1]) for each in found if each]
    is_whole = len(axes) == len(ir.body_of(op).args)
    return sorted(range(len(axes)), key=axes.__getitem__) if is_whole else None


def _thread_order(op: Operation) -> list[int] | None:
    return _order(op, "thread|warp|warpgroup|lane")


def _has_threads(op: Operation) -> bool:
    return any(_thread_order(each) is not None for each in op.walk())


def to_launch(loop: Operation) -> None:
    order = _order(loop, "block") or []
    steps = list(_steps_of(ir.body_of(loop)))
    size = _workgroup_size(steps)
    counts = [counts_of(loop)[axis] for axis in order]
    is_direct = len(counts) <= 3 and all(
        0 < (ir.constant_of(x) or 0) <= _MOST_GROUPS for x in counts
    )
    one = ir.index_before(loop, 1)
    total = _product(loop, counts)
    grid = counts if is_direct else [ir.arith_before(loop, "minsi", total, _MOST_GROUPS)]
    sizes = [*[*grid, one, one][:3], *(ir.index_before(loop, each) for each in size)]
    end = ir.create("gpu.terminator", location=loop.location)
    body = Block([end], arg_types=[_INDEX] * 12)
    segments = {"operandSegmentSizes": "array<i32: 0, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0>"}
    ir.insert_before(loop, ir.create("gpu.launch", sizes, (), segments, [body]))
    groups, threads = body.args[:3], body.args[3:6]
    own: SSAValue = threads[2]
    for axis in 1, 0:
        before = ir.arith_before(end, "muli", own, size[axis])
        own = ir.arith_before(end, "addi", before, threads[axis])
    for op in steps if math.prod(size) > 1 else ():
        _share_out(op, own, math.prod(size))
    ir.detach(loop)
    ir.insert_before(end, loop)
    if is_direct:
        _dissolve(loop, dict(zip(order, groups, strict=False)), loop)
    else:
        _spread(loop, order, groups[0], body.args[6])


def counts_of(loop: Operation) -> list[SSAValue]:
    """Return how many steps each dimension of an `scf.parallel` makes."""
    counts = []
    for lower, upper, step in zip(*ir.segments(loop, loop.operands)[:3], strict=True):
        known = [*map(ir.constant_of, (lower, upper, step))]
        if None not in known:
            counts.append(ir.index_before(loop, len(range(*known))))
            continue
        length = ir.arith_before(loop, "maxsi", ir.arith_before(loop, "subi", upper, lower), 0)
        counts.append(ir.arith_before(loop, "ceildivsi", length, step))
    return counts


def _product(place: Operation, factors: Sequence[SSAValue]) -> SSAValue:
    first, *rest = factors
    return ir.arith_before(place, "muli", first, _product(place, rest)) if rest else first


def _steps_of(block: Block) -> Iterator[Operation]:
    """Yield the ops that a workgroup runs as a whole, also from inside its uniform loops."""
    for op in list(block.ops)[:-1]:
        if _has_threads(op) and ir.name_of(op) in ("scf.for", "scf.if"):
            yield from (
                x for region in op.regions for each in region.blocks for x in _steps_of(each)
            )
        else:
            yield op


def _writes(op: Operation) -> bool:
    return bool(ir.find(op, "vector.print", "gpu.printf", "func.call")) or any(
        ir.name_of(each) not in _ONLY_READ
        and not any(map(ir.is_memref, each.results))
        and any(map(ir.is_memref, each.operands))
        for each in op.walk()
    )


def _workgroup_size(steps: list[Operation]) -> list[int]:
    """Return the size of the largest loop, or 1 if the work of one invocation cannot be shared."""
    shared = sum(
        (memrefs.most_scalars(op) or _MOST_SHARED_BYTES)
        * max(ir.dtype_of(ir.element_of(op.results[0].type)).itemsize, 4)
        for op in steps
        if ir.name_of(op) in _ALLOCATIONS
    )
    if shared > _MOST_SHARED_BYTES or any(op.results and _writes(op) for op in steps):
        return [1, 1, 1]
    shapes = [[1]]
    for op in steps:
        if order := _thread_order(op):
            counts = counts_of(op)
            shapes.append([ir.constant_of(counts[axis]) or 8 for axis in order])
    x, y, z, *rest = *max(shapes, key=math.prod), 1, 1, 1
    size = [x, y, min(z * math.prod(rest), 64)]
    while math.prod(size) > _MOST_INVOCATIONS:
        size[size.index(max(size))] = -(-max(size) // 2)
    return size


def _share_out(op: Operation, own: SSAValue, invocations: int) -> None:
    if ir.name_of(op) in _ALLOCATIONS:
        op.attributes[memrefs.SHARED] = builtin.UnitAttr()
    elif (order := _thread_order(op)) or _writes(op):
        for place in op, op.next_op:
            if place and ir.name_of(place.prev_op or op) != "gpu.barrier":
                ir.insert_before(place, ir.create("gpu.barrier"))
        if order:
            _spread(op, order, own, ir.index_before(op, invocations))
            return
        is_first = ir.compare_before(op, "eq", own, 0)
        ends = [ir.create("scf.yield", location=op.location) for _ in range(2)]
        ir.insert_before(op, ir.create("scf.if", [is_first], blocks=[Block([x]) for x in ends]))
        ir.detach(op)
        ir.insert_before(ends[0], op)


def _spread(loop: Operation, order: list[int], first: SSAValue, stride: SSAValue) -> None:
    """Run every `stride`-th of the loop's points, from `first` on."""
    counts, end = counts_of(loop), ir.create("scf.yield", location=loop.location)
    body = Block([end], arg_types=[_INDEX])
    bounds = [first, _product(loop, counts), stride]
    ir.insert_before(loop, ir.create("scf.for", bounds, blocks=[body]))
    rest, numbers = body.args[0], dict[int, SSAValue]()
    for axis in order:
        numbers[axis] = ir.arith_before(end, "remui", rest, counts[axis])
        rest = ir.arith_before(end, "divui", rest, counts[axis])  # type: ignore[assignment]
    _dissolve(loop, numbers, end)


def _dissolve(loop: Operation, numbers: dict[int, SSAValue], place: Operation) -> None:
    """Put the body in front of `place`, for the point that has these numbers."""
    lowers, _, steps, _ = ir.segments(loop, loop.operands)
    counters = [
        ir.arith_before(place, "addi", lower, ir.arith_before(place, "muli", numbers[axis], step))
        for axis, (lower, step) in enumerate(zip(lowers, steps, strict=True))
    ]
    Rewriter.erase_op(ir.children_of(loop)[-1])
    Rewriter.inline_block(ir.body_of(loop), InsertPoint.before(place), counters)
    Rewriter.erase_op(loop)
