"""Time the ops that are hard to schedule, on the default device and in NumPy. It downloads nothing.

It writes its MLIR as the tests do, so it needs the checkout on Python's path, as `.venv` has it.
The exit status is 1 if an op fails, or differs from NumPy's result.
"""

import statistics
import sys
import timeit

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import vkrun
from tests.compilers.mlir.helpers import DTYPES, random
from tests.compilers.mlir.models import ModelWriter


def product(spec, result):
    return lambda w, a, b: w.contract(spec, a, b, w.filled(result, 0.0))


def sums(spec, count):
    adding = "%y = arith.addf %x0, %x1 : f32"
    return lambda w, x: w.generic(spec, [x], w.filled([count], 0.0), adding)


def attention(w, q, k, v):
    return product("qk,kd->qd", q.shape)(w, w.softmax(w.linear(q, k)), v)


def softmax(x):
    powers = np.exp(x - x.max(1, keepdims=True))
    return powers / powers.sum(1, keepdims=True)


def convolve(x, filters):
    return np.tensordot(filters, sliding_window_view(x, (3, 3), (1, 2)), ([1, 2, 3], [0, 3, 4]))


def matmul(m, k, n, element="f32"):
    return product("mk,kn->mn", (m, n)), np.matmul, [(m, k), (k, n)], 2 * m * k * n, element


def attending(queries, keys):
    shapes, flops = [(queries, 128), (keys, 128), (keys, 128)], 4 * queries * keys * 128
    return attention, lambda q, k, v: softmax(q @ k.T) @ v, shapes, flops


# What writes its MLIR, the same in NumPy, the shapes of its inputs, its FLOPs and its type.
OPS = {
    "matmul, 2048": matmul(2048, 2048, 2048),
    "matmul, 2048, f16": matmul(2048, 2048, 2048, "f16"),
    "matmul, 512": matmul(512, 512, 512),
    "64x64, 16,384 deep": matmul(64, 16_384, 64),
    "row times 4096x4096": matmul(1, 4096, 4096),
    "4 rows, as PyTorch": (ModelWriter.linear, lambda x, w: x @ w.T, [(4, 4096), (4096, 4096)]),
    "sum of 16M": (sums("ij->i", 1), lambda x: x.sum(1), [(1, 1 << 24)]),
    "column sums": (sums("ij->j", 256), lambda x: x.sum(0), [(16_384, 256)]),
    "softmax, 4096x1024": (ModelWriter.softmax, softmax, [(4096, 1024)]),
    "softmax, 1x32000": (ModelWriter.softmax, softmax, [(1, 32_000)]),
    "convolution, 3x3": (
        product("c;y + i;x + j,fcij->fyx", (64, 56, 56)),
        convolve,
        [(64, 58, 58), (64, 64, 3, 3)],
        2 * 64 * 56 * 56 * 64 * 9,
    ),
    "attention, 2048": attending(2048, 2048),
    "attention, 1 of 8192": attending(1, 8192),
}


def row(device, write, in_numpy, shapes, flops=None, element="f32"):
    """Return an op's figures, or raise if it is wrong."""
    w, arrays = ModelWriter(), [random(*shape, dtype=DTYPES[element]) for shape in shapes]
    text = w.text(write(w, *(w.argument(shape, element) for shape in shapes)))
    function = vkrun.loads(text, device=device)
    result, expected = function(*arrays), in_numpy(*(x.astype(float) for x in arrays))
    np.testing.assert_allclose(result, expected, atol=1e-3 * np.abs(expected).max())
    timing = vkrun.bench(function, *arrays, result, flops=flops, repeats=7)
    singles = [x.astype(np.float32) for x in arrays]  # NumPy has no fast f16.
    theirs = statistics.median(timeit.repeat(lambda: in_numpy(*singles), number=1, repeat=5))
    rate = f"{timing.gflops:,.0f} GFLOP/s" if flops else f"{timing.gb_per_second:,.1f} GB/s"
    schedules = "; ".join(function.runner.executable.schedules)
    return f"{timing.median * 1e3:10.3f}{theirs * 1e3:10.3f}{rate:>16}  {schedules}"


def main():
    status = 0
    with vkrun.Device(backend="vulkan") as device:
        print(f"{'':22}{'vkrun ms':>10}{'NumPy ms':>10}{'vkrun':>16}  schedules")
        for name, op in OPS.items():
            try:
                figures = row(device, *op)
            except (vkrun.Error, AssertionError) as error:
                figures, status = f"FAILED: {' '.join(str(error).split())[:400]}", 1
            print(f"{name:22}{figures}", flush=True)
    return status


if __name__ == "__main__":
    sys.exit(main())
