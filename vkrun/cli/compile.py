"""Lower an MLIR file to SPIR-V. It needs no device, unless one is named."""

import argparse
import dataclasses
import functools
import os

from vkrun.api.compilation import compile_mlir
from vkrun.api.device import Device
from vkrun.base import files
from vkrun.base.errors import InputError
from vkrun.cli import console, flags, overwrite_guard
from vkrun.compilers import languages, shaders
from vkrun.devtools.process.isolation import isolated
from vkrun.executable.programs import modules_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "example:\n  vkrun compile shaders/softmax.mlir -o softmax.spv"
    add = parser.add_argument
    add("kernel", help="a .mlir file")
    add("-o", "--output", metavar="FILE", required=True, help="several are numbered: FILE.0.spv")
    add("--entry", metavar="NAME", help="needed only when the file has several")
    add("--device", metavar="INDEX|NAME", help="emulate the types that this device lacks")
    flags.add_mlir_flags(add)
    flags.add_source_flags(parser)


def main(arguments: argparse.Namespace) -> int:
    arguments.kernel = flags.kernel_from(arguments, arguments.kernel)
    return isolated(functools.partial(_compile, arguments))


def _compile(arguments: argparse.Namespace) -> int:
    path, output = arguments.kernel, arguments.output
    if files.suffix_of(output) != ".spv" and languages.language_of(output):
        raise InputError(f"{files.shown(output)} would hold SPIR-V: name it .spv")
    options = dataclasses.replace(flags.options_from(arguments), is_exported=True)
    dumped = overwrite_guard.dumped_files(arguments.dump_ir)
    overwrite_guard.refuse_overwriting(dumped, overwrite_guard.sources_of(path, options))
    if shaders.is_mlir(path):
        device = None if arguments.device is None else Device(arguments.device)
        modules = modules_of(compile_mlir(path, device, options))
    elif languages.language_of(path) is None:
        raise InputError(f"{files.shown(path)} is not source, such as a .mlir file or a .comp file")
    elif arguments.device or arguments.dump_ir or arguments.fast_math or arguments.pipeline:
        raise InputError("--device, --dump-ir, --fast-math and --pipeline are for a .mlir file")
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
