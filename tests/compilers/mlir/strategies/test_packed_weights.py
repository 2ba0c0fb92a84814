"""Weights that a current lavapipe reads in panels."""

import numpy as np
from numpy.testing import assert_array_equal

import vkrun
from tests.compilers.mlir.helpers import load, save, small_integers
from tests.compilers.mlir.models import ModelWriter
from tests.support import cli

GATE, UP = small_integers(0, (2, 96, 181), "f4"), small_integers(1, (181, 2, 96), "f4")


def gated(rows):
    """Two products, one with the terms of its weight last and one with them first."""
    w = ModelWriter()
    x, zeros = w.argument((rows, 181)), w.filled((rows, 2, 96), 0.0)
    gate = w.contract("mk,hnk->mhn", x, w.weights(GATE), zeros)
    up = w.contract("mk,khn->mhn", x, w.weights(UP), zeros)
    return w.text(w.generic("mhn,mhn->mhn", [gate, up], zeros, "%y = arith.mulf %x0, %x1 : f32"))


def expected_for(x):
    return np.einsum("mk,hnk->mhn", x, GATE) * np.einsum("mk,khn->mhn", x, UP)


def test_each_weight_is_packed_and_held_once(device, tmp_path):
    x = small_integers(2, (1, 181), "f4")
    function = load(tmp_path, gated(1), device)
    assert_array_equal(function(x), expected_for(x))
    are_packed = [bool(each.transposes) for each in function.runner.executable.globals]
    assert are_packed == [device.engine.quirks.merges_loads] * 2


def test_a_model_file_packs_them_at_load(device, tmp_path):
    path, x = tmp_path / "model.vkrun", small_integers(2, (7, 181), "f4")
    cli("compile", save(tmp_path, gated(7)), "-o", path, "--device", device.name)
    assert path.stat().st_size < 1.5 * (GATE.nbytes + UP.nbytes)
    assert_array_equal(vkrun.load(path, device=device)(x), expected_for(x))
