"""Operands of products that are read from a transposed copy."""

import pytest
from numpy.testing import assert_array_equal

import vkrun
from tests.compilers.mlir.helpers import dispatches_of, load, save, small_integers
from tests.compilers.mlir.models import ModelWriter
from tests.support import cli

WEIGHTS, ROWS = small_integers(0, (515, 264), "f4"), small_integers(1, (2, 515), "f4")


@pytest.fixture
def layer():
    w = ModelWriter()
    operands = w.argument(ROWS.shape), w.weights(WEIGHTS), w.filled((2, 264), 0.0)
    return w.text(w.contract("mk,kn->mn", *operands))


def test_a_weight_is_transposed_once_and_held_once(family, tmp_path, layer):
    function = load(tmp_path, layer, family)
    assert_array_equal(function(ROWS), ROWS @ WEIGHTS)
    [weight], quirks = function.runner.executable.globals, family.engine.quirks
    assert bool(weight.transposes) == (quirks.merges_loads or not quirks.runs_on_the_cpu)


def test_a_model_file_keeps_the_layout(device, tmp_path, layer):
    path = tmp_path / "model.vkrun"
    cli("compile", save(tmp_path, layer), "-o", path, "--device", device.name)
    assert path.stat().st_size < 1.5 * WEIGHTS.nbytes
    assert_array_equal(vkrun.load(path, device=device)(ROWS), ROWS @ WEIGHTS)


def test_keys_that_many_queries_read_are_copied(device, tmp_path):
    w, queries = ModelWriter(), small_integers(0, (2, 130, 12), "f4")
    keys = small_integers(1, (2, 21, 12), "f4")
    operands = w.argument(queries.shape), w.argument(keys.shape), w.filled((2, 130, 21), 0.0)
    function = load(tmp_path, w.text(w.contract("hqd,hkd->hqk", *operands)), device)
    assert_array_equal(function(queries, keys), queries @ keys.swapaxes(1, 2))
    assert len(dispatches_of(function)) == 1 + device.engine.quirks.merges_loads
