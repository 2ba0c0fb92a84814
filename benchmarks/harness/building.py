"""The kernels and C programs of the benchmarks, built when they are missing or out of date."""

import functools
import os
import shlex
import struct
import subprocess
import sys
from pathlib import Path

from contestants.job import KERNELS_IN_TURN

BENCHMARKS = Path(__file__).resolve().parent.parent
BUILD = BENCHMARKS.parent / "build" / "benchmarks"
VKRUN = str(Path(sys.executable).with_name("vkrun"))
_PLACEHOLDER = 12345.0


def is_stale(product: Path, *sources: Path) -> bool:
    BUILD.mkdir(parents=True, exist_ok=True)
    return not product.exists() or any(s.stat().st_mtime > product.stat().st_mtime for s in sources)


@functools.cache
def vkrun_config(flag: str) -> str:
    return subprocess.check_output([VKRUN, "config", flag], text=True).strip()


def compile_glsl(source: Path, product: Path, *options: str) -> bytes:
    command = ["glslangValidator", "--quiet", "-V", *options, source, "-o", product]
    subprocess.run(command, check=True)
    return product.read_bytes()


@functools.cache
def kernel_folder() -> Path:
    """It holds accumulate.spv, and addF.spv for each factor F."""
    add, accumulate = (BENCHMARKS / "kernels" / name for name in ("add.comp", "accumulate.comp"))
    if is_stale(BUILD / "accumulate.spv", add, accumulate):
        template = compile_glsl(add, BUILD / "template.spv", f"-DFACTOR={_PLACEHOLDER}")
        for factor in range(1, KERNELS_IN_TURN + 1):
            code = template.replace(struct.pack("f", _PLACEHOLDER), struct.pack("f", factor))
            (BUILD / f"add{factor}.spv").write_bytes(code)
        compile_glsl(accumulate, BUILD / "accumulate.spv")
    return BUILD


@functools.cache
def c_program(name: str) -> Path:
    """`name` is "floor" or "mgpu_client"."""
    program, folder = BUILD / name, BENCHMARKS / "contestants"
    sources = [folder / f"{name}.c", folder / "worker.c"]
    if is_stale(program, *sources, folder / "worker.h"):
        flags = ["-lvulkan"]
        if name == "mgpu_client":
            flags = shlex.split(f"{vkrun_config('--cflags')} {vkrun_config('--ldflags')}")
        compiler = os.environ.get("CC", "cc")
        subprocess.run([compiler, "-O3", "-Wall", *sources, "-o", program, *flags], check=True)
    return program
