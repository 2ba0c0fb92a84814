"""Attention as exporters write it, which never holds the scores of all queries."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import vkrun
from tests.compilers.mlir.helpers import load, random, temporary_bytes
from tests.compilers.mlir.models import ModelWriter
from vkrun.compilers.mlir.dispatch.rewrites import attention_chains, row_blocks

KEYS, VALUES = random(200, 6), random(200, 5)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    for name in "_BYTES_ON_A_CPU", "_BYTES_ON_A_GPU":
        monkeypatch.setattr(row_blocks, name, 32 << 10)
    monkeypatch.setattr(attention_chains, "find", lambda *_: ())


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


@pytest.mark.parametrize("count", [320, 331])
def test_only_a_block_of_scores_is_stored(family, tmp_path, count):
    w, queries = ModelWriter(), random(count, 6)
    scores = w.linear(w.argument(queries.shape), w.argument(KEYS.shape))
    operands = w.softmax(scores), w.argument(VALUES.shape), w.filled((count, 5), 0.0)
    function = load(tmp_path, w.text(w.contract("qk,kd->qd", *operands)), family)
    expected = softmax(queries.astype(float) @ KEYS.T, 1) @ VALUES
    assert_allclose(function(queries, KEYS, VALUES), expected, atol=1e-5)
    assert temporary_bytes(function) < count * len(KEYS) * 4 / 2


def test_both_counts_may_be_dynamic(family, tmp_path):
    text = """
    !scores = tensor<?x?xf32>
    func.func @f(%q: tensor<?x6xf32>, %k: tensor<6x?xf32>, %v: tensor<?x5xf32>,
        %start: tensor<?x5xf32>) -> tensor<?x5xf32> {
      %c0 = arith.constant 0 : index
      %zero = arith.constant 0.0 : f32
      %m = tensor.dim %q, %c0 : tensor<?x6xf32>
      %n = tensor.dim %v, %c0 : tensor<?x5xf32>
      %zeros = tensor.splat %zero[%m, %n] : !scores
      %s = linalg.matmul ins(%q, %k : tensor<?x6xf32>, tensor<6x?xf32>)
          outs(%zeros : !scores) -> !scores
      %p = math.exp %s : !scores
      %y = linalg.matmul ins(%p, %v : !scores, tensor<?x5xf32>)
          outs(%start : tensor<?x5xf32>) -> tensor<?x5xf32>
      return %y : tensor<?x5xf32>
    }"""
    function = load(tmp_path, text, family)
    for queries in random(3, 6), random(1100, 6):
        expected = np.exp(queries.astype(float) @ KEYS.T) @ VALUES
        function(queries, KEYS.T.copy(), VALUES, out := np.zeros(expected.shape, "f4"))
        assert_allclose(out, expected, atol=1e-3)
    assert temporary_bytes(function) < len(queries) * len(KEYS) * 4
    with pytest.raises(vkrun.InputError, match="line 13: the operands of an op disagree"):
        function(queries[:5], KEYS.T.copy(), VALUES, out[:9])


def test_a_chain_that_mixes_rows_and_columns_stays_whole(device, tmp_path):
    w, queries = ModelWriter(), random(320, 6)
    scores = w.linear(w.argument(queries.shape), w.argument(KEYS.shape))
    both = w.softmax(w.transposed(w.softmax(scores)))
    text = w.text(w.contract("kq,kd->qd", both, w.argument(VALUES.shape), w.filled((320, 5), 0.0)))
    expected = softmax(softmax(queries.astype(float) @ KEYS.T, 1), 0) @ VALUES
    assert_allclose(load(tmp_path, text, device)(queries, KEYS, VALUES), expected, atol=1e-5)
