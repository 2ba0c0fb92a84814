"""Integers keep their width and their sign, on the host too."""

import numpy as np

from tests.compilers.mlir.helpers import i32, kernel

COUNT = """linalg.generic {indexing_maps = [affine_map<(i) -> (i)>], iterator_types = ["parallel"]}
                outs(%count : memref<1xi32>) {
            ^body(%old: i32):
              %one = arith.constant 1 : i32
              %new = arith.addi %old, %one : i32
              linalg.yield %new : i32
            }"""


def test_a_loop_bound_wraps_at_its_own_width(load):
    """100 * 3 is 44 in i8, so the loop around the linalg op runs 44 times."""
    repeat = load(f"""
        func.func @repeat(%a: i8, %b: i8, %count: memref<1xi32>) {{
          %first = arith.constant 0 : i8
          %step = arith.constant 1 : i8
          %end = arith.muli %a, %b : i8
          scf.for %i = %first to %end step %step : i8 {{
            {COUNT}
          }}
          return
        }}""")
    count = i32(0)
    repeat(100, 3, count)
    assert count[0] == 44


def test_a_condition_wraps_at_its_own_width(load):
    """2e9 + 2e9 is negative in i32, so the branch is taken."""
    on_overflow = load(f"""
        func.func @on_overflow(%a: i32, %b: i32, %count: memref<1xi32>) {{
          %zero = arith.constant 0 : i32
          %sum = arith.addi %a, %b : i32
          %negative = arith.cmpi slt, %sum, %zero : i32
          scf.if %negative {{
            {COUNT}
          }}
          return
        }}""")
    count = i32(0)
    on_overflow(2_000_000_000, 2_000_000_000, count)
    assert count[0] == 1


def test_a_grid_is_truncated_as_written(load):
    """259 truncated to i8 launches three workgroups."""
    launch = load("""
        func.func @launch(%n: i32, %out: memref<1xindex>) {
          %c0 = arith.constant 0 : index
          %c1 = arith.constant 1 : index
          %byte = arith.trunci %n : i32 to i8
          %groups = arith.index_cast %byte : i8 to index
          gpu.launch blocks(%bx, %by, %bz) in (%gx = %groups, %gy = %c1, %gz = %c1)
                     threads(%tx, %ty, %tz) in (%sx = %c1, %sy = %c1, %sz = %c1) {
            %leads = arith.cmpi eq, %bx, %c0 : index
            scf.if %leads {
              memref.store %gx, %out[%c0] : memref<1xindex>
            }
            gpu.terminator
          }
          return
        }""")
    out = i32(0)
    launch(259, out)
    assert out[0] == 3


def test_an_unsigned_loop_crosses_the_sign_bit(load):
    """scf.for unsigned from 2^31 - 2 to 2^31 + 3 runs five times."""
    repeat = load(f"""
        func.func @repeat(%first: i32, %end: i32, %count: memref<1xi32>) {{
          %step = arith.constant 1 : i32
          scf.for unsigned %i = %first to %end step %step : i32 {{
            {COUNT}
          }}
          return
        }}""")
    count = i32(0)
    repeat(2**31 - 2, 2**31 + 3, count)
    assert count[0] == 5


def test_an_extended_integer_compares_by_its_sign(load, device):
    body = """%word = memref.load %cell[] : memref<i32>
        %wide = arith.extsi %word : i32 to i64
        %zero = arith.constant 0 : i64
        %is_negative = arith.cmpi slt, %wide, %zero : i64
        %flag = arith.extui %is_negative : i1 to i32
        memref.store %flag, %cell[] : memref<i32>"""
    load(kernel("%cell: memref<i32>", body))(cell := np.array(-5, np.int32), grid=1)
    assert cell == 1
