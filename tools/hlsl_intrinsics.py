"""Try each HLSL intrinsic in every type and shape on the default device, against NumPy.

usage: python -m tools.hlsl_intrinsics [TYPE...]

A type is NumPy's short name, such as f2 or u8. The tests try only one shape of each.
"""

import sys

import vkrun
from tests.compilers.shaders.hlsl.intrinsics import CASES, TYPES, failures

CASES_PER_KERNEL = 12  # A driver's time grows faster than the size of a kernel.


def main(names: list[str]) -> int:
    wrong = []
    for name in names or TYPES:
        cases, before = [case for case in CASES if name in case.types], len(wrong)
        try:
            for start in range(0, len(cases), CASES_PER_KERNEL):
                some = cases[start : start + CASES_PER_KERNEL]
                wrong += failures(name, [(case, shape) for case in some for shape in case.shapes])
        except vkrun.MissingFeatureError as error:
            print(f"{TYPES[name]}: skipped: {error}")
            continue
        tried = sum(len(case.shapes) for case in cases)
        print(
            f"{TYPES[name]}: {tried} tried, {len(wrong) - before} wrong", *wrong[before:], sep="\n"
        )
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
