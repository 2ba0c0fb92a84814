"""Seeded random vector programs against NumPy. TESTS_SEEDS=100 runs a longer campaign."""

import os

import pytest

from tests.compilers.mlir.helpers import load, need_type
from tests.compilers.mlir.random_programs.numpy_programs import Program

ELEMENTS = ["f32", "i32", "f16", "bf16", "i8", "f64", "i16", "i64", "f32", "i32"]


@pytest.mark.parametrize("seed", range(int(os.environ.get("TESTS_SEEDS", 6))))
def test_a_random_program_matches_numpy(device, tmp_path, seed):
    element = ELEMENTS[seed % len(ELEMENTS)]
    need_type(device, element)
    program = Program(seed, element, steps=21)
    program.check(load(tmp_path, program.text(), device))
