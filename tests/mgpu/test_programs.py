"""Host programs under the stock mlir-runner. Each one's first line says what it must do."""

import functools
import re
import sys
from pathlib import Path

import pytest

from tests.support import (
    ADD,
    ROOT,
    SWIFTSHADER,
    assert_fails,
    missing,
    need_module,
    run,
    tool,
    vkrun,
)
from vkrun import Device
from vkrun.mgpu import library

PROGRAMS = Path(__file__).with_name("programs")
PAIRS = "{use-bare-pointers-for-kernels=true intersperse-sizes-for-kernels=true}"
MLIRS_ATOMICS = "VUID-StandaloneSpirv-MemorySemantics-10870"
PIPELINE = (
    "builtin.module(gpu-kernel-outlining,fold-memref-alias-ops,spirv-attach-target{ver=v1.3 "
    "caps=Shader,Float16,StorageBuffer16BitAccess "
    "exts=SPV_KHR_storage_buffer_storage_class,SPV_KHR_16bit_storage},"
    "test-convert-to-spirv{convert-gpu-modules=true nest-in-gpu-module=true},"
    "gpu.module(spirv.module(spirv-lower-abi-attrs,spirv-update-vce)),gpu-module-to-binary,"
    "expand-strided-metadata,lower-affine,convert-scf-to-cf,gpu-to-llvmOPTIONS,"
    "reconcile-unrealized-casts)"
)


@functools.cache
def lowered(name, options=PAIRS):
    flag = (
        f"--pass-pipeline={PIPELINE.replace('OPTIONS', options)}"
        if options is not None
        else "-test-vulkan-runner-pipeline"
    )
    result = run([tool("mlir-opt-22"), PROGRAMS / f"{name}.mlir", flag])
    assert result.returncode == 0, result.stderr
    return result.stdout


def runner_utils():
    llvm = Path(tool("mlir-opt-22")).resolve().parent.parent
    return next(llvm.glob("lib/libmlir_c_runner_utils.so*"))


def execute(text, **env):
    """With no environment activated."""
    libraries = f"--shared-libs={library.find() or missing('the mgpu library')},{runner_utils()}"
    command = [tool("mlir-runner-22"), "-", "--entry-point-result=void", libraries]
    return run(command, input=text, env={"PATH": "/usr/bin", "VIRTUAL_ENV": None, **env})


def check(path, **env):
    kind, words = re.match(r"// (prints|fails):(.*)", path.read_text()).groups()
    result = execute(lowered(path.stem), **env)
    if kind == "fails":
        assert_fails(result, 2, "subview", *words.split())
    else:
        assert (result.returncode, result.stdout.split(), result.stderr) == (0, words.split(), "")


@pytest.mark.parametrize("path", sorted(PROGRAMS.glob("*.mlir")), ids=lambda path: path.stem)
def test_on_vulkan(device_name, path, validation_log):
    with Device(device_name, backend="vulkan") as device:
        lacks_f16 = "Float16" not in device.engine.target.capabilities
    env = {"VKRUN_DEVICE": device_name, "VKRUN_BACKEND": "vulkan"}
    if path.stem == "f16" and lacks_f16:
        assert_fails(execute(lowered("f16"), **env), 3, "shaderFloat16")
    else:
        check(path, **env)
    if validation_log and path.stem == "five_bytes":
        # A current layer objects to the atomics that MLIR itself stores bytes with.
        messages = re.findall(r"^(?:Validation|VUID|SYNC|UNASS).*", validation_log.take(), re.M)
        assert all(MLIRS_ATOMICS in message for message in messages), messages


@pytest.mark.parametrize("path", sorted(PROGRAMS.glob("*.mlir")), ids=lambda path: path.stem)
def test_on_auto(driver, path):
    check(path)


@pytest.mark.device  # So that it meets each generation of the layer.
def test_swiftshader_can_be_validated(driver, validation_log):
    (validation_log and SWIFTSHADER.exists()) or missing("SwiftShader and the validation layer")
    env = {"VK_ICD_FILENAMES": SWIFTSHADER, "VKRUN_VALIDATE": "1"}
    check(PROGRAMS / "plain.mlir", **env)
    large = ["1048576xf32=1", "1048576xf32=2", "1048576xf32", "--expect", "2:1048576xf32=3"]
    result = vkrun(ADD, "--args", *large, env=env)
    assert result.returncode == 0, result.stderr


def test_the_stock_pipeline_goes_through_kompute(driver):
    need_module("kp")
    for backend, expected in ("auto", True), ("vulkan", False):
        result = execute(lowered("plain", None), VKRUN_BACKEND=backend, LD_DEBUG="files")
        assert result.stdout.split() == ["2", "4", "6", "8"]
        assert ("/kp.cpython" in result.stderr) == expected


@pytest.mark.parametrize("options", ["", "{use-bare-pointers-for-kernels=true}"])
@pytest.mark.parametrize("name", ["plain", "long_stream"])
def test_other_calling_conventions(driver, name, options):
    assert_fails(
        execute(lowered(name, options)), 2, "use-bare-pointers-for-kernels", "intersperse-sizes"
    )


def test_timing_and_no_driver(driver):
    lines = execute(lowered("plain"), VKRUN_TIMING="1").stdout.splitlines()
    names = [re.fullmatch(r"(.*): \d+\.\dus", line)[1] for line in lines[:3]]
    assert names == [
        "Compute shader execution time",
        "Command buffer submit time",
        "Wait idle time",
    ]
    assert lines[3:] == ["2", "4", "6", "8"]
    assert_fails(execute(lowered("plain"), VK_ICD_FILENAMES="/nowhere.json"), 3, "no Vulkan driver")


def test_capture(driver, tmp_path):
    assert execute(lowered("events"), VKRUN_CAPTURE=tmp_path).returncode == 0
    assert vkrun("test", tmp_path).stdout.endswith("3 passed, 0 failed\n")


def test_the_lit_configuration_in_the_docs(driver, tmp_path):
    llvm = Path(tool("mlir-opt-22")).resolve().parent.parent
    lit = tool(llvm / "bin/lit", "lit")
    (lines,) = re.findall(
        r"```py\n(.*?)```", (ROOT / "docs/reference/mgpu.md").read_text(), re.DOTALL
    )
    (tmp_path / "lit.cfg.py").write_text(
        'import lit.formats, os\nconfig.name = "t"\nconfig.test_format = lit.formats.ShTest()\n'
        f'config.suffixes = [".mlir"]\nconfig.environment["PATH"] = os.environ["PATH"]\n{lines}'
    )
    (tmp_path / "t.mlir").write_text(
        "// RUN: mlir-opt-22 %s -test-vulkan-runner-pipeline | mlir-runner-22 - "
        "--entry-point-result=void "
        f"--shared-libs=%mlir_vulkan_runtime,{runner_utils()} | {llvm}/bin/FileCheck %s\n"
        "// CHECK: Wait idle time\n// CHECK: 8\n" + (PROGRAMS / "plain.mlir").read_text()
    )
    result = run(
        [lit, "-v", tmp_path],
        env={"PATH": f"{Path(sys.executable).parent}:/usr/bin"},
    )
    assert result.returncode == 0, result.stdout + result.stderr
