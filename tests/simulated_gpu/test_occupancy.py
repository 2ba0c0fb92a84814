"""Ops with few results still launch enough workgroups for the cores of a simulated GPU."""

import math

import numpy as np
import pytest

from tests.compilers.mlir.helpers import small_integers
from tests.compilers.mlir.models import ModelWriter
from tests.kernel_files import write
from tests.simulated_gpu.scripts import calls, python

pytestmark = [pytest.mark.usefixtures("mlir_tools"), pytest.mark.slow]


def product(spec, *shapes):
    """An einsum of one or two operands."""

    def written(w):
        arrays = [small_integers(n, shape, "f4") for n, shape in enumerate(shapes)]
        expected, operands = np.einsum(spec, *arrays), [*map(w.argument, shapes)]
        zeros, adding = w.filled(expected.shape, 0.0), "%y = arith.addf %x0, %x1 : f32"
        if shapes[1:]:
            return w.contract(spec, *operands, zeros), arrays, expected
        return w.generic(spec, operands, zeros, adding), arrays, expected

    return written


def softmax_of(x):
    return np.exp(x.astype(float)) / np.exp(x.astype(float)).sum(1, keepdims=True)


def softmax(w):
    x = small_integers(0, (1, 32_000), "f4")
    return w.softmax(w.argument(x.shape)), [x], softmax_of(x)


def one_query(w):
    shapes = (1, 128), (4096, 128), (4096, 128)
    arrays = q, k, v = [small_integers(n, x, "f4") / 8 for n, x in enumerate(shapes)]
    query, keys, values = map(w.argument, shapes)
    operands = w.softmax(w.linear(query, keys)), values, w.filled(shapes[0], 0.0)
    return w.contract("qk,kd->qd", *operands), arrays, softmax_of(q @ k.T) @ v


def convolution(w):
    x, filters = small_integers(0, (8, 58, 58), "f4"), small_integers(1, (64, 8, 3, 3), "f4")
    windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (1, 2))
    operands = w.argument(x.shape), w.argument(filters.shape), w.filled((64, 56, 56), 0.0)
    expected = np.einsum("cyxij,fcij->fyx", windows, filters)
    return w.contract("c;y + i;x + j,fcij->fyx", *operands), [x, filters], expected


def scan(w):
    x = small_integers(0, (1, 500_001), "f4")
    row, out, last = w.argument(x.shape), w.empty(x.shape), w.filled([1], 0.0)
    w.lines.append(f"""%scan:2 = tm_tensor.scan dimension(1) inclusive(true)
        ins({row.name} : {row.type}) outs({out.name}, {last.name} : {out.type}, {last.type}) {{
      ^bb0(%a: f32, %b: f32):
        %sum = arith.addf %a, %b : f32
        tm_tensor.yield %sum : f32
      }} -> {out.type}, {last.type}""")
    return row._replace(name="%scan#0"), [x], x.cumsum(1)


OPS = {
    "sum": (product("ij->i", (1, 1 << 20)), "nvidia"),
    "column sums": (product("ij->j", (16_384, 256)), "amd"),
    "deep product": (product("mk,kn->mn", (64, 16_384), (16_384, 64)), "nvidia"),
    "row times matrix": (product("mk,kn->mn", (1, 2048), (2048, 1024)), "intel"),
    "four rows": (product("mk,nk->mn", (4, 512), (1024, 512)), "amd"),
    "softmax": (softmax, "nvidia"),
    "one query": (one_query, "nvidia"),
    "convolution": (convolution, "mali"),
    "scan": (scan, "nvidia"),
}


@pytest.mark.parametrize(("op", "profile"), OPS.values(), ids=OPS)
def test_an_op_fills_the_gpu(simulate, op, profile):
    result, arrays, expected = op(w := ModelWriter())
    write("f.mlir", w.text(result))
    np.savez("arrays.npz", *arrays, expected)
    simulate(profile)
    python("""
        *arrays, expected = np.load("arrays.npz").values()
        np.testing.assert_allclose(vkrun.load("f.mlir")(*arrays), expected, rtol=2e-5, atol=1e-7)
    """)
    assert max(math.prod(each[axis] for axis in "xyz") for each in calls("dispatch")) >= 64
