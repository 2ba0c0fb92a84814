"""An op without `fastmath` flags gives the result that IEEE 754 defines."""

import numpy as np
import pytest

import vkrun
from tests import support
from tests.compilers.mlir import helpers
from tests.compilers.mlir.helpers import f32, kernel, save

pytestmark = pytest.mark.slow

INF, NAN = np.inf, np.nan


def spelled(array):
    """Text that tells -0.0 from 0.0, and in which all NaNs are alike."""
    return [repr(value) for value in array.tolist()]


def lanewise(body):
    """A kernel in which `body` makes %r from one element each of %x, %y and %z."""
    arguments = ", ".join(f"%{name}: memref<?xf32>" for name in ("xs", "ys", "zs", "out"))
    loads = "".join(f"%{x} = memref.load %{x}s[%i] : memref<?xf32>\n" for x in "xyz")
    store = "memref.store %r, %out[%i] : memref<?xf32>"
    return kernel(arguments, f"%i = gpu.global_id x\n{loads}{body}\n{store}")


def computed(load, body, x, y=None, z=None):
    out = np.full_like(x, 77)
    load(lanewise(body))(x, x if y is None else y, x if z is None else z, out, threads=x.size)
    return out


def test_adding_and_subtracting_a_large_constant_rounds(load):
    """(x + 2^23) - 2^23 is x rounded to a whole number, not x."""
    body = """%big = arith.constant 8388608.0 : f32
            %up = arith.addf %x, %big : f32
            %r = arith.subf %up, %big : f32"""
    assert computed(load, body, f32(0.3, 1.7, 2.5, 9.2)).tolist() == [0, 2, 2, 9]


def test_compensated_summation_keeps_its_correction(load):
    """Kahan's sum of 2^24 and 64 ones is exact, where a plain sum loses every one."""
    kahan = load("""
        func.func @kahan(%terms: memref<?xf32>, %out: memref<1xf32>) {
          %c0 = arith.constant 0 : index
          %c1 = arith.constant 1 : index
          %zero = arith.constant 0.0 : f32
          %n = memref.dim %terms, %c0 : memref<?xf32>
          %end:2 = scf.for %i = %c0 to %n step %c1 iter_args(%sum = %zero, %lost = %zero)
              -> (f32, f32) {
            %term = memref.load %terms[%i] : memref<?xf32>
            %wanted = arith.subf %term, %lost : f32
            %next = arith.addf %sum, %wanted : f32
            %added = arith.subf %next, %sum : f32
            %excess = arith.subf %added, %wanted : f32
            scf.yield %next, %excess : f32, f32
          }
          memref.store %end#0, %out[%c0] : memref<1xf32>
          return
        }""")
    out = f32(0)
    kahan(f32(2**24, *[1] * 64), out)
    assert out[0] == 2**24 + 64


def test_multiplying_by_zero_keeps_nan(load):
    """x * 0 is NaN for an infinity or a NaN."""
    body = """%zero = arith.constant 0.0 : f32
            %r = arith.mulf %x, %zero : f32"""
    assert spelled(computed(load, body, f32(INF, -INF, NAN, 3))) == ["nan", "nan", "nan", "0.0"]


def test_a_zero_that_follows_from_constants_is_not_folded_either(load):
    body = """%three = arith.constant 3.0 : f32
            %zero = arith.subf %three, %three : f32
            %r = arith.mulf %zero, %x : f32"""
    assert spelled(computed(load, body, f32(INF, -3))) == ["nan", "-0.0"]


def test_subtracting_a_value_from_itself_keeps_nan(load):
    """x - x is NaN for an infinity or a NaN."""
    assert spelled(computed(load, "%r = arith.subf %x, %x : f32", f32(INF, NAN, 3))) == [
        "nan",
        "nan",
        "0.0",
    ]


def test_adding_zero_clears_a_negative_zero(load):
    """-0.0 + 0.0 is 0.0."""
    body = """%zero = arith.constant 0.0 : f32
            %r = arith.addf %x, %zero : f32"""
    assert spelled(computed(load, body, f32(-0.0, 0.0, -1))) == ["0.0", "0.0", "-1.0"]


def test_subtracting_from_zero_is_not_negation(load):
    """0.0 - 0.0 is 0.0, not -0.0."""
    body = """%zero = arith.constant 0.0 : f32
            %r = arith.subf %zero, %x : f32"""
    assert spelled(computed(load, body, f32(0.0, -0.0, 2))) == ["0.0", "0.0", "-2.0"]


def test_maximumf_orders_the_zeros(load):
    """arith.maximumf takes 0.0 to be greater than -0.0, in either order."""
    assert spelled(
        computed(load, "%r = arith.maximumf %x, %y : f32", f32(0.0, -0.0), f32(-0.0, 0.0))
    ) == ["0.0", "0.0"]


