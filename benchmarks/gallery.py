"""The gallery's kernels against their GLSL twins, and how long each takes to compile.

usage: python benchmarks/gallery.py [ROUNDS]

The twins run on the same device buffers, in turns, so that other load on the machine falls on both.
The last column is what exact floats cost over `fast_math`. A ratio is the median over the rounds.
A compile is `vkrun compile` in a new process with no cache.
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

TWINS = Path(__file__).parent / "gallery"
SHADERS = Path(__file__).parent.parent / "shaders"
SQUARES = [(512, 512)] * 3
# The MLIR file, its twin, the shapes of the arguments, the grid, and the launches in one timing.
PAIRS = [
    (SHADERS / "add.mlir", "add.comp", [(1 << 18, 4)] * 3, 1 << 12, 4),
    (SHADERS / "matmul.mlir", "matmul.comp", SQUARES, (16, 16), 1),
    (SHADERS / "layernorm.mlir", "layernorm.comp", [(128, 384), 384, 384, (128, 384)], 128, 40),
    (TWINS / "linalg_matmul.mlir", "matmul.comp", SQUARES, (16, 16), 1),
]


def compare(device: vkrun.Device, pair: tuple, rounds: int) -> None:
    path, twin, shapes, grid, launches = pair
    random = np.random.default_rng(0)
    buffers = [device.buffer(random.random(shape, np.float32)) for shape in shapes]
    kernels = [vkrun.load(path, device=device, fast_math=fast) for fast in (False, True)]
    kernels.append(vkrun.load(TWINS / twin, device=device))

    def seconds(kernel) -> float:
        start = time.perf_counter()
        for _ in range(launches):
            kernel(*buffers, grid=grid if kernel.local_size else None)
        device.synchronize()
        return (time.perf_counter() - start) / launches

    results = []
    for kernel in kernels:
        buffers[-1].write(np.zeros(shapes[-1], np.float32))
        seconds(kernel)
        results.append(buffers[-1].numpy())
    for result in results[:-1]:
        np.testing.assert_allclose(result, results[-1], rtol=1e-4, atol=1e-5)
    times = [[seconds(kernel) for kernel in kernels] for _ in range(rounds)]
    ours, _, theirs = (statistics.median(each) * 1e3 for each in zip(*times, strict=True))
    ratio = statistics.median(exact / glsl for exact, _, glsl in times)
    cost = statistics.median(exact / fast for exact, fast, _ in times)
    print(f"{path.name:24}{ours:10.3f}{theirs:10.3f}{ratio:8.2f}{cost:12.2f}")


def compile_seconds(path: Path) -> float:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "vkrun", "compile", path, "-o", Path(folder, "out.spv")]
        start = time.perf_counter()
        subprocess.run(command, env={**os.environ, "VKRUN_CACHE_DIR": folder}, check=True)
        return time.perf_counter() - start


def main() -> None:
    rounds = int(sys.argv[1]) if sys.argv[1:] else 31
    with vkrun.Device(backend="vulkan") as device:
        print(f"{device.name}\n{'':24}{'MLIR ms':>10}{'GLSL ms':>10}{'ratio':>8}{'exact/fast':>12}")
        for pair in PAIRS:
            compare(device, pair, rounds)
    print(f"\n{'':24}{'compile s':>10}")
    for path in sorted(SHADERS.glob("*.mlir")):
        print(f"{path.name:24}{compile_seconds(path):10.2f}")


if __name__ == "__main__":
    main()
