"""HLSL's intrinsics in each type, against NumPy.

Each case takes one of its shapes in each type. `python -m tools.hlsl_intrinsics` tries them all.
"""

import pytest

from tests.compilers.shaders.hlsl.intrinsics import CASES, TYPES, failures, need_time_for

pytestmark = pytest.mark.usefixtures("in_empty_folder", "slang_for_hlsl")


@pytest.mark.slow
@pytest.mark.parametrize("name", TYPES)
def test_every_intrinsic(device, name):
    need_time_for(device, name, "f4")
    turn = list(TYPES).index(name)
    cases = [case for case in CASES if name in case.types]
    trials = [(case, case.shapes[(n + turn) % len(case.shapes)]) for n, case in enumerate(cases)]
    assert failures(name, trials, device) == []


@pytest.mark.parametrize("name", ["u4", "i2"])
def test_slang_files_get_the_same_repairs(device, name):
    need_time_for(device, name, "u4")
    starts = "abs", "mad", "mul(a, transpose", "transpose", "countbits"
    cases = [case for case in CASES if name in case.types and case.code.startswith(starts)]
    trials = [(case, shape) for case in cases for shape in [(3,), (2, 3)] if shape in case.shapes]
    assert failures(name, trials, device, language="slang") == []
