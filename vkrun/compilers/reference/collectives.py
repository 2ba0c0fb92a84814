"""Definitions of the ops by which invocations learn their ids, and of their collectives."""

from collections.abc import Callable
from typing import Any

from xdsl.ir import Operation

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.host.definitions.functions import Definition, spelled
from vkrun.compilers.mlir.host.definitions.vectors import combine, fold_into
from vkrun.compilers.mlir.ir.writer import FunctionWriter, Term, listed

# The positions in `ids` of host.c.
_FIRST_AXIS = {"gpu.thread_id": 0, "gpu.block_id": 3, "gpu.block_dim": 6, "gpu.grid_dim": 9}
_FLAT, _SUBGROUP_SIZE = 12, 13
SITE = "vkrun.site"  # The attribute that numbers the barriers and collectives.


def _id(f: FunctionWriter, which: int) -> Term:
    return f.call("vkrun_id", [f.constant(which)], "index")


def _workgroup_size(f: FunctionWriter) -> Term:
    x, y, z = (_id(f, _FIRST_AXIS["gpu.block_dim"] + axis) for axis in range(3))
    return f.arith("muli", f.arith("muli", x, y), z)


def own_lane(f: FunctionWriter) -> Term:
    return f.arith("remui", _id(f, _FLAT), _id(f, _SUBGROUP_SIZE))


def lane_count(f: FunctionWriter) -> Term:
    return f.arith("minui", _workgroup_size(f), _id(f, _SUBGROUP_SIZE))


def _of_cluster(f: FunctionWriter, op: Operation, size: Term) -> Term:
    """Define a cluster's ids and sizes. `coroutines` has given the op a cluster's size."""
    axis = "xyz".index(ir.get(op, "dimension"))
    block, grid = (_id(f, _FIRST_AXIS[name] + axis) for name in ("gpu.block_id", "gpu.grid_dim"))
    f.require(f.compare("eq", f.arith("remui", grid, size), 0), "a grid ends inside a cluster")
    return {
        "gpu.cluster_id": f.arith("divui", block, size),
        "gpu.cluster_dim": f.arith("divui", grid, size),
        "gpu.cluster_block_id": f.arith("remui", block, size),
        "gpu.cluster_dim_blocks": size,
    }[ir.name_of(op)]


def _dynamic_memory(f: FunctionWriter, op: Operation, room: Term, size: Term) -> Term:
    f.require(f.compare("ule", size, room.shape[0]), "there is too much dynamic workgroup memory")
    layout = f"offset: [0], sizes: [{size}], strides: [1]"
    type_ = "memref<?xi8>"
    return f.let(f"memref.reinterpret_cast {room} to {layout} : {room.type} to {type_}", type_)


def _along_axis(f: FunctionWriter, op: Operation) -> Term:
    axis = "xyz".index(ir.get(op, "dimension"))
    if ir.name_of(op) in _FIRST_AXIS:
        return _id(f, _FIRST_AXIS[ir.name_of(op)] + axis)
    thread, block, size, _ = (_id(f, first + axis) for first in _FIRST_AXIS.values())
    return f.arith("addi", f.arith("muli", block, size), thread)


def _barrier(f: FunctionWriter, op: Operation, scope: str, value: Term | None = None) -> None:
    """Wait for the others, and show them a scalar."""
    bits = value or f.constant(0, "i64")
    if ir.is_float(bits.type):
        bits = f.cast("bitcast", bits, f"i{ir.bits_of(bits.type)}")
    bits = f.cast("index_cast" if bits.type == "index" else "extui", bits, "i64")
    f.call(f"vkrun_barrier_{scope}", [f.constant(ir.get(op, SITE)), bits])


def _shown_by(f: FunctionWriter, kind: str, other: Term, type_: str) -> Term:
    bits = f.call(f"vkrun_from_{kind}", [other], "i64")
    if type_ == "index":
        return f.cast("index_cast", bits, type_)
    return f.cast("bitcast", f.cast("trunci", bits, f"i{ir.bits_of(type_)}"), type_)


def _is_active(f: FunctionWriter, lane: Term) -> Term:
    return f.compare("ne", f.call("vkrun_is_active", [lane], "index"), 0)


def exchange(f: FunctionWriter, op: Operation, value: Term, source: Callable[[], Term]) -> Term:
    """Write code that gives each invocation the value of the lane that `source` computes."""

    def one(scalar: Term) -> Term:
        _barrier(f, op, "subgroup", scalar)
        return _shown_by(f, "lane", source(), scalar.type)

    return f.lanewise([value], value.type, one)


