"""Starting a child process that, with all that it starts, ends when we do.

Linux forks, which is quick, and safe since the parent never opens Vulkan. Windows cannot fork, and
on macOS the system's libraries crash after one, so those two spawn a new Python.
"""

import contextlib
import gc
import os
import signal
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

INTERRUPTED = -signal.SIGINT, 0xC000013A  # The second is the status for Ctrl-C on Windows.
FORKS = True  # The tests turn this off, to try the other path on Linux.
_SECONDS_TO_CLEAN_UP = 0.5

Serve = Callable[[Any, int], None]  # Takes the work and a file for its answer, and never returns.


def run(serve: Serve, work: object) -> tuple[int, bytes]:
    """Call `serve` in a child. Return its exit status, negative for a signal, and what it wrote."""
    _clean_up_on_signals()
    if sys.platform == "linux" and FORKS:
        return _fork(serve, work)
    return _spawn(serve, work)


def _clean_up_on_signals() -> None:
    for number in signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)


class LastingChild:
    """A child that talks to us through `connection`, for as long as we like."""

    def __init__(self, serve: Callable[[Any, Any], None], work: object) -> None:
        """Call `serve` in a child, with its end of the connection and with `work`."""
        import multiprocessing

        _clean_up_on_signals()
        gc.freeze()
        context: Any = multiprocessing.get_context(
            "fork" if sys.platform == "linux" and FORKS else "spawn"
        )
        self.connection, its_end = context.Pipe()
        arguments = serve, its_end, work, warnings.showwarning
        self._process = context.Process(target=_as_lasting, args=arguments)
        self._process.start()
        its_end.close()

    def wait(self) -> int:
        """Return its exit status once it has ended, which is negative for a signal."""
        self._process.join()
        return int(self._process.exitcode)

    def close(self) -> None:
        """End it. If it is at work, it first gets a moment to remove its temporary files."""
        if self._process.is_alive():
            _interrupt(self._process.pid, lambda: not self._process.is_alive())
        _end_group(self._process.pid)
        self._process.kill()
        self._process.join()
        self.connection.close()


def _as_lasting(
    serve: Callable[[Any, Any], None], end: Any, work: object, show_warning: Any
) -> None:
    status = 1
    try:
        _follow_parent(show_warning)
        serve(end, work)
    except KeyboardInterrupt:
        status = 0
    finally:
        os._exit(status)


if sys.platform == "linux":

    def _fork(serve: Serve, work: object) -> tuple[int, bytes]:
        gc.freeze()  # Else the collector makes the child copy every page, and slows our own exit.
        (reader, writer), (lifeline, held) = os.pipe(), os.pipe()
        child = os.fork()
        if child == 0:
            os.close(reader)
            _lead_a_group()
            _end_group_at_close_of(lifeline)
            os.close(held)
            serve(work, writer)
        os.close(writer)

        def has_ended() -> bool:
            with contextlib.suppress(ChildProcessError):
                return bool(os.waitpid(child, os.WNOHANG)[0])
            return True

        try:
            with open(reader, "rb") as pipe:
                answer = pipe.read()
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), answer
        except BaseException:
            _interrupt(child, has_ended)
            raise
        finally:
            _end_group(child)
            os.close(lifeline)
            os.close(held)

    def _end_group_at_close_of(pipe: int) -> None:
        """Have the OS kill our group when the pipe closes, even while a driver holds up Python."""
        import fcntl

        fcntl.fcntl(pipe, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)


def _spawn(serve: Serve, work: object) -> tuple[int, bytes]:
    import multiprocessing
    import tempfile

    with (
        tempfile.TemporaryDirectory(prefix="vkrun-") as folder,
        open(f"{folder}/answer", "w+b") as file,
    ):
        arguments = serve, work, file.name, warnings.showwarning
        child = multiprocessing.get_context("spawn").Process(target=_as_spawned, args=arguments)
        child.start()
        assert child.pid is not None
        try:
            child.join()
        except BaseException:
            _interrupt(child.pid, lambda: not child.is_alive())
            raise
        finally:
            _end_group(child.pid)
            child.kill()
            child.join()
        return child.exitcode or 0, file.read()


def _as_spawned(serve: Serve, work: object, path: str, show_warning: Any) -> None:
    _follow_parent(show_warning)
    serve(work, os.open(path, os.O_WRONLY | getattr(os, "O_BINARY", 0)))


def _follow_parent(show_warning: Any) -> None:
    """Make a child of `multiprocessing` warn as its parent does, and end when that does."""
    import multiprocessing
    import threading

    def end_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            _end_group(os.getpid())
            os._exit(1)

    _lead_a_group()
    if sys.platform == "linux" and (parent := multiprocessing.parent_process()):
        _end_group_at_close_of(parent.sentinel)
    threading.Thread(target=end_with_parent, daemon=True).start()
    warnings.showwarning = show_warning


def _lead_a_group() -> None:
    """Start a process group, so that the programs that the child starts can be ended with it.

    It is a session too, since a group in the background is stopped when it reads the terminal.
    """
    if sys.platform != "win32":
        os.setsid()


def _interrupt(child: int, has_ended: Callable[[], bool]) -> None:
    """Send the child Ctrl-C, and give it a moment to remove its temporary files."""
    if sys.platform != "win32":  # There, Ctrl-C has reached the child already.
        with contextlib.suppress(OSError):
            os.killpg(child, signal.SIGINT)
    deadline = time.monotonic() + _SECONDS_TO_CLEAN_UP
    while not has_ended() and time.monotonic() < deadline:
        time.sleep(0.005)


def _end_group(leader: int) -> None:
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            os.killpg(leader, signal.SIGKILL)
