"""Random graphs of a model's layers, large enough for every schedule. All their sums are exact."""

import numpy as np

from tests.compilers.mlir.helpers import small_integers
from tests.compilers.mlir.models import ModelWriter
from tests.compilers.mlir.random_programs.drafting import Batch, Draft, copies_of

SIZES = [1, 2, 7, 12, 16, 33, 40, 64, 70, 128, 131]
CLAMP = """%low = arith.constant -5.0 : f32
%high = arith.constant 7.0 : f32
%above = arith.maximumf %x0, %low : f32
%y = arith.minimumf %above, %high : f32"""


def make(seeds, wide):
    [seed], draft = seeds, Layers()
    draft.random.seed(seed)
    draft.values.append(draft.given((draft.pick(SIZES), draft.pick(SIZES))))
    draft.steps(draft.number(3, 7))
    result = (
        draft.w.with_number("addf", draft.values[-1], 1) if draft.chance() else draft.values[-1]
    )
    empty = np.zeros(result.shape, "f4")
    return Batch(draft.w.text(result), copies_of(draft.arrays), results=(empty,))


class Layers(Draft):
    """Every value is a matrix of small whole numbers."""

    def __init__(self):
        super().__init__()
        self.w, self.values, self.arrays = ModelWriter(), [], []

    def given(self, shape, element="f32"):
        array = small_integers(self.number(0, 999), shape, f"f{int(element[1:]) // 8}")
        if self.chance(0.3):
            return self.w.weights(array)
        self.arrays.append(array)
        return self.w.argument(shape, element)

    def take(self):
        return self.values[-1] if self.chance(0.7) else self.pick(self.values)

    def like(self, shape):
        return self.pick([x for x in self.values if x.shape == shape] or [self.given(shape)])

    def add(self, value):
        self.values.append(self.w.each(CLAMP, value))

    def op_linear(self):
        x = self.take()
        self.add(self.w.linear(x, self.given((self.pick(SIZES), x.shape[1]))))

    def op_product(self):
        x, n, element = self.take(), self.pick(SIZES), self.pick(["f32", "f16"])
        a, b, out = (self.pick([each, each[::-1]]) for each in ("mk", "kn", "mn"))
        sizes = dict(zip(a, x.shape, strict=True), n=n)
        shapes = [tuple(sizes[loop] for loop in each) for each in (b, out)]
        start = (
            self.w.filled(shapes[1], 1.0)
            if self.chance()
            else self.w.each(CLAMP, self.like(shapes[1]))
        )
        operands = self.w.cast(x, element), self.given(shapes[0], element), start
        self.add(self.w.contract(f"{a},{b}->{out}", *operands))

    def op_convolution(self):
        x, width, stride = self.take(), self.number(1, 5), self.number(1, 2)
        length = (x.shape[1] - min(width, x.shape[1])) // stride + 1
        filters = self.given((self.pick(SIZES), x.shape[0], min(width, x.shape[1])))
        zeros = self.w.filled((filters.shape[0], length), 0.0)
        self.add(self.w.contract(f"c;x * {stride} + i,fci->fx", x, filters, zeros))

    def op_neighbours(self):
        x, border = self.take(), self.number(1, 2)
        shape, padded = [n + 2 * border - 2 for n in x.shape], self.w.padded(x, border, 3.0)
        operands = padded, self.given((3, 3)), self.w.filled(shape, 0.0)
        self.add(self.w.contract("y + i;x + j,ij->yx", *operands))

    def op_elementwise(self):
        x = self.take()
        other = self.like(x.shape) if self.chance() else self.given(x.shape[1:])
        self.add(self.w.binary(self.pick(["addf", "mulf"]), x, other))

    def op_normalise(self):
        x = self.take()
        for _ in range(self.number(1, 2)):
            x = self.w.binary("subf", x, self.w.each(CLAMP, self.w.row_sums(x)))
        self.add(self.w.binary("addf", x, self.like(x.shape)) if self.chance() else x)

    def op_attention(self):
        self.op_linear()
        for _ in range(self.number(0, 2)):
            self.pick([self.op_elementwise, self.op_normalise])()
        self.op_linear()

    def op_columns(self):
        x, body = self.take(), "%y = arith.maximumf %x0, %x1 : f32"
        best = self.w.generic("ij->j", [x], self.w.filled(x.shape[1:], -9.0), body)
        self.add(self.w.binary("subf", x, best))

    def op_transpose(self):
        self.values.append(self.w.transposed(self.take()))

    def op_reshape(self):
        x = self.take()
        flat = self.w.let(
            f"tensor.collapse_shape {x.name} [[0, 1]] : {x.type} into {{T}}", [np.prod(x.shape)]
        )
        sizes = f"output_shape {[*x.shape[::-1]]} : {flat.type} into {{T}}"
        self.values.append(
            self.w.let(f"tensor.expand_shape {flat.name} [[0, 1]] {sizes}", x.shape[::-1])
        )

    def op_concatenate(self):
        a = self.take()
        b = self.like(a.shape)
        op = f"tensor.concat dim(1) {a.name}, {b.name} : ({a.type}, {b.type}) -> {{T}}"
        self.values.append(self.w.let(op, (a.shape[0], 2 * a.shape[1])))
