"""The variables and the manifest that make the Vulkan loader load the layer."""

import json
import os
from collections.abc import Mapping

from vkrun.base import files
from vkrun.base.errors import UnsupportedError

LAYER_NAME = "VK_LAYER_VKRUN_applications"
SOCKET_VARIABLE = "VKRUN_LAYER_SOCKET"
LIBRARY = os.path.join(os.path.dirname(os.path.dirname(__file__)), "libvkrun_layer.so")


def find_library() -> str | None:
    return LIBRARY if os.path.exists(LIBRARY) else None


def require_library() -> None:
    if not find_library():
        raise UnsupportedError(
            "libvkrun_layer.so was not built: it needs Linux and a C compiler (Debian: gcc). "
            "Install one, then install vkrun again"
        )


def with_layer(environment: Mapping[str, str], folder: str, socket_path: str) -> dict[str, str]:
    """Write the layer's manifest into a private folder, and return an environment that finds it.

    The layer is implicit. So it comes before the user's own layers on every loader, which then see
    all that it does, and their variables stay as they are.
    """
    manifests = os.path.join(folder, "vulkan", "implicit_layer.d")
    files.make_directory(manifests)
    layer = {
        "name": LAYER_NAME,
        "type": "GLOBAL",
        "library_path": os.path.abspath(LIBRARY),
        "api_version": "1.4.0",
        "implementation_version": "1",
        "description": "Reports compute dispatches to vkrun",
        "disable_environment": {"VKRUN_NO_LAYER": "1"},
    }
    manifest = json.dumps({"file_format_version": "1.1.2", "layer": layer}, ensure_ascii=False)
    files.write_atomically(os.path.join(manifests, "vkrun.json"), os.fsencode(manifest))
    changed = {**environment, SOCKET_VARIABLE: socket_path}
    changed["XDG_CONFIG_DIRS"] = f"{folder}:{environment.get('XDG_CONFIG_DIRS') or '/etc/xdg'}"
    if others := environment.get("VK_IMPLICIT_LAYER_PATH"):  # It replaces the usual places.
        changed["VK_IMPLICIT_LAYER_PATH"] = f"{manifests}:{others}"
    if environment.get("VK_LOADER_LAYERS_DISABLE"):
        allowed = environment.get("VK_LOADER_LAYERS_ALLOW")
        changed["VK_LOADER_LAYERS_ALLOW"] = ",".join(filter(None, [allowed, LAYER_NAME]))
    # Some programs, as those that use ncnn, open the driver named here themselves, and so load no
    # layer. An empty first name sends them to the loader, which passes over it.
    for name in "VK_ICD_FILENAMES", "VK_DRIVER_FILES":
        if environment.get(name, ":")[:1] not in ("", ":"):
            changed[name] = f":{environment[name]}"
    return changed
