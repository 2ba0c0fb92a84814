"""Each kernel's body is emitted once, whatever it turns out to need."""

from collections import Counter

import pytest

from tests import support
from tests.compilers.mlir.helpers import compile_to_spirv, indices, kernel, save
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
