"""No output of a command loses a file that the command, or a stored case, needs."""

import os
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests import support
from tests.support import assert_fails, vkrun
from vkrun import cli

KERNEL = support.glsl_text(
    """
#include "lib/common.h"
layout(binding = 0) buffer X { float x[]; };
void main() { x[gl_GlobalInvocationID.x] *= FACTOR; }""",
    1,
)
CASES = """\
version = 1
kernel = "k.comp"
grid = 1
[[case]]
name = "a"
args = ["@x.csv"]
expect = ["x:@golden.csv"]
[[case]]
name = "b"
args = ["@other.csv"]
expect = ["x:0"]
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    contents = {
        **dict.fromkeys(["x.csv", "golden.csv", "other.csv", "photo.png", "pointed.npy"], "1\n"),
        **dict.fromkeys(["dump/01-read.mlir", "dump/before.mlir"], "module {}"),
        "dump/09-scheduled.txt": "1",
        "k.comp": KERNEL,
        "lib/common.h": 'const float FACTOR =\n#include "factor.txt"\n;',
        "lib/factor.txt": "2",
        "s.slang": "import lib.my_maths;",
        "lib/my-maths.slang": "#include <taps.csv>",
        "extra/taps.csv": "1",
        "cases.vkrun.toml": CASES,
    }
    for name, text in contents.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    os.symlink("x.csv", "link.csv")
    os.link("x.csv", "twin.csv")
    os.symlink("k.comp", "kernel.bin")
    os.symlink("lib", "linked")


def snapshot():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("command", "role"),
    [
        ("k.comp --args @x.csv --out x:@x.csv", "input"),
        ("k.comp --args x:1xf32=@x.csv --out x:f32=@lib/../x.csv", "input"),
        ("k.comp --args @x.csv --out x:@link.csv", "input x.csv"),
        ("check k.comp --args @link.csv --out x:@twin.csv", "input link.csv"),
        ("bench k.comp --args 1 --expect x:@golden.csv --out x:@./golden.csv", "expectation"),
        ("k.comp --push p=@pointed.npy --out 0:@pointed.npy", "input"),
        ("""k.comp --args '{"rows": ["@pointed.npy"]}' --out 0:@pointed.npy""", "input"),
        ("k.comp --args 1 --out x:@kernel.bin", "kernel k.comp"),
        ("k.comp --args 1 --out x:@linked/factor.txt", "header"),
        ("s.slang -I extra --args 1 --out x:@extra/taps.csv", "header"),
        ("""k.comp -D 'TABLE="x.csv"' --args 1 --out x:@x.csv""", "header"),
        ("cases.vkrun.toml --case a --out x:@golden.csv", "expectation"),
        ("cases.vkrun.toml --case a --out x:@other.csv", "input"),
        ("cases.vkrun.toml --case a --out x:f32=@cases.vkrun.toml", "case file"),
        ("cases.vkrun.toml --case a --save-case cases.vkrun.toml", "case file"),
        ("diff k.comp --args @photo.png --plot photo.png", "input"),
        ("dump/01-read.mlir --dump-ir dump", "kernel"),
        ("diff dump/before.mlir --reference --dump-ir dump/", "kernel"),
        ("k.mlir --args @dump/09-scheduled.txt --dump-ir dump", "input"),
        ("compile dump/01-read.mlir --dump-ir dump -o k.spv", "kernel"),
        ("k.mlir --pipeline 'pass{library=dump/before.mlir}' --dump-ir dump", "input"),
    ],
)
def test_no_output_replaces_a_file_of_its_run(command, role, capsys, monkeypatch):
    """The refusal comes before any work, so no child process is needed."""
    monkeypatch.setattr(cli.console, "show_warnings", lambda: None)
    monkeypatch.setattr("vkrun.cli.compile.isolated", lambda work: work())
    if "--plot" in command:
        support.need_module("matplotlib")
    before = snapshot()
    assert cli.main(shlex.split(command)) == 2
    message = capsys.readouterr().err
    assert "would overwrite" in message and f"which is the {role}" in message
    assert snapshot() == before


def test_compile_replaces_neither_its_source_nor_a_header():
    support.tool("glslangValidator")
    before = snapshot()
    assert_fails(vkrun("compile", "k.comp", "-o", "lib/common.h"), 2, "is the header")
    with open("k.comp") as source:
        words = "-", "--language", "glsl", "-I", ".", "-o", "kernel.bin"
        assert_fails(vkrun("compile", *words, stdin=source), 2, "is the kernel")
    assert snapshot() == before


def test_raw_bytes_need_a_name_or_a_type(driver):
    launch = "k.comp", "--args", "1,2", "--grid", "2", "--out"
    assert vkrun(*launch, "x:f32=@y.dat", "x:1x2xf32=@y.npy").returncode == 0
    assert np.fromfile("y.dat", "f4").tolist() == [2, 4] and np.load("y.npy").shape == (1, 2)
    assert_fails(vkrun(*launch, "x:@y.h5"), 2, "y.h5", "no such format")
    assert_fails(vkrun(*launch, "x:f64=@y.bin"), 2, "the buffer holds f32")


def test_saving_a_case_loses_no_file(driver):
    """The results of one run feed the next, which saves under the same name."""
    np.save("step.0.npy", np.ones(100, np.float32))
    launch = "k.comp", "--args", "@step.0.npy", "--grid", "100", "--save-case", "step.vkrun.toml"
    assert vkrun(*launch).returncode == 0
    first = snapshot()
    assert np.load("step.0.npy")[0] == 1 and np.load("step.0-2.npy")[0] == 2
    assert vkrun(*launch).returncode == 0 and snapshot() == first
    shutil.copy("step.vkrun.toml", "old.vkrun.toml")
    Path("lib/factor.txt").write_text("3")
    assert vkrun(*launch).returncode == 0
    assert vkrun("test", "step.vkrun.toml", "old.vkrun.toml").stdout.endswith(
        "1 passed, 1 failed\n"
    )
    assert np.load("step.0-2.npy")[0] == 2


@pytest.mark.parametrize("text", [CASES, CASES[: CASES.rindex("[[")], "[project]\nname = 'x'"])
def test_saving_a_case_replaces_no_other(driver, text):
    Path("kept.toml").write_text(text)
    result = vkrun("k.comp", "--args", "5", "--grid", "1", "--save-case", "kept.toml")
    assert_fails(result, 2, "other than this launch")
    assert Path("kept.toml").read_text() == text


def test_no_case_is_saved_that_could_not_pass(driver):
    launch = "k.comp", "--grid", "1", "--save-case", "new.vkrun.toml", "--args"
    assert_fails(vkrun(*launch, "1", "--expect", "x:9"), 1, "no case was saved")
    assert_fails(vkrun(*launch, "@/dev/stdin", input="1\n"), 2, "read again")
    assert not Path("new.vkrun.toml").exists()
