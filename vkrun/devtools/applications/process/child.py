"""The application's process, which keeps its own input, output, signals and status."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence

from vkrun.base.errors import InputError, printable

assert sys.platform == "linux"

_PASSED_ON = (
    *(signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGHUP),
    *(signal.SIGUSR1, signal.SIGUSR2),
)
_FROM_THE_KERNEL = 0x80  # The `si_code` of a signal that the terminal sends to its whole group.
_SET_CHILD_SUBREAPER = 36


class ApplicationProcess:
    """A running command. Until `close`, the signals that are sent to vkrun go to it instead."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        self.status: int | None = None  # As a shell reports it, once the process has ended.
        self.is_abandoned = False  # Whether a signal has come after its end.
        self.wakeup, self._waker = os.pipe()  # Readable whenever either of those may have changed.
        self._watched = {*_PASSED_ON, signal.SIGCHLD}
        self._lock = threading.Lock()  # It keeps a signal from going to a reused process id.
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, self._watched)
        # If it were ignored, the system would drop the status.
        self._child_handler = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        _adopt_orphans(True)
        try:
            self._child = subprocess.Popen(
                command, env=environment, close_fds=False, preexec_fn=self._restore_signals
            )
        except (OSError, ValueError) as error:
            self._restore()
            cause = getattr(error, "strerror", None) or error
            raise InputError(f"cannot run {printable(command[0])}: {cause}") from None
        self._is_closing = False
        self._watcher = threading.Thread(target=self._watch_signals, daemon=True)
        self._watcher.start()

    def _watch_signals(self) -> None:
        while (info := signal.sigwaitinfo(self._watched)) and not self._is_closing:
            if info.si_signo == signal.SIGCHLD:
                self._reap()
            elif self.status is not None:
                self.is_abandoned = True
            # It has had a signal from the terminal already, and one that it sent to its own group.
            elif info.si_code != _FROM_THE_KERNEL and not is_descendant(info.si_pid):
                self.send(info.si_signo)
            if self.status is not None:
                os.write(self._waker, b"!")

    def _reap(self) -> None:
        with self._lock, contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._child.pid:
                    status = self._child.returncode = os.waitstatus_to_exitcode(ended[1])
                    self.status = 128 - status if status < 0 else status

    def send(self, number: int) -> None:
        """Send a signal to the process, unless it has ended."""
        with self._lock:
            if self.status is None:
                os.kill(self._child.pid, number)

    def close(self) -> None:
        self._is_closing = True
        assert self._watcher.ident is not None
        with contextlib.suppress(ProcessLookupError):
            signal.pthread_kill(self._watcher.ident, signal.SIGCHLD)
        self._watcher.join()
        self._restore()

    def _restore(self) -> None:
        _adopt_orphans(False)
        while signal.sigtimedwait(self._watched, 0):  # These were meant for the application.
            pass
        self._restore_signals()
        os.close(self.wakeup)
        os.close(self._waker)

    def _restore_signals(self) -> None:
        signal.signal(signal.SIGCHLD, self._child_handler)
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)


def _adopt_orphans(adopts: bool) -> None:
    """Choose whether a process whose parent ends becomes our child, and so stays a descendant."""
    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, ctypes.c_ulong(adopts), 0, 0, 0)


def is_descendant(process: int) -> bool:
    """Return whether this process has started another, however indirectly."""
    with contextlib.suppress(OSError):
        while process > 1:
            with open(f"/proc/{process}/stat", "rb") as file:
                process = int(file.read().rpartition(b")")[2].split()[1])
            if process == os.getpid():
                return True
    return False
