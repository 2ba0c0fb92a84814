"""Finding and running other programs: compilers and validators."""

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
