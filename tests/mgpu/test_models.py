"""Model files through the C functions."""

import numpy as np
import pytest

import vkrun
from tests.executable.test_model_file import STORED
from tests.mgpu.test_library import build
from tests.support import ROOT, cli, run
from vkrun import mgpu
from vkrun.mgpu import devices


@pytest.fixture
def load(vulkan, monkeypatch):
    monkeypatch.setitem(devices.opened, 0, vulkan)
    monkeypatch.setattr(devices, "queueing", set())
    return lambda entry: mgpu.vkrunModelLoad(str(STORED), entry)


def call(model, *arguments, sizes=None):
    """An argument is an array, or a pair."""
    pairs = np.uint64([x if type(x) is tuple else (x.ctypes.data, x.nbytes) for x in arguments])
    sizes = None if sizes is None else np.int64(sizes)
    address = 0 if sizes is None else sizes.ctypes.data
    mgpu.vkrunModelCall(model, pairs.ctypes.data, len(pairs), address, 0)


def test_device_memory_may_be_an_input_and_the_result(load):
    model, rows, memory = load("project"), np.float32([[1, 0]] * 3), mgpu.mgpuMemAlloc(40, 0, 0)
    mgpu.mgpuMemcpy(memory + 16, rows.ctypes.data, 24, 0)
    call(model, (memory + 16, 24), (memory + 16, 24))
    call(model, (memory + 16, 24), rows)
    assert rows.tolist() == [np.linalg.matrix_power([[1, 2], [3, 4]], 4)[0].tolist()] * 3
    mgpu.vkrunModelUnload(model)
    with pytest.raises(vkrun.InputError, match="not a live model"):
        call(model, rows, rows)


@pytest.mark.parametrize("index", ["i4", "i8"])
def test_scalars_and_several_dynamic_sizes(load, index):
    x, total = np.float32([[1, 2, 3], [4, 5, 6]]), np.zeros((2, 2), np.float32)
    arguments = x, total, np.array(2, index), np.array(10, "f4")
    call(model := load("accumulate"), *arguments, sizes=[2, 3, 2, 2])
    assert total.tolist() == [[20, 30], [50, 60]]
    for given, sizes, cause in [
        (arguments, None, "give `sizes`"),
        (arguments, [2, 3, 2, 3], "16 bytes, which is not the size of 2x3xf32"),
        (arguments, [-2, -3, 2, 2], "not the size of -2x-3xf32"),
        (arguments[:3], None, r"takes 4 memrefs \(x, sum, times, factor\), but got 3"),
        ((*arguments[:3], np.array(1.0)), [2, 3, 2, 2], "has 8 bytes; an f32 has 4"),
    ]:
        with pytest.raises(vkrun.InputError, match=cause):
            call(model, *given, sizes=sizes)


def test_the_example_classifies(tmp_path, mlir_tools, driver):
    cli("compile", ROOT / "shaders/classifier.mlir", "-o", model := tmp_path / "classifier.vkrun")
    host = build(ROOT / "runtime_c/classify.c", tmp_path)
    result = run([host, model], env={"PATH": "", "VKRUN_CACHE_DIR": tmp_path / "empty"})
    assert result.stdout == "sample 0: class 0 (79%)\nsample 1: class 2 (79%)\n", result.stderr
    assert run([host, tmp_path / "absent.vkrun"]).returncode == 2
