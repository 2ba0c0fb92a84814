"""A SPIR-V kernel on a device, as a callable."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from vkrun.backends.host import CHAR_POINTER, ffi
from vkrun.backends.protocol import IndirectGrid
from vkrun.base.errors import InputError
from vkrun.runtime.arguments import records
from vkrun.runtime.arguments.memref import ON_DEVICE, SpanKey, element_of, host_span_key, split
from vkrun.runtime.arguments.parameters import label, parameters_for
from vkrun.runtime.arguments.spans import as_spans
from vkrun.runtime.device.buffer import Buffer
from vkrun.runtime.device.plain_device import PlainDevice
from vkrun.runtime.kernels.complete_call import CompleteCall, check_layouts, flattened, list_lengths
from vkrun.runtime.kernels.launchable import Grid, Push
from vkrun.runtime.kernels.push import PushPacker
from vkrun.runtime.launch import checks
from vkrun.runtime.launch.program import Program
from vkrun.runtime.launch.sequence import Labels

_from_buffer = ffi.from_buffer


class Kernel:
    """A program on a device. Calling it launches it."""

    def __init__(self, program: Program, device: PlainDevice) -> None:
        self.device, self.name, self.parameters = device, program.name, program.parameters
        entry = program.entry
        self.push_constants, self.reads_yz = entry.push_constants, entry.reads_yz
        self.local_size = entry.local_size
        self.program, self.engine = program, device.engine  # For vkrun's own code.
        self.engine.queue.admit(program)
        self._launch = self.engine.queue.launch
        self.labels: Labels | None = None  # The caller's names for the arguments, in a function.
        self.original: Kernel | None = None  # A copy keeps the kernel, and so its pipelines, alive.
        self._has_records = any(map(records.is_structured, program.parameters))
        self._last_layouts: list[object] | None = None  # Those of the last call that passed.
        # Whether arguments may be left out, or may need more than being looked at.
        self._needs_filling = program.uses_addresses or any(
            not each.is_used or (each.binding and each.binding.image) for each in program.parameters
        )
        self._has_resources = program.uses_addresses or any(x.image for x in entry.bindings)
        # If so, a call's lists say how long each is, and a kernel with those sizes runs instead.
        self.has_several_open_arrays = (
            sum(x.binding is not None and x.binding.array_size is None for x in self.parameters) > 1
        )
        self._sized: dict[tuple[object, ...], Kernel] = {}
        if self.has_several_open_arrays:
            self._needs_filling = self._has_resources = True
        self._pack = PushPacker(program)
        self._needs_push = entry.push_constants is not None
        weakref.finalize(self, self.engine.queue.forget, program).atexit = False

    def __call__(
        self,
        *arguments: Any,
        grid: Grid | None = None,
        threads: Grid | None = None,
        push: Push | None = None,
    ) -> None:
        """Launch the kernel. Host arrays are up to date when this returns.

        Args:
            *arguments: One for each binding, in the order of sets and bindings.
            grid: How many workgroups to launch: a number, up to three, or a `Buffer` of three
                `u32`.
            threads: How many invocations to launch, in place of `grid`. It is rounded up to
                workgroups.
            push: The push constants, as a dict by name or as bytes.
        """
        if threads is not None or type(grid) not in (int, tuple):
            grid = self._grid_from(grid, threads)
        if self._needs_filling and (self._has_resources or self._has_gaps(arguments)):
            return self._launch_filled(arguments, grid, push)
        push = self._pack(push) if self._needs_push or push is not None else b""
        if self._has_records and (layouts := [*map(_layout_of, arguments)]) != self._last_layouts:
            check_layouts(self.program, flattened(self.program, arguments))
            self._last_layouts = layouts
        span_keys: list[SpanKey] = []
        pointers = []  # Each pins its object, so that no other thread can resize that meanwhile.
        try:
            for argument in arguments:
                if type(argument) is Buffer:
                    span_keys.append(argument.span)
                    pointers.append(ON_DEVICE)
                else:
                    view = memoryview(argument)
                    exporter: Any = type(argument)
                    span_keys.append(
                        host_span_key(view.nbytes, view.format, view.readonly, exporter)
                    )
                    pointers.append(_from_buffer(CHAR_POINTER, view))
            hash(grid)
        except (TypeError, ValueError, BufferError):
            pass  # Some argument is not plain, contiguous memory, so it takes the general path.
        else:
            key = self.program, tuple(span_keys), grid
            try:
                return self._launch(key, pointers, push, (self, arguments), self.labels)
            except BaseException:
                _unpin(pointers)
                raise
        _unpin(pointers)
        return self._launch_any(arguments, grid, push)

    def _grid_from(self, grid: object, threads: object) -> Any:
        if isinstance(grid, Buffer) and threads is None:
            if recorder := self.engine.queue.recorders.current:
                recorder.owners.append(grid)
            return _indirect_grid(grid)
        return checks.chosen_grid(self.program.title, grid, threads, self.local_size)

    def _has_gaps(self, arguments: Sequence[object]) -> bool:
        return len(arguments) < len(self.parameters) or any(each is None for each in arguments)

    def _launch_filled(self, arguments: Sequence[object], grid: Any, push: Push | None) -> None:
        if self.has_several_open_arrays:
            sized = self.with_array_sizes(list_lengths(self.program, arguments))
            return sized.launch_on(flattened(self.program, arguments), grid, push)
        return self.launch_on(arguments, grid, push)

    def with_array_sizes(self, lengths: Mapping[Any, int]) -> "Kernel":
        """Return the kernel whose arrays without a size have these, by their `Binding`, or 1."""
        from vkrun.spirv.passes.array_sizes import with_array_sizes

        open_arrays = (each for each in self.program.entry.bindings if each.array_size is None)
        sizes = {(each.set, each.binding): lengths.get(each, 1) for each in open_arrays}
        if (key := tuple(sizes.values())) not in self._sized:
            module = with_array_sizes(self.program.analysis, sizes)
            self._sized[key] = Kernel(self.program.rewritten(module), self.device)
        return self._sized[key]

    def launch_on(self, arguments: Sequence[object], grid: Any, push: Push | None) -> None:
        """Complete a call whose grid has been checked, and launch it. For vkrun's own code."""
        call = CompleteCall(self.engine, self.program, arguments, push)
        packed = self._pack(call.push) if self._needs_push or push is not None else b""
        self._launch_any(call.arguments, grid, packed, call.kept)
        call.finish()

    def _launch_any(
        self, arguments: Sequence[object], grid: Any, push: bytes, kept: object = None
    ) -> None:
        grid = grid if isinstance(grid, IndirectGrid) else checks.as_triple(grid, "grid")
        arguments = flattened(self.program, arguments)
        parameters = parameters_for(self.name, self.parameters, len(arguments))
        labels = [label(index, parameter) for index, parameter in enumerate(parameters)]
        with as_spans(arguments, parameters, labels) as spans:
            span_keys, pointers = split(spans)
            key = self.program, span_keys, grid
            self._launch(key, pointers, push, (self, arguments, kept), self.labels)

    def __repr__(self) -> str:
        return f"<vkrun {self.program.title} on {self.device.name}>"


def _indirect_grid(buffer: Buffer) -> IndirectGrid:
    span = buffer.span
    is_integer = element_of(span.format, "the grid") in (None, "u32", "i32")
    if not (span.storage and span.size == 12 and span.start % 4 == 0 and is_integer):
        raise InputError(f"a Buffer for a grid holds three u32s; this is {buffer!r}")
    return IndirectGrid(span.storage, span.start)


def _layout_of(argument: Any) -> object:
    """Return a key that is equal for arguments which pass the same checks of their layout."""
    try:
        return argument.span.format if type(argument) is Buffer else argument.dtype, argument.shape
    except AttributeError:
        return object()


def _unpin(pointers: list[Any]) -> None:
    """Release cffi's views. Python crashes if it collects one that cffi still holds."""
    for pointer in pointers:
        if pointer is not ON_DEVICE:
            ffi.release(pointer)
