"""Converting any argument, such as a strided array or a number, to contiguous memory."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from vkrun.backends import host
from vkrun.base.errors import InputError
from vkrun.runtime.arguments.memref import MemRef, Span, element_of, format_of
from vkrun.runtime.arguments.parameters import Parameter
from vkrun.spirv.interface import Scalar, scalar_bytes
from vkrun.spirv.packing import pack, pack_scalar


class StridedOverlapError(InputError):
    """A strided argument needs a copy, which cannot show what is written through another."""


class DeviceArray:
    """Memory that is on a device already: a whole buffer, or a view of one."""

    def __init__(self, span: Span, shape: tuple[int, ...]) -> None:
        self.span, self.shape = span, shape


class BufferView(DeviceArray):
    """`size` bytes of a buffer from `offset` on, with a type and a shape of their own."""

    def __init__(
        self,
        buffer: DeviceArray,
        offset: int,
        size: int,
        form: str = "",
        shape: tuple[int, ...] | None = None,
    ) -> None:
        span = buffer.span._replace(start=buffer.span.start + offset, size=size, format=form)
        super().__init__(span, (size,) if shape is None else shape)
        self.buffer, self.offset = buffer, offset


class Description(NamedTuple):
    """The type and the size of an argument."""

    element: str | None  # None for untyped bytes.
    shape: tuple[int, ...] | None
    nbytes: int


def describe(argument: object, what: str = "the argument") -> Description:
    if isinstance(argument, MemRef):
        return Description(None, None, argument.size)
    if isinstance(argument, DeviceArray):
        size, form = argument.span.size, argument.span.format
        return Description(element_of(form, what), argument.shape if form else None, size)
    view, form = view_of(argument, what)
    element = element_of(form, what)
    has_shape = element is not None or hasattr(argument, "shape")
    return Description(element, view.shape if has_shape else None, view.nbytes)


def float8_name_of(array: object) -> str:
    """Return the name of an array's type if that is a float of 8 bits, and else ""."""
    name = getattr(getattr(array, "dtype", None), "name", "")
    return name if name.startswith("float8") else ""


def view_of(argument: Any, what: str) -> tuple[memoryview, str]:
    """Return a view of a host object, and the format of its elements."""
    if getattr(getattr(argument, "dtype", None), "name", None) == "bfloat16":
        import numpy as np

        bits = np.asarray(argument).view(np.uint16).data  # The buffer protocol has no bf16.
        return bits if isinstance(argument, np.ndarray) else bits.toreadonly(), "bf16"
    if float8_name_of(argument):
        argument = argument.view("u1")  # It has no float of 8 bits either.
    try:
        view = memoryview(argument)
    except (TypeError, ValueError, BufferError):
        if not hasattr(argument, "__dlpack__"):
            kind = getattr(argument, "dtype", type(argument).__name__)
            raise InputError(
                f"{what} is a {kind}; pass a NumPy array or scalar, an object with the buffer "
                "protocol or DLPack, a MemRef or a Buffer"
            ) from None
        from vkrun.runtime.arguments import dlpack

        return dlpack.view_of(argument, what)
    return view, format_of(type(argument), view.format)


def dtype_of(argument: Any) -> Any:
    """Return the NumPy type of the elements of a host object."""
    import numpy as np

    view, form = view_of(argument, "an array")
    if form == "bf16":
        from ml_dtypes import bfloat16

        return np.dtype(bfloat16)
    return argument.dtype if float8_name_of(argument) else np.asarray(view).dtype


@contextlib.contextmanager
def as_spans(
    arguments: Sequence[object], parameters: Sequence[Parameter], labels: Sequence[str]
) -> Iterator[tuple[Span, ...]]:
    """Yield a span for each argument. Strided arrays are copied, and written back on success."""
    spans: dict[int, Span] = {}
    views: dict[int, tuple[memoryview, str]] = {}
    for index, (argument, parameter) in enumerate(zip(arguments, parameters, strict=True)):
        if isinstance(argument, DeviceArray):
            spans[index] = argument.span
        elif isinstance(argument, MemRef):
            spans[index] = Span(None, argument.pointer, argument.size)
        else:
            views[index] = view_of(packed(argument, parameter, labels[index]), labels[index])
    strided = [index for index, (view, _) in views.items() if not view.c_contiguous]
    for index in strided:
        element_of(views[index][1], labels[index])
    copies = _gather(strided, views, parameters, labels) if strided else {}
    for index, (view, form) in views.items():
        address = host.address_of(copies[index][1] if index in copies else view)
        spans[index] = Span(None, address, view.nbytes, form, view.readonly)
    for index, parameter in enumerate(parameters):
        if parameter.binding and parameter.binding.image:
            shape = (
                views[index][0].shape if index in views else getattr(arguments[index], "shape", ())
            )
            spans[index] = spans[index]._replace(shape=tuple(shape or ()))
    yield tuple(spans[index] for index in range(len(arguments)))
    for index, (array, copy) in copies.items():
        if parameters[index].written and array.flags.writeable:
            array[...] = copy


def packed(argument: object, parameter: Parameter, what: str) -> object:
    """Return a Python number or mapping as bytes of the kernel's types, and all else as it is."""
    binding = parameter.binding
    is_number = type(argument) in (int, float, bool)
    if binding is None or binding.block is None or not (is_number or isinstance(argument, Mapping)):
        return argument
    if is_number and binding.element:
        size = scalar_bytes(binding.element)
        return pack_scalar(Scalar(binding.element, size), argument, what)
    return pack(binding.block, argument, what)


def _gather(
    strided: list[int],
    views: dict[int, tuple[memoryview, str]],
    parameters: Sequence[Parameter],
    labels: Sequence[str],
) -> dict[int, tuple[Any, Any]]:
    """Return each strided array with its contiguous copy. Equal views share one copy."""
    import numpy as np

    arrays = {index: np.asarray(view) for index, (view, _) in views.items()}
    shapes = {i: (a.ctypes.data, a.shape, a.strides, a.itemsize) for i, a in arrays.items()}
    copies: dict[object, Any] = {}
    for index in strided:
        for other, array in arrays.items():
            changes = parameters[index].written or parameters[other].written
            is_another_view = shapes[other] != shapes[index]
            if changes and is_another_view and np.shares_memory(arrays[index], array):
                raise StridedOverlapError(
                    f"{labels[index]} is strided and overlaps {labels[other]}, so no one buffer "
                    "can show both; pass a copy of one"
                )
        if shapes[index] not in copies:
            copies[shapes[index]] = np.array(arrays[index], order="C")
    return {index: (arrays[index], copies[shapes[index]]) for index in strided}
