"""The child that does a command's work: forked as on Linux, or spawned as on other systems."""

import os
import pty
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support import ADD, SCALE, SHADERS, assert_fails, glsl_text, python

START = """import sys
from vkrun import cli
from vkrun.devtools.process import children
children.FORKS = sys.argv.pop(1) == "fork"
sys.exit(cli.main())"""
LAUNCH = "--args", "1,2", "3,4", "2xf32", "--grid", 1


@pytest.mark.parametrize(
    ("words", "says"),
    [
        ((ADD, *LAUNCH), "2:2xf32=4,6"),
        (("check", ADD, "--args", *["64xf32"] * 3, "--grid", 1), ""),
        (("diff", ADD, ADD, *LAUNCH), "identical"),
        (("bench", ADD, *LAUNCH, "--repeats", 2), "median"),
        (("test", SHADERS / "scale.vkrun.toml"), "1 passed"),
        (("inspect", SCALE), "local size"),
        (("devices",), "subgroups of"),
    ],
    ids=lambda value: "",
)
def test_every_command_works_in_a_spawned_child(driver, words, says):
    result = python(START, "spawn", *words)
    assert result.returncode == 0 and says in result.stdout, result.stderr


def test_a_spawned_child_gives_its_errors_and_its_timeout(two_drivers, tmp_path):
    assert_fails(python(START, "spawn", ADD, "--args", 1, "--grid", 1), 2, "vkrun: error:")
    body = "layout(binding = 0) volatile buffer X {uint x;}; void main() { while (x < 2) x ^= 1; }"
    (endless := tmp_path / "endless.comp").write_text(glsl_text(body, 1))
    words = endless, "--args", 0, "--grid", 1, "--device", "swiftshader", "--timeout", 1
    assert_fails(python(START, "spawn", *words), 4, "the timeout of 1 s")


def is_running(process):
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.parametrize("way", ["fork", "spawn"])
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_killing_vkrun_ends_all_that_it_started(tmp_path, way, number):
    (slow := tmp_path / "mlir-opt").write_text("#!/bin/sh\necho $$ >started\nexec sleep 100\n")
    slow.chmod(0o755)
    os.mkfifo(tmp_path / "started")
    command = sys.executable, "-c", START, way, "compile", SHADERS / "add.mlir", "-o", "out.spv"
    environment = {**os.environ, "VKRUN_MLIR_OPT": str(slow), "TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, cwd=tmp_path, env=environment) as vkrun:
        compiler = int((tmp_path / "started").read_text())
        vkrun.send_signal(number)
    for _ in range(1000):
        if is_running(compiler):
            time.sleep(0.01)
    assert not is_running(compiler)


def test_the_child_may_read_the_terminal(driver):
    process, terminal = pty.fork()
    if not process:
        words = ADD, "--args", "1xf32=@/dev/stdin", 2, 0, "--grid", 1
        signal.alarm(60)
        os.execv(sys.executable, [sys.executable, "-m", "vkrun", *map(str, words)])
    os.write(terminal, b"abcd\x04\x04\x04")
    assert os.waitpid(process, 0)[1] == 0
