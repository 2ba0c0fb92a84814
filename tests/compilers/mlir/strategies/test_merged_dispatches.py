"""Chains of small ops, which share a dispatch."""

import numpy as np
from numpy.testing import assert_array_equal

from tests.compilers.mlir.helpers import dispatches_of, each_schedule, save, small_integers
from tests.compilers.mlir.models import ModelWriter


def test_each_op_sees_all_that_the_last_one_wrote(family, tmp_path):
    w, size, layers = ModelWriter(), 70, 66
    x, mixer = small_integers(0, (1, size), "i4"), small_integers(1, (size, size), "i4")
    row, matrix, expected = w.argument(x.shape, "i32"), w.argument(mixer.shape, "i32"), x
    body = "%p = arith.muli %x0, %x1 : i32\n%y = arith.addi %x2, %p : i32"
    for _ in range(layers):
        row = w.generic("ik,jk->ij", [row, matrix], w.filled(x.shape, 1, "i32"), body)
        expected = (expected @ mixer.T + 1).astype(np.int32)
    [function] = each_schedule(save(tmp_path, w.text(row)), family, count=1)
    for _ in range(7):  # The first calls of a long chain try where the driver's threads run best.
        assert_array_equal(function(x, mixer), expected)
    assert len(dispatches_of(function)) < layers / 4 or family.engine.quirks.may_stop_loops
