"""A SPIR-V kernel on a device, as a callable."""

import weakref
from collections.abc import Sequence
from typing import Any

from vkrun.backends.host import CHAR_POINTER, ffi
from vkrun.backends.protocol import IndirectGrid
from vkrun.backends.target import Triple
from vkrun.base.errors import InputError
from vkrun.runtime.arguments import records
from vkrun.runtime.arguments.memref import ON_DEVICE, Form, host_form, split
from vkrun.runtime.arguments.parameters import Parameter, label, parameters_for
from vkrun.runtime.arguments.spans import as_spans
from vkrun.runtime.device.buffer import Buffer
from vkrun.runtime.device.plain_device import PlainDevice
from vkrun.runtime.kernels.launchable import Grid, Push
from vkrun.runtime.kernels.push import PushPacker
from vkrun.runtime.kernels.resources import FullCall
from vkrun.runtime.launch import checks
from vkrun.runtime.launch.program import Program
from vkrun.spirv.interface import Struct

_from_buffer = ffi.from_buffer


class Kernel:
    """A program on a device. Calling it launches it."""

    def __init__(self, program: Program, device: PlainDevice) -> None:
        self._program = program
        self.device = device
        self._engine = device._engine
        self._engine.admit(program)
        self._launch = self._engine.launch
        self._has_records = any(map(records.is_structured, program.parameters))
        self._last_layouts: list[object] | None = None  # Those of the last call that passed.
        # Whether arguments may be left out, or may need more than being looked at.
        self._needs_filling = program.uses_addresses or any(
            not each.is_used or (each.binding and each.binding.image) for each in program.parameters
        )
        self._has_resources = program.uses_addresses or any(x.image for x in program.entry.bindings)
        self._pack = PushPacker(program)
        self._needs_push = program.entry.push_constants is not None
        weakref.finalize(self, self._engine.forget, program).atexit = False

    @property
    def name(self) -> str:
        return self._program.name

    @property
    def parameters(self) -> Sequence[Parameter]:
        return self._program.parameters

    @property
    def push_constants(self) -> Struct | None:
        return self._program.entry.push_constants

    @property
    def local_size(self) -> Triple:
        return self._program.entry.local_size

    @property
    def reads_yz(self) -> bool:
        return self._program.entry.reads_yz

    def __call__(
        self,
        *arguments: Any,
        grid: Grid | None = None,
        threads: Grid | None = None,
        push: Push | None = None,
    ) -> None:
        """Launch `grid` workgroups, or enough for `threads` invocations. A Buffer holds a grid."""
        if threads is not None or type(grid) not in (int, tuple):
            grid = self._grid_from(grid, threads)
        if self._needs_filling and (self._has_resources or self._has_gaps(arguments)):
            return self._launch_filled(arguments, grid, push)
        push = self._pack(push) if self._needs_push or push is not None else b""
        if self._has_records and (layouts := [*map(_layout_of, arguments)]) != self._last_layouts:
            self._check_layouts(self._flattened(arguments))
            self._last_layouts = layouts
        forms: list[Form] = []
        pointers = []  # Each pins its object, so that no other thread can resize that meanwhile.
        try:
            for argument in arguments:
                if type(argument) is Buffer:
                    forms.append(argument._span)
                    pointers.append(ON_DEVICE)
                else:
                    view = memoryview(argument)
                    exporter: Any = type(argument)
                    forms.append(host_form(view.nbytes, view.format, view.readonly, exporter))
                    pointers.append(_from_buffer(CHAR_POINTER, view))
            hash(grid)
        except (TypeError, ValueError, BufferError):
            pass  # Some argument is not plain, contiguous memory, so it takes the general path.
        else:
            key = self._program, tuple(forms), grid
            try:
                return self._launch(key, pointers, push, (self, arguments))
            except BaseException:
                _unpin(pointers)
                raise
        _unpin(pointers)
        return self._launch_any(arguments, grid, push)

    def _grid_from(self, grid: object, threads: object) -> Any:
        if isinstance(grid, Buffer) and threads is None:
            if recorder := self._engine.recorders.current:
                recorder.owners.append(grid)
            return grid._as_grid()
        return checks.chosen_grid(self._program.title, grid, threads, self.local_size)

    def _has_gaps(self, arguments: Sequence[object]) -> bool:
        return len(arguments) < len(self.parameters) or any(each is None for each in arguments)

    def _check_layouts(self, arguments: Sequence[object]) -> None:
        parameters = parameters_for(self.name, self.parameters, len(arguments))
        records.check_layouts(self._program.title, parameters, arguments, self._program.from_mlir)

    def _full_call(self, arguments: Sequence[object], push: Push | None) -> FullCall:
        call = FullCall(self.device, self._program, self._flattened(arguments), push)
        self._check_layouts(call.arguments)
        return call

    def _launch_filled(self, arguments: Sequence[object], grid: Any, push: Push | None) -> None:
        call = self._full_call(arguments, push)
        packed = self._pack(call.push) if self._needs_push or push is not None else b""
        self._launch_any(call.arguments, grid, packed, call.kept)
        call.finish()

    def _launch_any(
        self, arguments: Sequence[object], grid: Any, push: bytes, kept: object = None
    ) -> None:
        grid = grid if isinstance(grid, IndirectGrid) else checks.as_triple(grid, "grid")
        arguments = self._flattened(arguments)
        parameters = parameters_for(self.name, self.parameters, len(arguments))
        labels = [label(index, parameter) for index, parameter in enumerate(parameters)]
        with as_spans(arguments, parameters, labels) as spans:
            forms, pointers = split(spans)
            self._launch((self._program, forms, grid), pointers, push, (self, arguments, kept))

    def _flattened(self, arguments: Sequence[object]) -> Sequence[object]:
        """An array of buffers may come as one list."""
        bindings = [each for each in self._program.entry.bindings if each.kind != "sampler"]
        if len(arguments) != len(bindings):
            bindings = [each for each in bindings if each.is_used]
        if len(arguments) != len(bindings):
            return arguments
        flat: list[object] = []
        for argument, binding in zip(arguments, bindings, strict=True):
            if binding.array_size == 1 or not isinstance(argument, (list, tuple)):
                flat.append(argument)
            elif binding.array_size in (None, len(argument)):
                flat += argument
            else:
                raise InputError(
                    f"set {binding.set} binding {binding.binding} of {self._program.title} is an "
                    f"array of {binding.array_size} buffers, but got {len(argument)}"
                )
        return flat

    def __repr__(self) -> str:
        return f"<vkrun {self._program.title} on {self.device.name}>"


def _layout_of(argument: Any) -> object:
    """Equal layouts pass the same checks. One that cannot be told quickly equals no other."""
    try:
        return argument._span.format if type(argument) is Buffer else argument.dtype, argument.shape
    except AttributeError:
        return object()


def _unpin(pointers: list[Any]) -> None:
    """Python crashes if it collects a view that cffi still holds, as a traceback may."""
    for pointer in pointers:
        if pointer is not ON_DEVICE:
            ffi.release(pointer)
