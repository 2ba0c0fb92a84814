"""What programs may rely on. Names and arguments may be added, but never changed or removed."""

import inspect
import re

import pytest

import vkrun
import vkrun.testing
from tests import support
from vkrun.cli import COMMANDS
from vkrun.mgpu import library

SOURCE = "entry defines include_dirs target_env"
LAUNCH = "grid threads push"
PARAMETERS = {
    "load": f"source * {SOURCE} spec device fast_math samplers subgroup_size pipeline tune",
    "loads": "text options * language",
    "reference": "path * entry subgroup_size",
    "reflect": f"source * {SOURCE}",
    "devices": "",
    "bench": f"kernel arguments * {LAUNCH} repeats flops",
    "sweep": f"source arguments options * spec defines {LAUNCH} expect rtol atol ulp entry device "
    "repeats flops",
    "MemRef": "pointer size",
    "Device": "device * backend validate check",
    "Device.buffer": "self source",
    "Device.empty": "self shape dtype",
    "Buffer.read_into": "self array",
    "Buffer.write": "self array",
    "testing.assert_close": "actual expected * rtol atol ulp",
}
MEMBERS = {
    "Device": "backend buffer close empty name record synchronize",
    "Buffer": "address dtype nbytes numpy read_into write",
    "Graph": "",
    "MemRef": "pointer size",
}

SOURCE_FLAGS = "-D -I --target-env --language --entry"
MLIR_FLAGS = "--fast-math --pipeline --dump-ir"
DEVICE_FLAGS = "--device --backend --validate --timeout --json -v --verbose"
LAUNCH_FLAGS = f"""{SOURCE_FLAGS} {MLIR_FLAGS} {DEVICE_FLAGS} --args --grid --threads --push --spec
    --sampler --subgroup-size --seed --reinterpret --case --expect --rtol --atol --ulp --out"""
PROGRAM_FLAGS = "--kernel --skip --count --timeout --json"
REPLAY_FLAGS = f"{PROGRAM_FLAGS} --snapshot-memory --device -j --jobs --cases"
FLAGS = {
    "run": f"{LAUNCH_FLAGS} --tune --tune-seconds --save-case",
    "bench": f"{LAUNCH_FLAGS} --tune --tune-seconds --flops --repeats",
    "diff": f"{LAUNCH_FLAGS} --tune --tune-seconds --reference --plot",
    "check": f"{LAUNCH_FLAGS} --allow-unwritten --nan --robust",
    "compile": f"{SOURCE_FLAGS} {MLIR_FLAGS} --device --subgroup-size -o --output",
    "inspect": f"{SOURCE_FLAGS} --json",
    "test": f"{DEVICE_FLAGS} -j --jobs",
    "capture": f"{PROGRAM_FLAGS} --snapshot-memory",
    "check --": f"{REPLAY_FLAGS} --nan",
    "diff --": f"{REPLAY_FLAGS} --rtol --atol --ulp",
    "bench --": f"{PROGRAM_FLAGS} --trace",
    "devices": "--json",
    "config": "--mgpu-library --cflags --ldflags",
}
STATUSES = {"CheckError": 1, "InputError": 2, "UnsupportedError": 3, "DeviceError": 4}
MGPU_CALLS = """ModuleLoad ModuleLoadJIT ModuleUnload ModuleGetFunction SetDefaultDevice
    LaunchKernel LaunchKernelCooperative LaunchClusterKernel StreamCreate StreamDestroy
    StreamSynchronize StreamWaitEvent EventCreate EventDestroy EventRecord EventSynchronize
    MemAlloc MemFree Memcpy Memset16 Memset32 MemHostRegister MemHostUnregister
    MemHostRegisterMemRef MemHostUnregisterMemRef MemGetDeviceMemRef1dFloat
    MemGetDeviceMemRef1dInt32"""
FILLS = "Resource{}DFloat", "Resource{}DInt", "Resource{}DInt8", "F32Buffer{}D", "I32Buffer"
C_SYMBOLS = {
    "vkrunSetErrorHandler",
    *("vkrunModelLoad", "vkrunModelCall", "vkrunModelUnload"),
    "_vkrun_call",
    *(f"mgpu{name}" for name in MGPU_CALLS.split()),
    *(f"_mlir_ciface_fill{name.format(rank)}" for name in FILLS for rank in (1, 2, 3)),
}


def find(path):
    found = vkrun
    for name in path.split("."):
        found = getattr(found, name)
    return found


def test_the_names():
    errors = {
        "Error",
        "CheckError",
        "InputError",
        "UnsupportedError",
        "DeviceError",
        "KernelWarning",
    }
    assert set(vkrun.__all__) == errors | {n for n in (*PARAMETERS, *MEMBERS) if "." not in n}


@pytest.mark.parametrize("path", PARAMETERS)
def test_the_parameters(path):
    positional, _, keywords = PARAMETERS[path].partition("*")
    parameters = inspect.signature(find(path)).parameters.values()
    assert [p.name for p in parameters if p.kind != p.KEYWORD_ONLY] == positional.split()
    assert {p.name for p in parameters if p.kind == p.KEYWORD_ONLY} == set(keywords.split())


@pytest.mark.parametrize("path", MEMBERS)
def test_the_members(path):
    assert [name for name in dir(find(path)) if name[0] != "_"] == MEMBERS[path].split()


@pytest.mark.parametrize("command", sorted({*FLAGS, *COMMANDS}))
def test_the_flags(command):
    name, *dashes = command.split()
    listed = re.findall(r"(?m)^  (-.*?)(?:  |$)", support.cli(name, "--help", *dashes).stdout)
    found = {spelling.split()[0] for line in listed for spelling in line.split(", ")}
    assert found == {"-h", "--help", *FLAGS[command].split()}


def test_the_statuses_of_the_errors():
    assert {name: find(name).exit_status for name in STATUSES} == STATUSES


@pytest.mark.parametrize(
    ("flags", "status"),
    [("--expect 2:3", 0), ("--expect 2:4", 1), ("--push absent=1", 2), ("--device absent", 3)],
)
def test_the_statuses_of_a_run(driver, flags, status):
    support.tool("glslangValidator")
    support.cli(
        support.ADD, "--args", "1", "2", "1xf32", "--grid", 1, *flags.split(), status=status
    )


def test_the_c_symbols():
    path = library.find() or support.missing("the mgpu library")
    command = [support.tool("nm"), "-D", "--defined-only", "--format=just-symbols", path]
    assert set(support.run(command).stdout.split()) == C_SYMBOLS
