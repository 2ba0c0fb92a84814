"""Work in a child process, so that the command line outlives a driver that crashes or hangs.

The parent never opens Vulkan, which is what makes forking safe.
"""

import contextlib
import gc
import os
import pickle
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, TypeVar

from vkrun.base.errors import DeviceError, Error, as_error

T = TypeVar("T")
_PR_SET_PDEATHSIG = 1
_SECONDS_TO_CLEAN_UP = 0.5


def isolated(work: Callable[[], T], kernels: Sequence[str] = (), timeout: float | None = None) -> T:
    """The result of `work`, or its error. `kernels` and `timeout` are for explaining a fault."""
    if not hasattr(os, "fork"):
        return work()
    gc.freeze()  # Else the collector makes the child copy every page, and slows our own exit.
    reader, writer = os.pipe()
    child = os.fork()
    if child == 0:
        os.close(reader)
        _serve(work, writer)
    os.close(writer)
    with contextlib.suppress(OSError):
        os.setpgid(child, child)
    for number in signal.SIGTERM, signal.SIGHUP:
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    try:
        with open(reader, "rb") as pipe:
            answer = pipe.read()
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    except BaseException:
        _interrupt(child)
        raise
    finally:
        _signal_group(child, signal.SIGKILL)
    if status == -signal.SIGALRM:
        raise DeviceError(f"the kernel did not finish within the timeout of {timeout:g} s")
    if status == -signal.SIGINT:
        raise KeyboardInterrupt
    result, error = pickle.loads(answer) if answer and not status else (None, _crash(status))
    if isinstance(error, DeviceError):
        raise DeviceError(f"{error}{_verdict(kernels)}")
    if error:
        raise error
    return result  # type: ignore[return-value]


@contextlib.contextmanager
def on_the_device(timeout: float | None) -> Iterator[None]:
    """In the child. Python handles no signal inside a driver, so these two end the process."""
    previous = signal.signal(signal.SIGINT, signal.SIG_DFL)
    if timeout:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_REAL, timeout)
    try:
        yield
    finally:
        if timeout:
            signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGINT, previous)


def _serve(work: Callable[[], Any], writer: int) -> NoReturn:
    status = 1
    try:
        os.setpgid(0, 0)  # So that the compilers and runners that it starts can be ended with it.
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)
        _end_with_parent()
        sys.unraisablehook = lambda _: None  # Ctrl-C may land in a finalizer; the parent ends us.
        answer: tuple[Any, Error | BrokenPipeError | None]
        try:
            answer = work(), None
        except BrokenPipeError as failure:
            answer = None, failure
        except Exception as failure:
            answer = None, as_error(failure)
        with open(writer, "wb") as pipe:
            pickle.dump(answer, pipe)
        status = 0
    finally:
        os._exit(status)  # The system takes the device down faster than we could.


def _end_with_parent() -> None:
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _interrupt(child: int) -> None:
    """Outside the driver, the child removes its temporary files first."""
    _signal_group(child, signal.SIGINT)
    deadline = time.monotonic() + _SECONDS_TO_CLEAN_UP
    with contextlib.suppress(ChildProcessError):
        while not os.waitpid(child, os.WNOHANG)[0]:
            if time.monotonic() > deadline:
                _signal_group(child, signal.SIGKILL)
            time.sleep(0.005)


def _signal_group(leader: int, number: int) -> None:
    with contextlib.suppress(OSError):
        os.killpg(leader, number)


def _crash(status: int) -> DeviceError:
    cause = signal.strsignal(-status) if status < 0 else f"it exited with status {status}"
    return DeviceError(f"the driver crashed ({cause})")


def _verdict(kernels: Sequence[str]) -> str:
    from vkrun.compilers import shaders

    for path in dict.fromkeys(kernels):
        with contextlib.suppress(Error):
            if not shaders.is_mlir(path) and (
                verdict := shaders.validate(shaders.read_spirv(path))
            ):
                return f"; spirv-val finds the module invalid:\n{verdict}"
    return ""
