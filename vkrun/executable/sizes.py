"""Integers that the host works out at each call, as a graph of shared expressions.

A `Size` is a plain `int` or an `Expression`. Equal expressions are one object, so `==` and `hash`
take constant time. Nothing here recurses, and each function visits a shared node once: as a tree,
a chain of n reshapes would have 2^n nodes.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import TypeVar

from vkrun.base import integers

_T = TypeVar("_T")
_LONGEST_INLINE = 60  # In printing, an operand with more characters gets a name.
# The operators beside those of `base.integers`. The casts read the low `bits` of a value.
_OWN_OPERATORS: dict[str, Callable[[int, int], int]] = {
    "signed": lambda value, bits: value % (1 << bits) - ((value >> bits - 1 & 1) << bits),
    "unsigned": lambda value, bits: value % (1 << bits),
    "affine.mod": lambda a, b: a % b,
}
_OPERAND_COUNTS = {
    **dict.fromkeys([*integers.OPERATIONS, *_OWN_OPERATORS], 2),
    "math.absi": 1,
    "arith.select": 3,
}
# The right operand with which an operator gives its left one.
_IDENTITIES = {
    **dict.fromkeys(["arith.addi", "arith.subi"], 0),
    **dict.fromkeys(["arith.muli", "arith.divsi", "arith.floordivsi", "arith.ceildivsi"], 1),
}


class Expression:
    """A size that is not known until the call. Get one from `variable` or `apply`."""

    __slots__ = ("__weakref__", "operands")
    operands: tuple["Size", ...]

    def __add__(self, other: "Size") -> "Size":
        return apply("arith.addi", self, other)

    def __sub__(self, other: "Size") -> "Size":
        return apply("arith.subi", self, other)

    def __rsub__(self, other: "Size") -> "Size":
        return apply("arith.subi", other, self)

    def __mul__(self, other: "Size") -> "Size":
        return apply("arith.muli", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __repr__(self) -> str:
        return to_text(self)


Size = int | Expression


class Variable(Expression):
    """A value that the call gives: a scalar argument, a dimension or a loop's counter."""

    __slots__ = ("name",)

    def __init__(self, name: str) -> None:
        self.name, self.operands = name, ()


class Operation(Expression):
    """An operator, which has MLIR's name and works in 64 bits, with its operands."""

    __slots__ = ("operator",)

    def __init__(self, operator: str, operands: tuple[Size, ...]) -> None:
        self.operator, self.operands = operator, operands


_variables = weakref.WeakValueDictionary[str, Variable]()
_operations = weakref.WeakValueDictionary[tuple[str, tuple[Size, ...]], Operation]()
_interning = threading.Lock()


def variable(name: str) -> Variable:
    """Return the variable of this name."""
    with _interning:
        return _variables.setdefault(name, Variable(name))


def argument(number: int) -> Variable:
    """Return the value of a scalar argument."""
    return variable(f"arg{number}")


def dimension(number: int, axis: int) -> Variable:
    """Return the size of an array argument along an axis."""
    return variable(f"arg{number}.{axis}")


def loop_index(loop: int) -> Variable:
    """Return the index of one loop of a linalg op, for `RequireInside`."""
    return variable(f"d{loop}")


GRID = variable("grid.x"), variable("grid.y"), variable("grid.z")  # Only in index bounds.


def apply(operator: str, *operands: Size) -> Size:
    """Return an operator applied to sizes: a number, if that can be worked out now."""
    if _OPERAND_COUNTS.get(operator) != len(operands):
        raise ValueError(f"no operator {operator!r} takes {len(operands)} sizes")
    numbers = [each for each in operands if isinstance(each, int) and -(1 << 63) <= each < 1 << 64]
    if len(numbers) + sum(isinstance(each, Expression) for each in operands) != len(operands):
        raise ValueError(f"an operand of {operator} is no size")
    if operator in ("signed", "unsigned") and operands[1] not in range(1, 65):
        raise ValueError("a cast takes from 1 to 64 bits")
    if len(numbers) == len(operands):
        with contextlib.suppress(ZeroDivisionError):  # It fails only a call that reaches it.
            return _compute(operator, numbers)
    if operator == "arith.select" and isinstance(operands[0], int):
        return operands[1 if operands[0] else 2]
    if operator in ("arith.addi", "arith.muli") and isinstance(operands[0], int):
        operands = operands[::-1]
    if operands[-1] == _IDENTITIES.get(operator):
        return operands[0]
    with _interning:
        return _operations.setdefault((operator, operands), Operation(operator, operands))


