"""Compile source to SPIR-V, or MLIR to a model file. It needs no device, unless one is named."""

import argparse
import dataclasses
import functools
import os

from vkrun.api.compilation import compile_mlir
from vkrun.api.device import Device
from vkrun.base import files
from vkrun.base.errors import InputError
from vkrun.cli import console, flags, numbers, overwrite_guard
from vkrun.compilers import languages, shaders
from vkrun.compilers.options import Options
from vkrun.devtools.process.isolation import isolated
from vkrun.executable.programs import modules_of

_FOR_MLIR = "subgroup_size", "device", "dump_ir", "fast_math", "pipeline"
_EXAMPLES = """examples:
  vkrun compile shaders/softmax.mlir -o softmax.spv
  vkrun compile shaders/classifier.mlir -o classifier.vkrun"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _EXAMPLES
    add = parser.add_argument
    add("kernel", help="a .mlir file")
    add("-o", "--output", metavar="FILE", required=True, help=".vkrun for a model file, or .spv")
    add("--entry", metavar="NAME", help="which function; a model file has all by default")
    add(
        "--device",
        metavar="INDEX|NAME",
        action="append",
        default=[],
        help="compile for this device",
    )
    add("--subgroup-size", type=numbers.count, metavar="N", help="the size of MLIR's subgroups")
    flags.add_mlir_flags(add)
    flags.add_source_flags(parser)


def main(arguments: argparse.Namespace) -> int:
    arguments.kernel = flags.kernel_from(arguments, arguments.kernel)
    return isolated(functools.partial(_compile, arguments))


def _compile(arguments: argparse.Namespace) -> int:
    path, output = arguments.kernel, arguments.output
    if files.suffix_of(output) != ".spv" and languages.language_of(output):
        raise InputError(f"{files.shown(output)} would hold SPIR-V: name it .spv")
    options = flags.options_from(arguments)
    dumped = overwrite_guard.dumped_files(arguments.dump_ir)
    overwrite_guard.refuse_overwriting(dumped, overwrite_guard.sources_of(path, options))
    if languages.is_model(output):
        return _compile_model(path, output, arguments.device, options)
    if arguments.device[1:]:
        raise InputError("SPIR-V is for one --device; only a model file (.vkrun) is for several")
    if shaders.is_mlir(path):
        device = Device(arguments.device[0]) if arguments.device else None
        modules = modules_of(
            compile_mlir(path, device, dataclasses.replace(options, is_exported=True))
        )
    elif languages.language_of(path) is None:
        raise InputError(f"{files.shown(path)} is not source, such as a .mlir file or a .comp file")
    elif any(getattr(arguments, name) for name in _FOR_MLIR):
        raise InputError(
            "--subgroup-size, --device, --dump-ir, --fast-math and --pipeline are for a .mlir file"
        )
    else:
        modules = [shaders.read_spirv(path, options)]
    if not modules:
        raise InputError(f"{files.shown(path)} launches no kernel, so there is nothing to write")
    stem, suffix = os.path.splitext(output)
    names = [f"{stem}.{n}{suffix}" for n in range(len(modules))] if modules[1:] else [output]
    overwrite_guard.refuse_overwriting(
        [("-o", name) for name in names], overwrite_guard.sources_of(path, options)
    )
    files.write_all_atomically(dict(zip(names, modules, strict=True)))
    if modules[1:]:
        console.note(f"wrote one module for each kernel: {', '.join(map(files.shown, names))}")
    return 0


def _compile_model(path: str, output: str, device_names: list[str], options: Options) -> int:
    from vkrun.api.model_files import compile_model

    if not shaders.is_mlir(path):
        raise InputError(f"a model file is made from MLIR, and {files.shown(path)} is none")
    overwrite_guard.refuse_overwriting([("-o", output)], overwrite_guard.sources_of(path, options))
    devices = [*map(Device, device_names)]
    compile_model(path, output, [each.engine for each in devices], options)
    return 0
