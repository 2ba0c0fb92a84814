"""Functions and conversions keep their relative accuracy at the ends of their ranges."""

import numpy as np
import pytest

from tests.compilers.mlir.helpers import DTYPES, i32, kernel, load, need_type

FUNCTIONS = {
    **{name: getattr(np, name) for name in ("exp2", "log", "log2", "log1p", "sinh", "cosh")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "sinh", "cosh")},
    "fpowi": lambda x: x**-2,
    "powf": lambda x: x**2.0**20,
}


@pytest.mark.parametrize("element", ["f32", "f64"])
def test_functions_of_large_and_tiny_numbers_and_of_those_near_one(device, tmp_path, element):
    need_type(device, element)
    limits = np.finfo(DTYPES[element])
    largest, tiny, epsilon = map(float, (limits.max, limits.tiny, limits.eps))
    sizes = [
        0,
        3 * tiny,
        0.7 * tiny**0.5,
        1e-20,
        1e-3,
        0.5,
        1 - epsilon,
        1,
        1 + 4 * epsilon,
        8,
        1e20,
    ]
    sizes += np.log(largest) + 0.5, largest, np.inf, np.nan
    x = np.array([*sizes, *np.negative(sizes)], limits.dtype)
    lines = [
        "%i = gpu.global_id x",
        "%x = memref.load %in[%i] : !in",
        "%whole = arith.constant -2 : i32",
        "%large = arith.constant 1048576.0 : !t",
    ]
    for row, name in enumerate(FUNCTIONS):
        rest = {"fpowi": ", %whole : !t, i32", "powf": ", %large : !t"}.get(name, " : !t")
        lines += f"%{name} = math.{name} %x{rest}", f"%row{row} = arith.constant {row} : index"
        lines.append(f"memref.store %{name}, %out[%row{row}, %i] : !out")
    types = f"!t = {element} !in = memref<?x!t> !out = memref<?x?x!t>"
    function = load(tmp_path, types + kernel("%in: !in, %out: !out", "\n".join(lines)), device)
    function(x, out := np.zeros((len(FUNCTIONS), len(x)), x.dtype), grid=len(x))
    for (name, exact), found in zip(FUNCTIONS.items(), out, strict=True):
        with np.errstate(all="ignore"):
            expected = exact(x.astype(float)).astype(x.dtype)
        np.testing.assert_allclose(found, expected, 64 * epsilon, tiny, err_msg=name)


def test_an_integer_is_rounded_on_its_way_through_a_float(device, tmp_path):
    body = """%i = gpu.thread_id x
        %integer = memref.load %x[%i] : memref<3xi32>
        %float = arith.sitofp %integer : i32 to f32
        %again = arith.fptosi %float : f32 to i32
        memref.store %again, %x[%i] : memref<3xi32>"""
    x = i32(2**24 + 1, -(2**25) - 3, 5)
    load(tmp_path, kernel("%x: memref<3xi32>", body, "3, 1, 1"), device)(x, grid=1)
    assert x.tolist() == [2**24, -(2**25) - 4, 5]
