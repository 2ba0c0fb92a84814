"""Every tolerance, with a case just inside it and one just outside."""

from math import inf, nan

import numpy as np
import pytest

import vkrun
from vkrun.testing import assert_close
from vkrun.values.dtypes import dtype_named


@pytest.mark.parametrize(
    ("kind", "expected", "inside", "outside", "tolerance"),
    [
        ("f16", 1000, 1002, 1002.5, {}),
        ("f16", 0, 9e-5, 2e-4, {}),
        ("bf16", 128, 130, 131, {}),
        ("bf16", 0, 9e-5, 2e-4, {}),
        ("f32", 1000, 1000.009, 1000.011, {}),
        ("f32", 0, 9e-7, 2e-6, {}),
        ("f64", 1, 1 + 9e-13, 1 + 2e-12, {}),
        ("f64", 0, 9e-15, 2e-14, {}),
        ("f32", 100, 109, 111, {"rtol": 0.1}),
        ("f32", 100, 100.5, 100.6, {"atol": 0.5}),
        ("f32", 1, 1, 1 + 2**-23, {"rtol": 0}),
        ("f32", 1, 1 + 2**-22, 1 + 3 * 2**-23, {"ulp": 2}),
        ("f64", 5e-324, -5e-324, -1e-323, {"ulp": 2}),
        ("f32", 0, -0.0, 1e-45, {"ulp": 0}),
        ("f32", nan, nan, 1, {"atol": 1e9}),
        ("f32", 1, 1, nan, {"atol": 1e9}),
        ("f32", inf, inf, -inf, {"rtol": 1e9}),
        ("f16", inf, inf, 65504, {"ulp": 5}),
        ("i32", 100, 100, 101, {"rtol": 1, "atol": 9, "ulp": 9}),
        ("i64", 2**62, 2**62, 2**62 + 1, {}),
        ("u64", 2**64 - 1, 2**64 - 1, 0, {}),
    ],
)
def test_tolerances(kind, expected, inside, outside, tolerance):
    expected, inside, outside = (
        np.array([x], dtype_named(kind)) for x in (expected, inside, outside)
    )
    assert_close(inside, expected, **tolerance)
    with pytest.raises(AssertionError, match="1 of 1 elements differ"):
        assert_close(outside, expected, **tolerance)


def test_the_report():
    actual = np.ones((3, 4), np.float32)
    actual[0, 1], actual[1:, 1:] = 1.5, 4
    with pytest.raises(AssertionError) as failure:
        assert_close(actual, 1.0)
    lines = str(failure.value).splitlines()
    assert lines[:2] == [
        "the result: 7 of 12 elements differ (rtol 1e-05, atol 1e-06)",
        "  [0, 1]: got 1.5, expected 1",
    ]
    assert lines[-2:] == [
        "  and 2 more",
        "  worst absolute error 3 at [1, 1], relative error 3 at [1, 1], "
        "ULP error 16,777,216 at [1, 1]",
    ]


def test_shapes_and_bad_tolerances():
    with pytest.raises(AssertionError, match=r"shape \(2, 3\); expected \(3,\)"):
        assert_close(np.zeros((2, 3)), np.zeros(3))
    with pytest.raises(AssertionError, match=r"1\.5 does not fit"):
        assert_close(np.array([1]), 1.5)
    with pytest.raises(vkrun.InputError, match="rtol must be"):
        assert_close(1.0, 2.0, rtol=nan)
