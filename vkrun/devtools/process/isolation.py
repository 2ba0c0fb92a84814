"""Work in a child process, so that the command line outlives a driver that crashes or hangs."""

import contextlib
import faulthandler
import os
import pickle
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from vkrun.base.errors import DeviceError, Error, as_error
from vkrun.devtools.process import children

T = TypeVar("T")
_TIMED_OUT = b"Timeout ("  # How faulthandler's report starts.
_answer_file: int | None = None  # In the child, the file that its parent will read.


class KernelTimeoutError(DeviceError):
    """A child has been on the device for longer than the user allows."""


def isolated(work: Callable[[], T], kernels: Sequence[str] = (), timeout: float | None = None) -> T:
    """Call `work` in a child process, and return its result or raise its error.

    `kernels` and `timeout` only serve to explain a fault. `work` must be picklable, since only
    Linux can fork.
    """
    try:
        return result_of(*children.run(_serve, work), timeout)  # type: ignore[no-any-return]
    except DeviceError as error:
        raise explained(error, kernels) from None


def result_of(status: int, answer: bytes, timeout: float | None) -> Any:
    """Return the result in a child's answer, or raise its error, or the reason that it has none."""
    if answer.startswith(_TIMED_OUT):
        raise KernelTimeoutError(f"the kernel did not finish within the timeout of {timeout:g} s")
    if status in children.INTERRUPTED:
        raise KeyboardInterrupt
    result, error = pickle.loads(answer) if answer and not status else (None, _crash_error(status))
    if error:
        raise error
    return result


def explained(error: Error, kernels: Sequence[str]) -> Error:
    """Return an error. That of a crash also says if one of these kernels is invalid."""
    if isinstance(error, DeviceError) and not isinstance(error, KernelTimeoutError):
        return DeviceError(f"{error}{_validation_hint(kernels)}")
    return error


@contextlib.contextmanager
def on_the_device(timeout: float | None) -> Iterator[None]:
    """Guard a block that launches kernels: the timeout and Ctrl-C end the child process.

    They do so from C, since Python cannot run while a driver blocks. Meanwhile, standard output
    goes to standard error.
    """
    previous = signal.signal(signal.SIGINT, signal.SIG_DFL)
    if timeout and _answer_file is not None:
        faulthandler.dump_traceback_later(timeout, file=_answer_file, exit=True)
    try:
        with contextlib.redirect_stdout(sys.stderr):  # For a kernel's printf.
            yield
    finally:
        if timeout:
            faulthandler.cancel_dump_traceback_later()
        signal.signal(signal.SIGINT, previous)


def answer_of(work: Callable[[], object]) -> bytes:
    """Call `work`, and return its result and its error pickled, as a child sends them."""
    try:
        return pickle.dumps((work(), None))
    except BrokenPipeError as failure:
        return pickle.dumps((None, failure))
    except Exception as failure:
        return pickle.dumps((None, as_error(failure)))


def become_child(answer_file: int) -> None:
    """Set up a new child, whose parent will look in this file for the report of a timeout."""
    global _answer_file
    _answer_file = answer_file
    sys.unraisablehook = lambda _: None  # Ctrl-C may land in a finalizer; the parent ends us.


def _serve(work: Callable[[], Any], answer_file: int) -> None:
    status = 1
    try:
        become_child(answer_file)
        answer = answer_of(work)
        with open(answer_file, "wb") as file:
            file.write(answer)
        status = 0
    finally:
        os._exit(status)  # The system takes the device down faster than we could.


def _crash_error(status: int) -> DeviceError:
    cause = signal.strsignal(-status) if status < 0 else f"it exited with status {status}"
    return DeviceError(f"the driver crashed ({cause})")


def _validation_hint(kernels: Sequence[str]) -> str:
    """Return what spirv-val has against any of the kernels, which may explain a crash."""
    from vkrun.compilers import languages, shaders
    from vkrun.compilers.shaders.validation import verdict_on

    for path in dict.fromkeys(kernels):
        with contextlib.suppress(Error):
            if not languages.has_functions(path) and (
                verdict := verdict_on(shaders.read_spirv(path))
            ):
                return f"; spirv-val finds the module invalid:\n{verdict}"
    return ""
