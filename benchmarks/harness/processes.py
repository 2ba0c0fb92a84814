"""The rows that time a whole process, from its start to its exit."""

import contextlib
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from harness import building
from harness.results import Bar, Row
from harness.rounds import interleave
from harness.workers import WorkerError

_FIRST = "C first result"
_SECONDS = 4
_TO_LLVM = [
    "spirv-attach-target{ver=v1.0 caps=Shader exts=SPV_KHR_storage_buffer_storage_class}",
    "test-convert-to-spirv{convert-gpu-modules=true nest-in-gpu-module=true}",
    "gpu.module(spirv.module(spirv-lower-abi-attrs,spirv-update-vce))",
    "gpu-module-to-binary",
    "gpu-to-llvm{use-bare-pointers-for-kernels=true intersperse-sizes-for-kernels=true}",
    "reconcile-unrealized-casts",
]
Turn = Callable[[], float]


def command_line(effort: float) -> Row:
    command = [building.VKRUN, building.kernel_folder() / "add1.spv", "--grid", "1", "--args"]
    command += ["256xf32=2", "256xf32=3", "256xf32", "--expect", "2:256xf32=5"]
    ours = {backend: _timed(command, backend) for backend in ("auto", "vulkan")}
    numpy = _timed([sys.executable, "-c", "import numpy"])
    return _measure("The vkrun command", ours, "import numpy", numpy, 1.3, effort)


def mlir_runner(effort: float) -> Row:
    title = "A tiny program under mlir-runner"
    found = shutil.which("mlir-runner-22")
    if not found:
        return Row(title, [], absent={"vulkan": "mlir-runner-22 is not installed"})
    runner = Path(found).resolve()
    source = building.BENCHMARKS / "kernels" / "tiny.mlir"
    tiny, empty = building.BUILD / "tiny.mlir", building.BUILD / "empty.mlir"
    if building.is_stale(tiny, source):
        empty.write_text("llvm.func @main() { llvm.return }\n")
        pipeline = f"--pass-pipeline=builtin.module({','.join(_TO_LLVM)})"
        subprocess.run([runner.with_name("mlir-opt"), source, pipeline, "-o", tiny], check=True)
    utilities = min(runner.parent.parent.glob("lib/libmlir_c_runner_utils.so*"))
    command = [runner, "--entry-point-result=void", f"--shared-libs={utilities}"]
    library = f"--shared-libs={building.vkrun_config('--mgpu-library')}"
    ours = {"vulkan": _timed([*command, library, tiny], "vulkan", prints="49")}
    return _measure(title, ours, "empty runner", _timed([*command, empty]), 1.6, effort)


def _measure(
    title: str, ours: dict[str, Turn], host: str, run_host: Turn, limit: float, effort: float
) -> Row:
    floor = [building.c_program("floor"), "staged", building.kernel_folder(), "first"]
    turns = {host: run_host, _FIRST: lambda: float(_run(floor)), **ours}
    baseline = f"{host} + {_FIRST}"
    row = Row(title, [Bar(entry, limit, [baseline]) for entry in ours])
    for turn in turns.values():  # Fills the caches of files, bytecode and shaders.
        with contextlib.suppress(WorkerError):  # The rounds report it.
            turn()
    interleave(row, turns, _SECONDS * effort)
    if host in row.rounds and _FIRST in row.rounds:
        pairs = zip(row.rounds[host], row.rounds[_FIRST], strict=True)
        row.rounds[baseline] = [sum(pair) for pair in pairs]
    return row


def _timed(command: Sequence[str | Path], backend: str = "auto", prints: str | None = None) -> Turn:
    def turn() -> float:
        start = time.perf_counter()
        output = _run(command, backend)
        seconds = time.perf_counter() - start
        if prints is not None and output.strip() != prints:
            raise WorkerError(f"wrong result: {output!r}")
        return seconds

    return turn


def _run(command: Sequence[str | Path], backend: str = "auto") -> str:
    variables = os.environ | {"VKRUN_BACKEND": backend}
    done = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    if done.returncode:
        raise WorkerError(f"exit status {done.returncode}: {done.stderr.strip()[-200:]}")
    return done.stdout
