"""Sorting and top-k, as a stable merge sort with one invocation for each element.

Each round merges neighbouring runs. An invocation finds the element that belongs in its own place
by a binary search along the merge path, so no two of them write the same place. Only the positions
of the elements move, and the results are gathered through them at the end.
"""

import functools
from collections.abc import Callable, Sequence

from xdsl.ir import Operation

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.ir.writer import FunctionWriter, Term, listed
from vkrun.compilers.mlir.passes.decomposition import regions

# It takes two points of one row, and writes whether the first must come before the second.
Order = Callable[[list[Term], list[Term]], Term]
_POSITION = "i32"


def sort(f: FunctionWriter, op: Operation, *tensors: Term) -> list[Term]:
    """Write a sort. Elements that the region does not tell apart keep their order."""
    axis = ir.get(op, "dimension")

    def precedes(*points: list[Term]) -> Term:
        return _precedes(f, op, *([f.load(x, point) for x in tensors] for point in points))

    order = sorted_positions(f, f.sizes(tensors[0]), axis, precedes, _length_in_use(op, axis))
    return [
        f.generate(f.empty_like(x), lambda at, x=x: f.load(x, _through(f, order, at, axis)))  # type: ignore[misc]
        for x in tensors
    ]


def topk(f: FunctionWriter, op: Operation, source: Term, *others: Term) -> list[Term]:
    """Write a top-k. What its outs hold competes with the input, and the lower index wins a tie."""
    *given, old_values, old_indices = others
    axis, sizes = ir.get(op, "dimension"), f.sizes(source)
    length, count = sizes[axis], f.size(old_values, axis)
    sizes[axis] = f.arith("addi", length, count)

    def joined(new: Callable[[list[Term]], Term], old: Term) -> Term:
        def element(at: list[Term]) -> Term:
            behind = f.arith("maxsi", f.arith("subi", at[axis], length), 0)
            is_new = f.compare("slt", at[axis], length)
            return f.branch(is_new, lambda: new(at), f.load(old, _moved(at, axis, behind)))

        return f.generate(f.empty(sizes, old.item), element)

    def index_at(at: list[Term]) -> Term:
        return f.load(given[0], at) if given else f.cast("index_cast", at[axis], old_indices.item)

    if old_values.shape[axis] == 0:
        return [old_values, old_indices]
    values = joined(functools.partial(f.load, source), old_values)
    indices = joined(index_at, old_indices)

    def precedes(a: list[Term], b: list[Term]) -> Term:
        x, y = [f.load(values, a)], [f.load(values, b)]
        is_lower = f.compare("slt", f.load(indices, a), f.load(indices, b))
        wins_tie = f.compare("ugt", is_lower, _precedes(f, op, y, x))
        return f.arith("ori", _precedes(f, op, x, y), wins_tie)

    order = sorted_positions(f, sizes, axis, precedes, count)
    return [
        f.generate(f.empty_like(out), lambda at, x=x: f.load(x, _through(f, order, at, axis)))  # type: ignore[misc]
        for x, out in ((values, old_values), (indices, old_indices))
    ]


def _precedes(f: FunctionWriter, op: Operation, a: list[Term], b: list[Term]) -> Term:
    """Write whether some elements must come before others. The region may allow equal ones."""
    if found := regions.float_order_of(op):
        operand, descends = found
        low, high = (a[operand], b[operand])[:: -1 if descends else 1]
        tests = (
            f"arith.cmpf {x}, {low}, {y} : {low.type}" for x, y in (("ult", high), ("ord", low))
        )
        return f.arith("andi", *(f.let(test, "i1") for test in tests))
    forward, backward = (
        regions.placeholder(f, [x for pair in zip(*sides, strict=True) for x in pair], "i1")
        for sides in ((a, b), (b, a))
    )
    return f.compare("ugt", forward, backward)


def _length_in_use(op: Operation, axis: int) -> int | None:
    """Return how many elements of each row are read, if only slices read them, as for `topk`."""
    ends = [0]
    for user in (use.operation for result in op.results for use in result.uses):
        if ir.name_of(user) != "tensor.extract_slice":
            return None
        keys = "static_offsets", "static_sizes", "static_strides"
        first, size, step = numbers = [ir.get(user, key)[axis] for key in keys]
        if min(numbers) < 0:  # So is a dynamic one.
            return None
        ends.append(first + size * step)
    return max(ends)


def _moved(point: Sequence[Term], axis: int, position: Term) -> list[Term]:
    return [*point[:axis], position, *point[axis + 1 :]]


def _through(f: FunctionWriter, order: Term, point: list[Term], axis: int) -> list[Term]:
    """Return the point of the unsorted tensor whose element belongs at this one."""
    return _moved(point, axis, position_in(f, order, point))


