"""Definitions of the scans, scatters, sorts and globals of exporters, as loops in sequence."""

from collections.abc import Callable, Sequence

from xdsl.ir import Operation

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.ir import foreign_syntax
from vkrun.compilers.mlir.ir.writer import FunctionWriter, Term, listed, shaped
from vkrun.compilers.mlir.passes.bufferization import mutable_globals
from vkrun.compilers.mlir.passes.decomposition import composites
from vkrun.compilers.mlir.passes.decomposition.regions import float_order_of, placeholder
from vkrun.compilers.mlir.passes.manager import CompilationUnit

_GAPS = [(3**n - 1) // 2 for n in range(13, 0, -1)]  # Those of a Shell sort, down to 1.


def _copy_of(f: FunctionWriter, tensor: Term) -> Term:
    """Return a new memref with the elements of a tensor, or of another memref."""
    dynamic = [f.size(tensor, n) for n, size in enumerate(tensor.shape) if size == ir.DYNAMIC]
    type_ = "memref" + tensor.type[len("tensor") :]
    memory = f.let(f"memref.alloc({listed(dynamic)}) : {type_}", type_)
    with f.loops(f.sizes(tensor)) as at:
        f.store(f.load(tensor, at), memory, at)
    return memory


def _as_tensors(f: FunctionWriter, op: Operation, memories: Sequence[Term]) -> list[Term]:
    return [
        f.let(f"bufferization.to_tensor {x} restrict writable : {x.type} to {type_}", str(type_))
        for x, type_ in zip(memories, op.result_types, strict=True)
    ]


def _rows(f: FunctionWriter, tensor: Term, axis: int) -> list[Term]:
    """Return the sizes of the loops that visit each row along an axis."""
    return [size for n, size in enumerate(f.sizes(tensor)) if n != axis]


def _at(row: list[Term], axis: int, position: Term) -> list[Term]:
    return [*row[:axis], position, *row[axis:]]


def _scan(f: FunctionWriter, op: Operation, source: Term, *outs: Term) -> list[Term]:
    axis, is_inclusive = ir.get(op, "dimension"), ir.get(op, "inclusive")
    result, last = (_copy_of(f, each) for each in outs)
    with f.loops(_rows(f, source, axis)) as row, f.loops([f.size(source, axis)]) as [n]:
        here, before = _at(row, axis, n), _at(row, axis, f.arith("subi", n, 1))
        with f.only_if(f.compare("eq", n, 0)):
            f.store(f.load(source, here) if is_inclusive else f.load(last, row), result, here)
        with f.only_if(f.compare("ne", n, 0)):
            terms = f.load(result, before), f.load(source, here if is_inclusive else before)
            f.store(total := placeholder(f, terms, source.item), result, here)
            f.store(total, last, row)
    return _as_tensors(f, op, [result, last])


def _scatter(
    f: FunctionWriter, op: Operation, values: Term, indices: Term, into: Term
) -> list[Term]:
    result, axes = _copy_of(f, into), ir.get(op, "dimension_map")
    from_torch, rank = ir.name_of(op) == "tm_tensor.scatter", len(into.shape)
    batch = 1 if from_torch else len(values.shape) - rank + len(axes)
    with f.loops(f.sizes(values)) as point:
        at = [*[f.constant(0)] * rank, *point[batch:]][-rank:]
        window = [*[f.constant(1)] * rank, *f.sizes(values)[batch:]][-rank:]
        fits = f.constant(1, "i1")
        for column, axis in enumerate(axes):
            where = point[:batch] + [f.constant(column)] * (len(indices.shape) - batch)
            first, size = f.cast("index_cast", f.load(indices, where), "index"), f.size(into, axis)
            if from_torch:
                first = f.arith("addi", first, f.arith("andi", size, f.arith("shrsi", first, 63)))
            is_early = f.compare("sle", first, f.arith("subi", size, window[axis]))
            fits = f.arith("andi", fits, f.arith("andi", f.compare("sge", first, 0), is_early))
            at[axis] = f.arith("addi", first, at[axis])
        if from_torch:
            f.require(fits, "an index of a scatter leaves its tensor")
        with f.only_if(fits):
            terms = f.load(values, point), f.load(result, at)
            f.store(placeholder(f, terms, into.item), result, at)
    return _as_tensors(f, op, [result])


def _is_better(
    f: FunctionWriter, op: Operation, a: list[Term], b: list[Term], tie: Callable[[], Term]
) -> Term:
    """Return whether the elements `a` go before `b`. `tie` decides if the region cannot."""

    def allows(first: list[Term], second: list[Term]) -> Term:
        pairs = zip(first, second, strict=True)
        verdict = placeholder(f, [x for pair in pairs for x in pair], "i1")
        if (order := float_order_of(op)) is None:
            return verdict
        x, y = (
            f.let(f"math.isnan {z[order[0]]} : {z[order[0]].type}", "i1") for z in (first, second)
        )
        return f.select(f.arith("ori", x, y), x if order[1] else y, verdict)

    verdict = allows(a, b)
    return f.select(f.compare("eq", verdict, allows(b, a)), tie(), verdict)


def _swap(f: FunctionWriter, memories: Sequence[Term], a: list[Term], b: list[Term]) -> None:
    for memory in memories:
        x, y = f.load(memory, a), f.load(memory, b)
        f.store(y, memory, a)
        f.store(x, memory, b)


def _sort(f: FunctionWriter, op: Operation, *tensors: Term) -> list[Term]:
    """Define a stable sort, as a Shell sort in which the first position wins a tie."""
    axis, results = ir.get(op, "dimension"), [_copy_of(f, each) for each in tensors]
    length, type_ = f.size(tensors[0], axis), shaped("memref", ["?"], "index")
    origins = f.let(f"memref.alloc({length}) : {type_}", type_)
    gaps = f.constant(f"dense<{_GAPS}>", shaped("tensor", [len(_GAPS)], "index"))
    with f.loops(_rows(f, tensors[0], axis)) as row:
        with f.loops([length]) as [n]:
            f.store(n, origins, [n])
        with f.loops([len(_GAPS), length]) as [stage, n]:
            gap, place = f.load(gaps, [stage]), f.fresh("index")
            f.lines.append(f"{f.fresh('index')} = scf.while ({place} = {n}) : (index) -> index {{")
            has_room = f.compare("sge", place, gap)
            other = f.select(has_room, f.arith("subi", place, gap), place)
            points = _at(row, axis, place), _at(row, axis, other)
            a, b = ([f.load(x, point) for x in results] for point in points)
            is_earlier = f.compare("slt", f.load(origins, [place]), f.load(origins, [other]))
            moves = _is_better(f, op, a, b, lambda: is_earlier)
            with f.only_if(moves):
                _swap(f, results, *points)
                _swap(f, [origins], [place], [other])
            f.do(f"scf.condition({moves}) {other} : index")
            f.lines.append(f"}} do {{ ^bb0({place}: index): scf.yield {place} : index }}")
    return _as_tensors(f, op, results)


def _topk(f: FunctionWriter, op: Operation, source: Term, *others: Term) -> list[Term]:
    """Define a top-k. Each input passes along the outs, and swaps with any that is worse."""
    axis, given = ir.get(op, "dimension"), others[:-2]
    values, indices = outs = [_copy_of(f, each) for each in others[-2:]]
    value, index = held = [f.variable(each.item) for each in outs]
    with f.loops(_rows(f, source, axis)) as row, f.loops([f.size(source, axis)]) as [n]:
        point = _at(row, axis, n)
        f.store(f.load(source, point), value)
        f.store(f.load(given[0], point) if given else f.cast("index_cast", n, index.item), index)
        with f.loops([f.size(values, axis)]) as [rank]:
            at = _at(row, axis, rank)
            is_lower = f.compare("slt", f.load(index), f.load(indices, at))
            wins = _is_better(f, op, [f.load(value)], [f.load(values, at)], lambda: is_lower)
            with f.only_if(wins):
                for hand, out in zip(held, outs, strict=True):
                    worse = f.load(out, at)
                    f.store(f.load(hand), out, at)
                    f.store(worse, hand)
    return _as_tensors(f, op, outs)


def _load_global(f: FunctionWriter, op: Operation, memory: Term) -> list[Term]:
    if ir.is_tensor(op.results[0]):
        return _as_tensors(f, op, [_copy_of(f, memory)])
    return [f.load(memory)]


def _store_global(f: FunctionWriter, op: Operation, value: Term, memory: Term) -> list[Term]:
    with f.loops(f.sizes(memory)) as at:
        f.store(f.load(value, at) if ir.is_tensor(op.operands[0]) else value, memory, at)
    return []


def define(unit: CompilationUnit) -> None:
    """Replace each of these ops by its definition."""
    for op in ir.find(unit.module, mutable_globals.LOAD, mutable_globals.STORE):
        op.operands = [*op.operands, mutable_globals.memory_of(op)]
    if found := ir.find(unit.module, *_DEFINITIONS):
        composites.replace(unit.source, found, _DEFINITIONS)


_DEFINITIONS: dict[str, Callable[..., Sequence[Term]]] = {
    mutable_globals.LOAD: _load_global,
    mutable_globals.STORE: _store_global,
    **dict.fromkeys(foreign_syntax.SCANS, _scan),
    **dict.fromkeys(foreign_syntax.SCATTERS, _scatter),
    **dict.fromkeys(foreign_syntax.SORTS, _sort),
    **dict.fromkeys(foreign_syntax.TOPKS, _topk),
}
