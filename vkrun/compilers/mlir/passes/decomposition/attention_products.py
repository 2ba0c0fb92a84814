"""An attention as linalg ops: two products, with the parts of a softmax between them.

So it gets their blocks, matrices and split reductions, and `row_blocks` bounds its temporaries.
"""

from collections.abc import Callable, Sequence

from xdsl.ir import Operation

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.ir.writer import FunctionWriter, Term, listed
from vkrun.compilers.mlir.passes.decomposition.attention import AttentionWriter, MappedOperand

_FEWEST_KEYS = 32  # With fewer, one dispatch of loops is as fast.


def is_long(op: Operation) -> bool:
    """Return whether an attention is on tensors, and may have many keys."""
    maps = [ir.dimensions_of(each) for each in ir.get(op, "indexing_maps", ())]
    if not op.results or len(maps) != len(op.operands) or len(maps) < 5:
        return False
    sizes = zip(maps[2], ir.shape_of(op.operands[2].type), strict=False)
    keys = [size for loop, size in sizes if loop not in maps[-1]]
    return any(size == ir.DYNAMIC or size >= _FEWEST_KEYS for size in keys)


def attention(f: FunctionWriter, op: Operation, *operands: Term, has_matrices: bool) -> list[Term]:
    """Write the ops. With `has_matrices`, the weights of f16 values are rounded to f16 too."""
    return [_AttentionProducts(f, op, operands).write(has_matrices)]


class _AttentionProducts(AttentionWriter):
    """Writes the linalg ops of one attention."""

    def write(self, has_matrices: bool) -> Term:
        f, real, of_scores = self.f, self.real, [*self.rows, *self.tokens]
        products = self._contraction(self.query, self.key, of_scores)

        def score(product: Term, *biases: Term) -> Term:
            point = [
                f.let(f"linalg.index {of_scores.index(loop)} : index", "index")
                if loop in of_scores
                else f.constant(0)
                for loop in range(max(self.sizes) + 1)
            ]
            return self.score_of(product, point, biases[:-1])

        scores = self._generic([products, *self.masks], self._empty(of_scores, real), score)
        best = self._generic(
            [scores], self._filled(self.rows, self.lowest), lambda *x: f.arith("maximumf", *x)
        )
        total = self._generic(
            [scores, best],
            self._filled(self.rows, self.zero),
            lambda x, most, so_far: f.arith("addf", self.weight_of(x, most), so_far),
        )
        element = "f16" if has_matrices and self.value.term.element == "f16" else real
        weights = self._generic(
            [scores, best],
            self._empty(of_scores, element),
            lambda x, most, _: self.converted(self.weight_of(x, most), element),
        )

        def normalised(mixed: Term, divisor: Term, old: Term) -> Term:
            # The sums have been rounded many times, so a GPU need not correct their quotient.
            quotient = f"arith.divf {mixed}, {self.divisor_of(divisor)} fastmath<arcp> : {real}"
            return self.converted(f.let(quotient, real), old.type)

        mixed = self._contraction(weights, self.value, self.out.loops)
        return self._generic([mixed, total], self.out, normalised).term

    def _contraction(self, a: MappedOperand, b: MappedOperand, loops: list[int]) -> MappedOperand:
        def step(x: Term, y: Term, total: Term) -> Term:
            product = self.f.arith("mulf", *(self.converted(each, self.real) for each in (x, y)))
            return self.f.arith("addf", total, product)

        return self._generic([a, b], self._filled(loops, self.zero), step)

    def _empty(self, loops: list[int], element: str) -> MappedOperand:
        return MappedOperand(self.f.empty([self.sizes[loop] for loop in loops], element), loops)

    def _filled(self, loops: list[int], number: Term) -> MappedOperand:
        return self._generic([], self._empty(loops, self.real), lambda _: number)

    def _generic(
        self, inputs: Sequence[MappedOperand], out: MappedOperand, body: Callable[..., Term]
    ) -> MappedOperand:
        """Write a `linalg.generic` that reduces the loops which its result lacks."""
        f, operands = self.f, [*inputs, out]
        loops = [*dict.fromkeys(loop for each in (out, *inputs) for loop in each.loops)]

        def named(some: Sequence[int]) -> str:
            return f"({listed([f'd{loops.index(loop)}' for loop in some])})"

        def typed(word: str, some: Sequence[MappedOperand]) -> str:
            terms = [each.term for each in some]
            return f"{word}({listed(terms)} : {listed([x.type for x in terms])})" * bool(some)

        maps = listed([f"affine_map<{named(loops)} -> {named(x.loops)}>" for x in operands])
        kinds = listed(['"parallel"' if loop in out.loops else '"reduction"' for loop in loops])
        result, elements = f.fresh(out.term.type), [f.fresh(x.term.item) for x in operands]
        f.lines += (
            f"{result} = linalg.generic {{indexing_maps = [{maps}], iterator_types = [{kinds}]}}",
            f"{typed('ins', inputs)} {typed('outs', [out])} {{",
            f"^bb0({listed([f'{each}: {each.type}' for each in elements])}):",
        )
        value = body(*elements)
        f.lines += f"linalg.yield {value} : {value.type}", f"}} -> {result.type}"
        return MappedOperand(result, out.loops)
