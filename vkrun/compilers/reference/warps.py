"""Definitions of the ops on values of which each lane owns a part."""

from xdsl.ir import Block, Operation
from xdsl.rewriter import Rewriter

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.host.definitions.functions import Definition, spelled
from vkrun.compilers.mlir.ir.writer import FunctionWriter, Term
from vkrun.compilers.reference import collectives


def replace_warp_region(op: Operation) -> None:
    """Make lane 0 collect the op's operands, run its region and hand out the results."""
    lane, *parts = op.operands
    body, size = op.regions[0].detach_block(0), {"lanes": op.properties["warp_size"]}
    for whole, part in [*zip(body.args, parts, strict=True)]:
        if whole.type != part.type:
            part = ir.value_before(op, "vkrun.collect", [lane, part], whole.type, size)
        whole.replace_all_uses_with(part)
        body.erase_arg(whole)
    *_, end = body.ops
    Rewriter.replace_op(end, end := ir.create("scf.yield", end.operands))
    nothing = [ir.create("ub.poison", (), [type_]) for type_ in end.operand_types]
    others = Block([*nothing, ir.create("scf.yield", [each.results[0] for each in nothing])])
    sides = [lane, ir.index_before(op, 0)]
    is_first = ir.value_before(op, "arith.cmpi", sides, "i1", {"predicate": "0"})
    alone = ir.create("scf.if", [is_first], end.operand_types, blocks=[body, others])
    ir.insert_before(op, alone)
    results = [
        ir.value_before(op, "vkrun.hand_out", [lane, whole], type_, size)
        for whole, type_ in zip(alone.results, op.result_types, strict=True)
    ]
    Rewriter.replace_op(op, [], results)


def _owner(f: FunctionWriter, at: list[Term], whole: Term, part: Term) -> tuple[Term, list[Term]]:
    """Return the lane that has an element of the whole, and where that is in its part."""
    lane, inside = f.constant(0), []
    for position, total, share in zip(at, whole.shape, part.shape, strict=True):
        before = f.arith("muli", lane, total // share)
        lane = f.arith("addi", before, f.arith("divui", position, share))
        inside.append(f.arith("remui", position, share))
    return lane, inside


def _collect(f: FunctionWriter, op: Operation, lane: Term, part: Term) -> Term:
    collectives.require_lanes(f, op, f.constant(ir.get(op, "lanes")))
    like = Term("", spelled(op.results[0].type))
    first = f.arith("subi", collectives.own_lane(f), lane)
    own, whole = f.spill(part), f.variable(like.element, like.shape)
    with f.loops(like.shape) as at:
        owner, inside = _owner(f, at, like, part)
        source = f.arith("addi", first, owner)
        f.store(collectives.exchange(f, op, f.load(own, inside), lambda: source), whole, at)
    return f.unspill(whole, like.type)


def _hand_out(f: FunctionWriter, op: Operation, lane: Term, whole: Term) -> Term:
    collectives.require_lanes(f, op, f.constant(ir.get(op, "lanes")))
    like = Term("", spelled(op.results[0].type))
    first = f.arith("subi", collectives.own_lane(f), lane)
    shared = collectives.exchange(f, op, whole, lambda: first)
    if like.type == whole.type:
        return shared
    everything, part = f.spill(shared), f.variable(like.element, like.shape)
    with f.loops(whole.shape) as at:
        owner, inside = _owner(f, at, whole, like)
        with f.only_if(f.compare("eq", owner, lane)):
            f.store(f.load(everything, at), part, inside)
    return f.unspill(part, like.type)


# Every lane has the whole of a matrix here, but owns one run of it in row-major order.


def _run_length(f: FunctionWriter, matrix: Term) -> Term:
    rows, columns = matrix.shape
    return f.arith("ceildivui", f.constant(rows * columns), collectives.lane_count(f))


def _own_element(f: FunctionWriter, matrix: Term, position: Term) -> list[Term]:
    flat = f.arith(
        "addi", f.arith("muli", collectives.own_lane(f), _run_length(f, matrix)), position
    )
    return [f.arith(name, flat, matrix.shape[1]) for name in ("divui", "remui")]


def _extract(f: FunctionWriter, op: Operation, matrix: Term, position: Term) -> Term:
    return f.load(f.spill(matrix), _own_element(f, matrix, position))


def _insert(f: FunctionWriter, op: Operation, value: Term, matrix: Term, position: Term) -> Term:
    memory, length = f.spill(matrix), _run_length(f, matrix)
    f.store(value, memory, _own_element(f, matrix, position))
    with f.loops(matrix.shape) as at:
        owner = f.arith("divui", f.flat_index(at, matrix.shape), length)
        f.store(collectives.exchange(f, op, f.load(memory, at), lambda: owner), memory, at)
    return f.unspill(memory, matrix.type)


COLLECTIVES: dict[str, Definition] = {
    "vkrun.collect": _collect,
    "vkrun.hand_out": _hand_out,
    "gpu.subgroup_mma_extract_thread_local": _extract,
    "gpu.subgroup_mma_insert_thread_local": _insert,
}
