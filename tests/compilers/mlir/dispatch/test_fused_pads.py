"""Pads that their readers see as a border, with no copy."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_array_equal

from tests.compilers.mlir.helpers import each_schedule, load, save, small_integers, temporary_bytes
from tests.compilers.mlir.models import ModelWriter


def windows(x, amount, value, stride=1):
    padded = np.pad(x, [(0, 0), *[(amount, amount)] * 2], constant_values=value)
    return sliding_window_view(padded, (3, 3), (1, 2))[:, ::stride, ::stride]


@pytest.mark.parametrize(("side", "amount", "stride"), [(19, 1, 1), (34, 2, 2)])
def test_a_depthwise_convolution_needs_no_temporary(family, tmp_path, side, amount, stride):
    x, filters = small_integers(0, (3, side, side), "f4"), small_integers(1, (3, 3, 3), "f4")
    w, expected = ModelWriter(), np.einsum("cyxij,cij->cyx", windows(x, amount, 5, stride), filters)
    image = w.padded(w.argument(x.shape), amount, 5.0)
    spec = f"c;y * {stride} + i;x * {stride} + j,cij->cyx"
    text = w.text(w.contract(spec, image, w.argument(filters.shape), w.filled(expected.shape, 0.0)))
    for function in each_schedule(save(tmp_path, text), family):
        assert_array_equal(function(x, filters), expected)
        assert temporary_bytes(function) == 0


def test_a_bank_of_filters_reads_the_border(family, tmp_path):
    x, filters = small_integers(0, (4, 13, 13), "f4"), small_integers(1, (24, 4, 3, 3), "f4")
    w = ModelWriter()
    operands = w.padded(w.argument(x.shape), 1), w.argument(filters.shape)
    text = w.text(w.contract("c;y + i;x + j,fcij->fyx", *operands, w.filled((24, 13, 13), 0.0)))
    expected = np.einsum("cyxij,fcij->fyx", windows(x, 1, 0), filters)
    assert_array_equal(load(tmp_path, text, family)(x, filters), expected)


def test_a_call_in_place_reads_the_old_neighbours(device, tmp_path):
    x, ones, w = small_integers(0, (2, 40, 40), "f4"), np.ones((2, 3, 3), "f4"), ModelWriter()
    operands = w.padded(w.argument(x.shape), 1), w.argument(ones.shape), w.filled(x.shape, 0.0)
    function = load(tmp_path, w.text(w.contract("c;y + i;x + j,cij->cyx", *operands)), device)
    function(image := device.buffer(x), ones, image)
    assert_array_equal(image.numpy(), windows(x, 1, 0).sum((3, 4)))


def test_a_buffer_that_is_read_before_its_middle_is_written(device, tmp_path):
    text = """
    !m = memref<8xf32>
    !middle = memref<4xf32, strided<[1], offset: 2>>
    func.func @f(%x: memref<4xf32>, %before: !m, %after: !m) {
      %five = arith.constant 5.0 : f32
      %padded = memref.alloc() : !m
      linalg.fill ins(%five : f32) outs(%padded : !m)
      %middle = memref.subview %padded[2][4][1] : !m to !middle
      linalg.add ins(%padded, %padded : !m, !m) outs(%before : !m)
      memref.copy %x, %middle : memref<4xf32> to !middle
      linalg.add ins(%padded, %padded : !m, !m) outs(%after : !m)
      return
    }"""
    load(tmp_path, text, device)(np.ones(4, "f4"), *(results := np.zeros((2, 8), "f4")))
    assert results.tolist() == [[10] * 8, [10, 10, 2, 2, 2, 2, 10, 10]]
