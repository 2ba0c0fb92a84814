"""Random scalar and vector arithmetic. Each step guards its operands against undefined results."""

import ml_dtypes

from tests.compilers.mlir.helpers import DTYPES
from tests.compilers.mlir.random_programs.kernel_draft import KernelDraft, Value, bits_of

_TOTAL = ["addi", "subi", "muli", "andi", "ori", "xori", "minsi", "minui", "maxsi", "maxui"]
_DIVISIONS = ["divsi", "divui", "remsi", "remui", "ceildivsi", "ceildivui", "floordivsi"]
_ORDERS = ["eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge"]
_FLOAT_ORDERS = ["ord", "uno", *(a + b for a in "ou" for b in ("eq", "ne", "lt", "le", "gt", "ge"))]
_ROUNDINGS = ["absf", "floor", "ceil", "round", "roundeven", "trunc"]
_FUNCTIONS = [
    *("sqrt", "rsqrt", "cbrt", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p"),
    *("tanh", "sinh", "cosh", "asinh", "acosh", "atanh", "asin", "acos", "atan", "erf"),
]


def make(seeds, wide):
    return Expressions(seeds, wide).batch()


class Arithmetic(KernelDraft):
    def pair(self, element):
        return self.value(element), self.value(element)

    def op_integer_binary(self, element=None):
        self.keep(self.apply(f"arith.{self.pick(_TOTAL)}", *self.pair(element or self.integer)))

    def op_integer_division(self, element=None):
        a, b = self.pair(element or self.integer)
        if a.element != "i1":
            for bad in (0, -1):
                b = self.select(self.compare("ne", b, bad), b, self.pick([1, 2, 3, -5]))
            self.keep(self.apply(f"arith.{self.pick(_DIVISIONS)}", a, b))

    def op_integer_shift(self, element=None):
        a, b = self.pair(element or self.integer)
        most = self.pick([7, 63]) if a.element == "index" else bits_of(a.element) - 1
        b = self.apply("arith.andi", b, self.constant(a.element, a.shape, most))
        self.keep(self.apply(self.pick(["arith.shli", "arith.shrsi", "arith.shrui"]), a, b))

    def op_integer_bits(self):
        name = self.pick(["absi", "ctlz", "cttz", "ctpop"])
        self.keep(self.apply(f"math.{name}", self.value(self.integer)))

    def op_integer_extended(self):
        (a, b), name = self.pair(self.integer), self.fresh()
        op = self.pick(["addui", "mului", "mulsi"] if a.element != "i1" else ["addui"])
        second = Value(f"{name}#1", "i1" if op == "addui" else a.element, a.shape)
        types = f"{a.type}, {second.type}" if op == "addui" else a.type
        self.lines.append(f"{name}:2 = arith.{op}_extended {a}, {b} : {types}")
        self.keep(a._replace(name=f"{name}#0"))
        self.keep(second)

    def op_integer_comparison(self, element=None):
        a, b = self.pair(element or self.integer)
        self.keep(condition := self.compare(self.pick(_ORDERS), a, b))
        self.keep(self.select(condition, *self.pair(a.element)))

    def op_integer_cast(self):
        value = self.value(self.integer)
        for element in (self.pick(self.integers), self.integer):
            if element != value.element:
                widens = bits_of(element) > bits_of(value.element)
                name = self.pick(["extsi", "extui"]) if widens else "trunci"
                self.keep(value := self.cast(name, value, element))

    def op_integer_index(self):
        steps = self.op_integer_binary, self.op_integer_comparison, self.op_integer_division
        steps += self.op_integer_binary, self.op_integer_shift
        for _ in range(self.number(1, 3)):
            self.pick(steps)("index")
        name = self.pick(["index_cast", "index_castui"])
        narrow = self.cast(name, self.value("index"), self.pick(["i8", "i16"]))
        self.record(self.cast(self.pick(["index_cast", "index_castui"]), narrow))

    def op_integer_affine(self):
        def expression(depth):
            if not depth:
                return self.pick(["i", "i", "j", self.number(-3, 3)])
            inner, divisor = expression(depth - 1), self.number(1, 5)
            return self.pick(
                [
                    f"({inner} {self.pick('+-')} {expression(self.number(0, depth - 1))})",
                    f"({inner} {self.pick(['floordiv', 'ceildiv', 'mod'])} {divisor})",
                    f"({inner} * {self.number(-4, 4)})",
                    f"({inner} + (({inner} floordiv {divisor}) * {divisor} - 1))",
                ]
            )

        i, j = (self.apply("arith.subi", self.small_index(40), self.index(20)) for _ in "ij")
        op = self.pick(["apply", "apply", "min", "max"])
        results = ", ".join(expression(self.number(1, 3)) for _ in range(1 + (op != "apply")))
        text = f"affine.{op} affine_map<(i)[j] -> ({results})>({i})[{j}]"
        self.record(Value(self.emit(text), "index"))

    def op_float_binary(self):
        for _ in range(2):
            name = self.pick(["addf", "subf", "mulf"] * 3 + ["minimumf", "maximumf"])
            self.keep(self.apply(f"arith.{name}", *self.pair(self.float)))

    def op_float_unary(self):
        name = self.pick(["arith.negf"] * 2 + [f"math.{each}" for each in _ROUNDINGS])
        self.keep(self.apply(name, self.value(self.float)))

    def op_float_exact(self):
        a, b = self.pair(self.float)
        name = self.pick(["math.fma", "math.fma", "math.copysign", "arith.remf"])
        if name == "math.copysign":
            b = self.select(self.compare("ord", b, b), b, 1)  # The sign of a NaN is open.
        others = [self.value(self.float)] if name == "math.fma" else []
        self.keep(self.apply(name, a, b, *others))

    def op_float_inexact(self):
        """These have a tolerance, or may give either zero, so nothing uses their results."""
        (a, b), epsilon = self.pair(self.float), float(ml_dtypes.finfo(DTYPES[self.float]).eps)
        if self.chance():
            name = self.pick(["divf", "divf", "minnumf", "maxnumf"])
            self.record(self.apply(f"arith.{name}", a, b), 2.5 * epsilon * (name == "divf"))
        else:
            name = self.pick(_FUNCTIONS)
            self.record(self.apply(f"math.{name}", a), max(4 * epsilon, 1e-4))

    def op_float_comparison(self):
        a, b = self.pair(self.float)
        if self.chance(0.2):
            name = self.pick(["isnan", "isinf", "isfinite"])
            condition = self.apply(f"math.{name}", a)._replace(element="i1")
        else:
            condition = self.compare(self.pick(_FLOAT_ORDERS), a, b)
        self.keep(condition)
        self.keep(self.select(condition, *((a, b) if self.chance() else self.pair(self.float))))

    def op_float_cast(self):
        value = self.value(self.float)
        for element in (self.pick(self.floats), self.float):
            if bits_of(element) != bits_of(value.element):
                name = "extf" if bits_of(element) > bits_of(value.element) else "truncf"
                self.keep(value := self.cast(name, value, element))

    def op_float_from_integer(self):
        name = self.pick(["sitofp", "uitofp"])
        self.keep(self.cast(name, self.value(self.integer), self.float))

    def op_float_and_back(self):
        """A driver may take the two conversions for none. A small integer is sure to fit again."""
        if self.integer in ("i32", "i64") and self.float != "f16":
            a = self.value(self.integer)
            half = self.apply("arith.shrsi", a, self.constant(a.element, a.shape, 1))
            self.keep(self.cast("fptosi", self.cast("sitofp", half, self.float), self.integer))

    def op_float_to_integer(self):
        a, is_signed = self.value(self.float), self.chance()
        if self.integer != "i1":
            limit = min(
                2.0 ** (bits_of(self.integer) - is_signed), 65504 if a.element == "f16" else 1e30
            )
            below = self.compare("olt", a, limit)
            fits = self.apply(
                "arith.andi", below, self.compare("ogt", a, -limit if is_signed else -1)
            )
            name = "fptosi" if is_signed else "fptoui"
            self.keep(self.cast(name, self.select(fits, a, 2.5), self.integer))

    def op_float_bits(self):
        a, integer = self.value(self.float), f"i{bits_of(self.float)}"
        self.keep(self.cast("bitcast", self.select(self.compare("ord", a, a), a, 1), integer))
        self.record(self.cast("bitcast", self.value(integer), self.float))


class Expressions(Arithmetic):
    """Two steps on one kind of number. These are quick, so many can be tried."""

    shapes = (*[()] * 7, (2,), (4,))

    def write_program(self):
        self.steps(2, self.pick(["op_float", "op_float", "op_integer"]))
