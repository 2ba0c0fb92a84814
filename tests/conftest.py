"""Real drivers, under the validation layer.

Without VK_ICD_FILENAMES the tests use the system's drivers and the SwiftShader of `make test`. The
layer is switched on through the environment, so that it also watches Kompute and child processes.
With TESTS_SIMULATE=PROFILE, a layer below it simulates that GPU. With TESTS_QUICK=1, each test runs
for its first parameters only, and slow ones not at all. TESTS_DEVICE=NAME leaves out other devices.
"""

import fcntl
import functools
import glob
import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import vkrun
from tests import simulated_gpu, support
from vkrun.backends.vulkan.driver import api
from vkrun.compilers.mlir.tools import find_mlir_opt
from vkrun.compilers.shaders.hlsl import dxc
from vkrun.instruments.sanitizer.checks.races import RaceCheck

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

LAYER = "VK_LAYER_KHRONOS_validation"
DEVICE_FIXTURES = {"device", "each_device", "vulkan", "device_name"}
# The backend, and the memory path. "staged" is what a discrete GPU gets.
MODES = ["kompute", "kompute-staged", "vulkan", "vulkan-staged", "vulkan-import"]


class ValidationLog:
    """A pipe, since each Vulkan instance would truncate a file."""

    def __init__(self, folder):
        path = Path(folder, "validation.log")
        os.mkfifo(path)
        self._reader = os.open(path, os.O_RDWR | os.O_NONBLOCK)
        fcntl.fcntl(self._reader, fcntl.F_SETPIPE_SZ, 1 << 20)
        Path(folder, "vk_layer_settings.txt").write_text(
            "khronos_validation.debug_action = VK_DBG_LAYER_ACTION_LOG_MSG\n"
            f"khronos_validation.log_filename = {path}\n"
            "khronos_validation.report_flags = error,warn\n" + self._synchronization_setting()
        )
        os.environ |= {"VK_INSTANCE_LAYERS": LAYER, "VK_LAYER_SETTINGS_PATH": folder}

    @staticmethod
    def _synchronization_setting():
        """Each generation of the layer takes its own, and a current one warns of the old."""
        if layer_version() >= (1, 3, 268):
            return "khronos_validation.validate_sync = true\n"
        feature = "VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT"
        return f"khronos_validation.enables = {feature}\n"

    def take(self):
        try:
            return os.read(self._reader, 1 << 20).decode(errors="replace")
        except BlockingIOError:
            return ""


@functools.cache
def layer_version():
    try:
        call = api.Commands(api.loader().vkGetInstanceProcAddr, api.NULL)
    except vkrun.Error:
        return None
    for layer in api.enumerate_all("LayerProperties", call.EnumerateInstanceLayerProperties):
        if api.text(layer.layerName) == LAYER:
            return (
                layer.specVersion >> 22,
                layer.specVersion >> 12 & 0x3FF,
                layer.specVersion & 0xFFF,
            )
    return None


def pytest_configure(config):
    config.addinivalue_line("markers", "device: runs on each driver, so `make test` repeats it")
    config.addinivalue_line("markers", "slow: takes long, so `make test-quick` skips it")
    signal.signal(signal.SIGINT, signal.default_int_handler)  # Else children may inherit SIG_IGN.
    folder = tempfile.mkdtemp(prefix="vkrun-tests-")
    config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    for name in [name for name in os.environ if name.startswith("VKRUN_") and "MLIR" not in name]:
        del os.environ[name]
    os.environ["VKRUN_CACHE_DIR"] = os.environ.setdefault("TESTS_CACHE_DIR", f"{folder}/cache")
    os.environ.setdefault("XDG_RUNTIME_DIR", folder)  # Mesa complains without one.
    if "VK_ICD_FILENAMES" not in os.environ:
        os.environ["TESTS_NEED_BOTH_DRIVERS"] = "1"
        drivers = glob.glob("/*/*/vulkan/icd.d/*.json") + glob.glob("/etc/vulkan/icd.d/*.json")
        if not glob.glob("/dev/dri/*") and not glob.glob("/dev/nvidia*"):
            drivers = [driver for driver in drivers if "lvp" in driver]
        os.environ["VK_ICD_FILENAMES"] = ":".join([*drivers, *glob.glob(str(support.SWIFTSHADER))])
    profile = os.environ.get("TESTS_SIMULATE")
    config.validation_log = ValidationLog(folder) if layer_version() else None
    if profile:
        os.environ |= simulated_gpu.environment(simulated_gpu.build(Path(folder)), profile)


