"""Running on the device the launches and linalg ops of a host program that vkrun has compiled."""

import struct
import warnings
from collections.abc import Iterator

from vkrun.api.device import Device
from vkrun.backends import host
from vkrun.base.errors import (
    IncompleteError,
    InputError,
    KernelWarning,
    LoopLimitError,
    UnsupportedError,
)
from vkrun.executable.encoding import decode
from vkrun.executable.function import Argument
from vkrun.executable.programs import HostCall
from vkrun.instruments.loop_limit.guard import undone_if_cut
from vkrun.mgpu import devices, memory
from vkrun.runtime.arguments.memref import MemRef, Span
from vkrun.runtime.arguments.spans import DeviceArray
from vkrun.runtime.functions.compiled_function import CompiledFunction
from vkrun.runtime.functions.executor import Executor
from vkrun.runtime.functions.unroller import SizeError

_calls: dict[int, HostCall] = {}  # By the address of each one's code, which never moves.
_functions: dict[tuple[int, Device], CompiledFunction] = {}
_cut_short: set[tuple[int, Device]] = set()  # Those whose loops the driver has stopped.


def run(code: int, size: int, words: int) -> int:
    """Run an op. Return 1, or 0 if the host must run it instead.

    `code` is the address of its encoded `HostCall`, and `words` that of its 64-bit arguments.
    """
    if code not in _calls:
        decoded = decode(host.ffi.unpack(host.pointer_to(code), size))
        assert isinstance(decoded, HostCall)
        _calls[code] = decoded
    call, device = _calls[code], devices.current()
    if (code, device) in _cut_short:
        return 0
    numbers = memory.integers_at(words)
    arguments = [_argument(each, numbers) for each in call.executable.signature.arguments]
    is_on_device = any(isinstance(each, DeviceArray) for each in arguments)
    may_undo = call.fallback and not is_on_device and device.engine.quirks.may_stop_loops
    if may_undo:
        devices.synchronize()  # A cut in an earlier launch must not pass for one in this op.
    try:
        if (code, device) not in _functions:
            executor = Executor(call.executable, device, subgroup_size=call.subgroup_size)
            _functions[code, device] = CompiledFunction(executor)
        function = _functions[code, device]
        with undone_if_cut(_written_memory(function, arguments) if may_undo else []):
            function(*arguments)
    except (SizeError, IncompleteError):
        raise  # The host would go past the end of an array, or apply the op a second time.
    except (InputError, UnsupportedError) as error:
        if call.fallback is None or is_on_device:
            raise
        if isinstance(error, LoopLimitError):
            _cut_short.add((code, device))
        warnings.warn(f"{call.fallback} stays on the host: {error}", KernelWarning, stacklevel=1)
        return 0
    if is_on_device or not any(isinstance(each, MemRef) for each in arguments):
        devices.queueing.add(device.engine)
    if call.waits:
        devices.synchronize()
    return 1


def _written_memory(function: CompiledFunction, arguments: list[object]) -> list[memoryview]:
    return [
        memoryview(host.ffi.buffer(host.pointer_to(each.pointer), each.size))
        for each, parameter in zip(arguments, function.parameters, strict=True)
        if isinstance(each, MemRef) and parameter.written
    ]


def _argument(declared: Argument, numbers: Iterator[int]) -> object:
    first = next(numbers)
    if declared.shape is None:
        is_integer = declared.element.startswith("i")
        return first if is_integer else struct.unpack("d", struct.pack("q", first))[0]
    size = next(numbers)
    allocation, start = memory.locate(first, size, f"the memref {declared.name}")
    if allocation:
        return DeviceArray(Span(allocation.storage, start, size), (size,))
    return MemRef(start, size)
