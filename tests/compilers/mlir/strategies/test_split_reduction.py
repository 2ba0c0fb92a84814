"""Long reductions with few results, in two dispatches."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.compilers.mlir.helpers import (
    dispatches_of,
    each_schedule,
    load,
    random,
    save,
    small_integers,
    temporary_bytes,
)
from tests.compilers.mlir.models import ModelWriter


@pytest.mark.parametrize(
    ("spec", "shape", "element", "name", "reduce"),
    [
        ("ij->i", (1, 300_007), "f32", "addf", np.sum),
        ("ij->j", (300_001, 3), "i32", "minsi", np.min),
    ],
)
def test_parts_and_their_remainder_each_count_once(
    family, tmp_path, spec, shape, element, name, reduce
):
    w, axis = ModelWriter(), int(spec.endswith("i"))
    x = small_integers(0, shape, "f4" if element == "f32" else "i4")
    x.flat[-1] = -7
    operands = [w.argument(shape, element)], w.argument([shape[1 - axis]], element)
    text = w.text(w.generic(spec, *operands, f"%y = arith.{name} %x0, %x1 : {{t}}"))
    start = np.full(shape[1 - axis], 2, x.dtype)
    expected = reduce(np.concatenate([x, np.expand_dims(start, axis)], axis), axis)
    functions = [*each_schedule(save(tmp_path, text), family)]
    for function in functions:
        function(x, out := start.copy())
        assert_array_equal(out, expected, err_msg=str(function.runner.executable.schedules))
    assert len(dispatches_of(functions[0])) > 1 or family.engine.quirks.may_stop_loops


def test_a_deep_product_of_any_depth(family, tmp_path):
    w = ModelWriter()
    operands = w.argument((12, "?")), w.argument(("?", 20)), w.filled((12, 20), 0.0)
    function = load(tmp_path, w.text(w.contract("mk,kn->mn", *operands)), family)
    for depth in 5, 9001:
        a, b = small_integers(0, (12, depth), "f4"), small_integers(1, (depth, 20), "f4")
        assert_array_equal(function(a, b), a @ b)


def test_a_convolution_with_one_position(family, tmp_path):
    w, x = ModelWriter(), small_integers(0, (40_000, 3), "f4")
    filters = small_integers(1, (2, *x.shape), "f4")
    operands = w.argument(x.shape), w.argument(filters.shape), w.filled((2, 1), 0.0)
    function = load(tmp_path, w.text(w.contract("c;x * 2 + i,fci->fx", *operands)), family)
    assert_array_equal(function(x, filters)[:, 0], (x * filters).sum((1, 2)))


def test_a_long_softmax_gives_the_same_bits_each_time(family, tmp_path):
    w, x = ModelWriter(), random(1, 32_001) * 9
    function = load(tmp_path, w.text(w.softmax(w.argument(x.shape))), family)
    powers = np.exp(x.astype(float))
    assert_allclose(first := function(x), powers / powers.sum(), rtol=2e-5)
    assert_array_equal(function(x), first)


TORCH_ARGMAX = """
func.func @f(%x: !rows) -> tensor<3xi32> {
  %lowest = arith.constant dense<0xFF800000> : tensor<3xf32>
  %zeros = arith.constant dense<0> : tensor<3xi32>
  %r:2 = linalg.generic {
    indexing_maps = [affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (i)>,
                     affine_map<(i, j) -> (i)>],
    iterator_types = ["parallel", "reduction"]
  } ins(%x : !rows) outs(%lowest, %zeros : tensor<3xf32>, tensor<3xi32>) {
  ^body(%own: f32, %best: f32, %index: i32):
    %j = linalg.index 1 : index
    %here = arith.index_cast %j : index to i32
    %larger = arith.maximumf %own, %best : f32
    %wins = arith.cmpf ogt, %own, %best : f32
    %chosen = arith.select %wins, %here, %index : i32
    linalg.yield %larger, %chosen : f32, i32
  } -> (tensor<3xf32>, tensor<3xi32>)
  return %r#1 : tensor<3xi32>
}"""
TOSA_ARGMAX = """
func.func @f(%x: !rows) -> tensor<3xi32> {
  %r = tosa.argmax %x {axis = 1 : i32} : (!rows) -> tensor<3xi32>
  return %r : tensor<3xi32>
}"""


@pytest.mark.parametrize("form", ["torch", "tosa", "last"])
def test_a_long_argmax_keeps_its_order(family, tmp_path, form):
    x = small_integers(0, (3, 40_009), "f4")
    x[0, [20_000, 20_001, 30_000]], x[1, -1] = 9, 9
    x[2, [777, 9000]] = np.nan if form == "tosa" else 9
    text = (
        TOSA_ARGMAX
        if form == "tosa"
        else TORCH_ARGMAX.replace("ogt", "oge" if form == "last" else "ogt")
    )
    function = load(tmp_path, f"!rows = tensor<3x40009xf32>{text}", family)
    assert function(x).tolist() == (
        [30_000, 40_008, 9000] if form == "last" else [20_000, 40_008, 777]
    )
    is_split = temporary_bytes(function) > 3 * 100 * 4
    assert is_split == (form != "last" and not family.engine.quirks.may_stop_loops)