def product(factors: Iterable[Size]) -> Size:
    """Return the product of any number of sizes."""
    one: Size = 1
    return functools.reduce(functools.partial(apply, "arith.muli"), factors, one)


def _compute(operator: str, numbers: list[int]) -> int:
    if operator in _OWN_OPERATORS:
        return _OWN_OPERATORS[operator](*numbers)
    return integers.evaluate(operator, numbers, 64)


def walk(roots: Iterable[Size], skip: Container[Expression] = ()) -> Iterator[Expression]:
    """Yield each expression in `roots` once, after its operands. Do not enter those in `skip`."""
    seen: set[Expression] = set()
    waiting = [(root, False) for root in roots][::-1]
    while waiting:
        node, has_operands_done = waiting.pop()
        if isinstance(node, int):
            continue
        if has_operands_done:
            yield node
        elif node not in seen and node not in skip:
            seen.add(node)
            waiting += (node, True), *((each, False) for each in reversed(node.operands))


def interpret(
    size: Size, leaf: Callable[[int | Variable], _T], operation: Callable[[str, list[_T]], _T]
) -> _T:
    """Return the meaning of a size in another domain, such as intervals or text."""
    meanings: dict[Expression, _T] = {}

    def meaning_of(each: Size) -> _T:
        return leaf(each) if isinstance(each, int | Variable) else meanings[each]

    for node in walk([size]):
        if isinstance(node, Operation):
            meanings[node] = operation(node.operator, [*map(meaning_of, node.operands)])
    return meaning_of(size)


def to_text(size: Size) -> str:
    """Return a size as text, which is the same in every process and differs between sizes."""
    definitions: list[str] = []

    def operation(operator: str, operands: list[str]) -> str:
        text = f"{operator.removeprefix('arith.')}({', '.join(operands)})"
        if len(text) <= _LONGEST_INLINE:
            return text
        definitions.append(f"%{len(definitions)} = {text}")
        return f"%{len(definitions) - 1}"

    result = interpret(size, lambda x: str(x) if isinstance(x, int) else x.name, operation)
    return f"({'; '.join([*definitions, result])})" if definitions else result


class SizeScope:
    """The values of the variables in one call, and of each expression evaluated so far."""

    def __init__(self, variables: Mapping[Variable, int], outer: "SizeScope | None" = None) -> None:
        """Give some variables values. Those of `outer` hold too, and must be others."""
        self.values: dict[Size, int] = outer.values.copy() if outer else {}
        self.values.update(variables.items())

    def evaluate(self, size: Size) -> int:
        """Return the value of a size. Raise KeyError for a variable that has none."""
        if isinstance(size, int):
            return size
        values, waiting = self.values, [size]
        while size not in values:
            node = waiting[-1]
            if node in values:
                waiting.pop()
                continue
            if not isinstance(node, Operation):
                raise KeyError(node)
            needed = self._needed_operands(node)
            if missing := [x for x in needed if isinstance(x, Expression) and x not in values]:
                waiting += missing
                continue
            numbers = [x if isinstance(x, int) else values[x] for x in needed]
            is_select = node.operator == "arith.select"
            values[node] = numbers[0] if is_select else _compute(node.operator, numbers)
        return values[size]

    def _needed_operands(self, node: Operation) -> tuple[Size, ...]:
        """Return the operands to evaluate next. The side that a select drops may divide by zero."""
        if node.operator != "arith.select":
            return node.operands
        condition, if_true, if_false = node.operands
        if condition not in self.values:
            return (condition,)
        return (if_true if self.values[condition] else if_false,)
