"""Every kernel in shaders/ against float64 NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import vkrun
from tests.compilers.mlir.helpers import compile_to_spirv, random
from tests.support import SHADERS


def run(device, name, *arguments, **launch):
    """The kernel's last argument afterwards, and all of them as they were, in float64."""
    before = [np.array(each, np.float64) for each in arguments]
    vkrun.load(SHADERS / f"{name}.mlir", device=device)(*arguments, **launch)
    return arguments[-1], *before


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def test_add(device):
    c, a, b, _ = run(
        device, "add", random(101, 4), random(101, 4) ** 2, random(101, 4), threads=101
    )
    assert_allclose(c, a + b, atol=1e-6)


def test_saxpy(device):
    result, a, x, y = run(device, "saxpy", 2.5, random(1003), random(1003) ** 2, threads=126)
    assert_allclose(result, a * x + y, atol=1e-6)


def test_reduce(device):
    sums, x, _ = run(device, "reduce", random(2500), random(3), grid=3)
    assert_allclose(sums, np.add.reduceat(x, [0, 1024, 2048]), atol=1e-4)


def test_softmax(device):
    out, x, _ = run(device, "softmax", random(5, 256) * 9 + 100, random(5, 256), grid=5)
    assert_allclose(out, softmax(x), rtol=1e-4)


def test_matmul(device):
    c, a, b, _ = run(device, "matmul", *random(3, 512, 512), grid=(16, 16))
    assert_allclose(c, a @ b, atol=1e-4)


@pytest.mark.parametrize(("total", "dtype", "error"), [("f16", "f2", 0.05), ("f32", "f4", 1e-4)])
def test_cooperative_matmul(device, total, dtype, error):
    arguments = *random(2, 64, 64, dtype="f2"), random(64, 64, dtype=dtype)
    c, a, b, _ = run(device, f"coop_matmul_{total}", *arguments, grid=8)
    assert_allclose(c, a @ b, atol=error)


def test_layernorm(device):
    arguments = random(128, 384) + 3, *random(2, 384), random(128, 384)
    out, x, gamma, beta, _ = run(device, "layernorm", *arguments, grid=128)
    normal = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
    assert_allclose(out, normal * gamma + beta, atol=1e-5)


def test_attention(device):
    shapes = (2, 1024, 128), (2, 128, 128), (2, 128, 64), (2, 1024, 64)
    *inputs, out = (random(*shape, dtype="f2") for shape in shapes)
    out, query, key, value, scale, _ = run(device, "attention", *inputs, 0.5, out, grid=(16, 2))
    assert_allclose(out, softmax(query @ key.transpose(0, 2, 1) * scale) @ value, atol=1e-3)


@pytest.mark.parametrize("name", ["rowsum", "rowsum_constant"])
def test_rowsum(device, name):
    out, x, g, _ = run(device, name, random(128, 384), random(128), random(128, 384))
    assert_allclose(
        out, (x if name == "rowsum" else np.full_like(x, 5)) - (x.sum(1) * g)[:, None], atol=1e-4
    )
    assert len(compile_to_spirv(SHADERS / f"{name}.mlir", device)) == 1


def test_classifier(device):
    out, x, _ = run(device, "classifier", random(2, 4), random(2, 3))
    assert_allclose(out, softmax(2 * np.c_[x[:, :2], x[:, 2] + x[:, 3]]), rtol=1e-5)


def test_the_two_forms_of_rowsum_agree_on_fives(device):
    x, g = np.full((128, 384), 5, np.float32), random(128)
    read, constant = (run(device, name, x, g, 0 * x)[0] for name in ("rowsum", "rowsum_constant"))
    assert_array_equal(read, constant)
    assert_allclose(read, np.broadcast_to(5 - 1920 * g[:, None].astype(float), x.shape), atol=1e-3)