def position_in(f: FunctionWriter, order: Term, point: Sequence[Term]) -> Term:
    """Return one of the positions that `sorted_positions` has given, as an index."""
    return f.cast("index_cast", f.load(order, point), "index")


def sorted_positions(
    f: FunctionWriter, sizes: list[Term], axis: int, precedes: Order, kept: Term | int | None = None
) -> Term:
    """Write a tensor that has, for each place in each row, the position that belongs there.

    With `kept`, only so many places at the start of each row are right, which takes less work.
    """
    length = sizes[axis]
    limit = length if kept is None else f.terms(kept)[0]
    unsorted = f.generate(
        f.empty(sizes, _POSITION), lambda at: f.cast("index_cast", at[axis], _POSITION)
    )

    def merged(order: Term, width: Term, into: Term) -> Term:
        return f.generate(into, _Merge(f, order, axis, precedes, length, width, limit).element)

    def two_rounds(number: Term, carried: list[Term]) -> list[Term]:
        """Merge into a temporary and back, so that no round has to copy its result."""
        width = f.arith("shli", 1, f.arith("muli", number, 2))
        halfway = merged(carried[0], width, f.empty(sizes, _POSITION))
        return [merged(halfway, f.arith("muli", width, 2), carried[0])]

    needed = (f.cast("index_castui", f.compare("sgt", length, 4**n), "index") for n in range(15))
    rounds = functools.reduce(functools.partial(f.arith, "addi"), needed)
    return f.fold(rounds, 1, [unsorted], two_rounds, mark="")[0]


class _Merge:
    """Writes one round, in which sorted runs of some width become runs of twice that."""

    def __init__(
        self,
        f: FunctionWriter,
        order: Term,
        axis: int,
        precedes: Order,
        *numbers: Term,
    ) -> None:
        self._f, self._order, self._axis, self._precedes = f, order, axis, precedes
        # These fit in 32 bits, which a kernel cannot know of the indices that a search computes.
        self._length, self._width, self._limit = (
            f.cast("index_cast", each, _POSITION) for each in numbers
        )

    def element(self, at: list[Term]) -> Term:
        """Return the position that belongs at a point."""
        f, width = self._f, self._width
        own = f.cast("index_cast", at[self._axis], _POSITION)
        rank = f.arith("andi", own, f.arith("subi", f.arith("addi", width, width), 1))
        left = f.arith("subi", own, rank)
        right = f.arith("minsi", f.arith("addi", left, width), self._length)
        end = f.arith("minsi", f.arith("addi", right, width), self._length)
        left_count, right_count = f.arith("subi", right, left), f.arith("subi", end, right)
        last = f.arith("subi", end, 1)

        def point(place: Term) -> list[Term]:
            return _moved(at, self._axis, f.cast("index_cast", place, "index"))

        def heads(taken: Term, others: Term) -> list[Term]:
            """Return the next position of each run, after so many of their elements."""
            places = f.arith("addi", left, taken), f.arith("addi", right, others)
            return [f.load(self._order, point(f.arith("minsi", x, last))) for x in places]

        def right_wins(a: Term, b: Term) -> Term:
            return self._precedes(point(b), point(a))

        def is_enough(taken: Term) -> Term:
            return right_wins(*heads(taken, f.arith("subi", f.arith("subi", rank, taken), 1)))

        def find() -> Term:
            fewest = f.arith("maxsi", f.arith("subi", rank, right_count), 0)
            taken = first_where(f, fewest, f.arith("minsi", rank, left_count), is_enough)
            others = f.arith("subi", rank, taken)
            a, b = heads(taken, others)
            is_next = f.arith("andi", f.compare("slt", others, right_count), right_wins(a, b))
            return f.select(f.arith("ori", f.compare("sge", taken, left_count), is_next), b, a)

        return f.branch(f.compare("slt", rank, self._limit), find, own)


def first_where(f: FunctionWriter, low: Term, high: Term, holds: Callable[[Term], Term]) -> Term:
    """Write a binary search for the first integer that passes a test, or else `high`."""
    results, before, after = ([f.fresh(low.type) for _ in range(2)] for _ in range(3))
    types = listed([low.type] * 2)
    start = f"{before[0]} = {low}, {before[1]} = {high}"
    f.lines.append(f"{listed(results)} = scf.while ({start}) : ({types}) -> ({types}) {{")
    f.do(f"scf.condition({f.compare('slt', *before)}) {listed(before)} : {types}")
    f.lines += "} do {", f"^bb0({listed([f'{x}: {x.type}' for x in after])}):"
    middle = f.arith("shrui", f.arith("addi", *after), 1)
    passes = holds(middle)
    bounds = (
        f.select(passes, after[0], f.arith("addi", middle, 1)),
        f.select(passes, middle, after[1]),
    )
    f.do(f"scf.yield {listed(bounds)} : {types}")
    f.lines.append("}")
    return results[0]
