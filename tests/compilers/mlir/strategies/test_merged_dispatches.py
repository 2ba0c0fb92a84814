"""Chains of small ops, which share a dispatch."""

import numpy as np
from numpy.testing import assert_array_equal

from tests.compilers.mlir.helpers import dispatches_of, each_schedule, save, small_integers
from tests.compilers.mlir.models import ModelWriter
from vkrun.compilers.mlir.strategies import merged_dispatches


def test_each_op_sees_all_that_the_last_one_wrote(family, tmp_path, monkeypatch):
    monkeypatch.setattr(merged_dispatches, "_MANY_DISPATCHES", 8)
    w, size, layers = ModelWriter(), 70, 12
    x, mixer = small_integers(0, (1, size), "i4"), small_integers(1, (size, size), "i4")
    row, matrix, expected = w.argument(x.shape, "i32"), w.argument(mixer.shape, "i32"), x
    body = "%p = arith.muli %x0, %x1 : i32\n%y = arith.addi %x2, %p : i32"
    for _ in range(layers):
        row = w.generic("ik,jk->ij", [row, matrix], w.filled(x.shape, 1, "i32"), body)
        expected = (expected @ mixer.T + 1).astype(np.int32)
    # Without source lines, it is merged under the sanitizer too.
    [function] = each_schedule(save(tmp_path, w.text(row)), family, count=1, source_lines=False)
    assert_array_equal(function(x, mixer), expected)
    assert len(dispatches_of(function)) < layers / 4 or family.engine.quirks.may_stop_loops
