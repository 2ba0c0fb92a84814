"""Sine, cosine and tangent keep their accuracy at any angle."""

import math

import numpy as np
import pytest

from tests.compilers.mlir import helpers

# These are nearer to a multiple of pi/2 than any other number of their types.
HARDEST = {"f32": 16367173 * 2.0**72, "f64": 6381956970095103 * 2.0**797}


def angles(element):
    info, random = np.finfo(helpers.DTYPES[element]), np.random.default_rng(0)
    every_size = random.uniform(1, 1.99, 1500) * 2.0 ** (np.arange(1500) % (info.maxexp + 20) - 20)
    quarter_turns = np.arange(1, 3000, 7) * (math.pi / 2)
    positions = random.uniform(0, 200_000, 500)
    chosen = np.concatenate([every_size, quarter_turns, positions, [HARDEST[element], info.max]])
    return np.concatenate([chosen, -chosen, [0, -0.0, np.inf, -np.inf, np.nan]]).astype(info.dtype)


@pytest.mark.parametrize("element", ["f32", "f64"])
def test_any_angle(device, tmp_path, element):
    helpers.need_type(device, element)
    x = angles(element)
    t = helpers.shaped("tensor", x.shape, element)
    text = f"""func.func @f(%x: {t}) -> ({t}, {t}, {t}) {{
        %sin = math.sin %x : {t}
        %cos = math.cos %x : {t}
        %tan = math.tan %x : {t}
        return %sin, %cos, %tan : {t}, {t}, {t}
    }}"""
    results = np.zeros((3, len(x)), x.dtype)
    helpers.load(tmp_path, text, device)(x, *results)
    for found, function in zip(results, (np.sin, np.cos, np.tan), strict=True):
        with np.errstate(invalid="ignore"):
            expected = function(x.astype(np.longdouble))
        # Reducing a large angle leaves an error in it, which the function's slope magnifies.
        eps, slope = np.finfo(x.dtype).eps, 1 + expected**2 * (function is np.tan)
        allowed = eps * (3 * abs(expected) + slope * np.where(abs(x) < 4096, 1e-3, 2))
        assert np.array_equal(np.isnan(found), np.isnan(expected))
        assert not x[abs(found - expected) > allowed].tolist()
    assert np.signbit(results[0][x == 0]).tolist() == [False, True]
