"""Lower an MLIR file to SPIR-V. It needs no device, unless one is named."""

import argparse
import functools
import os

from vkrun.api.compiling import compile_mlir
from vkrun.api.device import Device
from vkrun.base import files
from vkrun.base.errors import InputError
from vkrun.cases.case import Step
from vkrun.cli import console, options, overwriting
from vkrun.compilers import languages, shaders
from vkrun.devtools.process.isolation import isolated


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "example:\n  vkrun compile shaders/softmax.mlir -o softmax.spv"
    add = parser.add_argument
    add("kernel", help="a .mlir file")
    add("-o", "--output", metavar="FILE", required=True, help="several are numbered: FILE.0.spv")
    add("--entry", metavar="NAME", help="needed only when the file has several")
    add("--device", metavar="INDEX|NAME", help="emulate the types that this device lacks")
    options.add_mlir_flags(add)
    options.add_source_flags(parser)


def main(arguments: argparse.Namespace) -> int:
    arguments.kernel = options.kernel_from(arguments, arguments.kernel)
    return isolated(functools.partial(_compile, arguments))


def _compile(arguments: argparse.Namespace) -> int:
    path, output = arguments.kernel, arguments.output
    if files.suffix_of(output) != ".spv" and languages.language_of(output):
        raise InputError(f"{files.shown(output)} would hold SPIR-V: name it .spv")
    flags = languages.flags_from(arguments.defines, arguments.include_dirs, arguments.target_env)
    step = Step(
        path, defines=flags.defines, include_dirs=flags.include_dirs, pipeline=arguments.pipeline
    )
    dumped = overwriting.dumped_files(arguments.dump_ir)
    overwriting.refuse_overwriting(dumped, overwriting.sources_of(step))
    if shaders.is_mlir(path):
        shaders.refuse_flags(flags, "MLIR")
        device = None if arguments.device is None else Device(arguments.device)
        settings = {key: getattr(arguments, key) for key in ("dump_ir", "fast_math", "pipeline")}
        modules = compile_mlir(path, device, arguments.entry, is_exported=True, **settings).modules
    elif languages.language_of(path) is None:
        raise InputError(f"{files.shown(path)} is not source, such as a .mlir file or a .comp file")
    elif arguments.device or arguments.dump_ir or arguments.fast_math or arguments.pipeline:
        raise InputError("--device, --dump-ir, --fast-math and --pipeline are for a .mlir file")
    else:
        modules = [shaders.read_spirv(path, flags=flags, entry=arguments.entry)]
    if not modules:
        raise InputError(f"{files.shown(path)} launches no kernel, so there is nothing to write")
    stem, suffix = os.path.splitext(output)
    names = [f"{stem}.{n}{suffix}" for n in range(len(modules))] if modules[1:] else [output]
    overwriting.refuse_overwriting([("-o", name) for name in names], overwriting.sources_of(step))
    files.write_all_atomically(dict(zip(names, modules, strict=True)))
    if modules[1:]:
        console.note(f"wrote one module for each kernel: {', '.join(map(files.shown, names))}")
    return 0
