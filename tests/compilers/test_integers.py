"""Integers keep their width and their sign, on the host too. An index is right or refused."""

import numpy as np
import pytest

import vkrun
from tests import support
from tests.compilers.helpers import has_type, i32, kernel, need_type, save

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


def on_an_index(body):
    """A kernel in which `body` makes the index %r from %x, an index that it loads as an i32."""
    return kernel(
        "%cell: memref<i32>, %n: index",
        f"""%word = memref.load %cell[] : memref<i32>
        %x = arith.index_cast %word : i32 to index
        %c0 = arith.constant 0 : index
        %c1 = arith.constant 1 : index
        %c1000 = arith.constant 1000 : index
        {body}
        %low = arith.index_cast %r : index to i32
        memref.store %low, %cell[] : memref<i32>""",
    )


POWER = """%power = scf.for %i = %c0 to %n step %c1 iter_args(%p = %c1) -> index {
      %next = arith.muli %p, %x : index
      scf.yield %next : index
    }
    %r = arith.remui %power, %c1000 : index"""


TRIPS = """%end = arith.muli %x, %x : index
    %step = arith.constant 1000000000 : index
    %r = scf.for %i = %c0 to %end step %step iter_args(%count = %c0) -> index {
      %next = arith.addi %count, %c1 : index
      scf.yield %next : index
    }"""
LANE = """%pair = vector.broadcast %x : index to vector<2xindex>
    %squares = arith.muli %pair, %pair : vector<2xindex>
    %y = vector.extract %squares[%c1] : index from vector<2xindex>
    %r = arith.divsi %y, %c1000 : index"""
SWITCH = """%y = arith.muli %x, %x : index
    %r = scf.index_switch %y -> index
    case 0 { scf.yield %c1 : index }
    default { scf.yield %c1000 : index }"""


@pytest.mark.parametrize(
    ("body", "x", "expected"),
    [
        ("%y = arith.muli %x, %x : index\n%r = arith.divsi %y, %c1000 : index", 10**5, 10**7),
        ("%y = arith.addi %x, %c1 : index\n%r = arith.minsi %y, %c1000 : index", 2**31 - 1, 1000),
        (POWER, 777, 777**5 % 1000),
        (TRIPS, 50_000, 3),
        (LANE, 10**5, 10**7),
        ("%r = math.ctlz %x : index", 1, 63),
        (SWITCH, 65_536, 1000),
    ],
)
def test_an_index_from_data_is_right_or_gets_a_warning(load, device, body, x, expected):
    if not has_type(device, "i64"):
        with pytest.warns(vkrun.KernelWarning, match="will be wrong if it passes 32 bits"):
            load(on_an_index(body))
        return
    cell = np.array(x, np.int32)
    load(on_an_index(body))(cell, 5, grid=1)
    assert cell == expected


def test_an_index_from_arguments_is_checked_before_the_launch(load):
    square = load(
        on_an_index("%y = arith.muli %n, %n : index\n%r = arith.divsi %y, %c1000 : index")
    )
    square(cell := np.array(0, np.int32), 40_000, grid=1)
    assert cell == 1_600_000
    with pytest.raises(vkrun.InputError, match="line 9: an index may reach 10,000,000,000"):
        square(cell, 100_000, grid=1)


@pytest.mark.parametrize(
    ("body", "n", "message"),
    [
        ("%r = arith.divui %n, %c1000 : index", -1, "is read without a sign"),
        (TRIPS.replace("muli %x, %x", "addi %n, %c0"), 2 * 10**9 + 1, "may reach 3,000,000,000"),
    ],
)
def test_an_argument_that_32_bits_would_misread_is_refused(load, body, n, message):
    with pytest.raises(vkrun.InputError, match=message):
        load(on_an_index(body))(np.array(0, np.int32), n, grid=1)


def test_a_large_index_constant_is_refused(load):
    with pytest.raises(vkrun.InputError, match="an index has 32 bits"):
        load(on_an_index("%r = arith.constant 3000000000 : index"))


def test_a_large_index_of_a_host_program_is_refused(driver, tmp_path):
    text = """
        module attributes {gpu.container_module} {
          gpu.module @m {
            gpu.func @millions(%n: index, %out: memref<i32>) kernel {
              %million = arith.constant 1000000 : index
              %quotient = arith.divui %n, %million : index
              %narrow = arith.index_cast %quotient : index to i32
              memref.store %narrow, %out[] : memref<i32>
              gpu.return
            }
          }
          func.func @main() {
            %c1 = arith.constant 1 : index
            %n = arith.constant 5000000000 : index
            %out = memref.alloc() : memref<i32>
            gpu.launch_func @m::@millions blocks in (%c1, %c1, %c1) threads in (%c1, %c1, %c1)
                args(%n : index, %out : memref<i32>)
            %found = memref.load %out[] : memref<i32>
            vector.print %found : i32
            return
          }
        }"""
    support.assert_fails(support.vkrun(save(tmp_path, text)), 2, "index", "32 bits")


def test_an_extended_integer_compares_by_its_sign(load, device):
    need_type(device, "i64")
    body = """%wide = arith.extsi %word : i32 to i64
        %zero = arith.constant 0 : i64
        %is_negative = arith.cmpi slt, %wide, %zero : i64
        %r = arith.select %is_negative, %c1000, %c1 : index"""
    load(on_an_index(body))(cell := np.array(-5, np.int32), 0, grid=1)
    assert cell == 1000
