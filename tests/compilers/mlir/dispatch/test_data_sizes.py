"""Sizes that depend on data, which the host reads back from the device."""

import numpy as np
import pytest

import vkrun
from tests import support
from tests.compilers.mlir.helpers import f32, i32, save

# It gives the squares of as many elements as a counter says, and adds a step to that counter.
GROWING = """
ml_program.global private mutable @count(dense<0> : tensor<i32>) : tensor<i32>
func.func @f(%x: tensor<5xf32>, %step: tensor<i32>) -> tensor<?xf32> {
  %old = ml_program.global_load @count : tensor<i32>
  %new = arith.addi %old, %step : tensor<i32>
  ml_program.global_store @count = %new : tensor<i32>
  %count = tensor.extract %new[] : tensor<i32>
  %n = arith.index_cast %count : i32 to index
  %first = tensor.extract_slice %x[0] [%n] [1] : tensor<5xf32> to tensor<?xf32>
  %y = arith.mulf %first, %first : tensor<?xf32>
  return %y : tensor<?xf32>
}"""


def test_a_result_takes_its_size_from_data_and_the_trial_changes_nothing(device, tmp_path):
    function, x = vkrun.load(save(tmp_path, GROWING), device=device), f32(1, 2, 3, 4, 5)
    assert [function(x, step).tolist() for step in (0, 2, 1)] == [[], [1, 4], [1, 4, 9]]
    with pytest.raises(vkrun.InputError, match="a slice reaches index 5"):
        function(x, 3)
    with pytest.raises(vkrun.InputError, match=r"the result .* is 4xf32"):
        function(x, 1, f32(0, 0))
    function(x, 1, room := np.zeros(4, np.float32))
    assert room.tolist() == [1, 4, 9, 16]


def test_a_shape_that_does_not_fit_is_refused_also_from_a_model_file(driver, tmp_path):
    text = """func.func @f(%x: tensor<6xf32>, %shape: tensor<2xi32>) -> tensor<?x?xf32> {
      %y = tensor.reshape %x(%shape) : (tensor<6xf32>, tensor<2xi32>) -> tensor<?x?xf32>
      return %y : tensor<?x?xf32>
    }"""
    support.cli("compile", save(tmp_path, text), "-o", tmp_path / "f.vkrun")
    function, x = vkrun.load(tmp_path / "f.vkrun"), np.arange(6, dtype=np.float32)
    for shape in (2, 3), (6, 1):
        assert function(x, i32(*shape)).tolist() == x.reshape(shape).tolist()
    with pytest.raises(vkrun.Error, match="cannot change the number of elements"):
        function(x, i32(4, 4))
