"""IREE's attention op: its operands and its loops, and what it does to each score."""

from collections.abc import Sequence
from typing import NamedTuple

from xdsl.ir import Operation
from xdsl.rewriter import Rewriter

from vkrun.base.errors import printable
from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.ir.writer import FunctionWriter, Term, listed

FOR_THE_DEVICE = "vkrun.for_the_device"  # An attribute, by which a host program knows these loops.
_SCORE = "vkrun.score"  # It stands for the op's region, until that is put in its place.
_KNOWN = {"indexing_maps", "decomposition_config", "lowering_config", "compilation_info"}
_KNOWN |= {"operandSegmentSizes", "op_name__"}  # MLIR adds the first, and xDSL the second.


class MappedOperand(NamedTuple):
    """An operand, and the loop that goes along each of its dimensions."""

    term: Term
    loops: list[int]


def _verified(op: Operation, operands: Sequence[Term]) -> list[MappedOperand]:
    """Return the operands of an attention, which MLIR does not know and so has not verified."""
    for name in {*op.attributes, *op.properties} - _KNOWN:
        if "." not in name:  # The others are other dialects' annotations.
            raise ir.refusal(op, f"vkrun does not know its attribute {printable(name)}")
    maps = [ir.dimensions_of(each) for each in ir.get(op, "indexing_maps", ())]
    if len(operands) not in (5, 6) or len(op.results) > 1:
        raise ir.refusal(op, "it takes a query, a key, a value, a scale, maybe a mask, and outs")
    ranks = [len(each.shape) for each in operands]
    if [*map(len, maps)] != ranks or any(None in each for each in maps) or ranks[3]:
        raise ir.refusal(op, "each operand needs an indexing map with a loop for each dimension")
    return [MappedOperand(*each) for each in zip(operands, maps, strict=True)]  # type: ignore[arg-type]


class AttentionWriter:
    """What each way to write an attention starts from."""

    def __init__(self, f: FunctionWriter, op: Operation, operands: Sequence[Term]) -> None:
        arrays = _verified(op, operands)
        self.f, self.op = f, op
        self.query, self.key, self.value, self.scale, *self.masks, self.out = arrays
        self.real = "f64" if "f64" in (each.term.element for each in arrays) else "f32"
        self.static: dict[int, int] = {}
        self.sizes: dict[int, Term] = {}
        for array in arrays:
            for axis, loop in enumerate(array.loops):
                self._note_size(array.term, axis, loop)
        scored = {loop for x in (self.query, self.key, *self.masks) for loop in x.loops}
        self.rows = [loop for loop in self.out.loops if loop in scored]
        reduced = [loop for loop in self.sizes if loop not in self.out.loops]
        self.columns = [x for x in self.out.loops if x in self.value.loops and x not in scored]
        self.tokens = [loop for loop in reduced if loop in self.value.loops]
        self.depths = [loop for loop in reduced if loop not in self.value.loops]
        in_masks = {loop for mask in self.masks for loop in mask.loops}
        if not (self.columns and self.tokens and self.depths) or in_masks.intersection(self.depths):
            raise ir.refusal(op, "its indexing maps are not those of an attention")
        if not all(ir.is_float(x.term.element) for x in arrays if x not in self.masks):
            raise ir.refusal(op, "all its operands but the mask must be floats")
        self.zero = f.constant("0.0", self.real)
        self.lowest = f.constant(
            "0xFFF0000000000000" if self.real == "f64" else "0xFF800000", self.real
        )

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

    def score_of(self, product: Term, point: Sequence[Term], biases: Sequence[Term]) -> Term:
        """Apply the scale, the region and the mask to a query times a key, at one point."""
        f, real = self.f, self.real
        score = f.arith("mulf", product, self.converted(self.scale.term, real))
        if self.op.regions and self.op.regions[0].blocks:
            given = [self.converted(score, self._region_type()), *point]
            types = f"({listed([each.type for each in given])}) -> {given[0].type}"
            score = f.let(f'"{_SCORE}"({listed(given)}) : {types}', given[0].type)
            score = self.converted(score, real)
        for bias in biases:
            if not ir.is_float(bias.type):
                bias = f.select(f.cast("trunci", bias, "i1"), self.zero, self.lowest)
            score = f.arith("addf", score, self.converted(bias, real))
        return score

    def weight_of(self, score: Term, best: Term) -> Term:
        """Return `exp(score - best)`. While both are minus infinity, that is 0 and not NaN."""
        f, real = self.f, self.real
        is_empty = f.let(f"arith.cmpf oeq, {best}, {self.lowest} : {real}", "i1")
        difference = f.arith("subf", score, f.select(is_empty, self.zero, best))
        return f.let(f"math.exp {difference} {{{FOR_THE_DEVICE}}} : {real}", real)

    def divisor_of(self, total: Term) -> Term:
        """Return the sum of a row's weights, or 1 if the mask has left none."""
        is_masked_out = self.f.let(f"arith.cmpf oeq, {total}, {self.zero} : {self.real}", "i1")
        return self.f.select(is_masked_out, self.f.constant("1.0", self.real), total)

    def _region_type(self) -> str:
        *_, end = ir.children_of(self.op) or [self.op]
        types = [str(each.type) for each in (*ir.body_of(self.op).args, *end.operands)]
        if len(types) != 2 or types[0] != types[1] or not ir.is_float(types[0]):
            raise ir.refusal(self.op, "its region must take one float, and yield one of that type")
        return types[0]

    def converted(self, value: Term, element: str) -> Term:
        """Return a float, or a vector of them, in another width."""
        if value.element != element and ir.bits_of(value.element) == ir.bits_of(element):
            value = self.f.cast("extf", value, "f32")
        widens = ir.bits_of(element) > ir.bits_of(value.element)
        return self.f.cast("extf" if widens else "truncf", value, element)


def inline_score_region(op: Operation, written: Operation) -> None:
    """Move an attention's region, which changes each score, into the loops written for it."""
    for place in ir.find(written, _SCORE):
        score, *point = place.operands
        for position in ir.find(op, "iree_linalg_ext.index"):
            if ir.get(position, "dim") not in range(len(point)):
                raise ir.refusal(position, "the attention around it has no such loop")
            Rewriter.replace_op(position, [], [point[ir.get(position, "dim")]])
        ir.replace_with_body(place, op, [score])
