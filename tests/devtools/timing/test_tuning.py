"""`--tune`, and the dispatches that `vkrun bench` lists."""

import json
import os
import re
import subprocess

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import vkrun
from tests import support
from tests.compilers.mlir.helpers import save, small_integers
from tests.compilers.mlir.models import ModelWriter
from vkrun.compilers.mlir.strategies import schedules
from vkrun.devtools.timing import tuning

pytestmark = [pytest.mark.usefixtures("mlir_tools"), pytest.mark.slow]

X, WEIGHTS = small_integers(0, (8, 12), "f4"), small_integers(1, (16, 12), "f4")


@pytest.fixture
def path(tmp_path, monkeypatch, driver):
    monkeypatch.setenv("VKRUN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(schedules, "_MOST_CANDIDATES", 3)
    w = ModelWriter()
    return save(tmp_path, w.text(w.linear(w.argument(X.shape), w.argument(WEIGHTS.shape))))


def schedules_after_a_call(function):
    function(X, WEIGHTS, out := np.empty((8, 16), np.float32))
    assert_array_equal(out, X @ WEIGHTS.T)
    return [*function.runner.executable.schedules], [*function.runner.executable.modules]


def test_the_winner_is_used_and_kept(path, monkeypatch):
    monkeypatch.setattr(tuning, "_is_faster", lambda *graphs: True)
    default = schedules_after_a_call(vkrun.load(path))
    winner = schedules_after_a_call(vkrun.load(path, tune=True))
    assert winner != default
    monkeypatch.setattr(subprocess, "run", None)
    monkeypatch.setattr(tuning, "_Search", None)
    assert schedules_after_a_call(vkrun.load(path, tune=True)) == winner
    assert schedules_after_a_call(vkrun.load(path)) == default


def test_a_candidate_with_a_wrong_result_never_wins(path, monkeypatch):
    default, candidates = schedules_after_a_call(vkrun.load(path)), schedules.candidates

    def with_a_wrong_one(group, target, copies=1):
        """It takes 64 invocations for one subgroup, so most terms are lost."""
        [right, *_] = candidates(group, target, copies)
        return [
            right,
            right._replace(
                tile=(1, 1),
                shared_by="subgroup",
                across=None,
                sliced=None,
                spread=None,
                workgroup=64,
                steps=(1,),
            ),
        ]

    monkeypatch.setattr(schedules, "candidates", with_a_wrong_one)
    monkeypatch.setattr(tuning, "_is_faster", lambda *graphs: True)
    path.write_text(path.read_text() + "\n")
    with pytest.warns(vkrun.KernelWarning, match="changes its result"):
        _, modules = schedules_after_a_call(vkrun.load(path, tune=True))
    assert modules == default[1]


def test_no_round_starts_once_the_time_is_up(path, monkeypatch):
    monkeypatch.setattr(tuning, "_is_faster", None)
    assert schedules_after_a_call(vkrun.load(path, tune=1e-9)) == schedules_after_a_call(
        vkrun.load(path)
    )


def test_a_terminal_sees_the_progress_of_a_search(path):
    reader, writer = os.openpty()
    result = support.run(
        [support.VKRUN, path, "--args", "=1", "=2", "_", "--tune-seconds", "1"], stderr=writer
    )
    os.close(writer)
    shown = os.read(reader, 1 << 16).decode()
    os.close(reader)
    assert (result.returncode, result.stdout[:16]) == (0, "2:8x16xf32=24,24")
    assert re.search(r"\[#+\.*\] 1/\d+ tuning main", shown) and shown.endswith("\r\x1b[K")


def test_bench_lists_each_dispatch_with_its_lines(tmp_path, driver):
    w = ModelWriter()
    text = w.text(w.softmax(w.linear(w.argument(X.shape), w.argument(WEIGHTS.shape))))
    result = support.vkrun(
        "bench", save(tmp_path, text), "--args", "=1", "=2", "_", "--json", "--repeats", "1"
    )
    lines = dict(enumerate(text.split("\n"), 1))
    product, softmax = (
        " ".join(lines[n] for n in each["lines"])
        for each in json.loads(result.stdout)["dispatches"]
    )
    assert "linalg.matmul" in product and "math.exp" not in product
    assert "math.exp" in softmax and "linalg.matmul" not in softmax


def test_results_may_be_left_out_of_a_tuned_run(path):
    result = support.vkrun(path, "--args", "=1", "=2", "--tune-seconds", "0.001")
    assert (result.returncode, result.stdout[:16]) == (0, "2:8x16xf32=24,24")


def test_only_mlir_can_be_tuned(driver):
    with pytest.raises(vkrun.InputError, match="tuning is a setting of MLIR's lowering"):
        vkrun.load(support.ROOT / "shaders/add.comp", tune=True)
    with pytest.raises(vkrun.InputError, match="a number of seconds"):
        vkrun.load(support.ROOT / "shaders/rowsum.mlir", tune="yes")
