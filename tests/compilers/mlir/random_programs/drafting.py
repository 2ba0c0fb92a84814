"""What the generators of random programs share."""

import copy
import itertools
import random
from collections.abc import Callable
from typing import NamedTuple

import numpy as np


def listed(items):
    return ", ".join(map(str, items))


def first_difference(expected, found):
    for number, (want, got) in enumerate(zip(expected, found, strict=True)):
        if not np.array_equal(want, got):
            return f"argument {number} should be\n{want}\nand is\n{got}"
    return None


class Batch(NamedTuple):
    """One file. It may hold several independent programs, since compiling a file is slow."""

    text: str
    arguments: Callable[[], list]  # Makes them anew, with their overlaps.
    grid: int | None = None
    results: tuple = ()  # An array of the shape of each result.
    # Takes the arguments after the reference and after a device, and describes how they differ.
    compare: Callable = first_difference
    subgroup_size: int | None = None  # The default is the device's own.
    failure: str | None = (
        None  # If the program is at fault, a pattern of the error that it must give.
    )


def copies_of(arguments):
    return lambda: copy.deepcopy(arguments)


class Draft:
    """Lines of MLIR that are being written. Each method named `op_*` adds one random step."""

    def __init__(self):
        self.random, self.lines = random.Random(0), []
        self._names = (f"%v{number}" for number in itertools.count())

    def fresh(self):
        return next(self._names)

    def emit(self, text):
        self.lines.append(f"{(name := self.fresh())} = {text}")
        return name

    def index(self, number):
        return self.emit(f"arith.constant {number} : index")

    def pick(self, items):
        return self.random.choice(list(items))

    def number(self, low, high):
        return self.random.randint(low, high)

    def chance(self, probability=0.5):
        return self.random.random() < probability

    def steps(self, count, prefix="op_"):
        names = [name for name in dir(self) if name.startswith(prefix)]
        for _ in range(count):
            getattr(self, self.pick(names))()
