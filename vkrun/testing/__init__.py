"""Testing kernels. `assert_close` is the one public name here."""

from typing import Any

__all__ = ["assert_close"]


def assert_close(
    actual: Any,
    expected: Any,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    ulp: int | None = None,
) -> None:
    """Fail with the command line's mismatch report, under the same rules and default tolerances.

    `actual` is an array or a Buffer. `expected` is rounded to its type; a scalar stands for all.
    """
    __tracebackhide__ = True
    # Pytest imports this package in every project, and that must not load NumPy.
    from vkrun.devtools.compare.differences import mismatch_report

    if report := mismatch_report(actual, expected, rtol, atol, ulp):
        raise AssertionError(report)
