"""What the sanitizer costs: a checked launch over a plain one, and the same for the first result.

usage: python benchmarks/checking.py [CASE_FILE...]

Launches run from host arrays in to host array out, in turns, and the ratio is the median over the
rounds. A first result is the processor time of `vkrun check` or `vkrun run`, with cold caches. That
is measured for some long kernels, and for any case files, such as those of a capture.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import vkrun

SHADERS = Path(__file__).parent.parent / "shaders"
ROUNDS, BAR, FIRST_BAR = 9, 10, 5
HEAD = """#version 450
#extension GL_EXT_control_flow_attributes : require
layout(local_size_x = 16) in;
layout(binding = 0) buffer X { uint x[]; };
void main() { uint t = gl_LocalInvocationID.x;
"""
UPDATE, BRANCH = "x[N * 16 + t] += 3;", "if (x[N * 16 + t] > 2) x[N * 16 + t] = 99 / x[N * 16 + t];"


def repeated(statement: str, count: int) -> str:
    return "\n".join(statement.replace("N", str(number)) for number in range(count))


BODIES = {
    "an unrolled loop": f"[[unroll]] for (uint N = 0; N < 100; N++) {UPDATE}",
    **{f"{count} updates": repeated(UPDATE, count) for count in (100, 200, 400)},
    "100 branches": repeated(BRANCH, 100),
}
# The file, the shapes of the arguments, and the grid.
LAUNCHES = [("matmul.mlir", [(512, 512)] * 3, (16, 16)), ("softmax.mlir", [(4096, 256)] * 2, 4096)]


def cost(name: str, shapes: list, grid: object) -> float:
    arrays = [np.random.default_rng(0).random(shape, np.float32) for shape in shapes]
    devices = [vkrun.Device(backend="vulkan", check=check) for check in (False, True)]
    kernels = [vkrun.load(SHADERS / name, device=device) for device in devices]

    def seconds(kernel) -> float:
        start = time.perf_counter()
        kernel(*arrays, grid=grid)
        return time.perf_counter() - start

    times = [[seconds(kernel) for kernel in kernels] for _ in range(ROUNDS + 1)][1:]
    plain, checked = (statistics.median(each) * 1e3 for each in zip(*times, strict=True))
    ratio = statistics.median(checked / plain for plain, checked in times)
    print(f"{name:16}{plain:10.1f}{checked:12.1f}{ratio:8.1f}")
    return ratio


def first_seconds(*words: object) -> float:
    with tempfile.TemporaryDirectory() as cache:
        variables = os.environ | {"MESA_SHADER_CACHE_DISABLE": "true", "VKRUN_CACHE_DIR": cache}
        command, before = [sys.executable, "-m", "vkrun", *map(str, words)], sum(os.times()[2:4])
        done = subprocess.run(command, env=variables, capture_output=True, check=False, text=True)
    if done.returncode > 1:
        sys.exit(done.stderr)
    return sum(os.times()[2:4]) - before


def first_cost(name: str, *words: object) -> float:
    plain, checked = (first_seconds(command, *words) for command in ("run", "check"))
    print(f"{name[-16:]:16}{plain:10.2f}{checked:12.2f}{checked / plain:8.1f}", flush=True)
    return checked / plain


def main() -> None:
    print(f"{'':16}{'plain ms':>10}{'checked ms':>12}{'ratio':>8}")
    worst = max([cost(*launch) for launch in LAUNCHES])
    print(f"{'':16}{'plain s':>10}{'checked s':>12}{'ratio':>8}")
    firsts = [first_cost(Path(path).name.partition(".")[0], path) for path in sys.argv[1:]]
    with tempfile.TemporaryDirectory() as folder:
        for name, body in BODIES.items():
            (path := Path(folder, "long.comp")).write_text(f"{HEAD}{body}}}")
            firsts.append(first_cost(name, path, "--args", "6400xu32=4", "--grid", 1))
    if worst > BAR or max(firsts) > FIRST_BAR:
        sys.exit(f"a launch costs over {BAR} plain ones, or a first result over {FIRST_BAR}")


if __name__ == "__main__":
    main()
