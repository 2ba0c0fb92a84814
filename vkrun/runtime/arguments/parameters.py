"""The parameters of a kernel or a function, and how messages name them."""

from collections.abc import Sequence
from typing import NamedTuple

from vkrun.base.errors import InputError, counted, printable, quoted
from vkrun.spirv.interface import NO_SET, Array, Binding, Scalar, Type


class Parameter(NamedTuple):
    """One positional argument."""

    name: str | None
    element: str | None  # "f32", "i8", "bf16"...; None for a block of mixed types.
    shape: tuple[int | None, ...] | None  # None for a dynamic size, or for an unknown shape.
    written: bool
    read: bool
    binding: Binding | None = None  # Set when the argument is exactly one descriptor.

    @property
    def is_pointer(self) -> bool:
        """Whether it is given among the push constants. Those come after all the others."""
        return self.binding is not None and self.binding.set == NO_SET

    @property
    def is_used(self) -> bool:
        return self.binding is None or self.binding.is_used


def label(index: int, parameter: Parameter) -> str:
    """Return the name by which messages refer to an argument."""
    details = [quoted(parameter.name)] if parameter.name else []
    if parameter.is_pointer:
        return f"the pointer {details[0]}"
    if parameter.binding:
        details.append(f"set {parameter.binding.set} binding {parameter.binding.binding}")
    return f"argument {index} ({', '.join(details)})" if details else f"argument {index}"


def parameters_for(name: str, parameters: Sequence[Parameter], count: int) -> list[Parameter]:
    """Return a parameter for each of `count` arguments. An unsized array takes the surplus."""
    fitted = list(parameters)
    unsized = [n for n, x in enumerate(parameters) if x.binding and x.binding.array_size is None]
    if unsized[1:] and count > len(parameters):
        raise InputError(
            f"kernel {quoted(name)} has several arrays of buffers without a size: name each item, "
            "as in a:1 a:2 b:3, or in Python give each array as a list"
        )
    for index in unsized[:1]:
        fitted[index:index] = [parameters[index]] * (count - len(parameters))
    if len(fitted) != count:
        names = [printable(p.name or str(index)) for index, p in enumerate(parameters)]
        listed = f" ({', '.join(names)})" if any(p.name for p in parameters) else ""
        raise InputError(
            f"kernel {quoted(name)} takes {counted(len(parameters), 'argument')}{listed}, "
            f"but got {count}"
        )
    return fitted


def parameter_of(binding: Binding) -> Parameter:
    shape = None
    if binding.block and len(binding.block.members) == 1 and not binding.block.members[0].offset:
        shape = _dense_shape(binding.block.members[0].type)
    return Parameter(binding.name, binding.element, shape, binding.written, binding.read, binding)


def _dense_shape(layout: Type) -> tuple[int | None, ...] | None:
    """Return the shape of an array in C order with no padding; None for any other type."""
    if isinstance(layout, Scalar):
        return ()
    if not isinstance(layout, Array) or layout.stride != layout.element.size:
        return None
    inner = _dense_shape(layout.element)
    return None if inner is None else (layout.length, *inner)
