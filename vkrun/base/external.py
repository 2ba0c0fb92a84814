"""Finding and running other programs: compilers and validators."""

import contextlib
import os
import shutil
import subprocess
from collections.abc import Sequence

from vkrun.base.errors import UnsupportedError


def find(*names: str) -> str | None:
    """Return the path of the first of these programs that is on PATH."""
    return next(filter(None, map(shutil.which, names)), None)


def require(*names: str, package: str) -> str:
    """Return what `find` does, or raise an error that names the Debian package to install."""
    path = find(*names)
    if path is None:
        raise UnsupportedError(f"{names[0]} is not on PATH: install it (Debian: {package})")
    return path


def run(
    command: Sequence[str | os.PathLike[str]],
    stdin: bytes = b"",
    folder: str | None = None,
    seconds: float | None = None,
) -> subprocess.CompletedProcess[bytes]:
    """Run a program to its end and capture its output. The caller judges the exit status.

    After `seconds` it is killed, which raises `subprocess.TimeoutExpired`.
    """
    try:
        return subprocess.run(
            command, input=stdin, capture_output=True, check=False, cwd=folder, timeout=seconds
        )
    except OSError as error:
        raise UnsupportedError(f"cannot start {command[0]}: {error.strerror}") from None


class EarlyStarts:
    """Programs that have been started ahead of their use, and wait for their input.

    One of MLIR's takes longer to load than to work. So it can load while Python is busy.
    """

    def __init__(self) -> None:
        self._waiting: dict[tuple[str, ...], subprocess.Popen[bytes]] = {}

    def start(self, command: Sequence[str]) -> None:
        """Start a program that reads standard input first. If that fails, `run` will say why."""
        with contextlib.suppress(OSError):
            pipe = subprocess.PIPE
            self._waiting[*command] = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=pipe
            )

    def run(self, command: Sequence[str], stdin: bytes) -> subprocess.CompletedProcess[bytes]:
        """Return what the function `run` does, from the waiting process if there is one."""
        if (process := self._waiting.get(tuple(command))) is None:
            return run(command, stdin)
        output = process.communicate(stdin)
        del self._waiting[*command]
        return subprocess.CompletedProcess(command, process.returncode, *output)

    def close(self) -> None:
        """End those that have not been used."""
        while self._waiting:
            with self._waiting.popitem()[1] as process:
                process.kill()
