"""Convolutions by Winograd's method, which only `--fast-math` allows."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal

from tests.compilers.mlir.helpers import dispatches_of, each_schedule, load, random, save
from tests.compilers.mlir.models import ModelWriter
from vkrun.compilers.mlir.strategies import winograd

IMAGE, FILTERS = random(2, 9, 6, 8), random(10, 9, 3, 3)
RELU = "%z = arith.constant 0.0 : f32\n%y = arith.maximumf %x0, %z : f32"


@pytest.fixture
def wherever_allowed(monkeypatch):
    method = winograd.Winograd
    monkeypatch.setattr(winograd, "Winograd", lambda _: method(is_preferred=True))


def convolved(image, filters):
    windows = sliding_window_view(np.pad(image, [(0, 0)] * 2 + [(1, 1)] * 2), (3, 3), (2, 3))
    return np.einsum("ncyxij,fcij->nfyx", windows, filters, dtype=float)


def padded_layer():
    w = ModelWriter()
    operands = (
        w.padded(w.argument(IMAGE.shape), 1),
        w.weights(FILTERS),
        w.filled((2, 10, 6, 8), 1.0),
    )
    sums = w.contract("n;c;y + i;x + j,fcij->nfyx", *operands)
    return w.text(w.generic("nfyx->nfyx", [sums], w.empty(sums.shape), RELU))


@pytest.mark.usefixtures("wherever_allowed")
def test_weights_are_transformed_at_load_and_the_error_is_as_stated(family, tmp_path):
    function = load(tmp_path, padded_layer(), family, fast_math=True)
    expected = np.maximum(convolved(IMAGE, FILTERS) + 1, 0)
    assert_allclose(function(IMAGE), expected, rtol=0, atol=2e-6 * abs(expected).max())
    assert function.runner.executable.load_steps


@pytest.mark.usefixtures("wherever_allowed")
def test_channels_may_come_last_and_filters_be_an_argument(device, tmp_path):
    w, filters = ModelWriter(), FILTERS.transpose(2, 3, 1, 0).copy()
    image = np.pad(IMAGE, [(0, 0)] * 2 + [(1, 1)] * 2).transpose(0, 2, 3, 1).copy()
    operands = w.argument(filters.shape), w.argument(image.shape), w.filled((2, 6, 8, 10), 0.0)
    text = w.text(w.contract("ijcf,n;y + i;x + j;c->nyxf", *operands))
    function = load(tmp_path, text, device, fast_math=True)
    expected = convolved(IMAGE, FILTERS).transpose(0, 2, 3, 1)
    assert_allclose(function(filters, image), expected, rtol=0, atol=2e-6 * abs(expected).max())
    assert len(dispatches_of(function)) == 5


@pytest.mark.usefixtures("wherever_allowed")
def test_by_default_an_infinity_reaches_only_its_own_windows(device, tmp_path):
    image = IMAGE.copy()
    image[0, 0, 2, 2] = np.inf
    expected = np.maximum(convolved(image, FILTERS), 0) == np.inf
    found = load(tmp_path, padded_layer(), device)(image)
    assert_array_equal(~np.isfinite(found), expected)


def test_tuning_tries_it_where_it_is_not_the_default(device, tmp_path):
    w, image = ModelWriter(), np.pad(IMAGE, [(0, 0)] * 2 + [(1, 1)] * 2)
    operands = w.argument(image.shape), w.argument(FILTERS.shape), w.filled((2, 10, 6, 8), 0.0)
    path = save(tmp_path, w.text(w.contract("n;c;y + i;x + j,fcij->nfyx", *operands)))
    functions = each_schedule(path, device, count=100, fast_math=True)
    assert len(dispatches_of(next(functions))) == 1
    tried = next(each for each in functions if len(dispatches_of(each)) == 5)
    expected = convolved(IMAGE, FILTERS)
    assert_allclose(tried(image, FILTERS), expected, rtol=0, atol=2e-6 * abs(expected).max())
