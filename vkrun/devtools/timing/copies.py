"""Calls whose arrays are copied to the device, so that they can be repeated."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from vkrun.backends import host
from vkrun.base.overlaps import group_overlaps
from vkrun.runtime.arguments.memref import MemRef, Span
from vkrun.runtime.arguments.parameters import parameters_for
from vkrun.runtime.arguments.spans import BufferView, packed, view_of
from vkrun.runtime.device import buffer
from vkrun.runtime.device.plain_device import PlainDevice
from vkrun.runtime.functions.compiled_function import CompiledFunction
from vkrun.runtime.functions.mlir_function import MlirFunction
from vkrun.runtime.kernels.complete_call import CompleteCall
from vkrun.runtime.kernels.kernel import Kernel
from vkrun.runtime.kernels.launchable import Runnable
from vkrun.values.dtypes import dtype_named

Call = tuple[Runnable, Sequence[Any], dict[str, Any]]


def _all_of(function: Any, arguments: Sequence[Any]) -> list[Any]:
    """Return the arguments of an MLIR function, with room for any results that it would return."""
    runner = function.runner
    return list(runner.convention.as_arrays(runner.with_results(arguments)))


class DeviceCopies:
    """The array arguments of some calls, copied to the device with their overlaps kept."""

    def __init__(self, device: PlainDevice, calls: Sequence[Call]) -> None:
        self.device = device
        self._calls = calls
        self._filled = {
            number: CompleteCall(kernel.engine, kernel.program, arguments, options.get("push"))
            for number, (kernel, arguments, options) in enumerate(calls)
            if isinstance(kernel, Kernel)
        }
        self.arguments: list[list[Any]] = [
            self._filled[number].arguments if number in self._filled else _all_of(kernel, arguments)
            for number, (kernel, arguments, _) in enumerate(calls)
        ]
        self.traffic = 0
        self._hosts: dict[tuple[int, int], Any] = {}
        written, spans = [], []
        for number, (kernel, _, _) in enumerate(calls):
            arguments = self.arguments[number]
            parameters = parameters_for(kernel.name, kernel.parameters, len(arguments))
            for index, parameter in enumerate(parameters):
                if isinstance(kernel, MlirFunction) and kernel.runner.convention.is_scalar(index):
                    continue  # It becomes a push constant.
                view, form = self._host_view(arguments[index], parameter)
                if parameter.is_pointer and not view.nbytes:
                    continue  # It was given as an address.
                self._hosts[number, index] = view, form
                self.traffic += view.nbytes * (parameter.read + parameter.written)
                written.append(parameter.written)
                spans.append(Span(None, host.address_of(view), view.nbytes, form))
        keys = list(self._hosts)
        self._changing: list[tuple[buffer.Buffer, buffer.Buffer]] = []
        for members, _, start, size in group_overlaps(spans, written):
            data = host.ffi.buffer(host.pointer_to(start), size)
            whole = device.buffer(data)
            for position, offset in members:
                (number, index), (view, form) = keys[position], self._hosts[keys[position]]
                self.arguments[number][index] = BufferView(
                    whole, offset, view.nbytes, form, view.shape
                )
            if any(written[position] for position, _ in members):
                original = device.buffer(data)
                self._changing.append((whole, original))
        # The kernels work on these themselves: globals, and buffers whose addresses a block holds.
        state = [x for f, *_ in calls if isinstance(f, CompiledFunction) for x in f.runner.state]
        kept = [each for call in self._filled.values() for each in call.kept]
        for pointed in (each for each in (*state, *kept) if isinstance(each, buffer.Buffer)):
            whole = buffer.whole_storage(pointed)
            original = device.buffer(whole.nbytes)
            with device.engine.context.using_backend() as backend:
                backend.copy(original.span.storage, 0, whole.span.storage, 0, whole.nbytes)
            self._changing.append((whole, original))

    def launch(self) -> None:
        for number, (kernel, _, options) in enumerate(self._calls):
            arguments = self.arguments[number]
            if call := self._filled.get(number):
                pointers = [each.name for each in kernel.parameters if each.is_pointer]
                bound = len(arguments) - len(pointers)
                targets = zip(pointers, arguments[bound:], strict=True)
                copied = {name: x for name, x in targets if isinstance(x, BufferView)}
                options = options | {"push": call.push | copied if copied else call.push}
                arguments = arguments[:bound]
            kernel(*arguments, **options)

    @staticmethod
    def _host_view(argument: Any, parameter: Any) -> tuple[memoryview, str]:
        if isinstance(argument, buffer.Buffer):
            argument = argument.numpy() if argument.span.format else argument.numpy().data
        elif isinstance(argument, MemRef):
            argument = host.ffi.buffer(host.pointer_to(argument.pointer), argument.size)
        view, form = view_of(packed(argument, parameter, "an argument"), "an argument")
        return view if view.c_contiguous else np.ascontiguousarray(view).data, form

    def restore(self) -> None:
        with self.device.engine.context.using_backend() as backend:
            for changed, original in self._changing:
                backend.copy(changed.span.storage, 0, original.span.storage, 0, changed.nbytes)

    def read(self, index: int) -> Any:
        """Return the current contents of an argument of the first call."""
        copy, (view, form) = self.arguments[0][index], self._hosts[0, index]
        data = copy.buffer.numpy()[copy.offset :][: view.nbytes]
        dtype = dtype_named("bf16") if form == "bf16" else np.asarray(view).dtype
        return data.view(dtype).reshape(view.shape)
