"""Pointers inside a block, an array or a struct. An array for one is uploaded for the launch."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from vkrun.base.errors import InputError, counted, quoted
from vkrun.runtime.arguments import records
from vkrun.runtime.arguments.element_types import DeclaredTypes
from vkrun.runtime.arguments.parameters import Parameter, label, parameter_of
from vkrun.runtime.arguments.spans import DeviceArray, describe, view_of
from vkrun.runtime.device.buffer import Buffer, new_buffer
from vkrun.runtime.device.engine import Engine
from vkrun.runtime.launch.program import Program
from vkrun.spirv.analysis.addresses import target_of
from vkrun.spirv.interface import Array, Member, Scalar, Type


class _Upload(NamedTuple):
    """An array, and its copy on the device."""

    what: str
    array: Any
    buffer: Buffer
    may_change: bool


class NestedPointers:
    """Gives addresses to the nested pointers of one call, and copies their targets back."""

    def __init__(self, engine: Engine, program: Program) -> None:
        self._engine, self._program = engine, program
        self._uploads: dict[int, _Upload] = {}  # By the identity of the array.
        self.buffers: list[Buffer] = []  # All whose addresses it has given out.

    def addressed(self, layout: Type, value: Any, name: str = "") -> Any:
        """Return the value with an address in the place of each array or Buffer for a pointer."""
        if isinstance(layout, Scalar):
            if not layout.pointee or isinstance(value, numbers.Integral):
                return value
            self.buffers.append(self._buffer_for(value, Member(name, 0, layout)))
            return self.buffers[-1].address
        if isinstance(layout, Array):
            is_list = isinstance(value, (list, tuple))
            return [self.addressed(layout.element, x, name) for x in value] if is_list else value
        if not isinstance(value, Mapping):
            return value
        types = {key: member.type for key, member in zip(layout.keys, layout.members, strict=True)}
        return {k: self.addressed(types[k], x, k) if k in types else x for k, x in value.items()}

    def refuse_overlaps(self, arguments: Sequence[Any], parameters: Sequence[Parameter]) -> None:
        """Raise if an uploaded array overlaps another, since a copy would miss its writes."""
        if not self._uploads:
            return
        import numpy as np

        arrays = [(x.what, x.array, x.may_change) for x in self._uploads.values()]
        for index, (argument, parameter) in enumerate(zip(arguments, parameters, strict=True)):
            if isinstance(argument, np.ndarray | memoryview):
                arrays.append((label(index, parameter), argument, parameter.written))
        for number, (what, array, may_change) in enumerate(arrays[: len(self._uploads)]):
            for other, its_array, is_written in arrays[number + 1 :]:
                one, another = (np.asarray(view_of(each, what)[0]) for each in (array, its_array))
                if (may_change or is_written) and np.shares_memory(one, another):
                    raise InputError(f"{what} overlaps {other}: pass views of one Buffer")

    def read_back(self) -> None:
        for what, array, buffer, may_change in self._uploads.values():
            view, _ = view_of(array, what)
            if may_change and not view.readonly:
                buffer.read_into(array)
            elif may_change and buffer.numpy().tobytes() != view.tobytes():
                raise InputError(
                    f"{what} is read-only, but {self._program.title} wrote it: pass a writable one"
                )

    def _buffer_for(self, value: Any, pointer: Member) -> Buffer:
        name, title = pointer.name or "", self._program.title
        what = f"the pointer {quoted(name)}"
        target = target_of(self._program.analysis, name, pointer)
        form = value.span.format if isinstance(value, DeviceArray) else view_of(value, what)[1]
        parameter = parameter_of(target)
        declared = DeclaredTypes.of(parameter, self._program.from_mlir)
        declared.check(form, what, f"{title} declares {target.block}")
        records.check_layouts(self._program.title, [parameter], [value], self._program.from_mlir)
        if (size := describe(value, what).nbytes) < target.min_size:
            raise InputError(
                f"{what} has {counted(size, 'byte')}; {title} needs {target.min_size:,}"
            )
        if isinstance(value, Buffer):
            if value.engine is not self._engine:
                raise InputError(f"{what} is a Buffer of another device")
            return value
        if self._engine.queue.recorders.current:
            raise InputError("a pointer to host memory cannot be recorded: use device.buffer()")
        earlier = self._uploads.get(id(value))
        buffer = earlier.buffer if earlier else new_buffer(self._engine, value)
        may_change = target.written or bool(earlier and earlier.may_change)
        self._uploads[id(value)] = _Upload(what, value, buffer, may_change)
        return buffer
