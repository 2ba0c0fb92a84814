"""The package as users get it: built in one place, and installed and run in another."""

import os
import re
import shutil
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support import ADD, ROOT, assert_fails, compiled, missing, need_module, run, tool

pytestmark = pytest.mark.usefixtures("driver")
WHEELS = ROOT / ".tools/wheels"


def succeed(command, **options):
    result = run(command, timeout=600, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def source(tmp_path):
    """A repository of the working tree, without what was built in it."""
    names = succeed([tool("git"), "ls-files", "-co", "--exclude-standard"], cwd=ROOT).splitlines()
    for name in filter(lambda name: (ROOT / name).exists(), names):
        (tmp_path / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / "source" / name)
    identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for words in ["init", "-q"], ["add", "-A"], [*identity, "commit", "-qm", "All"]:
        succeed(["git", *words], cwd=tmp_path / "source")
    return tmp_path / "source"


def newest_python():
    folders = [*os.environ["PATH"].split(":"), *Path(sys.base_prefix).parent.glob("*/bin")]
    found = [
        p
        for f in folders
        for p in Path(f).glob("python3.*")
        if re.fullmatch(r"python3\.\d+", p.name)
    ]
    found.sort(key=lambda path: -int(path.suffix[1:]))
    usable = (
        "import ensurepip, os, sysconfig as s; assert os.path.exists(s.get_config_h_filename())"
    )
    return next(
        (path for path in found if run([path, "-c", usable]).returncode == 0), sys.executable
    )


def install(folder, python, *requirements):
    succeed([python, "-m", "venv", "--without-pip", folder])
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python"]
    succeed([*pip, "install", "-q", "--no-compile", *requirements])
    return folder / "bin"


def check_the_main_job_and_the_library(bin_folder, folder, backend, numpy):
    (folder / "add.spv").write_bytes(compiled(ADD))
    options = {"cwd": folder, "env": {"PATH": "/usr/bin", "PYTHONPATH": None}}
    vkrun = bin_folder / "vkrun"
    report = succeed(
        [vkrun, "add.spv", "--args", "1", "2", "0", "--expect", "2:3", "--json"], **options
    )
    assert f'"backend": "{backend}"' in report
    version = succeed(
        [bin_folder / "python", "-c", "import numpy; print(numpy.__version__)"], **options
    )
    assert version.startswith(numpy)
    flags = succeed([vkrun, "config", "--cflags", "--ldflags"], **options)
    assert str(ROOT) not in flags
    succeed([tool("cc"), ROOT / "runtime_c/example.c", *flags.split(), "-o", "example"], **options)
    assert succeed([folder / "example", "add.spv"], **options) == "11 22 33 44\n"
    succeed([vkrun, "capture", "cases", "--", folder / "example", "add.spv"], **options)
    assert succeed([vkrun, "test", "cases"], **options).endswith("1 passed, 0 failed\n")


@pytest.mark.slow
def test_the_wheel_from_the_sdist_with_kompute(source, tmp_path):
    need_module("build")
    kompute = next(WHEELS.glob("kp-*.whl"), None) or missing("the Kompute wheel of `make run`")
    succeed([sys.executable, "-m", "build", "--outdir", tmp_path / "dist", source])
    shutil.rmtree(source)
    (wheel,) = tmp_path.glob("dist/*.whl")
    assert "vkrun/py.typed" in zipfile.ZipFile(wheel).namelist()
    bin_folder = install(tmp_path / "env", sys.executable, f"{wheel}[kompute]", kompute)
    check_the_main_job_and_the_library(bin_folder, tmp_path, "kompute", "2.")


@pytest.mark.slow
def test_a_git_url_on_the_newest_python_without_kompute(source, tmp_path):
    bin_folder = install(tmp_path / "env", newest_python(), f"git+file://{source}", "numpy>=2")
    check_the_main_job_and_the_library(bin_folder, tmp_path, "vulkan", "2.")
    assert_fails(run([bin_folder / "vkrun", ADD, "--backend", "kompute"]), 3, "make run")


@pytest.mark.slow
def test_it_installs_without_a_c_compiler(source, tmp_path):
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", tmp_path / "site"]
    succeed([*pip, source], env={"CC": "/nowhere/cc"})
    result = run([sys.executable, "-m", "vkrun", "config"], cwd=tmp_path / "site")
    assert_fails(result, 3, "was not built", "C compiler")
    result = run([sys.executable, "-m", "vkrun", "check", "--", "true"], cwd=tmp_path / "site")
    assert_fails(result, 3, "libvkrun_layer.so was not built", "C compiler")
