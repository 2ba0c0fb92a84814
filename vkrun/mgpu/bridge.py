"""The Python end of libvkrun_mgpu.so: it fills the shim's table with C callbacks."""

import contextlib
import functools
import itertools
import os
import struct
import sys
from collections.abc import Callable
from typing import Any

from vkrun import mgpu
from vkrun.backends.host import ffi
from vkrun.base.errors import Error, as_error
from vkrun.mgpu import devices, memory

_FILL_FORMATS = {"float": "f", "int32_t": "i", "int8_t": "b"}
_callbacks: list[Any] = []  # They must never be freed, since C keeps pointers to them.


def install(declarations: str, table: int, fail: int, at_exit: int, embedded: int) -> None:
    """Fill `table` with a callback for each line of `declarations`, like `void* name(size_t b)`."""
    slots = ffi.cast("void **", table)
    report = ffi.cast("void(*)(int, char *)", fail)
    for index, line in enumerate(declarations.splitlines()):
        head, parameters = line.removesuffix(")").split("(")
        result, name = head.split()
        signature = f"{_as_integer(result)}(*)({','.join(map(_as_integer, parameters.split(',')))})"
        on_error = functools.partial(_report, report, name)
        _callbacks.append(
            ffi.callback(signature, _implementation(name, parameters), onerror=on_error)
        )
        slots[index] = _callbacks[-1]
    if embedded:
        _take_the_place_of_main(ffi.cast("int(*)(void(*)(void))", at_exit))


def inform_forks(resume: int, note_device: int) -> None:
    """Arrange the calls of the two C functions of these names that `forks.h` declares."""
    devices.after_opening.append(ffi.cast("void(*)(void)", note_device))
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=ffi.cast("void(*)(void)", resume))


def _as_integer(declaration: str) -> str:
    return "uintptr_t" if "*" in declaration else declaration.split()[0]


def _implementation(name: str, parameters: str) -> Callable[..., object]:
    if name.startswith("_mlir_ciface_fill"):
        rank = next((rank for rank in (2, 3) if f"{rank}D" in name), 1)
        return functools.partial(_fill_resource, rank, _FILL_FORMATS[parameters.split()[-2]])
    if name == "_vkrun_call":
        return _call
    function: Callable[..., object] = getattr(mgpu, name)
    return function


def _call(code: int, size: int, words: int) -> int:
    from vkrun.mgpu import calls  # It needs NumPy, which other hosts do not wait for.

    return calls.run(code, size, words)


def _fill_resource(rank: int, form: str, descriptor: int, value: float) -> None:
    aligned, offset, sizes, strides = memory.read_descriptor(descriptor, rank)
    pattern, run = struct.pack(form, value), 1
    while sizes and strides[-1] == run:
        run *= sizes.pop()
        strides.pop()
    for position in itertools.product(*map(range, sizes)):
        start = offset + sum(
            index * stride for index, stride in zip(position, strides, strict=True)
        )
        memory.fill(aligned + start * len(pattern), pattern, run, wait=True)


def _report(fail: Any, name: str, kind: object, failure: BaseException, trace: object) -> None:
    error = as_error(failure)
    with contextlib.suppress(AttributeError, OSError, ValueError):
        sys.stdout.flush()  # The default handler ends the process at once.
    said = str(error) if name == "_vkrun_call" else f"{name}: {error}"
    fail(error.exit_status, said.encode(errors="backslashreplace"))


def _take_the_place_of_main(at_exit: Any) -> None:
    """Set up an embedded Python, which has no program of its own and is never shut down."""
    import warnings

    warnings.formatwarning = lambda message, *where, **more: f"vkrun: warning: {message}\n"

    def prepare_for_exit() -> None:
        with contextlib.suppress(Error):
            devices.prepare_for_exit()

    # Registered after a driver has loaded, it runs before that driver's destructors.
    _callbacks.append(callback := ffi.callback("void(*)(void)", prepare_for_exit))
    devices.after_opening.append(lambda: at_exit(callback))
    devices.after_opening.append(_stop_blas_threads)


def _stop_blas_threads() -> None:
    """Stop the threads that NumPy's OpenBLAS starts as it loads, and starts again on demand.

    OpenBLAS stops them itself before a fork, but not before one that was already waiting for this
    call. That child would wait for them in exit().
    """
    for name in "numpy._core._multiarray_umath", "numpy.core._multiarray_umath":
        if name in sys.modules:
            import ctypes

            with contextlib.suppress(AttributeError, OSError):  # NumPy may use another BLAS.
                ctypes.CDLL(sys.modules[name].__file__).blas_thread_shutdown_()
