"""ggml's Vulkan backend against its CPU's: a transformer block in Q4_0, and a convolution.

The argument is a folder that holds libggml-base.so, libggml-vulkan.so and libggml-cpu-x64.so.
"""

import ctypes as c
import os
import sys
from pathlib import Path

import numpy as np

os.environ.setdefault("GGML_VK_VISIBLE_DEVICES", "0")  # Otherwise ggml passes over a CPU device.
folder = Path(sys.argv[1]).resolve()
base = c.CDLL(folder / "libggml-base.so", c.RTLD_GLOBAL)
F32, F16, Q4_0, I32 = 0, 1, 2, 26
TOKENS, HEADS, HEAD, WIDTH = 16, 2, 64, 128


class Parameters(c.Structure):
    _fields_ = [("size", c.c_size_t), ("memory", c.c_void_p), ("no_alloc", c.c_bool)]


def call(name, *values, library=base):
    function = getattr(library, "ggml_" + name)
    function.restype = c.c_void_p
    kinds = {int: c.c_int64, float: c.c_float, np.ndarray: lambda array: array.ctypes}
    return function(*(kinds.get(type(each), lambda same: same)(each) for each in values)) or 0


def compute(library, start, *arguments):
    backend = call(start, *arguments, library=c.CDLL(folder / library))
    context = call("init", Parameters(1 << 22, None, True))
    rng, inputs = np.random.default_rng(0), {}

    def op(name, *values):
        return call(name, context, *values)

    def tensor(kind, *shape):
        data = rng.standard_normal(shape[::-1]).astype(np.float32)
        if kind == Q4_0:
            floats, data = (
                data / np.float32(shape[0] ** 0.5),
                np.zeros(data.size // 32 * 18, np.uint8),
            )
            call("quantize_chunk", Q4_0, floats, data, 0, shape[1], shape[0], None)
        elif kind != F32:
            data = np.arange(data.size, dtype=np.int32) if kind == I32 else data.astype(np.float16)
        made = op(f"new_tensor_{len(shape)}d", kind, *shape)
        inputs[made] = data
        return made

    def heads(rotate):
        y = op("reshape_3d", op("mul_mat", tensor(Q4_0, WIDTH, WIDTH), normed), HEAD, HEADS, TOKENS)
        return op("permute", op("rope", y, positions, HEAD, 2) if rotate else y, 0, 2, 1, 3)

    x, positions = tensor(F32, WIDTH, TOKENS), tensor(I32, TOKENS)
    normed = op("mul", op("rms_norm", x, 1e-6), tensor(F32, WIDTH))
    q, k, v = heads(True), op("cast", heads(True), F16), op("cast", heads(False), F16)
    attended = op("flash_attn_ext", q, k, v, None, HEAD**-0.5, 0.0, 0.0)
    x = op("add_inplace", op("reshape_2d", attended, WIDTH, TOKENS), x)
    x = op(
        "mul_mat", tensor(Q4_0, 256, WIDTH), op("silu", op("mul_mat", tensor(Q4_0, WIDTH, 256), x))
    )
    scores = op("soft_max", op("mul_mat", tensor(Q4_0, WIDTH, 100), op("view_1d", x, WIDTH, 0)))
    results = [
        x,
        scores,
        op("conv_2d", tensor(F16, 3, 3, 3, 8), tensor(F32, 12, 12, 3, 1), 1, 1, 1, 1, 1, 1),
    ]
    graph = op("new_graph")
    for each in results:
        call("build_forward_expand", graph, each)
    call("backend_alloc_ctx_tensors", context, backend)
    for each, data in inputs.items():
        call("backend_tensor_set", each, data, 0, data.nbytes)
    call("backend_graph_compute", backend, graph)
    outputs = [np.empty(call("nelements", each), np.float32) for each in results]
    for each, output in zip(results, outputs, strict=True):
        call("backend_tensor_get", each, output, 0, output.nbytes)
    call("backend_free", backend)
    return outputs


expected = compute("libggml-cpu-x64.so", "backend_cpu_init")
for got, right in zip(compute("libggml-vulkan.so", "backend_vk_init", 0), expected, strict=True):
    error = np.linalg.norm(got - right) / np.linalg.norm(right)
    assert error < 0.03, error
print("ok")
