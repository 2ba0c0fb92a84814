"""The program is not disturbed, and the layer serves nobody else."""

import os
import pty
import signal
import stat
import subprocess
from pathlib import Path

import pytest

from tests import support
from tests.devtools.applications.hosting import A, case_paths, expected_words, host, line, under
from vkrun.devtools.applications.process import environment

pytestmark = pytest.mark.usefixtures("with_host")
TOOLS = {"capture": ["capture", "cases"], "check": ["check"], "diff": ["diff"], "bench": ["bench"]}
WORK = "plus:ab:1 submit wait"


def start(*words, **options):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([support.VKRUN, *words], text=True, **pipes | options)


@pytest.mark.parametrize("tool", TOOLS)
def test_input_output_and_status_are_the_programs_own(tool):
    """Its flags that look like vkrun's reach it too."""
    script = f'cat; echo "$@"; ./host {WORK} print:b say:farewell exit:7'
    command = "sh", "-c", script, "sh", "--json", "--", "-1"
    done = under(*TOOLS[tool], "--", *command, input="piped\n", status=7, says=["farewell\n"])
    assert done.stdout.startswith(f"piped\n--json -- -1\n{line(A + 1)}")
    assert not os.listdir("tmp")


@pytest.mark.parametrize("tool", TOOLS)
def test_a_run_that_captures_nothing_says_so(tool):
    under(*TOOLS[tool], "--", "true", status=3, says=["nothing was captured", "no Vulkan device"])


def test_bad_commands_are_refused_before_anything_runs():
    touch = "--", "touch", "ran"
    under("capture", "cases", *host(""), status=3, says=["1 device but dispatched nothing"])
    under("check", "--", "./missing", status=2, says=["cannot run ./missing"])
    under("capture", "cases", status=2, says=["after --"])
    under("capture", "host/cases", *touch, status=2, says=["host/cases"])
    under("bench", "--trace", "host", *touch, status=2, says=[".json"])
    under("bench", "--trace", "nowhere/t.json", *touch, status=2, says=["nowhere"])
    under("check", *touch, env={"VKRUN_CAPTURE_LIMIT": "much"}, status=2, says=["much"])
    assert not Path("ran").exists() and not os.listdir("tmp")


def test_signal_settings_and_open_files_are_inherited_as_they_were():
    probe = "grep -E '^Sig(Blk|Ign)' /proc/self/status; ls /proc/self/fd"
    script = f'trap "" HUP; exec 7</dev/null; sh -c "$0"; {support.VKRUN} bench -- sh -c "$0"'
    lines = support.run(["sh", "-c", script, probe]).stdout.splitlines()
    assert "7" in lines and lines[: len(lines) // 2] == lines[len(lines) // 2 :]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_goes_to_the_program_and_the_capture_is_kept(number):
    with start("capture", "cases", *host(f"{WORK} say:ready pause")) as vkrun:
        assert vkrun.stderr.readline() == "ready\n"
        vkrun.send_signal(number)
        assert "captured 1 of 1" in vkrun.stderr.read()
    assert vkrun.returncode == 128 + number and expected_words(*case_paths()) == list(A + 1)


def test_the_program_outlives_vkrun():
    with start(
        "capture", "cases", *host(f"{WORK} say:ready read plus:bb:2 submit wait print:b")
    ) as vkrun:
        assert vkrun.stderr.readline() == "ready\n"
        vkrun.kill()
        assert vkrun.communicate("\n")[0].endswith(line(A + 3))


def test_a_terminal_shows_progress_and_its_interrupt_comes_once():
    script = f"trap 'echo caught' INT; ./host {WORK} read; echo after"
    process, terminal = pty.fork()
    if not process:
        signal.alarm(60)
        os.execv(support.VKRUN, [support.VKRUN, "capture", "cases", "--", "sh", "-c", script])
    shown = b""
    while b"1/1 dispatches" not in shown:
        shown += os.read(terminal, 4096)
    os.write(terminal, b"\x03")
    while b"captured 1 of 1" not in shown:
        shown += os.read(terminal, 4096)
    assert os.waitpid(process, 0)[1] == 0 and shown.count(b"caught") == 1


def test_the_channel_is_private_and_a_process_from_elsewhere_is_left_alone():
    script = "echo $VKRUN_LAYER_SOCKET; echo $XDG_CONFIG_DIRS; read line"
    with start("capture", "cases", "--", "sh", "-c", script) as vkrun:
        socket, folders = (vkrun.stdout.readline().strip() for _ in range(2))
        assert stat.S_IMODE(Path(socket).parent.stat().st_mode) == 0o700
        for path in socket, None:
            env = {environment.SOCKET_VARIABLE: path, "XDG_CONFIG_DIRS": folders}
            done = support.run(host(f"{WORK} print:b")[1:], env=env | {"VK_LOADER_DEBUG": "layer"})
            assert done.stdout == line(A + 1) and environment.LAYER_NAME in done.stderr
        assert "no Vulkan device" in vkrun.communicate("\n")[1]


def test_the_users_layers_stay_and_see_what_ours_does(simulate):
    simulate("amd", SIM_LOG="log")
    under("capture", "cases", *host(WORK))
    assert "copy bytes=256" in Path("log").read_text()


def test_a_long_temporary_folder_does_not_matter(tmp_path):
    (folder := tmp_path / ("long" * 30)).mkdir()
    under("capture", "cases", *host(WORK), env={"TMPDIR": folder})


def test_the_environment_keeps_what_the_user_has_set(tmp_path):
    own = {"VK_LAYER_PATH": "/a", "VK_INSTANCE_LAYERS": "b", "VK_IMPLICIT_LAYER_PATH": "/c"}
    changed = environment.with_layer(own | {"VK_ICD_FILENAMES": "d.json"}, str(tmp_path), "socket")
    assert (changed["VK_LAYER_PATH"], changed["VK_INSTANCE_LAYERS"]) == ("/a", "b")
    assert changed["VK_IMPLICIT_LAYER_PATH"] == f"{tmp_path}/vulkan/implicit_layer.d:/c"
    assert changed["XDG_CONFIG_DIRS"] == f"{tmp_path}:/etc/xdg"
    assert changed["VK_ICD_FILENAMES"] == ":d.json"
