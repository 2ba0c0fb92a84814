"""A kernel in which each invocation reads edge values from its row, and logs all that it makes."""

import math
from typing import NamedTuple

import ml_dtypes
import numpy as np

from tests.compilers.mlir.helpers import DTYPES, kernel, shaped
from tests.compilers.mlir.random_programs.drafting import Batch, Draft, copies_of, listed

THREADS, GROUPS = 8, 2
INPUTS = 32  # The first columns of each row. The log follows them.
ROWS = THREADS * GROUPS
_INDICES = [0, 1, 2, 3, 5, 16, -1, -6, 1000, 2**20, 2**31 - 1, -(2**31), 2**32, 3 * 10**12]


class Value(NamedTuple):
    name: str
    element: str
    shape: tuple = ()

    def __str__(self):
        return self.name

    @property
    def type(self):
        return self.like(self.element)

    def like(self, element):
        return shaped("vector", self.shape, element) if self.shape else element


class Logged(NamedTuple):
    seed: int
    element: str
    columns: slice
    tolerance: float | None  # None asks for the same bits, except that all NaNs are alike.
    line: str


def is_float(element):
    return element[0] in "fb"


def bits_of(element):
    return int(element.lstrip("bfi"))


def edge_values(element):
    if element == "i1":
        return [0, 1]
    if not is_float(element):
        bits = bits_of(element)
        ends = [1 << n for n in (7, 8, 11, 15, 16, 24, 31, 32, 53, 63) if n < bits]
        near = [sign * (end + step) for end in ends for step in (-1, 0, 1) for sign in (1, -1)]
        return [x for x in (*[0, 1, -1, 2, 3, -7] * 3, *near) if abs(x + 0.5) < 1 << bits - 1]
    info = ml_dtypes.finfo(DTYPES[element])
    epsilon, largest = float(info.eps), float(info.max)
    sizes = [0.0, 0.0, 1.0, 1.0, 0.5, 1.5, 2.0, 2.5, 3.0, 0.1, 1 / 3, 41.0, 127.0, 255.0, 256.5]
    sizes += [1 + epsilon, 1 - epsilon / 2, 0.5 - epsilon / 4, 1 / epsilon, 0.5 / epsilon + 0.5]
    sizes += [1 + 2**-8, 1 + 2**-11, 1 + 2**-11 + epsilon, 1 + 2**-8 + epsilon, 65504.0, 65520.0]
    sizes += [largest, largest / 2, math.sqrt(largest), 4 * float(info.tiny), 2.0**31, 2.0**32]
    sizes = [size for size in sizes if size <= largest]
    return [math.nan, math.nan, *(sign * x for x in (*sizes, math.inf) for sign in (1, -1))]