@functools.cache
def device_names():
    try:
        return [info.name for info in vkrun.devices()]
    except vkrun.Error:
        return []


def pytest_generate_tests(metafunc):
    if "device_name" in metafunc.fixturenames:
        names = [x for x in device_names() if os.environ.get("TESTS_DEVICE", "") in x] or [None]
        metafunc.parametrize("device_name", names, ids=lambda n: str(n).split()[0], indirect=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    if os.environ.get("TESTS_QUICK"):
        first = {item.nodeid.partition("[")[0]: item for item in reversed(items)}
        items[:] = [x for x in reversed(first.values()) if not x.get_closest_marker("slow")]
    for item in items:
        if DEVICE_FIXTURES & set(getattr(item, "fixturenames", ())):
            item.add_marker("device")


@pytest.fixture(autouse=True)
def validation_log(request):
    """Any message fails the test, unless the test takes it."""
    log = request.config.validation_log
    yield log
    messages = log.take() if log else ""
    assert not messages, f"the validation layer reported:\n{messages[:4000]}"


@pytest.fixture
def driver(validation_log):
    """For a test that needs some device, and runs once."""
    if not device_names():
        support.missing("a Vulkan driver")
    if not validation_log and os.environ.get("CI"):
        support.missing("the validation layer")
    names = " ".join(device_names())
    needs_both = os.environ.get("CI") and os.environ.get("TESTS_NEED_BOTH_DRIVERS")
    if needs_both and not ("llvmpipe" in names and "SwiftShader" in names):
        support.missing("lavapipe and SwiftShader")


@pytest.fixture
def two_drivers(driver):
    if len(device_names()) < 2:
        support.missing("two Vulkan drivers")


@pytest.fixture
def device_name(request, driver):
    return request.param


@pytest.fixture
def device(device_name):
    """Each driver, with the backend at `auto`."""
    with vkrun.Device(device_name) as opened:
        yield opened


def _open(name, mode, monkeypatch):
    backend, _, memory = mode.partition("-")
    if backend == "kompute":
        support.need_module("kp")
    if memory == "import" and os.environ.get("TESTS_SIMULATE") == "mali":
        pytest.skip("Mali imports no host memory")
    with monkeypatch.context() as patch:
        patch.setenv("VKRUN_MEMORY", memory)
        return vkrun.Device(name, backend=backend)


@pytest.fixture(params=MODES)
def each_device(request, device_name, monkeypatch):
    """Each driver, backend and memory path."""
    with _open(device_name, request.param, monkeypatch) as opened:
        yield opened


@pytest.fixture(params=["vulkan", "vulkan-staged"])
def vulkan(request, device_name, monkeypatch):
    with _open(device_name, request.param, monkeypatch) as opened:
        yield opened


@pytest.fixture
def checking(monkeypatch):
    """With TESTS_CHECK=1, devices that are opened from here on run the sanitizer."""
    if os.environ.get("TESTS_CHECK"):
        monkeypatch.setenv("VKRUN_CHECK", "1")
        note = RaceCheck._note_limits  # Packed stores cannot be checked, and all else still can.
        monkeypatch.setattr(
            RaceCheck, "_note_limits", lambda check, x: x.kind == "merge" or note(check, x)
        )


@pytest.fixture
def mlir_tools(checking):
    """For a test that compiles MLIR."""
    support.need_module("xdsl")
    support.tool("spirv-val")
    if find_mlir_opt() is None:
        support.missing("mlir-opt")


@pytest.fixture
def in_empty_folder(driver, tmp_path, monkeypatch):
    """For a test that writes its shaders to files, as their authors do."""
    support.tool("glslangValidator")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def on_each_device(device_name, monkeypatch):
    """Makes each driver in turn the default, here and in child processes."""
    monkeypatch.setenv("VKRUN_DEVICE", device_name)


@pytest.fixture
def slang_for_hlsl(monkeypatch):
    """Sends HLSL through Slang, also on a machine that has DXC."""
    support.need_module("slangpy")
    monkeypatch.setattr(dxc, "find", lambda: None)
