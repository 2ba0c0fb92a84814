import pytest

from tests import support
from vkrun.compilers.shaders.hlsl import dxc


@pytest.fixture(autouse=True)
def in_empty_folder(driver, tmp_path, monkeypatch):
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