class KernelDraft(Draft):
    """`wide` says whether it may use the 64-bit types, which some devices lack."""

    shapes = (), (), (), (), (2,), (3,), (4,), (4,), (5,), (2, 2)

    def __init__(self, seeds, wide):
        super().__init__()
        self.integers = ["i1", "i8", "i16", "i32", "i32", *["i64"] * wide]
        self.floats = ["f16", "bf16", "f32", "f32", *["f64"] * wide]
        self.widths = dict.fromkeys(self.integers + self.floats, INPUTS)
        self.log, self.wide, self.depth = [], wide, 0
        self.lines.append("%row = gpu.global_id x")
        for self.seed in seeds:
            self.random.seed(self.seed)
            self.lines.append(f"// Program {self.seed}")
            # Steps that share their types and shape feed each other, which is what provokes folds.
            self.pool, self.shape = [], self.pick(self.shapes)
            self.integer, self.float = self.pick(self.integers), self.pick(self.floats)
            self.write_program()

    def write_program(self):
        self.steps(self.number(2, 5))

    def batch(self):
        memrefs = [f"!of_{x} = memref<{ROWS}x{width}x{x}>\n" for x, width in self.widths.items()]
        arguments = listed(f"%{element}: !of_{element}" for element in self.widths)
        text = "".join(memrefs) + kernel(arguments, "\n".join(self.lines), f"{THREADS}, 1, 1")
        arrays = [self._inputs(*each) for each in self.widths.items()]
        return Batch(text, copies_of(arrays), GROUPS, compare=self._compare)

    @staticmethod
    def _inputs(element, width):
        """They are the same in every file, so that a program can be run again on its own."""
        random, array = np.random.default_rng(0), np.zeros((ROWS, width), DTYPES[element])
        ordinary = random.normal(0, 40, (ROWS, INPUTS)).clip(-128, 127).astype(array.dtype)
        edges = random.choice(np.array(edge_values(element), array.dtype), (ROWS, INPUTS))
        array[:, :INPUTS] = np.where(random.random((ROWS, INPUTS)) < 0.7, edges, ordinary)
        return array

    def constant(self, element, shape, number=None):
        dtype = DTYPES["i64" if element == "index" else element]
        edges = _INDICES if element == "index" else edge_values(element)
        count = math.prod(shape) if number is None and self.chance() else 1
        numbers = [self.pick(edges) if number is None else number for _ in range(count)]
        if is_float(element):
            numbers = map(hex, np.array(numbers, dtype).view(f"u{dtype.itemsize}").tolist())
        words = np.array([*map(str, numbers)]).reshape(shape if count > 1 else ()).tolist()
        value = Value("", element, shape)
        literal = f"dense<{words}>".replace("'", "") if shape else words
        return value._replace(name=self.emit(f"arith.constant {literal} : {value.type}"))

    def load(self, element, shape):
        if element == "index":
            source = self.pick(["i8", "i16", "i32", *["i64"] * self.wide])
            return self.cast(self.pick(["index_cast", "index_castui"]), self.load(source, shape))
        size = math.prod(shape)
        place = f"%{element}[%row, {self.index(self.number(0, INPUTS - size))}] : !of_{element}"
        if not shape:
            return Value(self.emit(f"memref.load {place}"), element)
        flat = Value(self.emit(f"vector.load {place}, vector<{size}x{element}>"), element, (size,))
        return self.reshaped(flat, shape)

    def value(self, element, shape=None):
        """An earlier result, a constant, or an input."""
        shape = self.shape if shape is None else shape
        earlier = [x for x in self.pool if (x.element, x.shape) == (element, shape)]
        if earlier and self.chance(0.65):
            return self.pick(earlier[-3:])
        self.pool.append((self.constant if self.chance(0.35) else self.load)(element, shape))
        return self.pool[-1]

    def apply(self, name, first, *others):
        return first._replace(name=self.emit(f"{name} {listed([first, *others])} : {first.type}"))

    def cast(self, name, value, element="index"):
        text = f"arith.{name} {value} : {value.type} to {value.like(element)}"
        return Value(self.emit(text), element, value.shape)

    def reshaped(self, value, shape):
        result, op = value._replace(shape=shape), "shape_cast" if value.shape else "broadcast"
        text = f"vector.{op} {value} : {value.type} to {result.type}"
        return value if shape == value.shape else result._replace(name=self.emit(text))

    def compare(self, predicate, a, b):
        op = "arith.cmpf" if is_float(a.element) else "arith.cmpi"
        b = b if isinstance(b, Value) else self.constant(a.element, a.shape, b)
        return self.apply(f"{op} {predicate},", a, b)._replace(element="i1")

    def select(self, condition, a, b):
        b = b if isinstance(b, Value) else self.constant(a.element, a.shape, b)
        text = f"arith.select {condition}, {a}, {b} : {condition.type}, {a.type}"
        return a._replace(name=self.emit(text))

    def small_index(self, count):
        """From 0 to `count` - 1, and as a rule different in each invocation."""
        if self.chance(0.3):
            return Value(self.index(self.number(0, count - 1)), "index")
        data = self.cast("index_castui", self.load("i8", ()))
        return self.apply("arith.remui", data, self.index(count))

    def reserve(self, element, size, tolerance=None):
        """The first of some new columns of the log."""
        start = self.widths[element]
        self.widths[element] += -(-size // 4) * 4
        columns = slice(start, start + size)
        self.log.append(Logged(self.seed, element, columns, tolerance, self.lines[-1]))
        return self.index(start)

    def record(self, value, tolerance=None):
        """Log a value that no later step may use."""
        if value.element == "index":
            high = self.apply("arith.shrui", value, self.constant("index", value.shape, 32))
            self.record(self.cast("index_cast", high, "i32"))
            value = self.cast("index_cast", value, "i64" if self.wide else "i32")
        element, size = value.element, math.prod(value.shape)
        place = f"%{element}[%row, {self.reserve(element, size, tolerance)}] : !of_{element}"
        if value.shape:
            flat = self.reshaped(value, (size,))
            self.lines.append(f"vector.store {flat}, {place}, {flat.type}")
        else:
            self.lines.append(f"memref.store {value}, {place}")

    def keep(self, value):
        self.record(value)
        self.pool.append(value)

    def _compare(self, expected, found):
        """A device may flush a denormal, so the rest of that invocation's program is excused."""
        expected, found = (dict(zip(self.widths, x, strict=True)) for x in (expected, found))
        excused = {}
        for seed, element, columns, tolerance, line in self.log:
            want, got = expected[element][:, columns], found[element][:, columns]
            rows, same = excused.setdefault(seed, np.zeros(ROWS, bool)), want == got
            if is_float(element):
                with np.errstate(all="ignore"):
                    want, got = want.astype(float), got.astype(float)
                    tiny = float(ml_dtypes.finfo(DTYPES[element]).tiny)
                    rows |= ((want != 0) & (abs(want) <= tiny)).any(axis=1)
                    if tolerance is None:
                        same &= np.signbit(want) == np.signbit(got)
                    else:
                        same = np.isclose(got, want, tolerance, tolerance * tiny)
                same |= np.isnan(want) & np.isnan(got)
            for row in np.flatnonzero(~rows & ~same.all(axis=1)):
                return f"`{line}` should give {want[row]} in row {row}, and gives {got[row]}"
        return None
