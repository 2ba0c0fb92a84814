"""List the Vulkan devices, and say which optional parts are present."""

import argparse
import functools
from typing import Any

from vkrun.backends import selection
from vkrun.base import external
from vkrun.base.errors import Error
from vkrun.cli import console
from vkrun.compilers.mlir.tools import find_mlir_opt
from vkrun.compilers.shaders import hlsl, slang_process
from vkrun.devtools.applications.process import environment
from vkrun.devtools.process.isolation import isolated
from vkrun.instruments.loop_limit.probe import measure_limit
from vkrun.mgpu import library
from vkrun.runtime.device.plain_device import PlainDevice
from vkrun.runtime.kernels.kernel import Kernel
from vkrun.runtime.launch.program import Program

_TYPES = {
    "Float16": "f16",
    "BFloat16TypeKHR": "bf16",
    "Float64": "f64",
    "Int8": "i8",
    "Int16": "i16",
    "Int64": "i64",
}
_HOW_TO_GET = {
    "Kompute": "`make run` in vkrun's source folder builds it",
    "MLIR": "Debian: mlir-22-tools",
    "xDSL": "pip install 'xdsl>=0.75,<0.76'",
    "glslang": "Debian: glslang-tools",
    "HLSL": hlsl.HOW_TO_GET,
    "Slang": slang_process.HOW_TO_GET,
    "Pillow": "pip install pillow",
    "spirv-val": "Debian: spirv-tools",
    "mgpu library": "install vkrun with a C compiler",
    "layer": "install vkrun with a C compiler",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the list as JSON")


def main(arguments: argparse.Namespace) -> int:
    parts, failure, described = _optional_parts(), None, []
    try:
        present = isolated(selection.devices)
        described = [_describe(info) for info in present]
        described[selection.choose(present, None).index]["default"] = True
    except Error as error:
        failure = error
    if arguments.json:
        console.emit_json({"devices": described, "optional": parts})
    else:
        lines = [line for device in described for line in _lines(device)]
        lines += [
            f"{name}: {found or f'missing ({_HOW_TO_GET[name]})'}" for name, found in parts.items()
        ]
        console.emit("\n".join(lines))
    if failure:
        raise failure
    return 0


def _optional_parts() -> dict[str, str | None]:
    import importlib.util

    return {
        "Kompute": "installed" if selection.has_kompute() else None,
        "MLIR": find_mlir_opt(),
        "xDSL": "installed" if importlib.util.find_spec("xdsl") else None,
        "glslang": external.find("glslangValidator", "glslang"),
        "HLSL": hlsl.find(),
        "Slang": slang_process.find(),
        "Pillow": "installed" if importlib.util.find_spec("PIL") else None,
        "spirv-val": external.find("spirv-val"),
        "mgpu library": library.find(),
        "layer": environment.find_library(),
    }


def _describe(info: selection.DeviceInfo) -> dict[str, Any]:
    described = {
        **info._asdict(),
        "vulkan_version": "{}.{}".format(*info.vulkan_version),
        "default": False,
    }
    try:
        return described | isolated(functools.partial(_probe, info.index))
    except Error as error:
        return described | {"error": str(error)}


def _probe(index: int) -> dict[str, Any]:
    device = PlainDevice(selection.Selection(index, "vulkan", False))
    target = device.engine.target
    return {
        "types": [name for capability, name in _TYPES.items() if capability in target.capabilities],
        "subgroup_size": target.subgroup_size,
        "max_invocations": target.max_invocations,
        "max_workgroup_bytes": target.max_workgroup_bytes,
        "max_storage_bytes": target.max_storage_bytes,
        "max_grid": target.max_grid,
        "cooperative_matrices": [str(matrix) for matrix in target.cooperative_matrices],
        "loop_limit": measure_limit(lambda code, x: Kernel(Program(code), device)(x, grid=1)),
    }


def _lines(device: dict[str, Any]) -> list[str]:
    lines = [
        f"{device['index']}: {device['name']}{' (default)' * device['default']}",
        f"   {device['kind']}, Vulkan {device['vulkan_version']}, {device['driver']}",
    ]
    if "error" in device:
        return [*lines, f"   cannot be used: {device['error']}"]
    lines += [
        f"   optional types: {', '.join(device['types']) or 'none'}",
        f"   subgroups of {device['subgroup_size']}; workgroups of up to "
        f"{device['max_invocations']:,} invocations and {device['max_workgroup_bytes']:,} bytes; "
        f"buffers of up to {device['max_storage_bytes'] >> 20:,} MiB",
    ]
    if device["cooperative_matrices"]:
        lines.append(f"   cooperative matrices: {', '.join(device['cooperative_matrices'])}")
    if device["loop_limit"]:
        lines.append(
            f"   it stops loops after {device['loop_limit']:,} iterations, so longer ones fail"
        )
    return lines
