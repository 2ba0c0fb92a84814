"""A SPIR-V kernel on a device, as a callable."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

from vkrun.backends.host import UINTPTR, ffi
from vkrun.backends.protocol import Triple
from vkrun.errors import InputError
from vkrun.runtime import checks, loops
from vkrun.runtime.arguments import as_spans
from vkrun.runtime.buffer import Buffer
from vkrun.runtime.device import Device
from vkrun.runtime.engine import Engine
from vkrun.runtime.launchable import Grid, Parameter, Push, label, parameters_for
from vkrun.runtime.memref import Span
from vkrun.runtime.program import Program, Spec
from vkrun.runtime.push import PushPacker
from vkrun.spirv.interface import Struct

_cast, _from_buffer = ffi.cast, ffi.from_buffer


class Kernel:
    def __init__(
        self,
        code: bytes | Program,
        device: Device,
        entry: str | None = None,
        spec: Spec | None = None,
    ) -> None:
        self.program = code if isinstance(code, Program) else Program(code, entry, spec)
        self.device = device
        self._engine = device._engine
        self._engine.admit(self.program)
        watch = loops.LoopWatch(self._engine, self.program)
        self._launch = watch.launch if watch.needs_launches else self._engine.launch
        self._padded = checks.padded_arrays(self.program)
        self._pack = PushPacker(self.program)
        self._needs_push = self.program.entry.push_constants is not None
        forget = functools.partial(_forget, self._engine, self.program)
        weakref.finalize(self, self._engine.release, forget).atexit = False

    @property
    def name(self) -> str:
        return self.program.name

    @property
    def parameters(self) -> Sequence[Parameter]:
        return self.program.parameters

    @property
    def push_constants(self) -> Struct | None:
        return self.program.entry.push_constants

    @property
    def local_size(self) -> Triple:
        return self.program.entry.local_size

    @property
    def reads_yz(self) -> bool:
        return self.program.entry.reads_yz

    def __call__(
        self,
        *arguments: Any,
        grid: Grid | None = None,
        threads: Grid | None = None,
        push: Push | None = None,
    ) -> None:
        """Launch `grid` workgroups, or enough of them for `threads` invocations."""
        if threads is not None or type(grid) not in (int, tuple):
            grid = self._grid(grid, threads)
        push = self._pack(push) if self._needs_push or push is not None else b""
        if self._padded:
            checks.check_padding(self.program, self._padded, arguments)
        spans: list[Span] = []
        held = []  # While a view exists, its object cannot be resized.
        try:
            for argument in arguments:
                if type(argument) is Buffer:
                    spans.append(argument._span)
                else:
                    held.append(view := memoryview(argument))
                    address = int(_cast(UINTPTR, _from_buffer(view)))
                    spans.append((None, address, view.nbytes, view.format, view.readonly))
            hash(grid)
        except (TypeError, ValueError, BufferError):
            pass
        else:
            return self._launch(self.program, tuple(spans), grid, push, (self, arguments))
        return self._launch_any(arguments, checks.as_triple(grid, "grid"), push)

    def _launch_any(self, arguments: Sequence[object], grid: Triple, push: bytes) -> None:
        arguments = self._flattened(arguments)
        parameters = parameters_for(self.name, self.parameters, len(arguments))
        labels = [label(index, parameter) for index, parameter in enumerate(parameters)]
        with as_spans(arguments, parameters, labels) as spans:
            self._launch(self.program, spans, grid, push, (self, arguments))

    def _flattened(self, arguments: Sequence[object]) -> Sequence[object]:
        """An array of buffers may come as one list."""
        bindings = self.program.entry.bindings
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
                    f"set {binding.set} binding {binding.binding} of {self.program.title} is an "
                    f"array of {binding.array_size} buffers, but got {len(argument)}"
                )
        return flat

    def _grid(self, grid: Grid | None, threads: Grid | None) -> Triple:
        if (grid is None) == (threads is None):
            raise InputError(
                f"{self.program.title} needs either grid= (workgroups) or threads= (invocations)"
            )
        if threads is None:
            return checks.as_triple(grid, "grid")
        return checks.grid_for(threads, self.local_size)

    def __repr__(self) -> str:
        return f"<vkrun {self.program.title} on {self.device.name}>"


def _forget(engine: Engine, program: Program) -> None:
    engine.planner.forget(program)
