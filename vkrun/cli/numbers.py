"""The kinds of numbers that flags take, and the flags that are only such numbers."""

import argparse
import math
import sys
from collections.abc import Callable
from typing import Any


def _number(
    kind: Callable[[str], Any], least: float, most: float, what: str
) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            if least <= (value := kind(text)) <= most:
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"{text.strip()!r} is not {what}")

    return parse


amount = _number(float, 0, sys.float_info.max, "a finite number that is not negative")
positive = _number(float, math.ulp(0), 1e30, "a number above 0")
count = _number(int, 1, 10**9, "a whole number from 1 to 1000000000")
whole = _number(int, 0, 2**62, "a whole number that is not negative")
seconds = _number(float, 1e-6, 1e8, "a number of seconds above 0")
seed = _number(int, 0, 2**32 - 1, "a whole number from 0 to 4294967295")


def add_tolerance_flags(add: Callable[..., object]) -> None:
    add("--rtol", type=amount, help="relative tolerance for floats")
    add("--atol", type=amount, help="absolute tolerance for floats")
    add("--ulp", type=whole, help="tolerance in units in the last place")


def add_jobs_flag(add: Callable[..., object]) -> None:
    jobs = _number(int, 1, 1024, "a whole number from 1 to 1024")
    add(
        "-j", "--jobs", type=jobs, default=1, metavar="N", help="run N cases at a time (default: 1)"
    )
