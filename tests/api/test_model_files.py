"""Compiling model files, and using them where there is no compiler."""

import json
import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose

import vkrun
from tests import support
from tests.compilers.mlir.helpers import kernel, save
from tests.compilers.mlir.test_models import language_model
from tests.support import cli

pytestmark = [pytest.mark.usefixtures("mlir_tools", "driver"), pytest.mark.slow]
SAMPLES = "2x4xf32=1,0,0,0,0,0,1,0"


def compiled(folder, text, *flags):
    cli("compile", save(folder, text), "-o", folder / "model.vkrun", *flags)
    return folder / "model.vkrun"


def doubling(element):
    kind, add = f"tensor<3x{element}>", "addf" if element[0] == "f" else "addi"
    return f"""func.func @twice(%x: {kind}) -> {kind} {{
      %y = arith.{add} %x, %x : {kind}
      return %y : {kind}
    }}"""


def test_every_command_takes_one_with_no_compiler_in_reach(tmp_path, two_drivers):
    compiled(tmp_path, (support.SHADERS / "classifier.mlir").read_text())
    (tmp_path / "kernel.mlir").unlink()
    (tmp_path / "xdsl.py").write_text("raise ImportError")
    bare = {"PATH": "", "VKRUN_MLIR_OPT": None, "VKRUN_CACHE_DIR": "empty", "PYTHONPATH": tmp_path}
    launch, high = ("model.vkrun", "--args", SAMPLES), np.exp(2) / (np.exp(2) + 2)
    low, tie = (1 - high) / 2, 1 / 3
    assert_allclose(
        vkrun.load(tmp_path / "model.vkrun")([[1, 0, 0, 0], [0] * 4]),
        [[high, low, low], [tie] * 3],
        1e-5,
    )
    for words, said in [
        ([*launch, "--save-case", "case.vkrun.toml"], "2x3xf32=0.78"),
        (["test", "case.vkrun.toml"], "1 passed"),
        (["bench", *launch, "--repeats", "2"], "linalg.matmul 2x4, 3x4 -> 2x3"),
        (["check", *launch], ""),
        (["diff", *launch], "SwiftShader"),
        (["inspect", "model.vkrun"], "main(x: 2x4xf32) -> (result: 2x3xf32)\n"),
    ]:
        cli(*words, says=[said], cwd=tmp_path, env=bare)


def test_a_language_model_runs_on_any_driver(device, tmp_path):
    text, in_numpy = language_model(1)
    tokens = [3, 19, 0, 7, 7, 1]
    found = vkrun.load(compiled(tmp_path, text), device=device)(tokens)
    assert_allclose(found, in_numpy(tokens), rtol=1e-3, atol=1e-3)


def test_a_device_gets_its_own_kernels_and_any_other_the_portable_ones(tmp_path, two_drivers):
    text = (support.SHADERS / "classifier.mlir").read_text()
    path = compiled(tmp_path, text, "--device", "0")
    [described] = json.loads(cli("inspect", path, "--json").stdout)["functions"]
    assert [x["device"] for x in described["variants"]] == [vkrun.devices()[0].name, "", ""]
    for number in range(2):
        with vkrun.Device(number) as device:
            shipped, own = (vkrun.load(x, device=device) for x in (path, save(tmp_path, text)))
            modules = ([*x.runner.executable.modules] for x in (shipped, own))
            assert (next(modules) == next(modules)) == (number == 0)
            assert_allclose(shipped(np.eye(2, 4, dtype="f4")), own(np.eye(2, 4, dtype="f4")), 1e-5)


@pytest.mark.parametrize("element", ["f16", "i8"])
def test_a_type_is_emulated_where_a_device_lacks_it(device, tmp_path, element):
    twice = vkrun.load(compiled(tmp_path, doubling(element)), device=device)
    assert twice([1, -2, 30]).tolist() == [2, -4, 60]


def test_a_missing_feature_is_status_3(tmp_path, two_drivers):
    launch = compiled(tmp_path, doubling("f64")), "--args", "3xf64=1,2,3", "--device"
    cli(*launch, "llvmpipe", says=["2,4,6"])
    cli(*launch, "SwiftShader", status=3, says=["Float64"])


