"""The scans of torch-mlir and IREE, as a loop in each row, or in each chunk of a long row."""

import math
from collections.abc import Callable, Sequence

from xdsl.ir import Operation

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.ir import combiners
from vkrun.compilers.mlir.ir.writer import FunctionWriter, Term, listed, shaped
from vkrun.compilers.mlir.passes.decomposition import regions

_CHUNK = 64
_DYNAMIC_LEVELS = 2  # How often a row of unknown length is cut. That leaves a 4,096th of it.
_Terms = Callable[[Sequence[Term], Term], Term]  # From a row and a position to the term there.


def scan(
    f: FunctionWriter, op: Operation, source: Term, out: Term, initial: Term, enough_rows: int
) -> list[Term]:
    """Write a scan. Its second result has the last of each row, unless a row has one element.

    With fewer rows than `enough_rows`, long ones are cut into chunks, if the order allows that.
    """
    axis, sizes = ir.get(op, "dimension"), f.sizes(source)
    rows = math.prod(x.value or enough_rows for n, x in enumerate(sizes) if n != axis)

    def term(row: Sequence[Term], position: Term) -> Term:
        if ir.get(op, "inclusive"):
            return f.load(source, _at(row, axis, position))
        before = f.load(source, _at(row, axis, f.arith("maxsi", f.arith("subi", position, 1), 0)))
        return f.select(f.compare("eq", position, 0), f.load(initial, row), before)

    levels = _DYNAMIC_LEVELS + (sizes[axis].value or 0)
    is_cut = rows < enough_rows and _is_associative(op)
    result = _ScanWriter(f, axis, initial).inclusive(term, out, levels if is_cut else 0)
    if not op.results[1].first_use or out.shape[axis] in (0, 1):
        return [result, initial]

    def last_of(point: list[Term]) -> Term:
        last = f.arith("maxsi", f.arith("subi", sizes[axis], 1), 0)
        found = f.load(result, _at(point, axis, last))
        return f.select(f.compare("sgt", last, 0), found, f.load(initial, point))

    return [result, f.generate(initial, last_of)]


def _is_associative(op: Operation) -> bool:
    *steps, end = ir.children_of(op)
    if len(steps) != 1 or [*end.operands] != [*steps[0].results]:
        return False
    return ir.name_of(steps[0]) in combiners.NAMES and {*steps[0].operands} == {
        *ir.body_of(op).args
    }


def _at(row: Sequence[Term], axis: int, position: Term) -> list[Term]:
    return [*row[:axis], position, *row[axis:]]


class _ScanWriter:
    """Writes inclusive scans along one axis."""

    def __init__(self, f: FunctionWriter, axis: int, initial: Term) -> None:
        """Take the op's initial values. They only give the loops something to start with."""
        self._f, self._axis, self._initial = f, axis, initial

    def inclusive(self, term: _Terms, out: Term, levels: int) -> Term:
        """Scan some terms into a tensor. Each level scans the totals of the chunks of the last."""
        f, axis, sizes = self._f, self._axis, self._f.sizes(out)
        length = sizes[axis]
        if not levels or (length.value is not None and length.value <= 4 * _CHUNK):
            return self._each_chunk(term, out, f.constant(1), None)
        count = f.arith("ceildivsi", length, _CHUNK)
        count = count if length.value is None else f.constant(-(-length.value // _CHUNK))

        def total(row: Sequence[Term], chunk: Term) -> Term:
            start, own = self._bounds(chunk, length)

            def step(offset: Term, carried: list[Term]) -> list[Term]:
                new = term(row, f.arith("addi", f.arith("addi", start, offset), 1))
                return [regions.placeholder(f, [*carried, new], out.item)]

            return f.fold(f.arith("subi", own, 1), 1, [term(row, start)], step)[0]

        shape = [*sizes[:axis], count, *sizes[axis + 1 :]]
        totals = f.generate(
            f.empty(shape, out.item), lambda x: total([*x[:axis], *x[axis + 1 :]], x[axis])
        )
        earlier = self.inclusive(
            lambda row, x: f.load(totals, _at(row, axis, x)), f.empty(shape, out.item), levels - 1
        )
        return self._each_chunk(term, out, count, earlier)

    def _bounds(self, chunk: Term, length: Term) -> tuple[Term, Term]:
        """Return where a chunk starts, and how long it is."""
        f, start = self._f, self._f.arith("muli", chunk, _CHUNK)
        if (length.value or 1) % _CHUNK == 0:
            return start, f.constant(_CHUNK)
        return start, f.arith("minsi", f.arith("subi", length, start), _CHUNK)

    def _each_chunk(self, term: _Terms, out: Term, count: Term, earlier: Term | None) -> Term:
        """Give each chunk of each row an invocation. `earlier` has the scan of their totals."""
        f, axis, sizes = self._f, self._axis, self._f.sizes(out)
        *row, chunk = point = [f.fresh("index") for _ in sizes]
        result, target = f.fresh(out.type), f.fresh(out.type)
        bounds = listed([*sizes[:axis], *sizes[axis + 1 :], count])
        head = f"scf.forall ({listed(point)}) in ({bounds}) shared_outs({target} = {out})"
        f.lines.append(f"{result} = {head} -> ({out.type}) {{")
        start, own = self._bounds(chunk, sizes[axis]) if earlier else (f.constant(0), sizes[axis])
        type_ = shaped("tensor", ["?" if own.value is None else own.value], out.item)
        lengths = [1] * axis + [own if own.value is None else own.value] + [1] * len(row[axis:])
        place = listed(_at(row, axis, start))
        where = f"{target}[{place}] [{listed(lengths)}] [{listed([1] * len(sizes))}]"
        old = f.let(f"tensor.extract_slice {where} : {out.type} to {type_}", type_)

        def step(offset: Term, carried: list[Term]) -> list[Term]:
            (last, line), position = carried, f.arith("addi", start, offset)
            new = term(row, position)
            combined = regions.placeholder(f, [last, new], out.item)
            value = f.select(f.compare("eq", position, 0), new, combined)
            return [value, f.insert(value, line, [offset])]

        first = f.load(self._initial, row)
        if earlier:
            first = f.load(earlier, _at(row, axis, f.arith("maxsi", f.arith("subi", chunk, 1), 0)))
        _, new = f.fold(own, 1, [first, old], step)
        insertion = f"tensor.parallel_insert_slice {new} into {where} : {type_} into {out.type}"
        f.lines += f"scf.forall.in_parallel {{ {insertion} }}", "}"
        return result
