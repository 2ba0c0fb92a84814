"""vkrun's own loops are right at any length, also on a driver that stops loops early."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests import support
from tests.compilers.mlir.helpers import load, random, save, shaped, small_integers

LONG = 70_001


@pytest.mark.parametrize("depth", [16 * LONG, "?"])
def test_a_deep_product_with_a_bias_and_an_ending(device, tmp_path, depth):
    a, b, c = (shaped("tensor", x, "i32") for x in ([3, depth], [depth, 2], [3, 2]))
    text = f"""func.func @f(%a: {a}, %b: {b}) -> {c} {{
      %bias = arith.constant dense<5> : {c}
      %sum = linalg.matmul ins(%a, %b : {a}, {b}) outs(%bias : {c}) -> {c}
      %y = arith.addi %sum, %sum : {c}
      return %y : {c}
    }}"""
    product = load(tmp_path, text, device)
    for length in [16 * LONG] if depth != "?" else [0, 9, 64 * LONG]:
        a, b = small_integers(1, (3, length), "i4"), small_integers(2, (length, 2), "i4")
        assert_array_equal(product(a, b), 2 * (a @ b + 5))


@pytest.mark.parametrize("declared", [(300, 301), ("?", "?")], ids=["static", "dynamic"])
def test_a_reduction_whose_order_matters(device, tmp_path, declared):
    """A rolling hash cannot be shared between invocations, and shows any step out of turn."""
    x = shaped("tensor", declared, "i32")
    text = f"""func.func @f(%x: {x}) -> tensor<i32> {{
      %zero = arith.constant dense<0> : tensor<i32>
      %three = arith.constant 3 : i32
      %hash = linalg.reduce ins(%x : {x}) outs(%zero : tensor<i32>) dimensions = [0, 1]
        (%term: i32, %so_far: i32) {{
          %scaled = arith.muli %so_far, %three : i32
          %next = arith.addi %scaled, %term : i32
          linalg.yield %next : i32
        }}
      return %hash : tensor<i32>
    }}"""
    hash_of = load(tmp_path, text, device)
    for shape in [declared] if declared[0] != "?" else [(300, 301), (2, LONG), (LONG, 1)]:
        terms, expected = small_integers(3, shape, "i4"), 0
        for term in terms.ravel().tolist():
            expected = (3 * expected + term) % 2**32
        assert hash_of(terms).view("u4") == expected


@pytest.mark.parametrize("declared", [2 * LONG, "?"])
def test_a_scan(device, tmp_path, declared):
    rows, last = shaped("tensor", [2, declared], "i32"), "tensor<2xi32>"
    text = f"""func.func @f(%x: {rows}) -> {rows} {{
      %zeros = arith.constant dense<0> : {last}
      %r:2 = tm_tensor.scan dimension(1) inclusive(true)
          ins(%x : {rows}) outs(%x, %zeros : {rows}, {last}) {{
      ^bb0(%so_far: i32, %next: i32):
        %y = arith.addi %so_far, %next : i32
        tm_tensor.yield %y : i32
      }} -> {rows}, {last}
      return %r#0 : {rows}
    }}"""
    x = small_integers(4, (2, 2 * LONG), "i4")
    assert_array_equal(load(tmp_path, text, device)(x), x.cumsum(1))


def test_a_scatter(device, tmp_path):
    rows, at = f"tensor<2x1x{LONG}xi32>", "tensor<2x1xi32>"
    text = f"""!t = tensor<3x{LONG}xi32>
    func.func @f(%rows: {rows}, %into: !t, %at: {at}) -> !t {{
      %y = tensor.scatter %rows into %into[%at] scatter_dims([0]) unique : ({rows}, !t, {at}) -> !t
      return %y : !t
    }}"""
    rows, into = small_integers(5, (2, 1, LONG), "i4"), np.full((3, LONG), 9, "i4")
    found = load(tmp_path, text, device)(rows, into, np.int32([[2], [0]]))
    assert_array_equal(found, [rows[1, 0], into[1], rows[0, 0]])


@pytest.mark.parametrize("keys", [20_000, "?"])
def test_attention(device, tmp_path, keys):
    q, k, out = (shaped("tensor", x, "f32") for x in ([3, 5], [keys, 5], [3, 5]))
    maps = ["m, k", "t, k", "t, n", "", "m, n"]
    maps = ", ".join(f"affine_map<(m, k, t, n) -> ({each})>" for each in maps)
    text = f"""func.func @f(%q: {q}, %k: {k}, %v: {k}, %scale: f32) -> {out} {{
      %empty = tensor.empty() : {out}
      %y = iree_linalg_ext.attention {{indexing_maps = [{maps}]}}
        ins(%q, %k, %v, %scale : {q}, {k}, {k}, f32) outs(%empty : {out}) -> {out}
      return %y : {out}
    }}"""
    q, (k, v) = random(3, 5), random(2, 20_000, 5)
    weights = np.exp(2 * q.astype(float) @ k.T)
    expected = weights / weights.sum(1, keepdims=True) @ v
    assert_allclose(load(tmp_path, text, device)(q, k, v, 2.0), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        (
            """
        module attributes {gpu.container_module} {
          gpu.module @m {
            gpu.func @last(%n: i32, %out: memref<i32>) kernel {
              %zero = arith.constant 0 : i32
              %one = arith.constant 1 : i32
              scf.for %i = %zero to %n step %one : i32 {
                memref.store %i, %out[] : memref<i32>
              }
              gpu.return
            }
          }
          func.func @main() {
            %c1 = arith.constant 1 : index
            %n = arith.constant 100000 : i32
            %out = memref.alloc() : memref<i32>
            gpu.launch_func @m::@last blocks in (%c1, %c1, %c1) threads in (%c1, %c1, %c1)
                args(%n : i32, %out : memref<i32>)
            %found = memref.load %out[] : memref<i32>
            vector.print %found : i32
            return
          }
        }""",
            [],
        ),
        (
            """
        func.func @last(%out: memref<1xi32>) {
          %c0 = arith.constant 0 : index
          %zero = arith.constant 0 : i32
          %one = arith.constant 1 : i32
          %n = arith.constant 100000 : i32
          %end = scf.while (%i = %zero) : (i32) -> i32 {
            memref.store %i, %out[%c0] : memref<1xi32>
            %next = arith.addi %i, %one : i32
            %more = arith.cmpi slt, %next, %n : i32
            scf.condition(%more) %next : i32
          } do {
          ^body(%i: i32):
            scf.yield %i : i32
          }
          return
        }""",
            ["--args", "_"],
        ),
    ],
    ids=["for, through mgpu", "while"],
)
def test_a_long_loop_is_right_or_fails(device_name, tmp_path, text, arguments):
    result = support.vkrun(save(tmp_path, text), *arguments, env={"VKRUN_DEVICE": device_name})
    if result.returncode:
        support.assert_fails(result, 3, "65,535")
    assert result.stdout.endswith("99999\n") == (result.returncode == 0)
