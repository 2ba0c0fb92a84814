"""IREE's attention op, as loops.

Each invocation takes one query and some columns of the result. It goes over the keys once, and
keeps a running maximum and a running sum, so no score is ever stored.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from xdsl.ir import Operation
from xdsl.rewriter import Rewriter

from vkrun.base.errors import printable
from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.ir.writer import FunctionWriter, Term, listed, shaped

FOR_THE_DEVICE = "vkrun.for_the_device"  # An attribute, by which a host program knows these loops.
_SCORE = "vkrun.score"  # It stands for the op's region, until that is put in its place.
_CPU_COLUMNS, _GPU_COLUMNS, _DYNAMIC_COLUMNS = 64, 32, 16  # The most for one invocation.
_KNOWN = {"indexing_maps", "decomposition_config", "lowering_config", "compilation_info"}
_KNOWN |= {"operandSegmentSizes", "op_name__"}  # MLIR adds the first, and xDSL the second.


class _MappedOperand(NamedTuple):
    """An operand, and the loop that goes along each of its dimensions."""

    term: Term
    loops: list[int]


def attention(f: FunctionWriter, op: Operation, *operands: Term, is_cpu: bool) -> list[Term]:
    """Verify an attention, which MLIR does not know, and write its loops."""
    for name in {*op.attributes, *op.properties} - _KNOWN:
        if "." not in name:  # The others are other dialects' annotations.
            raise ir.refusal(op, f"vkrun does not know its attribute {printable(name)}")
    maps = [ir.dimensions_of(each) for each in ir.get(op, "indexing_maps", ())]
    if len(operands) not in (5, 6) or len(op.results) > 1:
        raise ir.refusal(op, "it takes a query, a key, a value, a scale, maybe a mask, and outs")
    ranks = [len(each.shape) for each in operands]
    if [*map(len, maps)] != ranks or any(None in each for each in maps) or ranks[3]:
        raise ir.refusal(op, "each operand needs an indexing map with a loop for each dimension")
    arrays = [_MappedOperand(*each) for each in zip(operands, maps, strict=True)]  # type: ignore[arg-type]
    return _Attention(f, op, arrays, _CPU_COLUMNS if is_cpu else _GPU_COLUMNS).write()


class _Attention:
    """Writes the loops of one op."""

    def __init__(
        self, f: FunctionWriter, op: Operation, arrays: list[_MappedOperand], most_columns: int
    ) -> None:
        self.f, self.op = f, op
        self.query, self.key, self.value, self.scale, *self.masks, self.out = arrays
        self.real = "f64" if "f64" in (each.term.element for each in arrays) else "f32"
        self.static: dict[int, int] = {}
        self.sizes: dict[int, Term] = {}
        for array in arrays:
            for axis, loop in enumerate(array.loops):
                self._note_size(array.term, axis, loop)
        scored = {loop for x in (self.query, self.key, *self.masks) for loop in x.loops}
        reduced = [loop for loop in self.sizes if loop not in self.out.loops]
        columns = [x for x in self.out.loops if x in self.value.loops and x not in scored]
        self.tokens = [loop for loop in reduced if loop in self.value.loops]
        self.depths = [loop for loop in reduced if loop not in self.value.loops]
        in_masks = {loop for mask in self.masks for loop in mask.loops}
        if not (columns and self.tokens and self.depths) or in_masks.intersection(self.depths):
            raise ir.refusal(op, "its indexing maps are not those of an attention")
        if not all(ir.is_float(x.term.element) for x in arrays if x not in self.masks):
            raise ir.refusal(op, "all its operands but the mask must be floats")
        self.column = columns[-1]
        self.width = min(self.static.get(self.column, _DYNAMIC_COLUMNS), most_columns) or 1
        self.at = {loop: f.constant(0) for loop in self.sizes}  # Where each loop stands.

    def _note_size(self, array: Term, axis: int, loop: int) -> None:
        f, known = self.f, array.shape[axis]
        message = f"the operands disagree on the size of loop {loop}"
        if known != ir.DYNAMIC and self.static.get(loop, known) != known:
            raise ir.refusal(self.op, message)
        if loop in self.sizes and (known == ir.DYNAMIC or loop not in self.static):
            f.require(f.compare("eq", self.sizes[loop], f.size(array, axis)), message)
        if known != ir.DYNAMIC:
            self.static[loop] = known
        if known != ir.DYNAMIC or loop not in self.sizes:
            self.sizes[loop] = f.size(array, axis)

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
        self._store(self._converted(self._weighted_values(), out.element), target)
        f.lines.append("}")
        return [result] * len(self.op.results)

    def _weighted_values(self) -> Term:
        """Return this invocation's columns: the values, weighted by the softmax of the scores."""
        f, real = self.f, self.real
        zero = f.constant("0.0", real)
        lowest = f.constant("0xFFF0000000000000" if real == "f64" else "0xFF800000", real)

        def step(best: Term, total: Term, mixed: Term) -> list[Term]:
            score = self._score(lowest, zero)
            new_best = f.arith("maximumf", best, score)
            # While every score is minus infinity, a difference of two would be NaN.
            is_empty = f.let(f"arith.cmpf oeq, {new_best}, {lowest} : {real}", "i1")
            shift = f.select(is_empty, zero, new_best)
            decay, weight = (
                f.let(f"math.exp {f.arith('subf', x, shift)} {{{FOR_THE_DEVICE}}} : {real}", real)
                for x in (best, score)
            )
            values = self._read(self.value, self.column, self.width)
            kept = f.arith("mulf", mixed, self._splat(decay, self.width))
            mixed = self._fma(self._splat(weight, self.width), values, kept)
            return [new_best, f.arith("addf", f.arith("mulf", total, decay), weight), mixed]

        initial = [lowest, zero, self._splat(zero, self.width)]
        _, total, mixed = self._loops(self.tokens, 1, initial, step)
        is_masked_out = f.let(f"arith.cmpf oeq, {total}, {zero} : {real}", "i1")
        total = f.select(is_masked_out, f.constant("1.0", real), total)
        # The sums have been rounded many times, so a GPU need not correct their quotient.
        quotient = f"arith.divf {mixed}, {self._splat(total, self.width)} fastmath<arcp>"
        return f.let(f"{quotient} : {mixed.type}", mixed.type)

    def _score(self, lowest: Term, zero: Term) -> Term:
        f, real, last = self.f, self.real, self.depths[-1]
        width = math.gcd(self.static.get(last, 1), 16)

        def step(sums: Term) -> list[Term]:
            return [self._fma(*(self._read(x, last, width) for x in (self.query, self.key)), sums)]

        point = [self.at.get(loop, self.at[last]) for loop in range(max(self.at) + 1)]
        [sums] = self._loops(self.depths, width, [self._splat(zero, width)], step)
        product = f.let(f"vector.reduction <add>, {sums} : {sums.type} into {real}", real)
        score = f.arith("mulf", product, self._converted(self.scale.term, real))
        if self.op.regions and self.op.regions[0].blocks:
            given = [self._converted(score, self._region_type()), *point]
            types = f"({listed([each.type for each in given])}) -> {given[0].type}"
            score = f.let(f'"{_SCORE}"({listed(given)}) : {types}', given[0].type)
            score = self._converted(score, real)
        for mask, loops in self.masks:
            bias = f.load(mask, [self.at[loop] for loop in loops])
            if not ir.is_float(bias.type):
                bias = f.select(f.cast("trunci", bias, "i1"), zero, lowest)
            score = f.arith("addf", score, self._converted(bias, real))
        return score

    def _region_type(self) -> str:
        *_, end = ir.children_of(self.op) or [self.op]
        types = [str(each.type) for each in (*ir.body_of(self.op).args, *end.operands)]
        if len(types) != 2 or types[0] != types[1] or not ir.is_float(types[0]):
            raise ir.refusal(self.op, "its region must take one float, and yield one of that type")
        return types[0]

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

    def _transfer_attributes(self, array: _MappedOperand, loop: int, width: int) -> str:
        """Return the attributes of a transfer along one loop."""
        axes = [f"d{axis}" for axis in range(len(array.loops))]
        along = axes[array.loops.index(loop)] if loop in array.loops else 0
        fits = str(self.static.get(loop, 1) % width == 0 or along == 0).lower()
        return (
            f"{{in_bounds = [{fits}], permutation_map = affine_map<({listed(axes)}) -> ({along})>}}"
        )

    def _read(self, array: _MappedOperand, loop: int, width: int) -> Term:
        f, (term, loops) = self.f, array
        type_, padding = shaped("vector", [width], term.element), f.constant("0.0", term.element)
        place = f"{term}[{listed([self.at[each] for each in loops])}], {padding}"
        read = f"vector.transfer_read {place} {self._transfer_attributes(array, loop, width)}"
        return self._converted(f.let(f"{read} : {term.type}, {type_}", type_), self.real)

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

    def _converted(self, value: Term, element: str) -> Term:
        if value.element != element and ir.bits_of(value.element) == ir.bits_of(element):
            value = self.f.cast("extf", value, "f32")
        widens = ir.bits_of(element) > ir.bits_of(value.element)
        return self.f.cast("extf" if widens else "truncf", value, element)

    def _splat(self, scalar: Term, width: int) -> Term:
        type_ = shaped("vector", [width], scalar.type)
        return self.f.let(f"vector.broadcast {scalar} : {scalar.type} to {type_}", type_)

    def _fma(self, *terms: Term) -> Term:
        return self.f.let(f"vector.fma {listed(terms)} : {terms[0].type}", terms[0].type)


def inline_score_region(op: Operation, written: Operation) -> None:
    """Move an attention's region, which changes each score, into the loops written for it."""
    for place in ir.find(written, _SCORE):
        score, *point = place.operands
        for position in ir.find(op, "iree_linalg_ext.index"):
            if ir.get(position, "dim") not in range(len(point)):
                raise ir.refusal(position, "the attention around it has no such loop")
            Rewriter.replace_op(position, [], [point[ir.get(position, "dim")]])
        ir.replace_with_body(place, op, [score])
