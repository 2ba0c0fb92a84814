"""What depends on weights alone is computed when the function is loaded."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import vkrun
from tests.compilers.mlir.helpers import dispatches_of, load, random, small_integers
from tests.compilers.mlir.models import ModelWriter


def test_a_call_does_not_repeat_it(device, tmp_path):
    w, x, weights = ModelWriter(), random(5, 24), random(40, 24)
    text = w.text(w.linear(w.argument(x.shape), w.softmax(w.weights(weights))))
    with device.record():  # What runs at load is no part of a recording.
        function = load(tmp_path, text, device)
    powers = np.exp(weights.astype(float))
    assert_allclose(function(x), x @ (powers / powers.sum(1, keepdims=True)).T, atol=1e-6)
    assert len(dispatches_of(function)) == 1


def test_a_long_sum_of_weights_may_be_split(family, tmp_path):
    w, weights = ModelWriter(), small_integers(0, (2, 300_000), "f4")
    mean = w.with_number("mulf", w.row_sums(w.weights(weights)), 0.5)
    function = load(tmp_path, w.text(w.binary("addf", w.argument((2, 3)), mean)), family)
    assert (function(np.zeros((2, 3), "f4")) == weights.sum(1, keepdims=True) / 2).all()


def test_an_assertion_on_constants_still_fails(device, tmp_path):
    w = ModelWriter()
    rows = w.embedding(w.weights(np.array([1, 9], np.int32)), w.weights(random(4, 8)))
    text = w.text(w.linear(w.argument((3, 8)), w.softmax(rows)))
    with pytest.raises(vkrun.Error, match="no such token"):
        load(tmp_path, text, device)(random(3, 8))
