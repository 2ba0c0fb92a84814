"""Attention as one kernel on a GPU, which stores no scores. A CPU driver stands in for the GPU."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.compilers.mlir.helpers import (
    DTYPES,
    dispatches_of,
    each_schedule,
    load,
    random,
    save,
    temporary_bytes,
)
from tests.compilers.mlir.models import ModelWriter
from vkrun.compilers.mlir.dispatch.rewrites import attention_chains
from vkrun.spirv.generated_grammar import Op
from vkrun.spirv.parsing import parse

pytestmark = pytest.mark.parametrize("family", ["gpu"], indirect=True)
QUERIES, KEYS, VALUES = random(37, 12) * 9, random(70, 12), random(70, 20)


@pytest.fixture(autouse=True)
def even_if_small(monkeypatch):
    monkeypatch.setattr(attention_chains, "_FEWEST_IN_ALL", 1)


def softmax(x):
    with np.errstate(invalid="ignore"):
        powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def scores_of(w, element="f32"):
    operands = w.argument(QUERIES.shape, element), w.argument(KEYS.shape, element)
    return w.contract("qd,kd->qk", *operands, w.filled((37, 70), 0.0))


def mixed(w, weights):
    values = w.argument(VALUES.shape, weights.element)
    return w.contract("qk,ke->qe", weights, values, w.filled((37, 20), 0.0))


def test_a_masked_softmax_takes_two_passes_and_keeps_its_nans(family, tmp_path):
    w, mask = ModelWriter(), np.triu(np.full((37, 70), -np.inf, "f4"), 20)
    mask[3], mask[4, :19], mask[5, 2], mask[6, 1], mask[30, :40] = (
        -np.inf,
        -1e9,
        np.nan,
        np.inf,
        -np.inf,
    )
    text = w.text(mixed(w, w.softmax(w.binary("addf", scores_of(w), w.argument(mask.shape)))))
    expected = softmax(QUERIES.astype(float) @ KEYS.T + mask) @ VALUES
    fused, apart = each_schedule(save(tmp_path, text), family, count=2)
    for function in fused, apart:
        assert_allclose(function(QUERIES, KEYS, mask, VALUES), expected, atol=2e-5)
    assert (len(dispatches_of(fused)), temporary_bytes(fused)) == (1, 0)
    assert len(dispatches_of(apart)) == 3
    [code] = fused.runner.executable.modules
    assert len([*parse(code).find(Op.LoopMerge)]) == 2 * 2  # Over the keys, and their terms.


def test_weights_of_f16_are_rounded_as_the_ops_say(family, tmp_path):
    w = ModelWriter()
    text = w.text(mixed(w, w.cast(w.softmax(scores_of(w, "f16")), "f16")))
    queries, keys, values = (x.astype(DTYPES["f16"]) for x in (QUERIES / 9, KEYS, VALUES))
    function = load(tmp_path, text, family)
    expected = softmax(queries.astype(float) @ keys.T).astype("f2").astype(float) @ values
    assert np.median(abs(function(queries, keys, values) - expected)) < 1e-7
    assert_allclose(function(queries, keys, values), expected, atol=1e-4)
    has_matrices = "matrices" in function.runner.executable.schedules[0]
    assert has_matrices == bool(family.engine.target.cooperative_matrices)


def test_any_reductions_may_lie_between_the_products(family, tmp_path):
    """A sum that only looks like a softmax's, and one that is used after the second product."""
    w = ModelWriter()
    scores = w.with_number("mulf", scores_of(w), 0.1)
    lowest = w.filled((37, 1), "0xFF800000")
    best = w.generic("ij->i0", [scores], lowest, "%y = arith.maximumf %x0, %x1 : {t}")
    powers = w.each(
        "%y = math.exp %x0 : {t}", w.binary("subf", w.with_number("mulf", scores, 2), best)
    )
    total = w.row_sums(powers)
    function = load(tmp_path, w.text(w.binary("divf", mixed(w, powers), total)), family)
    expected = softmax(QUERIES.astype(float) @ KEYS.T * 0.2) @ VALUES
    assert_allclose(function(QUERIES, KEYS, VALUES), expected, atol=1e-5)
    assert len(dispatches_of(function)) == 1


