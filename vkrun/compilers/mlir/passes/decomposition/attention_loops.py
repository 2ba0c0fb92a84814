"""An attention as loops, which is how small ones run, and those in a kernel or in a host program.

Each invocation takes one query and some columns of the result. It goes over the keys once, and
keeps a running maximum and a running sum, so no score is ever stored.
"""

import math
from collections.abc import Sequence
from typing import Any

from xdsl.ir import Operation

from vkrun.compilers.mlir.ir.writer import FunctionWriter, Term, listed, shaped
from vkrun.compilers.mlir.passes.decomposition.attention import AttentionWriter, MappedOperand

_CPU_COLUMNS, _GPU_COLUMNS, _DYNAMIC_COLUMNS = 64, 32, 16  # The most for one invocation.


def attention(f: FunctionWriter, op: Operation, *operands: Term, is_cpu: bool) -> list[Term]:
    """Write the loops of an attention."""
    return _AttentionLoops(f, op, operands, _CPU_COLUMNS if is_cpu else _GPU_COLUMNS).write()


class _AttentionLoops(AttentionWriter):
    """Writes the loops of one op."""

    def __init__(
        self, f: FunctionWriter, op: Operation, operands: Sequence[Term], most_columns: int
    ) -> None:
        super().__init__(f, op, operands)
        self.column = self.columns[-1]
        self.width = min(self.static.get(self.column, _DYNAMIC_COLUMNS), most_columns) or 1
        self.at = {loop: f.constant(0) for loop in self.sizes}  # Where each loop stands.

    def write(self) -> list[Term]:
        f, (out, loops) = self.f, self.out
        counts = self.sizes | {
            self.column: f.arith("ceildivsi", self.sizes[self.column], self.width)
        }
        self.at |= {loop: f.fresh("index") for loop in loops}
        point, bounds = (listed([each[loop] for loop in loops]) for each in (self.at, counts))
        result, target = f.fresh(out.type), f.fresh(out.type) if self.op.results else out
        head = f"scf.forall ({point}) in ({bounds})"
        shared = f"{result} = {head} shared_outs({target} = {out}) -> ({out.type})"
        f.lines.append(f"{shared if self.op.results else head} {{")
        self.at[self.column] = f.arith("muli", self.at[self.column], self.width)
        self._store(self.converted(self._weighted_values(), out.element), target)
        f.lines.append("}")
        return [result] * len(self.op.results)

    def _weighted_values(self) -> Term:
        """Return this invocation's columns: the values, weighted by the softmax of the scores."""
        f = self.f

        def step(best: Term, total: Term, mixed: Term) -> list[Term]:
            score = self._score()
            new_best = f.arith("maximumf", best, score)
            decay, weight = (self.weight_of(x, new_best) for x in (best, score))
            values = self._read(self.value, self.column, self.width)
            kept = f.arith("mulf", mixed, self._splat(decay, self.width))
            mixed = self._fma(self._splat(weight, self.width), values, kept)
            return [new_best, f.arith("addf", f.arith("mulf", total, decay), weight), mixed]

        initial = [self.lowest, self.zero, self._splat(self.zero, self.width)]
        _, total, mixed = self._loops(self.tokens, 1, initial, step)
        total = self.divisor_of(total)
        # The sums have been rounded many times, so a GPU need not correct their quotient.
        quotient = f"arith.divf {mixed}, {self._splat(total, self.width)} fastmath<arcp>"
        return f.let(f"{quotient} : {mixed.type}", mixed.type)

    def _score(self) -> Term:
        f, real, last = self.f, self.real, self.depths[-1]
        width = math.gcd(self.static.get(last, 1), 16)

        def step(sums: Term) -> list[Term]:
            return [self._fma(*(self._read(x, last, width) for x in (self.query, self.key)), sums)]

        point = [self.at.get(loop, self.at[last]) for loop in range(max(self.at) + 1)]
        [sums] = self._loops(self.depths, width, [self._splat(self.zero, width)], step)
        product = f.let(f"vector.reduction <add>, {sums} : {sums.type} into {real}", real)
        biases = [f.load(mask, [self.at[loop] for loop in loops]) for mask, loops in self.masks]
        return self.score_of(product, point, biases)

    def _loops(self, loops: list[int], step: int, initial: Sequence[Term], body: Any) -> list[Term]:
        """Write nested loops, the innermost with this step, and return the values that they carry.

        `body` takes the carried values, and gives the next.
        """
        if not loops:
            return list(body(*initial))

        def inner(counter: Term, carried: list[Term]) -> list[Term]:
            self.at[loops[0]] = counter
            return self._loops(loops[1:], step, carried, body)

        return self.f.fold(self.sizes[loops[0]], 1 if loops[1:] else step, initial, inner)

    def _transfer_attributes(self, array: MappedOperand, loop: int, width: int) -> str:
        """Return the attributes of a transfer along one loop."""
        axes = [f"d{axis}" for axis in range(len(array.loops))]
        along = axes[array.loops.index(loop)] if loop in array.loops else 0
        fits = str(self.static.get(loop, 1) % width == 0 or along == 0).lower()
        return (
            f"{{in_bounds = [{fits}], permutation_map = affine_map<({listed(axes)}) -> ({along})>}}"
        )

    def _read(self, array: MappedOperand, loop: int, width: int) -> Term:
        f, (term, loops) = self.f, array
        type_, padding = shaped("vector", [width], term.element), f.constant("0.0", term.element)
        place = f"{term}[{listed([self.at[each] for each in loops])}], {padding}"
        read = f"vector.transfer_read {place} {self._transfer_attributes(array, loop, width)}"
        return self.converted(f.let(f"{read} : {term.type}, {type_}", type_), self.real)

    def _store(self, columns: Term, target: Term) -> None:
        f, loops = self.f, self.out.loops
        at, how = (
            listed([self.at[x] for x in loops]),
            self._transfer_attributes(self.out, self.column, self.width),
        )
        if not self.op.results:
            types = f"{columns.type}, {target.type}"
            f.do(f"vector.transfer_write {columns}, {target}[{at}] {how} : {types}")
            return
        length: object = self.width
        if self.static.get(self.column, 1) % self.width:
            left = f.arith("subi", self.sizes[self.column], self.at[self.column])
            length = f.arith("minsi", left, self.width)
        sizes = [length if loop == self.column else 1 for loop in loops]
        type_ = shaped("tensor", ["?" if isinstance(x, Term) else x for x in sizes], target.element)
        where = f"{target}[{at}] [{listed(sizes)}] [{listed([1] * len(loops))}]"
        old = f.let(f"tensor.extract_slice {where} : {target.type} to {type_}", type_)
        start = f"{old}[{listed([f.constant(0)] * len(loops))}]"
        new = f.let(
            f"vector.transfer_write {columns}, {start} {how} : {columns.type}, {type_}", type_
        )
        insertion = f"tensor.parallel_insert_slice {new} into {where} : {type_} into {target.type}"
        f.lines.append(f"scf.forall.in_parallel {{ {insertion} }}")

    def _splat(self, scalar: Term, width: int) -> Term:
        type_ = shaped("vector", [width], scalar.type)
        return self.f.let(f"vector.broadcast {scalar} : {scalar.type} to {type_}", type_)

    def _fma(self, *terms: Term) -> Term:
        return self.f.let(f"vector.fma {listed(terms)} : {terms[0].type}", terms[0].type)
