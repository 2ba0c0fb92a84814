"""Writing a vector program, while keeping what each of its values is in NumPy.

Every value is a whole number that its type holds exactly, so results compare exactly in any order
of summation. Every value that a program makes is also written to its `log` argument.
"""

import itertools
from typing import NamedTuple

import numpy as np

from tests.compilers.mlir.helpers import DTYPES, kernel, shaped
from tests.compilers.mlir.random_programs.drafting import listed

MEMORY = (5, 8, 12)
_EXACT_UP_TO = {"bf16": 256, "f16": 2048, "i8": 127, "i16": 32767}


class Value(NamedTuple):
    name: str
    array: np.ndarray


class TooLargeError(Exception):
    pass


class Writer:
    """Writes `steps` of the methods named `op_*`, in a random order."""

    def __init__(self, seed, element, steps):
        self.random = np.random.default_rng(seed)
        self.element = element
        self.suffix = "i" if element[0] == "i" else "f"
        self.memref = shaped("memref", MEMORY, element)
        self.source = self.random.integers(-4, 5, MEMORY)
        self.target = np.zeros(MEMORY, int)
        self.lines, self.log, self.pool = [], [], []
        self.names = (f"%v{number}" for number in itertools.count())
        ops = [getattr(self, name) for name in dir(self) if name.startswith("op_")]
        order = [ops[n] for _ in range(steps) for n in self.random.permutation(len(ops))]
        for op in order[:steps]:
            state = len(self.lines), len(self.log), len(self.pool)
            try:
                op()
            except TooLargeError:
                del self.lines[state[0] :], self.log[state[1] :], self.pool[state[2] :]

    def text(self):
        log = shaped("memref", ["?"], self.element)
        arguments = f"%zero: index, %source: {self.memref}, %target: {self.memref}, %log: {log}"
        return kernel(arguments, "\n".join(self.lines))

    def check(self, function):
        dtype, expected = DTYPES[self.element], np.array(self.log)
        target, log = np.zeros(MEMORY, dtype), np.full(expected.shape, 99).astype(dtype)
        function(0, self.source.astype(dtype), target, log, grid=1)
        np.testing.assert_array_equal(log.astype(float), expected)
        np.testing.assert_array_equal(target.astype(float), self.target)

    def number(self, low, high):
        return int(self.random.integers(low, high + 1))

    def pick(self, items):
        return items[self.number(0, len(items) - 1)]

    def shape(self, rank=None):
        rank = rank or self.number(1, 3)
        return (*(self.number(1, 3) for _ in range(rank - 1)), self.pick([1, 2, 3, 4, 5, 7, 8, 9]))

    def vector(self, shape, element=None):
        return shaped("vector", shape, element or self.element)

    def type(self, value):
        shape = np.shape(getattr(value, "array", value))
        return self.vector(shape) if shape else self.element

    def emit(self, text):
        name = next(self.names)
        self.lines.append(f"{name} = {text}")
        return name

    def index(self, number):
        """Known to the compiler, or not."""
        name = self.emit(f"arith.constant {number} : index")
        return self.emit(f"arith.addi {name}, %zero : index") if self.number(0, 1) else name

    def indices(self, numbers):
        return listed(map(self.index, numbers))

    def result(self, text, array, bound=0):
        return self.logged(self.emit(text), array, bound)

    def logged(self, name, array, bound=0):
        array = np.asarray(array)
        if max(np.abs(array).max(), np.max(bound)) > _EXACT_UP_TO.get(self.element, 1 << 20):
            raise TooLargeError
        flat = self.vector([array.size])
        cast = "shape_cast" if array.shape else "broadcast"
        lanes = self.emit(f"vector.{cast} {name} : {self.type(array)} to {flat}")
        place = self.emit(f"arith.constant {len(self.log)} : index")
        self.lines.append(f"vector.store {lanes}, %log[{place}] : memref<?x{self.element}>, {flat}")
        self.log += array.ravel().tolist()
        self.pool.append(Value(name, array))
        return self.pool[-1]

    def value(self, shape):
        """An earlier result of this shape, or one loaded for the purpose."""
        earlier = [each for each in self.pool if each.array.shape == tuple(shape)]
        if earlier and self.number(0, 3):
            return self.pick(earlier)
        block = (1,) * (3 - len(shape)) + tuple(shape)
        if len(block) > 3 or any(np.greater(block, MEMORY)):
            array = self.random.integers(-4, 5, shape)
            values = (array if self.suffix == "i" else array.astype(float)).tolist()
            return Value(self.emit(f"arith.constant dense<{values}> : {self.type(array)}"), array)
        start = [self.number(0, whole - size) for whole, size in zip(MEMORY, block, strict=True)]
        array = self.source[tuple(map(slice, start, np.add(start, block)))].reshape(shape)
        place = f"%source[{self.indices(start)}] : {self.memref}"
        text = f"vector.load {place}, {self.type(array)}" if shape else f"memref.load {place}"
        return Value(self.emit(text), array)

    def any(self):
        vectors = [
            each for each in self.pool[-6:] if 0 < each.array.ndim < 4 and each.array.size < 64
        ]
        return self.pick(vectors) if vectors and self.number(0, 3) else self.value(self.shape())

    def mask(self, shape):
        type_ = self.vector(shape, "i1")
        if self.number(0, 1):
            a, b = self.value(shape), self.value(shape)
            compare = "cmpi sle" if self.suffix == "i" else "cmpf ole"
            name = self.emit(f"arith.{compare}, {a.name}, {b.name} : {self.type(a)}")
            return name, a.array <= b.array, type_
        limits = [self.number(0, size + 1) for size in shape]
        on = np.all(np.moveaxis(np.indices(shape), 0, -1) < limits, -1)
        return self.emit(f"vector.create_mask {self.indices(limits)} : {type_}"), on, type_

    def kind(self):
        extremes = ["minsi", "maxsi"] if self.suffix == "i" else ["minnumf", "maximumf"]
        return self.pick([("add", np.add), *zip(extremes, [np.minimum, np.maximum], strict=True)])
