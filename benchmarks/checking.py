"""What the sanitizer costs: a checked launch of the gallery's kernels over a plain one.

usage: python benchmarks/checking.py [ROUNDS]

Both run from host arrays in to host array out, in turns. The ratio is the median over the rounds.
"""

import statistics
import sys
import time
from pathlib import Path

import numpy as np

import vkrun

SHADERS = Path(__file__).parent.parent / "shaders"
BAR = 30
# The file, the shapes of the arguments, and the grid.
LAUNCHES = [("matmul.mlir", [(512, 512)] * 3, (16, 16)), ("softmax.mlir", [(4096, 256)] * 2, 4096)]


def cost(name: str, shapes: list, grid: object, rounds: int) -> float:
    arrays = [np.random.default_rng(0).random(shape, np.float32) for shape in shapes]
    devices = [vkrun.Device(backend="vulkan", check=check) for check in (False, True)]
    kernels = [vkrun.load(SHADERS / name, device=device) for device in devices]

    def seconds(kernel) -> float:
        start = time.perf_counter()
        kernel(*arrays, grid=grid)
        return time.perf_counter() - start

    times = [[seconds(kernel) for kernel in kernels] for _ in range(rounds + 1)][1:]
    plain, checked = (statistics.median(each) * 1e3 for each in zip(*times, strict=True))
    ratio = statistics.median(checked / plain for plain, checked in times)
    print(f"{name:16}{plain:10.1f}{checked:12.1f}{ratio:8.1f}")
    return ratio


def main() -> None:
    rounds = int(sys.argv[1]) if sys.argv[1:] else 5
    print(f"{'':16}{'plain ms':>10}{'checked ms':>12}{'ratio':>8}")
    if max([cost(*launch, rounds) for launch in LAUNCHES]) > BAR:
        sys.exit(f"a checked launch costs more than {BAR} plain ones")


if __name__ == "__main__":
    main()