def require_lanes(f: FunctionWriter, op: Operation, width: Term) -> None:
    needed = f.arith("minui", width, _workgroup_size(f))
    fits = f.compare("ule", needed, _id(f, _SUBGROUP_SIZE))
    f.do(f'cf.assert {fits}, "line {ir.line_of(op)}: {ir.name_of(op)} is wider than a subgroup"')


def _shuffle(f: FunctionWriter, op: Operation, value: Term, *numbers: Term) -> list[Term]:
    offset, width = (f.cast("index_cast", each, "index") for each in numbers)
    require_lanes(f, op, width)
    own, steps = own_lane(f), {"xor": "xori", "up": "subi", "down": "addi"}
    mode = ir.get(op, "mode")
    source = offset if mode == "idx" else f.arith(steps[mode], own, offset)
    valid = f.compare("ult", source, f.arith("minui", width, _id(f, _SUBGROUP_SIZE)))
    return [exchange(f, op, value, lambda: f.select(valid, source, own)), valid]


def _rotate(f: FunctionWriter, op: Operation, value: Term) -> list[Term]:
    own, width = own_lane(f), ir.get(op, "width")
    require_lanes(f, op, f.constant(width))
    turned = f.arith("remui", f.arith("addi", own, ir.get(op, "offset")), width)
    source = f.arith("addi", f.arith("andi", own, -width), turned)
    return [exchange(f, op, value, lambda: source), f.compare("ult", own, width)]


def _broadcast(f: FunctionWriter, op: Operation, value: Term, *lane: Term) -> Term:
    def first_active() -> Term:
        first = f.spill(own_lane(f))
        with f.loops([_id(f, _SUBGROUP_SIZE)]) as [other], f.only_if(_is_active(f, other)):
            f.store(f.arith("minui", f.load(first), other), first)
        return f.load(first)

    if not lane:
        return exchange(f, op, value, first_active)
    source = f.cast("index_cast", lane[0], "index")
    require_lanes(f, op, f.arith("addi", source, 1))
    return exchange(f, op, value, lambda: source)


def _subgroup_reduce(f: FunctionWriter, op: Operation, value: Term) -> Term:
    size, stride = ir.get(op, "cluster_size"), ir.get(op, "cluster_stride", 1)
    require_lanes(f, op, f.constant((size or 1) * stride))

    def total_of(scalar: Term) -> Term:
        _barrier(f, op, "subgroup", scalar)
        total, has_begun, own = f.spill(scalar), f.spill(f.constant(0, "i1")), own_lane(f)
        with f.loops([_id(f, _SUBGROUP_SIZE)]) as [lane], f.only_if(_is_active(f, lane)):
            # The lanes of a cluster differ only in the bits that its size and stride span.
            apart = f.arith(
                "andi", f.arith("xori", lane, own), ~((size - 1) * stride) if size else 0
            )
            with f.only_if(f.compare("eq", apart, 0)):
                term = _shown_by(f, "lane", lane, scalar.type)
                both = combine(f, ir.get(op, "op"), f.load(total), term)
                f.store(f.select(f.load(has_begun), both, term), total)
                f.store(f.constant(1, "i1"), has_begun)
        return f.load(total)

    return f.lanewise([value], value.type, total_of)


def _all_reduce(f: FunctionWriter, op: Operation, value: Term) -> Term:
    """Define a reduction over the workgroup. Its region, if any, is a function by now."""
    _barrier(f, op, "workgroup", value)
    total = f.spill(_shown_by(f, "invocation", f.constant(0), value.type))
    with f.loops([f.arith("subi", _workgroup_size(f), 1)]) as [before]:
        pair = f.load(total), _shown_by(f, "invocation", f.arith("addi", before, 1), value.type)
        if (kind := ir.get(op, "op")) is None:
            f.store(f.call(ir.get(op, "vkrun.combiner"), pair, value.type), total)
        else:
            f.store(combine(f, kind, *pair), total)
    return f.load(total)


# Every lane holds the whole of a cooperative matrix.


