"""A Vulkan layer that makes lavapipe look, and fail, like a GPU. layer.c lists its settings."""

import os
import shutil
import subprocess
from pathlib import Path

PROFILES = "nvidia", "amd", "intel", "mali"
_HERE = Path(__file__).parent
_SYSTEM_LAYERS = "/usr/share/vulkan/explicit_layer.d"


def build(folder):
    shutil.copy(_HERE / "simulated_gpu.json", folder)
    flags = "-O1", "-shared", "-fPIC", "-Wl,-z,nodelete", "-o", folder / "libsimulated_gpu.so"
    subprocess.run(["cc", *flags, _HERE / "layer.c"], check=True)
    return folder


def environment(folder, profile):
    """It comes after any validation layer, so that calls are validated against the profile."""
    layers = os.environ.get("VK_INSTANCE_LAYERS"), "VK_LAYER_VKRUN_simulated_gpu"
    drivers = [each for each in os.environ["VK_ICD_FILENAMES"].split(":") if "lvp" in each]
    return {
        "VK_ICD_FILENAMES": ":".join(drivers),
        "VK_LAYER_PATH": f"{os.environ.get('VK_LAYER_PATH', _SYSTEM_LAYERS)}:{folder}",
        "VK_INSTANCE_LAYERS": ":".join(filter(None, layers)),
        "SIM_GPU": profile,
    }
