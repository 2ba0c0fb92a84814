"""The scatters of torch-mlir and IREE, as parallel updates of their outs in place.

With unique indices, each element of the updates has an invocation. Otherwise the updates are first
sorted by where they go, and one invocation applies all that go to one element, in their order. That
needs no atomics, so it works for any type and any region, and a sum is the same in every run.
"""

import functools
from collections.abc import Callable, Sequence

from xdsl.ir import Operation

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.ir.writer import PARALLEL, FunctionWriter, Term
from vkrun.compilers.mlir.passes.decomposition import regions, sorts
from vkrun.compilers.mlir.passes.safety.foreign_ops import batch_rank

_KEY = "i32"
_STRETCH = 1 << 14  # The most sorted updates in one dispatch, which bounds an invocation's loop.


def scatter(f: FunctionWriter, op: Operation, *operands: Term) -> list[Term]:
    """Write a scatter."""
    writer = _Scatter(f, op, *operands)
    is_unique = ir.get(op, "unique_indices") or writer.count.value in (0, 1)
    return [writer.with_unique_indices() if is_unique else writer.with_repeated_indices()]


class _Scatter:
    """Writes one op.

    An *update* here is a point in the batch, and in those dimensions of the window that an index
    shifts. It is a slice in the other dimensions, so two updates go to the same slice or are apart.
    """

    def __init__(
        self, f: FunctionWriter, op: Operation, values: Term, indices: Term, into: Term
    ) -> None:
        self._f, self._op, self._values, self._indices, self._into = f, op, values, indices, into
        self._indexed, self._batch = ir.get(op, "dimension_map"), batch_rank(op)
        rank, self._sizes = len(values.shape), f.sizes(values)
        self._shift = rank - len(into.shape)  # From an axis of the outs to that of the values.
        self._slice_axes = [
            axis for axis in range(self._batch, rank) if axis - self._shift not in self._indexed
        ]
        self._update_axes = [axis for axis in range(rank) if axis not in self._slice_axes]
        self.count, self._slice_size = (
            f.product([self._sizes[axis] for axis in axes])
            for axes in (self._update_axes, self._slice_axes)
        )

    def with_unique_indices(self) -> Term:
        f = self._f

        def apply(update: Term, offset: Term, tensor: Term) -> Term:
            at, is_inside = self._destination(update, offset)

            def updated(inner: Term) -> Term:
                return f.insert(self._combined(update, offset, f.load(inner, at)), inner, at)

            return self._only_if(is_inside, tensor, updated)

        return self._for_each(self.count, self._into, apply)

    def with_repeated_indices(self) -> Term:
        f = self._f
        keys = f.generate(f.empty([self.count], _KEY), lambda at: self._key_of(at[0]))
        order = sorts.sorted_positions(
            f, [self.count], 0, lambda a, b: f.compare("slt", f.load(keys, a), f.load(keys, b))
        )

        def update_at(place: Term) -> Term:
            return sorts.position_in(f, order, [f.cast("index_cast", place, "index")])

        def key_at(place: Term) -> Term:
            return f.load(keys, [update_at(place)])

        def stretch(start: Term, carried: list[Term]) -> list[Term]:
            length = f.arith("minsi", f.arith("subi", self.count, start), _STRETCH)
            end = f.cast("index_cast", f.arith("addi", start, length), _KEY)

            def apply(number: Term, offset: Term, tensor: Term) -> Term:
                own = f.cast("index_cast", f.arith("addi", start, number), _KEY)
                key, before = key_at(own), key_at(f.arith("maxsi", f.arith("subi", own, 1), 0))
                is_first = f.arith("ori", f.compare("eq", number, 0), f.compare("ne", key, before))

                def updated(inner: Term) -> Term:
                    at, _ = self._destination(update_at(own), offset)
                    stop = sorts.first_where(f, own, end, lambda x: f.compare("ne", key_at(x), key))

                    def step(n: Term, last: list[Term]) -> list[Term]:
                        place = f.arith("addi", own, f.cast("index_cast", n, _KEY))
                        return [self._combined(update_at(place), offset, last[0])]

                    steps = f.cast("index_cast", f.arith("subi", stop, own), "index")
                    [total] = f.fold(steps, 1, [f.load(inner, at)], step, mark="")
                    return f.insert(total, inner, at)

                is_inside = f.compare("sge", key, 0)
                return self._only_if(f.arith("andi", is_first, is_inside), tensor, updated)

            return [self._for_each(length, carried[0], apply)]

        return f.fold(self.count, _STRETCH, [self._into], stretch, mark="")[0]

    def _for_each(self, count: Term, tensor: Term, body: Callable[..., Term]) -> Term:
        """Write a parallel loop over some updates, and over the offsets in each one's slice."""
        f = self._f

        def step(number: Term, carried: list[Term]) -> list[Term]:
            return [body(*f.point_of(number, [count, self._slice_size]), carried[0])]

        return f.fold(f.product([count, self._slice_size]), 1, [tensor], step, mark=PARALLEL)[0]

    def _only_if(self, condition: Term, tensor: Term, change: Callable[[Term], Term]) -> Term:
        """Write a loop of one step or none. Unlike a branch, MLIR always bufferises it in place."""
        steps = self._f.cast("index_castui", condition, "index")
        return self._f.fold(steps, 1, [tensor], lambda _, x: [change(x[0])], mark="")[0]

    def _source(self, update: Term, offset: Term) -> list[Term]:
        """Return the point of the values that is at an offset in an update."""
        found: dict[int, Term] = {}
        for number, axes in (update, self._update_axes), (offset, self._slice_axes):
            point = self._f.point_of(number, [self._sizes[axis] for axis in axes])
            found.update(zip(axes, point, strict=True))
        return [found[axis] for axis in sorted(found)]

    def _combined(self, update: Term, offset: Term, old: Term) -> Term:
        new = self._f.load(self._values, self._source(update, offset))
        return regions.placeholder(self._f, [new, old], old.type)

    def _destination(self, update: Term, offset: Term) -> tuple[list[Term], Term]:
        """Return the point of the outs that an element goes to, and whether its window is inside.

        The op leaves other indices undefined, so each dialect follows its source. In PyTorch a
        negative one counts from the end, and one beyond is an error. StableHLO skips both.
        """
        f, source = self._f, self._source(update, offset)
        is_torch, tests = ir.name_of(self._op).startswith("tm_tensor."), []
        axes = [axis + self._shift for axis in range(len(self._into.shape))]
        at = [source[axis] if axis >= self._batch else f.constant(0) for axis in axes]
        for column, axis in enumerate(self._indexed):
            where = [*source[: self._batch], f.constant(column)][: len(self._indices.shape)]
            start = f.cast("index_cast", f.load(self._indices, where), "index")
            size = f.size(self._into, axis)
            if is_torch:
                start = f.select(f.compare("slt", start, 0), f.arith("addi", start, size), start)
            window = self._sizes[axes[axis]] if axes[axis] >= self._batch else f.constant(1)
            tests.append(f.compare("ult", start, f.arith("subi", f.arith("addi", size, 1), window)))
            if is_torch:
                f.require(tests[-1], f"an index leaves dimension {axis} of its tensor")
            at[axis] = f.arith("addi", at[axis], start)
        return at, functools.reduce(functools.partial(f.arith, "andi"), tests)

    def _key_of(self, update: Term) -> Term:
        """Return the number of the slice that an update goes to, or -1 if it is outside."""
        f = self._f
        at, is_inside = self._destination(update, f.constant(0))
        sizes: Sequence[Term] = [f.size(self._into, axis) for axis in self._indexed]
        number = f.flat_index([at[axis] for axis in self._indexed], sizes)
        return f.select(is_inside, f.cast("index_cast", number, _KEY), f.constant(-1, _KEY))
