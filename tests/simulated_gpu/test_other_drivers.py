"""Drivers and layers that are not what vkrun is usually tested with."""

import json
import os
from pathlib import Path

import pytest

from tests import support
from tests.kernel_files import write
from tests.simulated_gpu.scripts import (
    SMALL_RUN,
    cli,
)

SYSTEM_LAYER = Path("/usr/share/vulkan/explicit_layer.d/VkLayer_khronos_validation.json")


def portability_driver(monkeypatch):
    """Leave only a driver that, like MoltenVK, is hidden from programs that do not ask for it."""
    original = Path(os.environ["VK_ICD_FILENAMES"].split(":")[0])
    driver = {**json.loads(original.read_text())["ICD"], "is_portability_driver": True}
    if "/" in driver["library_path"]:
        driver["library_path"] = str(original.parent / driver["library_path"])
    write("portability.json", json.dumps({"file_format_version": "1.0.1", "ICD": driver}))
    monkeypatch.setenv("VK_ICD_FILENAMES", os.path.abspath("portability.json"))


def test_portability_driver_under_auto(monkeypatch):
    """Kompute cannot see a driver such as MoltenVK, so auto goes without it."""
    portability_driver(monkeypatch)
    cli(*SMALL_RUN, "--expect", "1:2,3,4", timeout=30)


def test_portability_driver_under_kompute(monkeypatch):
    """An explicit kompute refuses such a driver with the reason, and does not crash."""
    portability_driver(monkeypatch)
    cli(*SMALL_RUN, "--backend", "kompute", status=3, says=["Kompute", "portability"], timeout=30)


def api_version(manifest, section):
    version = json.loads(manifest.read_text())[section]["api_version"]
    return [int(part) for part in version.split(".")[:2]]


def test_a_validation_layer_that_is_older_than_the_driver_says_so():
    drivers = [*support.ROOT.glob(".tools/conda/share/vulkan/icd.d/lvp_icd*.json")]
    driver = drivers[0] if drivers else support.missing("a current lavapipe")
    if not SYSTEM_LAYER.exists():
        support.missing("the system's validation layer")
    if api_version(SYSTEM_LAYER, "layer") >= api_version(driver, "ICD"):
        pytest.skip("the system's validation layer is as new as lavapipe")
    unset = ["VK_LAYER_PATH", "LD_PRELOAD", "VK_INSTANCE_LAYERS", "VK_LAYER_SETTINGS_PATH"]
    environment = {**dict.fromkeys(unset), "VK_ICD_FILENAMES": driver}
    result = support.vkrun(*SMALL_RUN, "--expect", "1:2,3,4", "--validate", env=environment)
    support.assert_fails(result, 3, "the validation layer is too old", "VK_LAYER_PATH")
    assert len(result.stderr) < 600