@pytest.mark.parametrize(("flags", "lanes"), [([], 32), (["--subgroup-size", "16"], 16)])
def test_portable_subgroups_have_one_size_everywhere(device, tmp_path, flags, lanes):
    body = """%i = gpu.thread_id x
        %own = memref.load %m[%i] : memref<64xi32>
        %sum = gpu.subgroup_reduce add %own : (i32) -> i32
        memref.store %sum, %m[%i] : memref<64xi32>"""
    path = compiled(tmp_path, kernel("%m: memref<64xi32>", body, "64, 1, 1"), *flags)
    vkrun.load(path, device=device)(values := np.arange(64, dtype="i4"), grid=1)
    assert values.tolist() == np.arange(64).reshape(-1, lanes).sum(1).repeat(lanes).tolist()


def test_a_function_with_no_kernel_can_be_inspected(tmp_path):
    text = "func.func @idle(%x: memref<2xf32>) { return }"
    for path in save(tmp_path, text), compiled(tmp_path, text):
        cli("inspect", path, says=["idle(x: 2xf32) -> ()", "--args 2xf32"])


def test_it_holds_every_public_function(tmp_path):
    private = doubling("f32").replace("@twice", "private @hidden")
    path = compiled(tmp_path, doubling("f32") + doubling("i32").replace("twice", "other") + private)
    assert vkrun.load(path, entry="other")([1, 2, 3]).tolist() == [2, 4, 6]
    cli(path, status=2, says=['the entry points "twice", "other": choose one with --entry'])
    cli(path, "--entry", "hidden", status=2, says=['no entry point "hidden"'])


@pytest.mark.parametrize("flags", ["--fast-math", "--tune", "--pipeline cse", "--subgroup-size 4"])
def test_settings_of_the_compiler_are_refused_for_it(tmp_path, flags):
    path = compiled(tmp_path, doubling("f32"))
    cli(path, "--args", "3xf32", *flags.split(), status=2, says=["is compiled already"])


def test_a_failed_compilation_leaves_the_old_file(tmp_path):
    text = (support.SHADERS / "classifier.mlir").read_text()
    old = compiled(tmp_path, text).read_bytes()
    broken = save(tmp_path, text.replace('"0x0400000000', '"0x04000000GG'))
    cli("compile", broken, "-o", tmp_path / "model.vkrun", status=2, says=["is damaged"])
    shutil.copy(support.ADD, tmp_path)
    cli("compile", tmp_path / "add.comp", "-o", tmp_path / "model.vkrun", status=2, says=["MLIR"])
    assert (tmp_path / "model.vkrun").read_bytes() == old


COUNTER = """
ml_program.global private mutable @total(dense<10.0> : tensor<256xf32>) : tensor<256xf32>
func.func @add(%x: tensor<256xf32>) {
  %old = ml_program.global_load @total : tensor<256xf32>
  %new = arith.addf %old, %x : tensor<256xf32>
  ml_program.global_store @total = %new : tensor<256xf32>
  return
}
func.func @read() -> tensor<256xf32> {
  %total = ml_program.global_load @total : tensor<256xf32>
  return %total : tensor<256xf32>
}"""


@pytest.mark.parametrize("is_compiled", [False, True])
def test_the_functions_of_one_file_share_its_state(device, device_name, tmp_path, is_compiled):
    def functions_in(folder, device):
        folder.mkdir(exist_ok=True)
        path = (compiled if is_compiled else save)(folder, COUNTER)
        return [vkrun.load(path, entry=name, device=device) for name in ("add", "read")]

    add, read = functions_in(tmp_path, device)
    add(np.ones(256, "f4"))
    add(np.ones(256, "f4"))
    assert read().tolist() == [12] * 256
    assert functions_in(tmp_path / "other", device)[1]()[0] == 10
    with vkrun.Device(device_name) as second:
        assert functions_in(tmp_path, second)[1]()[0] == 10


def test_tuning_leaves_no_trace_in_the_state(tmp_path):
    path = save(tmp_path, COUNTER)
    add = vkrun.load(path, entry="add", tune=0.2)
    add(np.ones(256, "f4"))
    assert vkrun.load(path, entry="read")().tolist() == [11] * 256
