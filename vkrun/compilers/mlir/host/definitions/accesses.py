"""Definitions of the vector ops that read or write at some index, one element at a time."""

from collections.abc import Sequence

from xdsl.ir import Operation

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.host.definitions.functions import Definition, spelled
from vkrun.compilers.mlir.ir.writer import FunctionWriter, Term


def _moved(f: FunctionWriter, start: Sequence[Term], steps: Sequence[Term]) -> list[Term]:
    """Return the indices `start`, with the steps added to the last of them."""
    indices = list(start)
    for axis in range(1, min(len(indices), len(steps)) + 1):
        indices[-axis] = f.arith("addi", indices[-axis], steps[-axis])
    return indices


def _access(f: FunctionWriter, op: Operation, *operands: Term) -> Term | None:
    """Define a load or a store of a vector, other than a transfer, element by element."""
    name, values = ir.name_of(op).removeprefix("vector."), list(operands)
    outer_mask = f.spill(values.pop()) if ir.get(op, "vkrun.masked") else None
    given = None if name == "load" else values.pop(0 if name == "store" else -1)
    memref, vector = values.pop(0), given or Term("", spelled(op.results[0].type))
    if "vector<" in memref.type:
        if given is None:
            return f.load(memref, values)
        f.store(given, memref, values)
        return None
    mask = None if name in ("load", "store") else f.spill(values.pop())
    offsets = f.spill(values.pop()) if name in ("gather", "scatter") else None
    lanes = f.spill(given) if given else f.variable(vector.element, vector.shape)
    count = f.spill(f.constant(0))
    with (
        f.loops(vector.shape) as at,
        f.only_if(mask and f.load(mask, at)),
        f.only_if(outer_mask and f.load(outer_mask, at)),
    ):
        steps = [f.cast("index_cast", f.load(offsets, at), "index")] if offsets else at
        if name in ("expandload", "compressstore"):
            steps = [f.load(count)]
            f.store(f.arith("addi", f.load(count), 1), count)
        if op.results:
            f.store(f.load(memref, _moved(f, values, steps)), lanes, at)
        else:
            f.store(f.load(lanes, at), memref, _moved(f, values, steps))
    return f.unspill(lanes, vector.type) if op.results else None


def _transfer(f: FunctionWriter, op: Operation, *operands: Term) -> Term | None:
    if op.results:
        [memref], start, [padding], masks = ir.segments(op, operands)
        type_ = spelled(op.results[0].type)
        vector = f.let(f"vector.broadcast {padding} : {padding.type} to {type_}", type_)
    else:
        [vector], [memref], start, masks = ir.segments(op, operands)
    if "vector<" in memref.type:
        raise ir.refusal(op, "use vector.load or vector.store on a memref of vectors")
    masks = [*map(f.spill, [*masks, *operands[-1:] * bool(ir.get(op, "vkrun.masked"))])]
    lanes, dimensions = f.spill(vector), ir.dimensions_of(ir.get(op, "permutation_map"))
    with f.loops(vector.shape) as at:
        place, steps, on = list(start), {}, f.constant(1, "i1")
        for dimension, step, inside in zip(dimensions, at, ir.get(op, "in_bounds"), strict=True):
            if dimension is not None:  # Any other dimension is a broadcast.
                steps[dimension], place[dimension] = step, f.arith("addi", place[dimension], step)
                size = f"memref.dim {memref}, {f.constant(dimension)} : {memref.type}"
                if not inside:
                    on = f.arith(
                        "andi", on, f.compare("ult", place[dimension], f.let(size, "index"))
                    )
        for mask in masks:  # A mask has the memref's order of dimensions.
            lane = [steps[each] for each in sorted(steps)] or [f.constant(0)] * len(mask.shape)
            on = f.arith("andi", on, f.load(mask, lane))
        with f.only_if(on):
            if op.results:
                f.store(f.load(memref, place), lanes, at)
            else:
                f.store(f.load(lanes, at), memref, place)
    return f.unspill(lanes, vector.type) if op.results else None


def extract_or_insert(f: FunctionWriter, op: Operation, *operands: Term) -> Term:
    """Define these through memory. MLIR lowers them only if just the last position is dynamic."""
    values, type_ = list(operands), spelled(op.results[0].type)
    given = values.pop(0) if ir.name_of(op) == "vector.insert" else None
    whole, like = f.spill(values.pop(0)), Term("", type_)
    part = f.spill(given) if given else f.variable(like.element, like.shape)
    positions = ir.get(op, "static_position")
    start = [values.pop(0) if each == ir.DYNAMIC else f.constant(each) for each in positions]
    with f.loops(part.shape) as at:
        if given:
            f.store(f.load(part, at), whole, start + at)
        else:
            f.store(f.load(whole, start + at), part, at)
    return f.unspill(whole if given else part, type_)


DEFINITIONS: dict[str, Definition] = {
    **dict.fromkeys(["vector.load", "vector.maskedload", "vector.expandload"], _access),
    **dict.fromkeys(["vector.store", "vector.maskedstore", "vector.compressstore"], _access),
    **dict.fromkeys(["vector.gather", "vector.scatter"], _access),
    **dict.fromkeys(["vector.transfer_read", "vector.transfer_write"], _transfer),
}
