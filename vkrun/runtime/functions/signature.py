"""Checking a call's arguments against the signature in the source."""

import itertools
import math
from collections.abc import Container, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from vkrun.base import integers
from vkrun.base.errors import InputError, counted, quoted
from vkrun.executable.function import EIGHT_BIT_FLOATS, Argument, Result, Signature
from vkrun.executable.sizes import Variable
from vkrun.runtime.arguments.memref import MemRef
from vkrun.runtime.arguments.parameters import Parameter, label
from vkrun.runtime.arguments.spans import BufferView, DeviceArray, describe, float8_name_of, view_of
from vkrun.spirv.interface import scalar_bytes

PYTHON_VALUES = frozenset([bool, int, float, list, tuple])
_STORED_AS = {"index": "i32", "i1": "u8"} | dict.fromkeys(EIGHT_BIT_FLOATS, "u8")
_STORED_AS |= {f"ui{bits}": f"u{bits}" for bits in (8, 16, 32, 64)}


class ValueType(NamedTuple):
    """An input or a result of an MLIR function."""

    name: str
    type: str  # MLIR's name for its elements, such as "f32".
    shape: tuple[int | None, ...] | None  # A dynamic size is None, and so is a scalar's shape.

    @property
    def dtype(self) -> Any:
        """The NumPy type of an array that holds it."""
        if self.type == "bf16" or self.type in EIGHT_BIT_FLOATS:
            import ml_dtypes

            return np.dtype(getattr(ml_dtypes, EIGHT_BIT_FLOATS.get(self.type, "bfloat16")))
        stored = _STORED_AS.get(self.type, self.type)
        return np.dtype("?" if self.type == "i1" else f"{stored[0]}{scalar_bytes(stored)}")

    def __str__(self) -> str:
        return f"{self.name}: {_type_of(self.type, self.shape or ())}"


class FunctionType(NamedTuple):
    """The inputs and the results of an MLIR function. A destination is among both."""

    inputs: tuple[ValueType, ...]
    results: tuple[ValueType, ...]

    def __str__(self) -> str:
        return " -> ".join(f"({', '.join(map(str, side))})" for side in self)


class CallingConvention:
    """A function's signature as its callers see it, and the checks of their arguments."""

    def __init__(
        self, name: str, signature: Signature, written: Container[int], read: Container[int]
    ) -> None:
        """Take the positions of the arguments that the function's code writes and reads."""
        arguments, self.name = signature.arguments, name
        self.arguments, self.results = arguments, signature.results
        self.input_count = signature.input_count
        self.types = [
            ValueType(
                each.name,
                each.encoding or each.element,
                None if each.shape is None else (*each.shape,),
            )
            for each in arguments
        ]
        self._variables = [*map(signature.variables_of, range(len(arguments)))]
        self.parameters: Sequence[Parameter] = [
            Parameter(
                argument.name,
                _STORED_AS.get(argument.encoding or argument.element, argument.element),
                tuple(argument.shape or ()),
                number in written or number >= self.input_count,
                number in read or argument.shape is None,
            )
            for number, argument in enumerate(arguments)
        ]
        self.labels = [label(*each) for each in enumerate(self.parameters)]
        self._takes_lists = [
            each.shape is not None and not parameter.written
            for each, parameter in zip(arguments, self.parameters, strict=True)
        ]
        self._complex = [
            (number, each)
            for number, each in enumerate(arguments)
            if each.shape and each.shape[-1] == 2 and each.element in ("f32", "f64")
        ]

    def is_scalar(self, number: int) -> bool:
        """Return whether an argument is a number, and not an array."""
        return self.arguments[number].shape is None

    def check_count(self, values: Sequence[object]) -> None:
        """Raise unless a call has the inputs, or the inputs and room for every result."""
        if len(values) not in (self.input_count, len(self.arguments)):
            names = [argument.name for argument in self.arguments]
            inputs, results = names[: self.input_count], names[self.input_count :]
            takes = f"{counted(len(inputs), 'argument')} ({', '.join(inputs)})"
            takes += f", or {len(names)} with room for {', '.join(results)}" * bool(results)
            raise InputError(f"{quoted(self.name)} takes {takes}, but got {len(values)}")

    def as_arrays(self, values: tuple[object, ...]) -> tuple[object, ...]:
        """Return the arguments with Python's numbers and lists as the arrays that they stand for.

        Complex numbers become pairs of floats, in the same memory.
        """
        for number, argument in self._complex:
            if number >= len(values):
                break
            value: Any = values[number]
            if type(value) is complex or (argument.is_complex and type(value) in (float, int)):
                value = np.array([value.real, value.imag], self.types[number].dtype)
            elif isinstance(value, np.ndarray | np.generic) and value.dtype.kind == "c":
                value = np.asarray(value)[..., None].view(value.real.dtype)
            values = (*values[:number], value, *values[number + 1 :])
        if PYTHON_VALUES.isdisjoint(map(type, itertools.compress(values, self._takes_lists))):
            return values
        return tuple(
            _array_of(x, self.types[n], self.labels[n])
            if self._takes_lists[n] and type(x) in PYTHON_VALUES
            else x
            for n, x in enumerate(values)
        )

    def variables(self, values: Sequence[object]) -> dict[Variable, Any]:
        """Check the arguments, and return the value of each scalar and of each dimension."""
        variables: dict[Variable, Any] = {}
        for number, value in enumerate(values):
            argument, what = self.arguments[number], self.labels[number]
            found = (
                [scalar_of(value, argument.encoding or argument.element, what)]
                if argument.shape is None
                else sizes_of(value, argument, what)
            )
            variables.update(zip(self._variables[number], found, strict=True))
        return variables

    def result_shape(self, result: Result, sizes: Iterable[int]) -> tuple[int, ...]:
        """Return the shape of a result's argument, given its dynamic sizes."""
        dynamic, declared = iter(sizes), self.arguments[result.argument].shape or []
        return tuple(next(dynamic) if size is None else size for size in declared)

    def check_room(
        self, result: Result, shape: Sequence[int], variables: dict[Variable, Any]
    ) -> None:
        """Refuse an argument that has another shape than the result that it is to receive."""
        number = result.argument
        given = [variables[each] for each in self._variables[number]]
        if given != [*shape]:
            element = self.arguments[number].element
            raise InputError(
                f"{self.labels[number]} has the type {_type_of(element, given)}, but for these "
                f"inputs the result of {quoted(self.name)} is {_type_of(element, shape)}"
            )

    def function_type(self) -> FunctionType:
        """Return the types of the inputs and the results."""
        results = (self.types[each.argument] for each in self.results)
        return FunctionType((*self.types[: self.input_count],), (*results,))


