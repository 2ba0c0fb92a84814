"""Narrow weights with a scale for each group, which are widened inside their product."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.compilers.mlir.helpers import load, small_integers, temporary_bytes
from tests.compilers.mlir.models import ModelWriter

ROWS, GROUPS, GROUP = 72, 6, 32
BYTES = np.random.default_rng(0).integers(-128, 128, (ROWS, GROUPS, GROUP), np.int8)
SCALES = 2.0 ** small_integers(1, (ROWS, GROUPS), "f4")
PACKED = BYTES[..., : GROUP // 2].copy()
HALVES = PACKED & 15, PACKED.view(np.uint8) >> 4


def collapsed(w, x, groups, shape):
    return w.let(f"tensor.collapse_shape {x.name} {groups} : {x.type} into {{T}}", shape, x.element)


def halves(w, spec, shape):
    packed = w.weights(PACKED)
    bodies = (
        f"%c = arith.constant {number} : i8\n%y = arith.{name} %x0, %c : i8"
        for name, number in [("andi", 15), ("shrui", 4)]
    )
    return [w.generic(spec, [packed], w.empty(shape, "i8"), body) for body in bodies]


def joined(w, parts, shape):
    names, types = (", ".join(getattr(x, key) for x in parts) for key in ("name", "type"))
    return w.let(f"tensor.concat dim({len(shape) - 1}) {names} : ({types}) -> {{T}}", shape, "i8")


def whole_bytes(w):
    return w.weights(BYTES), BYTES


def low_halves_first(w):
    return joined(w, halves(w, "ngk->ngk", PACKED.shape), BYTES.shape), np.concatenate(HALVES, -1)


def interleaved_halves(w):
    pairs = joined(w, halves(w, "ngk->ngko", (*PACKED.shape, 1)), (*PACKED.shape, 2))
    numbers = np.stack(HALVES, -1).reshape(BYTES.shape)
    return collapsed(w, pairs, "[[0], [1], [2, 3]]", BYTES.shape), numbers


@pytest.mark.parametrize("unpack", [interleaved_halves, low_halves_first, whole_bytes])
def test_no_wide_copy_is_made(family, tmp_path, unpack):
    w, x = ModelWriter(), small_integers(2, (3, GROUPS * GROUP), "f4")
    narrow, numbers = unpack(w)
    body = "%n = arith.sitofp %x0 : i8 to f32\n%y = arith.mulf %n, %x1 : f32"
    wide = w.generic("ngk,ng->ngk", [narrow, w.weights(SCALES)], w.empty(BYTES.shape), body)
    matrix = collapsed(w, wide, "[[0], [1, 2]]", (ROWS, GROUPS * GROUP))
    function = load(tmp_path, w.text(w.linear(w.argument(x.shape), matrix)), family)
    assert_array_equal(function(x), x @ (numbers * SCALES[..., None]).reshape(ROWS, -1).T)
    held = sum(part.nbytes for each in function.runner.executable.globals for part in each.parts)
    assert held + temporary_bytes(function) < BYTES.size * 2
