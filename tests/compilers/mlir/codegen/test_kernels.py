"""Each kernel's body is emitted once, whatever it turns out to need."""

from collections import Counter

import numpy as np
import pytest

from tests import support
from tests.compilers.mlir.helpers import compile_to_spirv, indices, kernel, load, save
from vkrun.compilers.mlir.codegen.converter import Converter

# Each needs something of the whole kernel that only its last ops show.
LATE_NEEDS = {
    "wider_subgroups": """%width = arith.constant 64 : i32
        %one = arith.constant 1 : i32
        %y, %valid = gpu.shuffle xor %v, %one, %width : f32
        memref.store %y, %m[%c0] : memref<4xf32>""",
    "integer_words": "memref.atomic_rmw mulf %v, %m[%c0] : (f32, memref<4xf32>) -> f32",
    "wide_index": """%last = scf.for %i = %c0 to %c40 step %c1 iter_args(%n = %c1) -> index {
          %twice = arith.addi %n, %n : index
          scf.yield %twice : index
        }
        %small = arith.shrui %last, %c40 : index
        memref.store %v, %m[%small] : memref<4xf32>""",
}


@pytest.mark.parametrize("name", [*LATE_NEEDS, "coop_matmul_f16"])
def test_no_op_is_converted_twice(name, device, tmp_path, monkeypatch):
    start = f"{indices(0, 1, 40)} %v = memref.load %m[%c1] : memref<4xf32>\n"
    path = support.SHADERS / f"{name}.mlir"
    if name in LATE_NEEDS:
        path = save(tmp_path, kernel("%m: memref<4xf32>", start + LATE_NEEDS[name], "64, 1, 1"))
    counts, convert = Counter(), Converter.convert
    monkeypatch.setenv("VKRUN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(Converter, "convert", lambda c, op: counts.update([op]) or convert(c, op))
    compile_to_spirv(path, device)
    assert set(counts.values()) == {1}


def test_a_loop_may_hold_many_masked_stores(device, tmp_path):
    """SwiftShader's compiler could take twice as long for each."""
    body = f"""{indices(0, 1, 2)}
    %mask = vector.load %on[%c0] : memref<48xi1>, vector<48xi1>
    scf.for %i = %c0 to %c2 step %c1 {{
      %ones = arith.constant dense<1> : vector<48xi32>
      vector.maskedstore %x[%i, %c0], %mask, %ones : memref<2x48xi32>, vector<48xi1>, vector<48xi32>
    }}"""
    function = load(tmp_path, kernel("%on: memref<48xi1>, %x: memref<2x48xi32>", body), device)
    function(on := np.arange(48) % 3 == 0, x := np.zeros((2, 48), np.int32), grid=1)
    assert (x == on).all()
