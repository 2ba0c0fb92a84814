"""What programs may rely on. Names and arguments may be added, but never changed or removed."""

import inspect

import pytest

import vkrun
import vkrun.testing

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
