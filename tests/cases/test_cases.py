"""Case files: read, run, saved and captured."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import vkrun as library
from tests.support import (
    ADD,
    SCALE,
    SHADERS,
    assert_fails,
    compiled,
    glsl,
    glsl_text,
    need_module,
    run,
    tool,
    vkrun,
)
from vkrun.api.cases import prepare_case
from vkrun.cases import casefile, paths
from vkrun.cases.case import Case, Step

VERSION_1 = Path(__file__).with_name("version1.vkrun.toml")
GOOD = f'version = 1\nkernel = "{ADD}"\nargs = ["1", "2", "0"]\nexpect = ["2:3"]\n'
DOUBLES = "layout(binding = 0) buffer O { double o; }; void main() { o = 1; }"


def passes(path, device):
    return [prepare_case(case, device).run() for case in casefile.read_cases(path)]


def test_version_1_still_passes(device):
    assert passes(VERSION_1, device) == [[]] * 4


def test_every_kernel_in_the_gallery_has_a_case():
    cases = [case for path in SHADERS.glob("*.vkrun.toml") for case in casefile.read_cases(path)]
    kernels = {path.name for path in SHADERS.iterdir() if path.suffix != ".toml"}
    assert {step.kernel for case in cases for step in case.steps} == kernels


@pytest.mark.parametrize("path", sorted(SHADERS.glob("*.vkrun.toml")), ids=lambda path: path.name)
def test_the_gallery(device, path):
    tool("mlir-opt-22")
    assert not any(passes(path, device))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (GOOD.replace("expect", "expected"), 'unknown here; did you mean "expect"'),
        (GOOD.replace("version = 1", "version = 3") + "new = 1", "version 3.*upgrade"),
        (GOOD.replace("version = 1", ""), "must start with"),
        (GOOD.replace('["2:3"]', "[]"), "expects nothing"),
        (GOOD + "grid = -1", "grid: it must be a whole number"),
        (GOOD + "rtol = nan", "rtol: it must be"),
        (GOOD + "[[case]]\n[[case.launch]]\nseed = 1", 'case 1: launch 1: the key "seed"'),
        (GOOD + '[[case]]\nname = "a"\n[[case]]\nname = "a"', "another case"),
        (GOOD + "args = ", "not valid TOML.*"),
    ],
)
def test_bad_files(text, message):
    with pytest.raises(library.InputError, match=message):
        casefile.parse_cases(text, "stem", "")


@pytest.fixture
def suite(tmp_path):
    (tmp_path / "good.vkrun.toml").write_text(GOOD, "utf-8-sig", newline="\r\n")
    (tmp_path / "wrong.vkrun.toml").write_text(GOOD.replace("2:3", "2:4"))
    (tmp_path / "f64.comp").write_text(glsl_text(DOUBLES, 1))
    (tmp_path / "f64.vkrun.toml").write_text(
        'version = 1\nkernel = "f64.comp"\nargs = ["_"]\nexpect = ["0:1"]'
    )
    return tmp_path


def test_the_test_command(suite, two_drivers):
    result = vkrun("test", suite, "--device", "swiftshader")
    assert (result.returncode, result.stdout.splitlines()[-1]) == (
        1,
        "1 passed, 1 failed, 1 skipped",
    )
    assert "got 3, expected 4" in result.stdout and "shaderFloat64" in result.stdout
    assert vkrun("test", suite / "f64.vkrun.toml", "--device", "swiftshader").returncode == 3
    assert vkrun("test", suite / "f64.comp").returncode == 2
    (suite / "empty").mkdir()
    assert_fails(vkrun("test", suite / "empty"), 2, "there is no *.vkrun.toml")


@pytest.mark.slow
def test_the_plugin_with_real_workers(suite, two_drivers):
    need_module("xdist")
    (suite / "test_fixture.py").write_text(
        "import numpy as np, vkrun\n"
        "def test_doubles(vk_device):\n"
        "    o = np.zeros(1)\n"
        "    vkrun.load('f64.comp', device=vk_device)(o, grid=1)\n"
        "    assert o[0] == 1 and vk_device.backend == 'vulkan'\n"
    )
    pytest_command = [sys.executable, "-m", "pytest", "-q", "-rs", "-p", "no:hypothesispytest"]
    choices = "--vk-device", "llvmpipe", "--vk-device", "swiftshader", "--vk-backend", "vulkan"
    output = run([*pytest_command, "-n", "2", *choices], cwd=suite).stdout
    assert "2 failed, 4 passed, 2 skipped" in output
    assert "shaderFloat64" in output and "got 3, expected 4" in output
    result = run(pytest_command, cwd=suite, env={"VK_ICD_FILENAMES": "/nowhere.json"})
    assert (
        result.returncode == 1
        and "3 failed, 1 error" in result.stdout
        and "no Vulkan driver" in result.stdout
    )


def test_the_plugin_costs_nothing_until_it_is_used(tmp_path):
    (tmp_path / "test_other.py").write_text(
        "import sys\ndef test_it():\n"
        "    assert 'vkrun.testing.plugin' in sys.modules\n"
        "    assert not {'numpy', '_cffi_backend', 'vkrun.runtime'} & set(sys.modules)\n"
    )
    assert (
        run([sys.executable, "-m", "pytest", "-p", "no:hypothesispytest"], cwd=tmp_path).returncode
        == 0
    )


def test_a_saved_case_passes_from_anywhere_and_can_fail(tmp_path, driver):
    (tmp_path / "cases").mkdir()
    shutil.copy(ADD, tmp_path)
    np.save(tmp_path / "a.npy", np.ones(100, np.float32))
    words = "add.comp", "--args", "@a.npy", "100xf32=random", "100xf32", "--seed", "5"
    assert vkrun(*words, "--save-case", "cases/x.vkrun.toml", cwd=tmp_path).returncode == 0
    assert vkrun("test", tmp_path / "cases").returncode == 0
    np.save(tmp_path / "a.npy", np.zeros(100, np.float32))
    assert vkrun(tmp_path / "cases/x.vkrun.toml").returncode == 1


@pytest.fixture
def capturing(tmp_path, monkeypatch, driver):
    def open_device(limit=""):
        with monkeypatch.context() as patch:
            patch.setenv("VKRUN_CAPTURE", str(tmp_path / "capture"))
            patch.setenv("VKRUN_CAPTURE_LIMIT", limit)
            return library.Device()

    return open_device


def test_a_capture_stands_alone(tmp_path, capturing, two_drivers):
    chain = glsl(
        """layout(binding = 0) buffer A { uint a[]; }; layout(binding = 1) buffer B { uint b[]; };
    layout(binding = 2) buffer S { int n; float f; };
    void main() { for (int i = 0; i < 4; i++) b[i] = a[i] + n; f = 2; }""",
        flags="--target-env vulkan1.1 -e evilname --source-entrypoint main",
    )
    with capturing() as device:
        x = np.arange(5, dtype=np.uint32)
        library.load(chain.replace(b"evilname", b'../"\n[x]'), device=device)(
            x[:4], x[1:], np.array([(10, 0)], [("n", "i4"), ("f", "f4")]), grid=1
        )
        scale, y = (
            library.load(compiled(SCALE), spec={"GROUP": 4}, device=device),
            device.buffer(np.ones(4, "f4")),
        )
        for _ in range(3):
            scale(y, grid=1, push={"factor": 1})
    assert x.tolist() == [0, 10, 20, 30, 40]
    folder = (tmp_path / "capture").rename(tmp_path / "moved")
    first, *others = sorted(folder.glob("*.vkrun.toml"))
    assert len(others) == 3 and len(list(folder.glob("blobs/*"))) == 8
    assert vkrun("test", folder).stdout.endswith("4 passed, 0 failed\n")
    assert json.loads(vkrun(first, "--json").stdout)["outputs"][0]["values"] == [10, 20, 30, 40]
    for command in ["diff"], ["check", "--allow-unwritten", "2"], ["bench", "--repeats", "1"]:
        assert vkrun(*command, first).returncode == 0


def test_a_capture_that_reaches_its_cap_fails_and_never_passes(tmp_path, capturing):
    with capturing("0.05") as device:
        scale, x = library.load(compiled(SCALE), device=device), np.ones(4, np.float32)
        for _ in range(2):
            with pytest.raises(library.UnsupportedError, match=r"stopped early.* cap of 0\.05 MiB"):
                for _ in range(20):
                    scale(x, grid=1, push={"factor": 2})
    result = vkrun("test", tmp_path / "capture")
    assert result.returncode == 3 and "a launch is missing here" in result.stdout
    assert result.stdout.endswith(" passed, 1 failed\n")


def test_a_launch_that_hangs_is_captured(tmp_path, two_drivers):
    body = (
        "layout(binding = 0) volatile buffer O { uint o; }; void main() { while (o != 7) o += 2; }"
    )
    (tmp_path / "k.spv").write_bytes(glsl(body))
    flags = "--device", "swiftshader", "--timeout", "1"
    assert (
        vkrun(tmp_path / "k.spv", "--args", "_", *flags, env={"VKRUN_CAPTURE": tmp_path}).returncode
        == 4
    )
    (case,) = tmp_path.glob("*.toml")
    assert_fails(vkrun(case, *flags), 4, "timeout")


def test_one_tolerance_replaces_all_three(tmp_path, driver):
    (tmp_path / "a.vkrun.toml").write_text(GOOD.replace("2:3", "2:3.5") + "atol = 1")
    assert vkrun(tmp_path / "a.vkrun.toml").returncode == 0
    assert vkrun(tmp_path / "a.vkrun.toml", "--rtol", "0").returncode == 1


def test_a_moved_case_names_the_same_files():
    step = Step(
        "k.comp",
        args=("x:2xf32=@a b.bin", '{"rows": ["@é.npy", "1,2"], "n": 3}', "1,2"),
        push=("p=@/data/p.npy",),
        expect=("$m[0:4]:@out/y.npy",),
    )
    moved = paths.moved(Case("", (step,), {"m": "@m.npy"}, "/data"), "/data/out")
    assert moved.buffers == {"m": "@../m.npy"}
    assert moved.steps[0] == Step(
        "../k.comp",
        args=("x:2xf32=@../a b.bin", '{"rows": ["@../é.npy", "1,2"], "n": 3}', "1,2"),
        push=("p=@../p.npy",),
        expect=("$m[0:4]:@y.npy",),
    )
