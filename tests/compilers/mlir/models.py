"""Writing small models in the style of torch-mlir's exports: one linalg op for each step."""

import re
from typing import NamedTuple

from tests.compilers.mlir.helpers import DTYPES, shaped


class Tensor(NamedTuple):
    name: str
    shape: tuple
    element: str

    @property
    def type(self):
        return shaped("tensor", self.shape, self.element)


class ModelWriter:
    """A body names its operands %x0, %x1 and so on, its result %y, and that one's type {t}."""

    def __init__(self):
        self.arguments, self.lines, self.blobs, self._shared = [], [], {}, {}

    def text(self, result):
        arguments = ", ".join(f"{each.name}: {each.type}" for each in self.arguments)
        lines = f"func.func @main({arguments}) -> {result.type} {{", *self.lines
        blobs = ",\n".join(
            f'{name}: "0x04000000{x.hex().upper()}"' for name, x in self.blobs.items()
        )
        section = f"{{-#\ndialect_resources: {{\nbuiltin: {{\n{blobs}\n}}\n}}\n#-}}\n" * bool(blobs)
        return "\n".join([*lines, f"return {result.name} : {result.type}", "}", section])

    def let(self, op, shape, element="f32"):
        result = Tensor(f"%v{len(self.lines)}", tuple(shape), element)
        self.lines.append(f"{result.name} = {op.replace('{T}', result.type)}")
        return result

    def argument(self, shape, element="f32"):
        self.arguments.append(Tensor(f"%arg{len(self.arguments)}", tuple(shape), element))
        return self.arguments[-1]

    def weights(self, array):
        [element] = (name for name, dtype in DTYPES.items() if dtype == array.dtype)
        self.blobs[name := f"weights.{len(self.blobs)}"] = array.tobytes()
        return self.let(f"arith.constant dense_resource<{name}> : {{T}}", array.shape, element)

    def _once(self, op, shape, element):
        """The exporter shares equal fills and empty tensors."""
        if (key := (op, tuple(shape), element)) not in self._shared:
            self._shared[key] = self.let(*key)
        return self._shared[key]

    def empty(self, shape, element="f32"):
        return self._once("tensor.empty() : {T}", shape, element)

    def filled(self, shape, value, element="f32"):
        number, empty = (
            self._once(f"arith.constant {value} : {element}", (), element),
            self.empty(shape, element),
        )
        fill = f"linalg.fill ins({number.name} : {element}) outs({empty.name} : {{T}}) -> {{T}}"
        return self._once(fill, shape, element)

    def generic(self, spec, inputs, out, body):
        """`spec` is as for einsum, with `;` between indices that are more than a letter."""
        operands = re.split(",|->", spec)
        loops = dict.fromkeys(re.findall("[a-z]", operands[-1] + spec))
        results = (", ".join(each.split(";") if ";" in each else each) for each in operands)
        maps = ", ".join(f"affine_map<({', '.join(loops)}) -> ({each})>" for each in results)
        kinds = ", ".join('"parallel"' if x in operands[-1] else '"reduction"' for x in loops)
        names, types = (", ".join(getattr(x, key) for x in inputs) for key in ("name", "type"))
        block = ", ".join(f"%x{n}: {x.element}" for n, x in enumerate([*inputs, out]))
        op = (
            f"linalg.generic {{indexing_maps = [{maps}], iterator_types = [{kinds}]}} "
            f"ins({names} : {types}) outs({out.name} : {{T}}) {{\n^bb0({block}):\n"
            f"{body.replace('{t}', out.element)}\nlinalg.yield %y : {out.element}\n}} -> {{T}}"
        )
        return self.let(op, out.shape, out.element)

    def contract(self, spec, a, b, out):
        widened = (f"%w{n} = arith.extf %x{n} : {a.element} to {{t}}\n" for n in range(2))
        start, x = ("".join(widened), "%w") if a.element != out.element else ("", "%x")
        body = f"{start}%p = arith.mulf {x}0, {x}1 : {{t}}\n%y = arith.addf %x2, %p : {{t}}"
        return self.generic(spec, [a, b], out, body)

    def each(self, body, first, *others, element=None):
        """An elementwise op on matrices. A column or a row is broadcast."""
        indices = (
            "j" if len(x.shape) == 1 else "i0" if x.shape[1] == 1 else "ij"
            for x in (first, *others)
        )
        out = self.empty(first.shape, element or first.element)
        return self.generic(f"{','.join(indices)}->ij", [first, *others], out, body)

    def binary(self, name, a, b):
        return self.each(f"%y = arith.{name} %x0, %x1 : {{t}}", a, b)

    def with_number(self, name, x, number):
        """The exporter leaves Python's floats in f64."""
        narrowed = "%c = arith.truncf %d : f64 to {t}" if x.element != "f64" else ""
        body = f"%d = arith.constant {number:e} : f64\n{narrowed}\n"
        return self.each(f"{body}%y = arith.{name} %x0, %{'c' if narrowed else 'd'} : {{t}}", x)

    def cast(self, x, element):
        name = "extf" if element > x.element else "truncf"
        body = f"%y = arith.{name} %x0 : {x.element} to {element}"
        return x if element == x.element else self.each(body, x, element=element)

    def row_sums(self, x):
        zeros = self.filled((x.shape[0], 1), 0.0, x.element)
        return self.generic("ij->i0", [x], zeros, "%y = arith.addf %x0, %x1 : {t}")

    def transposed(self, x):
        out = self.empty(x.shape[::-1], x.element)
        operands = f"ins({x.name} : {x.type}) outs({out.name} : {{T}})"
        op = f"linalg.transpose {operands} permutation = [1, 0]"
        return self.let(op, out.shape, x.element)

    def padded(self, x, amount, value=0.0):
        """The last two axes, as before a convolution."""
        amounts = [0] * (len(x.shape) - 2) + [amount] * 2
        number = self._once(f"arith.constant {value} : {x.element}", (), x.element)
        point = ", ".join(f"%p{axis}: index" for axis in range(len(x.shape)))
        body = f"{{\n^bb0({point}):\ntensor.yield {number.name} : {x.element}\n}}"
        op = f"tensor.pad {x.name} low{amounts} high{amounts} {body} : {x.type} to {{T}}"
        return self.let(op, [n + 2 * a for n, a in zip(x.shape, amounts, strict=True)], x.element)

    def linear(self, x, weights):
        b, zeros = self.transposed(weights), self.filled((x.shape[0], weights.shape[0]), 0.0)
        op = (
            f"linalg.matmul ins({x.name}, {b.name} : {x.type}, {b.type}) outs({zeros.name} : {{T}})"
        )
        return self.let(f"{op} -> {{T}}", zeros.shape)

    def gelu(self, x):
        scaled = self.with_number("divf", x, 2**0.5)
        erf = self.with_number("addf", self.each("%y = math.erf %x0 : {t}", scaled), 1)
        return self.binary("mulf", x, self.with_number("mulf", erf, 0.5))

    def softmax(self, x):
        lowest = self.filled(x.shape[:1], "0xFF800000")
        best = self.generic("ij->i", [x], lowest, "%y = arith.maximumf %x0, %x1 : {t}")
        sizes = f"output_shape [{x.shape[0]}, 1] : {best.type} into {{T}}"
        column = self.let(f"tensor.expand_shape {best.name} [[0, 1]] {sizes}", (x.shape[0], 1))
        powers = self.each("%y = math.exp %x0 : {t}", self.binary("subf", x, column))
        return self.binary("divf", powers, self.row_sums(powers))

    def layernorm(self, x, statistics="f64"):
        def mean(x):
            return self.with_number("divf", self.row_sums(x), x.shape[1])

        wide = self.cast(x, statistics)
        centred = self.binary("subf", wide, mean(wide))
        variance = self.cast(mean(self.binary("mulf", centred, centred)), "f32")
        factor = self.each("%y = math.rsqrt %x0 : {t}", self.with_number("addf", variance, 1e-5))
        return self.binary("mulf", self.binary("subf", x, mean(x)), factor)

    def embedding(self, tokens, table):
        body = f"""%row = arith.index_cast %x0 : {tokens.element} to index
            %rows = arith.constant {table.shape[0]} : index
            %column = linalg.index 1 : index
            %exists = arith.cmpi ult, %row, %rows : index
            cf.assert %exists, "no such token"
            %y = tensor.extract {table.name}[%row, %column] : {table.type}"""
        return self.generic("i->ij", [tokens], self.empty((*tokens.shape, table.shape[1])), body)
