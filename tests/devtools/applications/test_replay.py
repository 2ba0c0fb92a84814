"""Running a large capture: in few processes, and on workers that are reached through sockets."""

import contextlib
import json
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests import support
from tests.devtools.applications.hosting import case_paths, host, under

pytestmark = pytest.mark.usefixtures("with_host")


def test_cases_share_a_process_a_device_and_their_kernels(simulate):
    under("capture", "cases", *host("plus:bb:1 barrier mirror:bc barrier " * 10 + "submit wait"))
    for jobs in 1, 2:
        simulate("amd", SIM_LOG=f"log{jobs}")
        words = "test", "cases", "--jobs", jobs, "--backend", "vulkan"
        shown = support.cli(*words, new_process=True).stdout.splitlines()
        assert shown == [*(f"passed {each}" for each in case_paths()), "20 passed, 0 failed"]
        log = Path(f"log{jobs}").read_text()
        assert log.count("open\n") <= 1 + jobs and 2 <= log.count("shader ") <= 2 * jobs


@pytest.mark.parametrize("jobs", [1, 3])
def test_a_crash_and_a_hang_cost_only_their_own_cases(on_swiftshader, jobs):
    under("capture", "cases", *host("plus:ab:1 barrier " * 6 + "submit wait"))
    faulty = {
        2: 'kernel = "../wild.spv"\npush = ["n=0", "x=4xu32", "y=4xu32"]',
        4: 'kernel = "../endless.spv"\npush = ["n=0"]\nargs = ["1,1", "1,1"]',
    }
    for number, text in faulty.items():
        case = f'version = 2\n{text}\ngrid = 1\nexpect = ["1:0"]\n'
        Path(f"cases/{number:06}-plus.vkrun.toml").write_text(case)
    words = "cases", "--device", "swiftshader", "--jobs", jobs, "--timeout", 2, "--json"
    listed = json.loads(support.cli("test", *words, status=4).stdout)["cases"]
    assert [each["outcome"] for each in listed] == ["passed", "error"] * 2 + ["passed"] * 2
    assert "crashed" in listed[1]["report"] and "timeout" in listed[3]["report"]


@contextlib.contextmanager
def socket_worker(folder):
    """Start execnet's server in a folder of its own, and yield its address."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = "{}:{}".format(*probe.getsockname())
    command = sys.executable, "-u", "-m", "execnet.script.socketserver", address
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert any("Accept" in line for line in server.stdout)
            yield address
        finally:
            server.kill()


@pytest.mark.slow
def test_a_capture_runs_and_is_checked_on_two_workers_over_sockets(tmp_path):
    support.need_module("xdist")
    script = "plus:ab barrier mirror:bc barrier " * 5 + "overrun:ab:1 submit wait"
    under("capture", "here/cases", *host(script))
    with contextlib.ExitStack() as stack:
        workers = []
        for machine in "one", "two":
            shutil.copytree("here", machine)
            address = stack.enter_context(socket_worker(machine))
            workers += "--tx", f"socket={address}//chdir={tmp_path / machine}"
        command = (
            sys.executable,
            "-m",
            "pytest",
            "-v",
            "-p",
            "no:hypothesispytest",
            "--dist",
            "load",
        )
        options = "--vk-device", "0", "--vk-check"
        output = support.run([*command, *workers, *options], cwd="here").stdout
    assert "1 failed, 10 passed" in output, output[-3000:]
    assert "overrun.comp:9: out-of-bounds read" in output
    assert all(f"[gw{n}]" in output for n in range(2))
