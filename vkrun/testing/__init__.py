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
    """Raise an `AssertionError` with the command line's report, unless two arrays agree.

    Args:
        actual: An array or a `Buffer`.
        expected: The right values, which are first rounded to the type of `actual`. One number
            stands for every element.
        rtol: The relative tolerance for floats. Giving any tolerance replaces all the defaults.
        atol: The absolute tolerance for floats.
        ulp: The tolerance in units in the last place.
    """
    __tracebackhide__ = True
    # Pytest imports this package in every project, and that must not load NumPy.
    from vkrun.devtools.compare.differences import mismatch_report

    if report := mismatch_report(actual, expected, rtol, atol, ulp):
        raise AssertionError(report)
