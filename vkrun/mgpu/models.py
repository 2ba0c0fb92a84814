"""The calls that load a model file, and run its function on {pointer, size} pairs."""

import itertools
import math
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from vkrun.backends import host
from vkrun.base import files
from vkrun.base.errors import InputError, counted, quoted
from vkrun.mgpu import devices, memory, streams
from vkrun.runtime.arguments.memref import Span
from vkrun.runtime.arguments.spans import DeviceArray, view_of

if TYPE_CHECKING:  # It needs NumPy, which other hosts do not wait for.
    from vkrun.runtime.functions.compiled_function import CompiledFunction
    from vkrun.runtime.functions.signature import ValueType

_handles = itertools.count(0x7 << 48)
_models: dict[int, "CompiledFunction"] = {}
# Unloading may run in global destructors, after the driver's own: kernels wait for the next load.
_unloaded: list[object] = []


def vkrunModelLoad(path: int | bytes | str, entry: int | bytes | str | None) -> int:
    """Load a function of a model file on this thread's device, and return its handle.

    Args:
        path: The file's path, or the address of that as a C string.
        entry: The function's name, in the same forms. It may be `None` or 0 if there is only one.
    """
    from vkrun.api.loader import load_model
    from vkrun.compilers.options import Options

    if (name := _text_of(path)) is None:
        raise InputError("the path is a null pointer")
    _unloaded.clear()
    function = load_model(name, devices.current(), Options(entry=_text_of(entry)))
    if function.local_size:
        raise InputError(
            f"{quoted(function.name)} of {files.shown(name)} is a kernel, which needs a grid: "
            "compile it to a .spv file, for mgpuLaunchKernel"
        )
    _models[handle := next(_handles)] = function
    return handle


def vkrunModelUnload(model: int) -> None:
    """Unload a function. The weights go with the last function that has them.

    Args:
        model: Its handle.
    """
    if (function := _models.pop(model, None)) is None:
        raise streams.stale("model", model)
    _unloaded.append(function.runner.kernels)


def vkrunModelCall(model: int, arguments: int, count: int, sizes: int, stream: int) -> None:
    """Call a function of a model file.

    Args:
        model: Its handle.
        arguments: The address of some {pointer, size} pairs: the inputs, and then room for the
            results.
        count: How many pairs there are.
        sizes: The address of the inputs' dynamic sizes, as 64-bit integers. It may be 0 if no input
            has more than one.
        stream: A stream, or 0 for the default one.
    """
    if (function := _models.get(model)) is None:
        raise streams.stale("model", model)
    streams.check(stream)
    convention = function.runner.convention
    if count != len(convention.types) or (count and not arguments):
        names = ", ".join(each.name for each in convention.types)
        takes = f"{counted(len(convention.types), 'memref')} ({names})"
        raise InputError(
            f"{quoted(function.name)} takes {takes}, but got {count * bool(arguments)}"
        )
    words = host.ffi.unpack(host.ffi.cast("uintptr_t *", arguments), 2 * count) if count else []
    given = memory.integers_at(sizes) if sizes else None
    values: list[object] = []
    shapes: dict[int, tuple[int, ...]] = {}
    for number, (type_, what) in enumerate(zip(convention.types, convention.labels, strict=True)):
        pointer, size = words[2 * number : 2 * number + 2]
        if type_.shape is None:
            values.append(_scalar(type_, pointer, size, what))
            continue
        is_input, dynamic = number < convention.input_count, given
        if not is_input:
            if type_.shape.count(None) > 1:
                shapes = shapes or function.runner.result_shapes(values[: convention.input_count])
            pairs = zip(type_.shape, shapes.get(number, ()), strict=False)
            dynamic = (x for declared, x in pairs if declared is None) if shapes else None
        values.append(_array(type_, pointer, _shape_of(type_, size, dynamic, what), what))
    function(*values)
    devices.queueing.add(function.device.engine)


def _text_of(text: int | bytes | str | None) -> str | None:
    if isinstance(text, int):
        text = host.ffi.string(host.pointer_to(text)) if text else None
    return None if text is None else os.fsdecode(text)


def _shape_of(
    type_: "ValueType", size: int, dynamic: Iterator[int] | None, what: str
) -> tuple[int, ...]:
    """Return an array's shape, from its dynamic sizes if given, and else from its bytes."""
    declared, item = type_.shape or (), type_.dtype.itemsize
    if dynamic is None:
        if declared.count(None) > 1:
            raise InputError(
                f"{what} is {type_}, whose sizes its bytes do not settle: give `sizes`"
            )
        fixed = math.prod(each for each in declared if each is not None) * item
        if None in declared and size % (fixed or 1):
            given = counted(size, "byte")
            raise InputError(f"{what} has {given}, but {type_} takes a multiple of {fixed:,}")
        dynamic = iter([size // (fixed or 1)])
    shape = tuple(next(dynamic) if each is None else each for each in declared)
    if min(shape, default=0) < 0 or math.prod(shape) * item != size:
        needed = "x".join([*map(str, shape), type_.type])
        raise InputError(f"{what} has {counted(size, 'byte')}, which is not the size of {needed}")
    return shape


def _array(type_: "ValueType", pointer: int, shape: tuple[int, ...], what: str) -> object:
    import numpy as np

    size = math.prod(shape) * type_.dtype.itemsize
    allocation, start = memory.locate(pointer, size, what)
    if allocation:
        _, form = view_of(np.zeros(1, type_.dtype), what)
        return DeviceArray(Span(allocation.storage, start, size, form), shape)
    data = host.ffi.buffer(host.pointer_to(start), size) if size else bytearray()
    return np.frombuffer(data, type_.dtype).reshape(shape)


def _scalar(type_: "ValueType", pointer: int, size: int, what: str) -> Any:
    """Return the number that a pair points to. An index may have 4 bytes or 8."""
    import numpy as np

    dtype = np.dtype("i8") if type_.type == "index" and size == 8 else type_.dtype
    if size != dtype.itemsize:
        raise InputError(
            f"{what} has {counted(size, 'byte')}; an {type_.type} has {dtype.itemsize}"
        )
    return np.frombuffer(memory.host_bytes(pointer, size, what), dtype).item()
