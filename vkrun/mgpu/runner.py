"""Running a lowered host program under mlir-runner."""

import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from vkrun.base.errors import DeviceError, InputError, UnsupportedError, printable
from vkrun.compilers.mlir import tools
from vkrun.executable.programs import HostProgram

_UNDEFINED = re.compile(rb"JIT session error: Symbols not found: \[ (.*) \]")


def run(program: HostProgram, mgpu_library: str, environment: Mapping[str, str]) -> int:
    """Run `@main` with exactly this environment, and return mlir-runner's exit status."""
    runner = Path(tools.companion("mlir-runner")).resolve()
    libraries = [mgpu_library]
    # The first two are for vector.print and printMemrefF32.
    needs_threads = "mlirAsyncRuntime" in program.text
    for name in ("c_runner_utils", "runner_utils", *["async_runtime"] * needs_threads):
        found = sorted(runner.parent.parent.glob(f"lib*/libmlir_{name}.[sd]*"))
        libraries += map(str, found[:1])
    options = [
        f"--entry-point-result={program.result_type}",
        f"--shared-libs={','.join(libraries)}",
        *["-O0"] * needs_threads,  # With no level at all, LLVM does not lower coroutines.
    ]
    try:
        # A pipe would take the program's standard input, and a signal could leave a named file.
        with tempfile.TemporaryFile() as file:
            file.write(program.text.encode())
            file.seek(0)
            process = subprocess.Popen(
                [runner, f"/dev/fd/{file.fileno()}", *options],
                env=environment,
                pass_fds=[file.fileno()],
                stderr=subprocess.PIPE,
            )
    except OSError as error:
        raise UnsupportedError(f"cannot run MLIR's tools: {error}") from None
    with process:
        try:
            _relay_errors(process)
        except BaseException:
            process.kill()
            raise
    status = process.returncode
    if status < 0:
        raise DeviceError(f"the program ended with the signal {signal.Signals(-status).name}")
    return status


def _relay_errors(process: subprocess.Popen[bytes]) -> None:
    """Copy the runner's errors to ours, and raise if it cannot link, which no status shows."""
    for line in process.stderr or ():
        if undefined := _UNDEFINED.match(line):
            names = sorted(undefined[1].decode(errors="replace").split(", "))
            listed = printable(", ".join(f"@{name}" for name in names))
            raise InputError(f"the program uses {listed}, which neither it nor a library defines")
        print(line.decode(errors="replace"), end="", file=sys.stderr, flush=True)
