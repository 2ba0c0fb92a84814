"""Print what a host needs to use the mgpu library."""

import argparse
import os
import shlex

from vkrun.cli import console
from vkrun.mgpu import library

_FLAGS = {
    "mgpu-library": "the library's path, for mlir-runner's --shared-libs",
    "cflags": "compiler flags for vkrun_mgpu.h",
    "ldflags": "linker flags for the library",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "example:\n  cc host.c $(vkrun config --cflags --ldflags)"
    for flag, text in _FLAGS.items():
        parser.add_argument(
            f"--{flag}", dest="wanted", action="append_const", const=flag, help=text
        )


def main(arguments: argparse.Namespace) -> int:
    path = library.path()
    folder = os.path.dirname(path)
    values = {
        "mgpu-library": path,
        "cflags": shlex.quote(f"-I{library.include_folder()}"),
        "ldflags": shlex.join([f"-L{folder}", f"-Wl,-rpath,{folder}", "-lvkrun_mgpu"]),
    }
    if arguments.wanted:
        console.emit(" ".join(values[flag] for flag in arguments.wanted))
    else:
        console.emit("\n".join(f"{flag}: {value}" for flag, value in values.items()))
    return 0
