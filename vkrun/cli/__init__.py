"""The command line: one module for each subcommand, imported only when it is chosen."""

import argparse
import functools
import importlib
import os
import re
import sys
from collections.abc import Sequence

import vkrun
from vkrun.base.collector import collector_paused
from vkrun.cli import console

COMMANDS = {
    "run": "run a kernel and print what it writes (the default)",
    "inspect": "describe a kernel's interface",
    "devices": "list the Vulkan devices and the optional tools",
    "compile": "compile a kernel to SPIR-V, or a model to a model file",
    "bench": "time a kernel on the device, or sweep its constants",
    "test": "run case files",
    "diff": "compare a kernel's results across devices, or two kernels",
    "check": "find races, out-of-bounds accesses and other faults of a kernel",
    "capture": "save each dispatch of any Vulkan program as a case file",
    "config": "print the paths and flags of the mgpu library",
}
_OVERVIEW = """\
usage: vkrun [COMMAND] KERNEL [--args VALUE ...] [options]
       vkrun capture DIR|check|diff|bench [options] -- PROGRAM ...

Run, test and time Vulkan compute kernels: SPIR-V, GLSL, HLSL, Slang, MLIR and models.

commands:
{commands}

examples:
  vkrun add.spv --args 4xf32=1,2,3,4 4xf32=10 4xf32 --grid 4 --expect 2:11,12,13,14
  vkrun inspect add.spv
  vkrun check -- ./app model.bin
  vkrun run --help

exit status:
  0 success   1 a mismatch, a difference or a finding   2 a bad kernel, argument or file
  3 this device cannot   4 a timeout, a lost device or a driver crash"""
_TAKE_A_PROGRAM = "capture", "check", "diff", "bench"
_NEGATIVE_VALUE = re.compile(r"-(\d|\.\d|inf|nan)", re.IGNORECASE)
_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    try:
        return console.reporting_errors(
            lambda: _dispatch(list(sys.argv[1:] if argv is None else argv))
        )
    except KeyboardInterrupt:
        return _INTERRUPTED


def _dispatch(words: list[str]) -> int:
    overview = _OVERVIEW.format(
        commands="\n".join(f"  {n:9}{text}" for n, text in COMMANDS.items())
    )
    if not words:
        console.say(overview)
        return vkrun.InputError.exit_status
    if words[0] in ("-h", "--help", "help", "--version"):
        console.emit(f"vkrun {vkrun.__version__}" if words[0] == "--version" else overview)
        return 0
    if words[0] not in COMMANDS and words[0].isalpha() and not os.path.exists(words[0]):
        raise vkrun.InputError(f"{words[0]} is no file, and not one of: {', '.join(COMMANDS)}")
    name = words.pop(0) if words[0] in COMMANDS else "run"
    program: list[str] | None = [] if name == "capture" else None
    if name in _TAKE_A_PROGRAM and "--" in words:
        words, program = words[: words.index("--")], words[words.index("--") + 1 :]
    with collector_paused():
        command = importlib.import_module(
            f"vkrun.cli.{'applications.' * (program is not None)}{name}"
        )
    parser = argparse.ArgumentParser(
        prog=f"vkrun {name}",
        description=command.__doc__,
        formatter_class=functools.partial(argparse.RawDescriptionHelpFormatter, width=_width()),
        allow_abbrev=False,
    )
    command.add_arguments(parser)
    parser.set_defaults(command=program)
    if name in _TAKE_A_PROGRAM and program is None:
        parser.epilog = f"{parser.epilog}\n\nfor any Vulkan program, see: vkrun {name} --help --"
    # A space in front keeps argparse from taking a value such as -1,2 for a flag.
    arguments = parser.parse_args(
        [f" {word}" if _NEGATIVE_VALUE.match(word) else word for word in words]
    )
    console.show_warnings()
    status: int = command.main(arguments)
    return status


def _width() -> int:
    """Return the width of the help. argparse would import shutil to find it, which is slow."""
    if (columns := os.environ.get("COLUMNS", "")).isdecimal() and int(columns):
        return int(columns) - 2
    try:
        return (os.get_terminal_size().columns or 80) - 2
    except OSError:
        return 78
