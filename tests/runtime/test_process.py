"""What only a process of its own can show: imports, forks, exits and running out of memory."""

import pytest

from tests.support import ADD, assert_fails, compiled, need_module, python, vkrun

PRELUDE = """
import os, sys, numpy as np, vkrun
device = vkrun.Device(backend=sys.argv[2])
add, x = vkrun.load(sys.argv[1], device=device), np.ones(64, "f4")
add(x, x, x, grid=1)
"""


@pytest.fixture
def kernel(tmp_path, driver):
    need_module("kp")
    (tmp_path / "add.spv").write_bytes(compiled(ADD))
    return tmp_path / "add.spv"


def test_nothing_heavy_is_imported_until_it_is_needed(kernel):
    script = """
import array, sys, vkrun, vkrun.mgpu.bridge, vkrun.testing
x = array.array("f", [2])
vkrun.load(sys.argv[1], device=vkrun.Device(backend="vulkan"))(x, x, x, grid=1)
print(x[0], *{"numpy", "kp", "pycparser", "xdsl", "pytest"} & set(sys.modules))"""
    assert python(script, kernel).stdout == "4.0\n"


def test_kompute_leaves_logging_alone_and_prints_nothing(kernel):
    result = python(PRELUDE + "import logging; print(logging.root.handlers)", kernel, "kompute")
    assert (result.stdout, result.stderr) == ("[]\n", "")


@pytest.mark.parametrize("backend", ["vulkan", "kompute"])
def test_a_device_raises_after_a_fork(kernel, backend):
    script = """
if os.fork() == 0:
    try:
        add(x, x, x, grid=1)
    except vkrun.DeviceError as error:
        print(error)
    del add, device
    sys.exit(0)
print(os.wait()[1])
add(x, x, x, grid=1)
print(x[0])"""
    result = python(PRELUDE + script, kernel, backend, timeout=60)
    assert "before a fork" in result.stdout
    assert (result.returncode, result.stdout.split()[-2:]) == (0, ["0", "4.0"]), result.stderr


def test_exit_with_work_in_flight_is_clean(kernel):
    script = """
big = device.buffer(np.ones(1 << 16, "f4"))
for _ in range(300):
    add(big, big, big, threads=1 << 16)"""
    result = python(PRELUDE + script, kernel, "vulkan")
    assert (result.returncode, result.stderr) == (0, "")


def test_the_device_works_after_running_out_of_memory(kernel):
    script = """
import resource
used = int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGE_SIZE")
resource.setrlimit(resource.RLIMIT_AS, (used + (300 << 20), -1))
held = []
try:
    while len(held) < 8:
        held.append(device.buffer(100 << 20))
except vkrun.UnsupportedError as error:
    print(error)
held.clear()
add(x, x, x, grid=1)
print(x[0], device.buffer(100 << 20).nbytes)"""
    result = python(PRELUDE + script, kernel, "vulkan", env={"VKRUN_DEVICE": "llvmpipe"})
    assert "no memory left to allocate" in result.stdout, result.stderr
    assert result.stdout.split()[-2:] == ["4.0", str(100 << 20)]


@pytest.mark.parametrize("backend", ["vulkan", "kompute"])
def test_no_loader(kernel, tmp_path, backend):
    (tmp_path / "libvulkan.so.1").write_text("not a library")
    words = kernel, "--args", "1", "2", "0", "--backend", backend
    assert_fails(vkrun(*words, env={"LD_LIBRARY_PATH": tmp_path}), 3, "libvulkan1")
