"""Fusion keeps to the device's limit on buffers."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import vkrun
from tests.compilers.mlir import helpers
from vkrun.compilers import cached
from vkrun.compilers.mlir.target import ANY_DEVICE
from vkrun.executable.steps import Dispatch, steps_in

COUNT = 40


def function(body, result, types):
    arguments = ", ".join(f"%a{n}: {each}" for n, each in enumerate(types))
    return f"func.func @f({arguments}) -> {result} {{\n{body}\nreturn %r : {result}\n}}"


def folded(op, name, terms, type_):
    names = [terms[0], *(f"%{name}{n}" for n in range(len(terms) - 2)), f"%{name}"]
    steps = zip(names[1:], names, terms[1:], strict=False)
    return "\n".join(f"{new} = arith.{op} {old}, {term} : {type_}" for new, old, term in steps)


def chain(t="tensor<?x3xf32>"):
    """Every input goes into two sums, so no input is done with after the first."""
    inputs = [f"%a{n}" for n in range(COUNT)]
    sums = folded("addf", "up", inputs, t), folded("subf", "down", inputs[::-1], t)
    return function("\n".join([*sums, f"%r = arith.mulf %up, %down : {t}"]), t, [t] * COUNT)


def test_a_long_chain_of_elementwise_ops(device, tmp_path):
    x, result = helpers.small_integers(0, (COUNT, 5, 3), "f4"), np.zeros((5, 3), "f4")
    helpers.load(tmp_path, chain(), device)(*x, result)
    assert_array_equal(result, x.sum(0) * (x[-1] - x[:-1].sum(0)))


def test_a_reduction_of_many_inputs_that_are_indexed_in_different_ways(device, tmp_path):
    """Its first 30 inputs and an index move along only the second loop."""
    maps = ["j"] * 30 + ["j, i"] * (COUNT - 30) + ["i"]
    types = ["tensor<5xi32>"] * 30 + ["tensor<5x3xi32>"] * (COUNT - 30)
    body = f"""%zeros = arith.constant dense<0> : tensor<3xi32>
      %r = linalg.generic {{
        indexing_maps = [{", ".join(f"affine_map<(i, j) -> ({each})>" for each in maps)}],
        iterator_types = ["parallel", "reduction"]
      }} ins({", ".join(f"%a{n}" for n in range(COUNT))} : {", ".join(types)})
         outs(%zeros : tensor<3xi32>) {{
      ^bb0({", ".join(f"%x{n}: i32" for n in range(COUNT))}, %total: i32):
        %j = linalg.index 1 : index
        %place = arith.index_cast %j : index to i32
        {folded("addi", "sum", ["%place", *(f"%x{n}" for n in range(COUNT)), "%total"], "i32")}
        linalg.yield %sum : i32
      }} -> tensor<3xi32>"""
    rows, tables = (helpers.small_integers(1, x, "i4") for x in ((30, 5), (COUNT - 30, 5, 3)))
    call = helpers.load(tmp_path, function(body, "tensor<3xi32>", types), device)
    call(*rows, *tables, result := np.zeros(3, "i4"))
    assert_array_equal(result, sum(range(5)) + rows.sum() + tables.sum((0, 1)))


def test_unused_arguments_take_no_room(device, tmp_path):
    t, x = "tensor<2xf32>", helpers.small_integers(2, (COUNT, 2), "f4")
    call = helpers.load(
        tmp_path, function(f"%r = arith.addf %a0, %a7 : {t}", t, [t] * COUNT), device
    )
    call(*x, result := np.zeros(2, "f4"))
    assert_array_equal(result, x[0] + x[7])


def test_there_is_room_for_the_sanitizer(device_name, tmp_path, monkeypatch):
    monkeypatch.setenv("VKRUN_CHECK", "1")
    t, x = "tensor<2xf32>", helpers.small_integers(3, (COUNT, 2), "f4")
    text = function(folded("addf", "r", [f"%a{n}" for n in range(COUNT)], t), t, [t] * COUNT)
    with vkrun.Device(device_name) as device:
        helpers.load(tmp_path, text, device)(*x, result := np.zeros(2, "f4"))
    assert_array_equal(result, x.sum(0))


@pytest.mark.parametrize("limit", [5, 27])
def test_no_kernel_binds_more_than_the_target_allows(tmp_path, limit):
    path = helpers.save(tmp_path, text := chain("tensor<4xf32>"))
    compiled = cached.compile_file(path, text, ANY_DEVICE._replace(max_buffers=limit))
    dispatches = [each for each in steps_in(compiled.steps) if isinstance(each, Dispatch)]
    assert max(len(each.buffers) for each in dispatches) == limit
