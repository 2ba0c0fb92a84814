"""From MLIR's LLVM dialect to a program for this machine."""

import functools
import platform
from pathlib import Path

from vkrun.base import cache, external, files
from vkrun.base.errors import UnsupportedError, printable
from vkrun.compilers.mlir import tools

_HOST = Path(__file__).with_name("host.c")
# With this extension, LLVM would flush bf16's denormals.
_LEFT_OUT = ["--mattr=-avx512bf16,-avxneconvert"] * (platform.machine() == "x86_64")


def c_compiler() -> str:
    return external.require("cc", "gcc", "clang", package="gcc")


@functools.cache
def processor() -> str:
    """Return the processor's extensions, for the key of a cache that machines may share."""
    with open("/proc/cpuinfo", errors="replace") as facts:
        return next((line for line in facts if line.startswith(("flags", "Features"))), "")


def link(steps: tools.Tools, lowered: str) -> bytes:
    """Return the program for some lowered IR. mlir-runner generates the code, and `cc` links it."""
    with tools.scratch_folder() as folder:
        library, main = _host(folder, "-shared"), _host(folder, "-c", "-DWITH_MAIN")
        code, program = folder / "code.o", folder / "program"
        options = ["-O2", *_LEFT_OUT, "-e", "vkrun_nothing", "--entry-point-result=void"]
        options += [f"--shared-libs={library}", "--dump-object-file", f"--object-filename={code}"]
        steps.run([tools.companion("mlir-runner"), *options], lowered)
        _compile(program, "-no-pie", "-Wl,-z,noexecstack", code, main, "-lm")
        return files.read_bytes(program)


def _host(folder: Path, *flags: str) -> Path:
    key = ascii((flags, tools.version_of(c_compiler()), files.read_bytes(_HOST))).encode()
    output = folder / f"host{flags[0]}.o"
    if (known := cache.fetch("mlir", key)) is None:
        _compile(output, "-O2", "-fPIC", "-ffp-contract=off", *flags, _HOST, "-lm")
        cache.store("mlir", key, files.read_bytes(output))
    else:
        output.write_bytes(known)
    return output


def _compile(output: Path, *arguments: str | Path) -> None:
    result = external.run([c_compiler(), "-o", output, *arguments])
    if result.returncode:
        said = printable(result.stderr.decode(errors="replace").strip()[:1000])
        raise UnsupportedError(f"the C compiler cannot build the reference: {said}")
