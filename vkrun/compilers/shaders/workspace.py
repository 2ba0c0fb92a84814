"""The temporary folder in which a shader compiler runs, and how its failures are reported."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator

from vkrun.base import files
from vkrun.base.errors import InputError, UnsupportedError, printable
from vkrun.spirv.generated_grammar import Op

_FUNCTION_END = (1 << 16 | Op.FunctionEnd).to_bytes(4, sys.byteorder)


@contextlib.contextmanager
def temporary_folder() -> Iterator[str]:
    """Yield an empty folder. A failure to write in it is the machine's fault, not the kernel's."""
    try:
        with tempfile.TemporaryDirectory(prefix="vkrun-") as folder:
            yield folder
    except OSError as error:
        raise cannot_write(error.strerror or str(error)) from None


def cannot_write(cause: str) -> UnsupportedError:
    return UnsupportedError(
        f"the compiler cannot write its temporary files ({cause}): make room, or set TMPDIR to "
        "another folder"
    )


def write(folder: str, name: str, text: str) -> str:
    """Write a file for the compiler, and return its path."""
    path = os.path.join(folder, name)
    with open(path, "w", encoding="utf-8") as file:
        file.write(text)
    return path


def report_of(compiler: str, result: subprocess.CompletedProcess[bytes]) -> str:
    """Return a compiler's messages, with a last line that says so if it crashed."""
    report = (result.stdout + result.stderr).decode(errors="replace")
    if result.returncode < 0:
        cause = signal.strsignal(-result.returncode) or f"signal {-result.returncode}"
        if signal.Signals(-result.returncode).name == "SIGXFSZ":
            raise cannot_write(cause)
        report += f"\nerror: {compiler} crashed ({cause})"
    return report


def read_module(path: files.Path) -> bytes:
    """Return the module that a compiler says it has written.

    A compiler may exit with 0 when the disk is full, so the module's end is checked.
    """
    with open(path, "rb") as file:
        code = file.read()
    if len(code) % 4 or not code.endswith(_FUNCTION_END):
        raise cannot_write(f"only {len(code):,} bytes of the module were written")
    return code


def compile_error(path: files.Path, report: str) -> InputError:
    return InputError(f"{files.shown(path)} does not compile:\n{shown_lines(report)}")


def shown_lines(report: str) -> str:
    """Return a tool's messages without empty lines and control characters."""
    return "\n".join(printable(line.rstrip()) for line in report.splitlines() if line.strip())
