"""The scans of torch-mlir and IREE, as a loop in each row."""

from xdsl.ir import Operation

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.ir.writer import FunctionWriter, Term, listed, shaped
from vkrun.compilers.mlir.passes.decomposition import regions


def scan(f: FunctionWriter, op: Operation, source: Term, out: Term, initial: Term) -> list[Term]:
    """Write a scan. Its second result has the last of each row, unless a row has one element."""
    axis, element = ir.get(op, "dimension"), source.item
    sizes = [f.size(source, n) for n in range(len(source.shape))]
    others = [n for n in range(len(sizes)) if n != axis]
    row = [f.fresh("index") for _ in others]

    def at(position: object) -> list[Term]:
        return [*row[:axis], position, *row[axis:]]  # type: ignore[list-item]

    def step(position: Term, carried: list[Term]) -> list[Term]:
        last, line = carried
        is_first = f.compare("eq", position, 0)
        if ir.get(op, "inclusive"):
            term = first = f.load(source, at(position))
        else:
            term = f.load(source, at(f.arith("maxsi", f.arith("subi", position, 1), 0)))
            first = last
        combined = regions.placeholder(f, [last, term], element)
        value = f.select(is_first, first, combined)
        return [value, f.let(f"tensor.insert {value} into {line}[{position}] : {type_}", type_)]

    is_dynamic = out.shape[axis] == ir.DYNAMIC
    type_ = shaped("tensor", ["?" if is_dynamic else out.shape[axis]], element)
    result, target = f.fresh(out.type), f.fresh(out.type)
    counters, bounds = listed(row or [f.fresh("index")]), listed([sizes[n] for n in others] or [1])
    head = f"scf.forall ({counters}) in ({bounds}) shared_outs({target} = {out})"
    f.lines.append(f"{result} = {head} -> ({out.type}) {{")
    lengths = [1] * axis + [sizes[axis] if is_dynamic else out.shape[axis]] + [1] * len(row[axis:])
    where = f"{target}[{listed(at(0))}] [{listed(lengths)}] [{listed([1] * len(sizes))}]"
    old = f.let(f"tensor.extract_slice {where} : {out.type} to {type_}", type_)
    _, new = f.fold(sizes[axis], 1, [f.load(initial, row), old], step)
    insertion = f"tensor.parallel_insert_slice {new} into {where} : {type_} into {out.type}"
    f.lines += f"scf.forall.in_parallel {{ {insertion} }}", "}"
    if not op.results[1].first_use or out.shape[axis] in (0, 1):
        return [result, initial]

    def last_of(point: list[Term]) -> Term:
        last = f.arith("maxsi", f.arith("subi", sizes[axis], 1), 0)
        found = f.load(result, [*point[:axis], last, *point[axis:]])
        return f.select(f.compare("sgt", last, 0), found, f.load(initial, point))

    return [result, f.generate(initial, last_of)]
