import os
import shutil

import pytest

from tests import simulated_gpu, support
from tests.devtools.applications import hosting


@pytest.fixture(scope="session")
def built_host(tmp_path_factory):
    hosting.build(folder := tmp_path_factory.mktemp("host"))
    return folder


@pytest.fixture
def with_host(in_empty_folder, built_host, tmp_path, monkeypatch):
    """The test's folder has the host and its kernels, and takes vkrun's temporary files."""
    shutil.copytree(built_host, ".", dirs_exist_ok=True)
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))


@pytest.fixture
def on_each_driver(with_host, on_each_device, device_name, monkeypatch):
    monkeypatch.setenv("HOST_DEVICE", device_name)


@pytest.fixture
def on_swiftshader(with_host, two_drivers, monkeypatch):
    monkeypatch.setenv("HOST_DEVICE", "SwiftShader")


@pytest.fixture
def unvalidated(monkeypatch):
    """For a program that is wrong on purpose, which the validation layer would say too."""
    monkeypatch.delenv("VK_INSTANCE_LAYERS", raising=False)


@pytest.fixture(scope="session")
def simulation(tmp_path_factory):
    support.tool("cc")
    return simulated_gpu.build(tmp_path_factory.mktemp("simulation"))


@pytest.fixture
def simulate(with_host, simulation, monkeypatch):
    """Call it with a profile and the settings of layer.c, to put later processes on that GPU."""
    if "lvp" not in os.environ["VK_ICD_FILENAMES"]:
        support.missing("lavapipe")

    def start(profile, **settings):
        for name, value in (simulated_gpu.environment(simulation, profile) | settings).items():
            monkeypatch.setenv(name, str(value))

    return start