def test_heads_may_share_keys_and_lengths_be_dynamic(family, tmp_path):
    text = """
    !scores = tensor<2x3x?x?xf32>
    !out = tensor<2x3x?x8xf32>
    #scores = affine_map<(h, g, q, k, d) -> (h, g, q, k)>
    #queries = affine_map<(h, g, q, k, d) -> (h, g, q, d)>
    #keys = affine_map<(h, g, q, k, d) -> (h, k, d)>
    func.func @f(%q: !out, %k: tensor<2x?x8xf32>, %start: !out) -> !out {
      %c1 = arith.constant 1 : index
      %c2 = arith.constant 2 : index
      %zero = arith.constant 0.0 : f32
      %m = tensor.dim %q, %c2 : !out
      %n = tensor.dim %k, %c1 : tensor<2x?x8xf32>
      %empty = tensor.empty(%m, %n) : !scores
      %zeros = linalg.fill ins(%zero : f32) outs(%empty : !scores) -> !scores
      %s = linalg.contract indexing_maps = [#queries, #keys, #scores]
          ins(%q, %k : !out, tensor<2x?x8xf32>) outs(%zeros : !scores) -> !scores
      %other = tensor.empty(%m, %n) : !scores
      %p = linalg.softmax dimension(3) ins(%s : !scores) outs(%other : !scores) -> !scores
      %y = linalg.contract indexing_maps = [#scores, #keys, #queries]
          ins(%p, %k : !scores, tensor<2x?x8xf32>) outs(%start : !out) -> !out
      return %y : !out
    }"""
    function = load(tmp_path, text, family)
    for count, length in (1, 1), (19, 45):
        queries, keys = random(2, 3, count, 8), random(2, length, 8)
        expected = softmax(np.einsum("hgqd,hkd->hgqk", queries, keys)) @ keys[:, None] + 1
        function(queries, keys, out := np.ones_like(queries))
        assert_allclose(out, expected, atol=1e-5)
    assert temporary_bytes(function) == 0


def test_a_reshape_may_merge_the_heads_between_the_products(family, tmp_path):
    w, queries, keys = ModelWriter(), random(2, 17, 4), random(2, 9, 4)
    operands = w.argument(queries.shape), w.argument(keys.shape), w.filled((2, 17, 9), 0.0)
    scores, bias = w.contract("hqd,hkd->hqk", *operands), random(34, 9)
    rows = w.let(
        f"tensor.collapse_shape {scores.name} [[0, 1], [2]] : {scores.type} into {{T}}", (34, 9)
    )
    rows = w.softmax(w.binary("addf", rows, w.argument(bias.shape)))
    sizes = f"[[0, 1], [2]] output_shape [2, 17, 9] : {rows.type} into {{T}}"
    weights = w.let(f"tensor.expand_shape {rows.name} {sizes}", scores.shape)
    text = w.text(w.contract("hqk,hkd->hqd", weights, operands[1], w.filled(queries.shape, 0.0)))
    function = load(tmp_path, text, family)
    expected = softmax(queries @ keys.swapaxes(1, 2) + bias.reshape(2, 17, 9)) @ keys
    assert_allclose(function(queries, keys, bias), expected, atol=1e-5)
    assert len(dispatches_of(function)) == 1


def test_a_softmax_along_the_queries_is_not_fused(family, tmp_path):
    w = ModelWriter()
    text = w.text(mixed(w, w.transposed(w.softmax(w.transposed(scores_of(w))))))
    expected = softmax(KEYS @ QUERIES.T.astype(float)).T @ VALUES
    assert_allclose(load(tmp_path, text, family)(QUERIES, KEYS, VALUES), expected, atol=2e-5)


@pytest.mark.parametrize(("first", "second"), [("d,d->", ",ke->e"), ("qd,->qk", "qk,ke->qe")])
def test_products_without_keys_are_no_attention(family, tmp_path, first, second):
    w, sizes = ModelWriter(), {"q": 20, "d": 3, "k": 4, "e": 5}
    *shapes, result = ([sizes[x] for x in each] for each in re.split(",|->", first))
    a, b, values = (np.asarray(random(*each)) for each in (*shapes, (4, 5)))
    scores = w.contract(first, w.argument(a.shape), w.argument(b.shape), w.filled(result, 0.0))
    out = w.filled([sizes[x] for x in second.split(">")[1]], 0.0)
    function = load(tmp_path, w.text(w.contract(second, scores, w.argument((4, 5)), out)), family)
    assert_allclose(
        function(a, b, values), np.multiply.outer((a * b).sum(-1), values.sum(0)), atol=1e-5
    )
