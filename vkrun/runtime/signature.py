"""Checking a call's arguments against the signature in the source."""

import math
from collections.abc import Container, Sequence
from typing import Any

import numpy as np

from vkrun.backends import host
from vkrun.base import integers
from vkrun.base.errors import InputError, counted, quoted
from vkrun.executable import Argument
from vkrun.runtime.arguments import BufferView, Resident, describe, view_of
from vkrun.runtime.memref import MemRef
from vkrun.runtime.parameters import Parameter, label
from vkrun.spirv.interface import scalar_bytes

_STORED_AS = {"index": "i32", "i1": "u8"}


class Signature:
    """The arguments of a compiled function, as its callers see them."""

    def __init__(
        self,
        name: str,
        arguments: Sequence[Argument],
        written: Container[int],
        read: Container[int],
    ) -> None:
        self._name, self._arguments = quoted(name), arguments
        self.parameters: Sequence[Parameter] = [
            Parameter(
                argument.name,
                _STORED_AS.get(argument.element, argument.element),
                tuple(argument.shape or ()),
                number in written,
                number in read or argument.shape is None,
            )
            for number, argument in enumerate(arguments)
        ]
        self.labels = [label(*each) for each in enumerate(self.parameters)]
        self._pairs = [
            (number, each.element)
            for number, each in enumerate(arguments)
            if (each.shape or [])[-1:] == [2] and each.element in ("f32", "f64")
        ]

    def check_call(self, values: Sequence[object], push: object, has_stray_grid: bool) -> None:
        if len(values) != len(self._arguments):
            names = ", ".join(argument.name for argument in self._arguments)
            takes = f"{counted(len(self._arguments), 'argument')} ({names})"
            raise InputError(f"{self._name} takes {takes}, but got {len(values)}")
        if push:
            raise InputError(f"{self._name} takes its scalars as arguments, not pushed")
        if has_stray_grid:
            raise InputError(f"{self._name} chooses its own grid: leave it out")

    def as_real(self, values: tuple[object, ...]) -> tuple[object, ...]:
        """Complex numbers become pairs of floats, in the same memory."""
        for number, element in self._pairs:
            value: Any = values[number]
            if type(value) in (complex, float, int):
                value = np.array([value.real, value.imag], f"f{scalar_bytes(element)}")
            elif isinstance(value, np.ndarray | np.generic) and value.dtype.kind == "c":
                value = np.asarray(value)[..., None].view(value.real.dtype)
            values = (*values[:number], value, *values[number + 1 :])
        return values

    def variables(self, values: Sequence[object]) -> dict[str, Any]:
        """The value of each scalar and the size of each dimension, by their names in steps."""
        variables: dict[str, Any] = {}
        for number, argument in enumerate(self._arguments):
            value, what = values[number], self.labels[number]
            if argument.shape is None:
                variables[str(number)] = scalar_of(value, argument.element, what)
                continue
            for axis, size in enumerate(sizes_of(value, argument, what)):
                variables[f"{number}.{axis}"] = size
        return variables


def _type_of(element: str, shape: Any) -> str:
    return "x".join([*("?" if size is None else str(size) for size in shape), element])


def fingerprint(value: object, argument: Argument) -> object:
    """A quick summary of a value. Two values with equal summaries pass the checks below alike."""
    if argument.shape is None:
        is_number = isinstance(value, int | float | np.generic)
        return (type(value), repr(value)) if is_number else object()  # repr tells 0.0 from -0.0.
    if isinstance(value, Resident):
        return value.shape, value._span.format
    if isinstance(value, MemRef):
        return value.size
    return (
        (value.shape, value.dtype.str, value.dtype.type) if type(value) is np.ndarray else object()
    )


def sizes_of(value: object, argument: Argument, what: str) -> tuple[int, ...]:
    """The shape of an array. A flat or an untyped one takes the declared shape, if it fits."""
    declared, wanted = argument.shape or [], _STORED_AS.get(argument.element, argument.element)
    element, shape, nbytes = describe(value, what)
    expected = f"the signature has {_type_of(argument.element, declared)}"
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
    """A number as the push constant that carries it."""
    if getattr(value, "size", None) == 1 and hasattr(value, "item"):
        value = value.item()
    if isinstance(value, np.ndarray):
        raise InputError(f"{what} takes one value ({element}), but got {value.size:,}")
    if element[0] != "i":
        if not isinstance(value, int | float):
            raise InputError(f"{what} must be a number ({element}), not a {type(value).__name__}")
        largest = float(np.finfo({"f16": "f2", "f64": "f8"}.get(element, "f4")).max)
        if largest < abs(value) < math.inf:
            raise InputError(f"{what} is {value}, which does not fit in {element}")
        return float(value)
    if not isinstance(value, int):
        raise InputError(f"{what} must be an integer ({element}), not a {type(value).__name__}")
    bits = 32 if element == "index" else int(element[1:])
    # MLIR's integers have no sign, so either reading may be meant. An index is signed.
    if not -(1 << bits - 1) <= value < 1 << bits - (element == "index"):
        raise InputError(f"{what} is {value}, which does not fit in {element}")
    return integers.wrap(value, bits)


def overlap(a: object, b: object) -> bool:
    """Whether two arrays, which `sizes_of` has accepted, have a byte in common."""
    if isinstance(a, Resident) and isinstance(b, Resident):
        one, other = a._span, b._span
        end = min(one.start + one.size, other.start + other.size)
        return one.storage is other.storage and max(one.start, other.start) < end
    if isinstance(a, Resident) or isinstance(b, Resident):
        return False
    return bool(np.shares_memory(_on_host(a), _on_host(b)))


def _on_host(value: object) -> Any:
    if isinstance(value, MemRef):
        memory = host.ffi.buffer(host.pointer_to(value.pointer), value.size)
        return np.frombuffer(memory, np.uint8)
    return value if isinstance(value, np.ndarray) else np.asarray(view_of(value, "an array")[0])


def as_integers(value: object, what: str) -> object:
    """The same memory, for a kernel that keeps floats in a buffer of integer words."""
    if isinstance(value, Resident | MemRef):
        return BufferView(value, 0, value._span.size) if isinstance(value, Resident) else value
    array = np.asarray(view_of(value, what)[0])
    return array.view(f"u{array.itemsize}")