def _matrix_access(f: FunctionWriter, op: Operation, *operands: Term) -> Term | None:
    given = None if op.results else operands[0]
    memref, *indices = operands[bool(given) :]
    matrix = given or Term("", spelled(op.results[0].type))
    base, rank = f.fresh(f"memref<{matrix.element}>"), len(indices)
    offset, *layout = (f.fresh("index") for _ in range(1 + 2 * rank))
    f.do(
        f"{listed([base, offset, *layout])} = memref.extract_strided_metadata {memref} "
        f": {memref.type} -> {listed([base.type, *['index'] * (1 + 2 * rank)])}"
    )
    for position, stride in zip(indices, layout[rank:], strict=True):
        offset = f.arith("addi", offset, f.arith("muli", position, stride))
    strides = [ir.get(op, "leadDimension"), 1][:: -1 if ir.get(op, "transpose") else 1]
    rows, columns = matrix.shape
    type_ = f"memref<{rows}x{columns}x{matrix.element}, strided<{strides}, offset: ?>>"
    tile = f.let(
        f"memref.reinterpret_cast {base} to offset: [{offset}], sizes: [{rows}, {columns}], "
        f"strides: {strides} : {base.type} to {type_}",
        type_,
    )
    _barrier(f, op, "subgroup")  # No lane may store before all have loaded, or the reverse.
    result = None if given else f.unspill(tile, matrix.type)
    if given:
        f.do(f"memref.copy {(lanes := f.spill(given))}, {tile} : {lanes.type} to {tile.type}")
    _barrier(f, op, "subgroup")
    return result


def _matrix_product(f: FunctionWriter, op: Operation, a: Term, b: Term, total: Term) -> Term:
    a, b = (
        f.cast("extui", term, total.element) if "xui" in str(value.type) else term
        for term, value in zip((a, b), op.operands, strict=False)
    )
    return fold_into(f, "add", [(a, [0, 2]), (b, [2, 1])], (total, [0, 1]))


def _matrix_constant(f: FunctionWriter, op: Operation, value: Term) -> Term:
    type_ = spelled(op.results[0].type)
    return f.let(f"vector.broadcast {value} : {value.type} to {type_}", type_)


def _matrix_elementwise(f: FunctionWriter, op: Operation, a: Term, *b: Term) -> Term:
    kind: Any = ir.get(op, "opType")
    if kind in ("extf", "truncf"):
        return f.cast(kind, a, Term("", spelled(op.results[0].type)).element)
    if kind == "negatef":
        return f.let(f"arith.negf {a} : {a.type}", a.type)
    if kind == "negates":
        return f.arith("subi", f.constant("dense<0>", a.type), a)
    names = {"divs": "divsi", "divu": "divui", "maxf": "maxnumf", "minf": "minnumf"}
    return f.arith(names.get(kind, kind), a, *b)


IDS: dict[str, Definition] = dict.fromkeys([*_FIRST_AXIS, "gpu.global_id"], _along_axis)
CLUSTER_IDS: dict[str, Definition] = dict.fromkeys(
    ["gpu.cluster_id", "gpu.cluster_dim", "gpu.cluster_block_id", "gpu.cluster_dim_blocks"],
    _of_cluster,
)
IDS |= CLUSTER_IDS | {"gpu.dynamic_shared_memory": _dynamic_memory}
SUBGROUP_IDS: dict[str, Definition] = {
    "gpu.lane_id": lambda f, op: own_lane(f),
    "gpu.subgroup_size": lambda f, op: _id(f, _SUBGROUP_SIZE),
    "gpu.subgroup_id": lambda f, op: f.arith("divui", _id(f, _FLAT), _id(f, _SUBGROUP_SIZE)),
    "gpu.num_subgroups": lambda f, op: f.arith(
        "ceildivui", _workgroup_size(f), _id(f, _SUBGROUP_SIZE)
    ),
}
SUBGROUP_COLLECTIVES: dict[str, Definition] = {
    "gpu.shuffle": _shuffle,
    "gpu.rotate": _rotate,
    "gpu.subgroup_broadcast": _broadcast,
    "gpu.subgroup_reduce": _subgroup_reduce,
    "gpu.subgroup_mma_load_matrix": _matrix_access,
    "gpu.subgroup_mma_store_matrix": _matrix_access,
    "vkrun.reconverge": lambda f, op: _barrier(f, op, "subgroup"),
}
WORKGROUP_COLLECTIVES: dict[str, Definition] = {
    "gpu.barrier": lambda f, op: _barrier(f, op, "workgroup"),
    "gpu.all_reduce": _all_reduce,
}
MATRIX_ARITHMETIC: dict[str, Definition] = {
    "gpu.subgroup_mma_compute": _matrix_product,
    "gpu.subgroup_mma_constant_matrix": _matrix_constant,
    "gpu.subgroup_mma_elementwise": _matrix_elementwise,
}