def _type_of(element: str, shape: Any) -> str:
    return "x".join([*("?" if size is None else str(size) for size in shape), element])


def _array_of(value: object, type_: ValueType, what: str) -> object:
    """Return a number or a nested list as an array of a type. Each item must fit that type."""
    try:
        items = np.array(value, dtype=object)
    except ValueError:
        raise InputError(f"the rows of {what} differ in shape") from None
    numbers = [scalar_of(each, type_.type, f"an item of {what}") for each in items.flat]
    with np.errstate(all="ignore"):
        array = (given := np.array(numbers)).astype(type_.dtype)
    # The narrow floats overflow sooner than f32 does, and some have NaN in place of infinity.
    is_lost = (np.isinf(given) != np.isinf(array)) | (np.isnan(given) != np.isnan(array))
    if (lost := given[is_lost]).size:
        raise InputError(f"an item of {what} is {lost[0]}, which does not fit in {type_.type}")
    return array.reshape(items.shape)


def fingerprint(value: object, argument: Argument) -> object:
    """Return a quick summary of a value. Values with equal ones pass the checks below alike."""
    if argument.shape is None:
        is_number = isinstance(value, int | float | np.generic)
        return (type(value), repr(value)) if is_number else object()  # repr tells 0.0 from -0.0.
    if isinstance(value, DeviceArray):
        form = value.span.format
        return value.shape, form, float8_name_of(value) if form == "B" else ""
    if isinstance(value, MemRef):
        return value.size
    return (
        (value.shape, value.dtype.str, value.dtype.type) if type(value) is np.ndarray else object()
    )


def sizes_of(value: object, argument: Argument, what: str) -> tuple[int, ...]:
    """Return an array's shape. A flat or an untyped one takes the declared shape, if it fits."""
    declared, wanted = argument.shape or [], _STORED_AS.get(argument.element, argument.element)
    element, shape, nbytes = describe(value, what)
    expected = f"the signature has {_type_of(argument.encoding or argument.element, declared)}"
    if (name := float8_name_of(value)) and name != EIGHT_BIT_FLOATS.get(argument.encoding):
        element = name
    if element is not None and element.replace("u", "i") != wanted.replace("u", "i"):
        raise InputError(f"{what} holds {element}; {expected}: convert it")
    item = scalar_bytes(wanted)
    if shape is None or (element is None and item > 1):
        shape, given = (nbytes // item,), counted(nbytes, "byte")
    else:
        given = f"the type {_type_of(element or 'u8', shape)}"
    if len(shape) <= 1 and len(declared) != len(shape) and declared.count(None) <= 1:
        fixed = math.prod(size for size in declared if size is not None)
        shape = tuple(nbytes // item // (fixed or 1) if size is None else size for size in declared)
    fits = len(shape) == len(declared) and math.prod(shape) * item == nbytes
    if not fits or any(
        size not in (None, found) for size, found in zip(declared, shape, strict=True)
    ):
        raise InputError(f"{what} has {given}; {expected}")
    return shape


def scalar_of(value: Any, element: str, what: str) -> int | float:
    """Return a number as its push constant holds it. Raise if it does not fit its type."""
    if getattr(value, "size", None) == 1 and hasattr(value, "item"):
        value = value.item()
    if isinstance(value, np.ndarray):
        raise InputError(f"{what} takes one value ({element}), but got {value.size:,}")
    if element[0] not in "iu":
        if not isinstance(value, int | float):
            raise InputError(f"{what} must be a number ({element}), not a {type(value).__name__}")
        largest = float(np.finfo({"f16": "f2", "f64": "f8"}.get(element, "f4")).max)
        if largest < abs(value) < math.inf:
            raise InputError(f"{what} is {value}, which does not fit in {element}")
        return float(value)
    if not isinstance(value, int):
        raise InputError(f"{what} must be an integer ({element}), not a {type(value).__name__}")
    bits = 32 if element == "index" else int(element.lstrip("ui"))
    # MLIR's integers have no sign, so either reading may be meant. An index is signed.
    least = 0 if element[0] == "u" else -(1 << bits - 1)
    if not least <= value < 1 << bits - (element == "index"):
        raise InputError(f"{what} is {value}, which does not fit in {element}")
    return integers.wrap(value, bits)


def as_integers(value: object, what: str) -> object:
    """Return the same memory, for a kernel that keeps floats or i64 in integer words."""
    if isinstance(value, DeviceArray | MemRef):
        return BufferView(value, 0, value.span.size) if isinstance(value, DeviceArray) else value
    view, form = view_of(value, what)
    if form.endswith(("l", "L", "q", "Q")):  # A last axis of two words keeps any strides.
        return np.asarray(view)[..., None].view("u4")
    return np.asarray(view).view(f"u{view.itemsize}") if form else value
