"""Results go to standard output, and all else to standard error."""

import contextlib
import os
import sys
import warnings
from collections.abc import Callable
from typing import TextIO

from vkrun.base.errors import InputError, as_error


def emit(text: str) -> None:
    """Print a line of results. A closed pipe is ignored, so the exit status stays true."""
    try:
        _write(sys.stdout, text + "\n")
    except BrokenPipeError:
        pass
    except OSError as error:
        raise InputError(f"cannot write to standard output: {error.strerror}") from None


def emit_json(report: object) -> None:
    import json

    emit(json.dumps(report, allow_nan=False))


def say(text: str, end: str = "\n") -> None:
    """Print text on standard error, and ignore a failure to do so."""
    with contextlib.suppress(OSError):
        _write(sys.stderr, text + end)


def note(text: str) -> None:
    """Print a line on standard error, with "vkrun: " in front."""
    say(f"vkrun: {text}")


def _write(stream: TextIO | None, text: str) -> None:
    if stream is None:
        return
    try:
        stream.write(text.encode(stream.encoding, "backslashreplace").decode(stream.encoding))
        stream.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())  # Else the exit's flush fails.
        raise


def show_warnings() -> None:
    warnings.showwarning = _show_warning


def _show_warning(message: object, *where: object, **more: object) -> None:
    note(f"warning: {message}")


def reporting_errors(command: Callable[[], int]) -> int:
    """Run a command and return its exit status. Print any exception as an error message."""
    try:
        return command()
    except BrokenPipeError:  # An output file was a pipe, and its reader has gone.
        return InputError.exit_status
    except Exception as failure:
        error = as_error(failure)
        note(f"error: {error}")
        return error.exit_status