def test_maxnumf_of_only_nans_is_nan(load):
    """A maxnumf reduction skips NaNs, but gives NaN when there is nothing else."""
    largest = load("""
        gpu.module @m {
          gpu.func @largest(%x: memref<2x3xf32>, %out: memref<2xf32>) kernel
              attributes {known_block_size = array<i32: 3, 1, 1>} {
            %row = gpu.block_id x
            %column = gpu.thread_id x
            %own = memref.load %x[%row, %column] : memref<2x3xf32>
            %most = gpu.all_reduce maxnumf %own uniform {} : (f32) -> f32
            memref.store %most, %out[%row] : memref<2xf32>
            gpu.return
          }
        }""")
    out = f32(0, 0)
    largest(f32([NAN, NAN, NAN], [NAN, -5, NAN]), out, grid=2)
    assert spelled(out) == ["nan", "-5.0"]


def test_a_round_trip_through_f16_rounds_to_nearest_even(load):
    body = "%half = arith.truncf %x : f32 to f16\n%r = arith.extf %half : f16 to f32"
    x = f32(2048.5, 2049, 2051, 1 + 2**-12, 65519, 65520)
    assert computed(load, body, x).tolist() == [2048, 2048, 2052, 1, 65504, INF]


def test_a_round_trip_through_i32_has_no_negative_zero(load):
    body = "%whole = arith.fptosi %x : f32 to i32\n%r = arith.sitofp %whole : i32 to f32"
    assert spelled(computed(load, body, f32(-0.5, -1.5))) == ["0.0", "-1.0"]


def test_a_negative_constant_converts_with_its_sign(load):
    body = """%numbers = arith.constant dense<[-255, 1, 2, 3]> : vector<4xi32>
        %floats = arith.sitofp %numbers : vector<4xi32> to vector<4xf32>
        %r = vector.extract %floats[0] : f32 from vector<4xf32>"""
    assert computed(load, body, f32(0)).tolist() == [-255]


def test_an_unsigned_integer_rounds_once(load):
    words = np.array([0xFFFFFF7F, 0xFFFFFE81, 0x80000081], np.uint32)
    body = "%bits = arith.bitcast %x : f32 to i32\n%r = arith.uitofp %bits : i32 to f32"
    assert computed(load, body, words.view("f4")).tolist() == words.astype("f4").tolist()


def test_fma_rounds_once(load):
    """math.fma(x, x, -(x * x)) is the rounding error of the product."""
    x = f32(1 + 2**-12, 0.1, 3.3, 1e5 / 3)
    found = computed(load, "%r = math.fma %x, %y, %z : f32", x, x, -(x * x))
    assert found.tolist() == (x.astype(np.float64) ** 2 - x * x).tolist()


def test_the_product_in_an_fma_cannot_overflow(load):
    body = "".join(f"%{x}16 = arith.truncf %{x} : f32 to bf16\n" for x in "xyz")
    body += "%sum = math.fma %x16, %y16, %z16 : bf16\n%r = arith.extf %sum : bf16 to f32"
    x, y = f32(2.0**100, 2.0**64), f32(2.0**100, 2.0**64)
    assert computed(load, body, x, y, f32(-INF, -(2.0**127))).tolist() == [-INF, 2.0**127]


def test_division_by_a_constant_stays_a_division(load):
    body = "%divisor = arith.constant 41.0 : f32\n%r = arith.divf %x, %divisor : f32"
    assert computed(load, body, f32(41, 82, 123, 164)).tolist() == [1, 2, 3, 4]


ROUNDING = """%big = arith.constant 8388608.0 : f32
    %up = arith.addf %x, %big FLAGS : f32
    %r = arith.subf %up, %big FLAGS : f32"""


@pytest.mark.parametrize(
    ("flags", "fast_math", "is_exact"),
    [
        ("", False, True),
        ("fastmath<nsz>", False, True),
        ("fastmath<fast>", False, False),
        ("", True, False),
    ],
)
def test_only_fast_math_frees_the_driver(tmp_path, flags, fast_math, is_exact):
    path = save(tmp_path, lanewise(ROUNDING.replace("FLAGS", flags)))
    support.vkrun("compile", path, "-o", tmp_path / "k.spv", *["--fast-math"] * fast_math)
    listing = support.run([support.tool("spirv-dis"), tmp_path / "k.spv"]).stdout
    assert "OpFAdd" in listing and ("NoContraction" in listing) == is_exact


def test_exact_floats_run_through_kompute(device_name, tmp_path):
    support.need_module("kp")
    with vkrun.Device(device_name, backend="kompute") as device:

        def load(text):
            return helpers.load(tmp_path, text, device)

        assert computed(load, ROUNDING.replace("FLAGS", ""), f32(0.3, 1.7)).tolist() == [0, 2]
        assert spelled(computed(load, "%r = arith.subf %x, %x : f32", f32(INF))) == ["nan"]


def test_a_tolerance_may_be_as_large_as_the_values(driver, tmp_path):
    path = save(tmp_path, lanewise("%r = arith.addf %x, %y : f32"))
    launch = [path, "--args", "1e36", "5e29", "0", "0", "--grid", 1, "--expect", "3:1e36"]
    assert [support.vkrun(*launch, "--atol", x).returncode for x in ("1e30", "1e29")] == [0, 1]
