"""The C library, from C hosts and from a Python that is already running."""

import re

import pytest

from tests.support import (
    ADD,
    ROOT,
    SWIFTSHADER,
    assert_fails,
    compiled,
    missing,
    python,
    run,
    tool,
    vkrun,
)
from vkrun.mgpu import library

pytestmark = pytest.mark.usefixtures("driver")


@pytest.fixture
def kernel(tmp_path):
    (tmp_path / "add.spv").write_bytes(compiled(ADD))
    return tmp_path / "add.spv"


def build(source, folder, *options, name="host"):
    flags = vkrun("config", "--cflags", "--ldflags").stdout.split()
    command = [tool("cc"), "-Wall", "-Werror", "-pthread", *options, source, *flags]
    result = run([*command, "-o", folder / name])
    assert result.returncode == 0, result.stderr
    return folder / name


def test_the_example(kernel, tmp_path):
    example = build(ROOT / "runtime_c/example.c", tmp_path)
    assert run([example, kernel]).stdout == "11 22 33 44\n"
    assert_fails(run([example, ADD]), 2, "mgpuModuleLoad: not valid SPIR-V")
    assert_fails(run([example, kernel], env={"VKRUN_PYTHON": "/nowhere"}), 3, "VKRUN_PYTHON")


@pytest.mark.parametrize("backend", ["auto", "vulkan"])
def test_a_demanding_host(kernel, tmp_path, device_name, backend):
    # The validation layer, unlike the drivers, does not survive its own static destructors.
    env = {
        "KERNEL": kernel,
        "LC_ALL": "C.UTF-8",
        "PYTHONHOME": "/nowhere",
        "VK_INSTANCE_LAYERS": None,
        "VKRUN_BACKEND": backend,
        "VKRUN_DEVICE": device_name,
    }
    result = run(
        [build(ROOT / "tests/mgpu/host.c", tmp_path)],
        env=env,
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.splitlines() == [
        "wrong 0",
        "signals 1 1, locale C",
        'handled 2 mgpuModuleGetFunction: the module has no entry point "nope"; it has: main',
        "null 1",
        "parent 2",
        "handled 4 mgpuLaunchKernel: this device was opened before a fork, and cannot be used in "
        "the child: open devices after forking, or start processes with the 'spawn' method",
        "child 1",
        "parent 2",
        "destructor 8",
    ]
    idle = run([tmp_path / "host"], env=env | {"IDLE": 1})
    assert (idle.returncode, idle.stdout) == (0, "destructor 8\n")


@pytest.mark.parametrize("backend", ["auto", "vulkan"])
def test_a_launch_while_dlopen_holds_its_lock(kernel, tmp_path, backend):
    """Lavapipe cannot do it: its own threads call dlopen."""
    SWIFTSHADER.exists() or missing("SwiftShader")
    env = {"KERNEL": kernel, "VKRUN_BACKEND": backend, "VK_ICD_FILENAMES": SWIFTSHADER}
    source = ROOT / "tests/mgpu/plugin.c"
    plugin = build(source, tmp_path, "-DPLUGIN", "-shared", "-fPIC", name="plugin.so")
    host = build(source, tmp_path, "-Wl,--as-needed")
    result = run([host, plugin], env=env)
    assert (result.returncode, result.stdout, result.stderr) == (0, "42\n", "")


def test_a_running_python_is_used():
    script = """
import ctypes, sys
from vkrun import mgpu
library = ctypes.CDLL(sys.argv[1])
library.mgpuStreamCreate.restype = ctypes.c_void_p
stream = library.mgpuStreamCreate()
mgpu.mgpuStreamDestroy(stream)
print("shared")
library.mgpuStreamSynchronize(ctypes.c_void_p(stream))"""
    result = python(script, library.path())
    assert_fails(result, 2, "stale")
    assert result.stdout == "shared\n"


def test_a_forked_python_can_end_with_a_module_loaded(kernel, tmp_path):
    source = ROOT / "tests/mgpu/plugin.c"
    plugin = build(source, tmp_path, "-DPLUGIN", "-DIDLE", "-shared", "-fPIC", name="plugin.so")
    script = """
import ctypes, os, sys
ctypes.CDLL(sys.argv[1])
if os.fork():
    print(os.wait()[1])"""
    result = python(script, plugin, env={"KERNEL": kernel})
    assert (result.returncode, result.stdout, result.stderr) == (0, "0\n", "")


@pytest.mark.parametrize(
    ("state", "children", "launches"),
    [
        ("loaded", 3, {0}),
        ("starting", 18, {0, 4}),
        ("launching", 30, {4}),
        ("queued", 30, {4}),
        ("stuck", 3, {4}),
    ],
)
def test_a_forked_child_never_hangs(kernel, tmp_path, state, children, launches):
    host = build(ROOT / "tests/mgpu/forks.c", tmp_path)
    result = run([host, state, children], env={"KERNEL": kernel, "VK_INSTANCE_LAYERS": None})
    endings = result.stdout.splitlines()
    assert (result.returncode, len(endings)) == (0, children), result.stderr
    assert set(endings) <= {"exit 0", "exec 0", *(f"launch {status}" for status in launches)}
    refusals = result.stderr.splitlines()
    assert len(refusals) == endings.count("launch 4") and all("fork" in x for x in refusals)


def test_a_running_python_must_take_part_in_a_fork():
    script = """
import ctypes, os, sys
library = ctypes.CDLL(sys.argv[1])
library.mgpuStreamCreate()
for fork in os.fork, ctypes.CDLL(None).fork:
    if not fork():
        library.mgpuStreamCreate()
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)"""
    result = python(script, library.path())
    assert result.stdout.split() == ["0", "4"] and "os.fork" in result.stderr


def test_it_exports_its_header_and_nothing_else():
    declared = re.findall(
        r"^(?:void|vkrun_memref_1d) \*?(\w+)\(",
        (ROOT / "runtime_c/vkrun_mgpu.h").read_text(),
        re.MULTILINE,
    )
    symbols = run(
        [tool("nm"), "-D", "--defined-only", "--format=just-symbols", library.path()]
    ).stdout
    assert sorted(symbols.split()) == sorted(declared)
