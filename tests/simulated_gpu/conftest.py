import os

import pytest

from tests import simulated_gpu, support
from tests.kernel_files import write
from tests.simulated_gpu.scripts import STEP


@pytest.fixture(scope="session")
def layer(tmp_path_factory):
    support.tool("cc")
    return simulated_gpu.build(tmp_path_factory.mktemp("layer"))


@pytest.fixture(autouse=True)
def folder(driver, tmp_path, monkeypatch):
    """Every test starts beside step.comp, which sets y to x + 1."""
    support.tool("glslangValidator")
    support.need_module("kp")
    if "lvp" not in os.environ["VK_ICD_FILENAMES"]:
        support.missing("lavapipe")
    monkeypatch.chdir(tmp_path)
    write("step.comp", STEP)


@pytest.fixture
def simulate(layer, tmp_path, monkeypatch):
    """Call it to put every later process on a simulated GPU."""

    def start(profile, backend="auto", lose_at=0, vram_mb=0, lanes=0):
        if lose_at:  # The validation layer loses track of a submit that never runs.
            monkeypatch.delenv("VK_INSTANCE_LAYERS", raising=False)
        settings = {"SIM_LOSE_AT": lose_at, "SIM_VRAM_MB": vram_mb, "SIM_LOG": tmp_path / "log"}
        settings |= {"SIM_LANES": lanes, "SIM_MODULES": tmp_path}
        settings |= {"VKRUN_BACKEND": backend, **simulated_gpu.environment(layer, profile)}
        for name, value in settings.items():
            monkeypatch.setenv(name, str(value))

    return start
