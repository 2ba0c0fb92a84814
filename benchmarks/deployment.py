"""Measure what a shipped model costs: memory while loading, a cache's update, and the first token.

It fails if loading takes more than 1.5 times the weights, or if an update depends on the capacity.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import vkrun

LAYERS, WIDTH = 32, 2048  # 512 MiB of weights.
CAPACITIES = 128, 131_072
LOAD = """
import re, sys, vkrun
vkrun.load(sys.argv[1])
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])"""
DECODE = """
import sys, time, numpy, vkrun
decode = vkrun.load(sys.argv[1], entry="decode")
caches = [decode.device.empty(x.shape, x.dtype) for x in decode.signature.inputs[2:]]
logits = numpy.empty(decode.signature.results[0].shape, "f4")
for position in range(11):
    decode([5], [position], *caches, logits, *caches)
    print(time.time())"""


def python(script: str, path: Path) -> list[float]:
    """Return the numbers that a script prints, in a new process."""
    return [*map(float, subprocess.check_output([sys.executable, "-c", script, path]).split())]


def write_model(path: Path, is_inline: bool) -> None:
    """Write a chain of products with distinct weights."""
    vector, matrix = f"tensor<{WIDTH}xf32>", f"tensor<{WIDTH}x{WIDTH}xf32>"

    def digits(layer: int) -> str:
        return np.random.default_rng(layer).random((WIDTH, WIDTH), "f4").tobytes().hex()

    with path.open("w") as file:
        print(f"func.func @main(%x0: {vector}) -> {vector} {{", file=file)
        print(f"%zeros = arith.constant dense<0.0> : {vector}", file=file)
        for n in range(LAYERS):
            value = f'dense<"0x{digits(n)}">' if is_inline else f"dense_resource<w{n}>"
            print(f"%w{n} = arith.constant {value} : {matrix}", file=file)
            operands = f"ins(%w{n}, %x{n} : {matrix}, {vector}) outs(%zeros : {vector})"
            print(f"%x{n + 1} = linalg.matvec {operands} -> {vector}", file=file)
        print(f"return %x{LAYERS} : {vector} }}", file=file)
        if not is_inline:
            blobs = ",".join(f'w{n}: "0x04000000{digits(n)}"' for n in range(LAYERS))
            print(f"{{-# dialect_resources: {{builtin: {{{blobs}}}}} #-}}", file=file)


def peaks(folder: Path) -> dict[str, float]:
    """Return the peak memory of a process that loads each form, over the size of the weights."""
    found, source, model = {}, folder / "model.mlir", folder / "model.vkrun"
    for name, is_inline in ("Inline weights", True), ("Resources", False):
        write_model(source, is_inline)
        [found[name]] = python(LOAD, source)
    subprocess.run([sys.executable, "-m", "vkrun", "compile", source, "-o", model], check=True)
    [found["A model file"]] = python(LOAD, model)
    return {name: kib * 1024 / (LAYERS * WIDTH * WIDTH * 4) for name, kib in found.items()}


def update_seconds(capacity: int) -> float:
    """Return the time to write one row of a cache, which is both an input and the result."""
    cache_type, row = f"tensor<{capacity}x128xf32>", "tensor<1x128xf32>"
    update = vkrun.loads(f"""
        func.func @f(%cache: {cache_type}, %row: {row}, %at: tensor<i32>) -> {cache_type} {{
          %number = tensor.extract %at[] : tensor<i32>
          %i = arith.index_cast %number : i32 to index
          %new = tensor.insert_slice %row into %cache[%i, 0] [1, 128] [1, 1]
              : {row} into {cache_type}
          return %new : {cache_type}
        }}""")
    cache, times = update.device.empty((capacity, 128), "f4"), []
    for position in range(100):
        start = time.perf_counter()
        update(cache, np.ones((1, 128), "f4"), position, cache)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("decoders", nargs="*", type=Path, help="model files, as for generate.py")
    for path in parser.parse_args().decoders:
        python(DECODE, path)  # It warms the caches.
        runs = [(time.time(), python(DECODE, path)) for _ in range(5)]
        first = statistics.median(times[0] - start for start, times in runs)
        each = statistics.median(float(np.median(np.diff(times))) for _, times in runs)
        print(f"{path.name}: the first token after {first:.2f} s, then {1 / each:.1f} a second")
    with tempfile.TemporaryDirectory() as folder:
        ratios = peaks(Path(folder))
    for name, ratio in ratios.items():
        print(f"{name}: loading peaks at {ratio:.2f} times the weights")
    small, large = map(update_seconds, CAPACITIES)
    print(f"An update takes {small * 1e6:.0f} µs and {large * 1e6:.0f} µs, for {CAPACITIES} rows")
    return int(max(ratios.values()) > 1.5 or large > 2 * small)


if __name__ == "__main__":
    sys.exit(main())
