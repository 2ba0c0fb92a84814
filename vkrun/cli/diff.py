"""Run one launch on every device and compare the results, or compare two kernels on one device."""

import argparse
import functools

from vkrun.api import prepare_case
from vkrun.backends import selection
from vkrun.base import files
from vkrun.base.errors import DeviceError, Error, InputError, UnsupportedError
from vkrun.cases.case import Case
from vkrun.cli import console, options
from vkrun.devtools.compare import Run, compare_runs, error_maps
from vkrun.devtools.isolation import isolated, on_the_device
from vkrun.values.comparison import Tolerance
from vkrun.values.formatting import strict

_EXAMPLES = """\
examples:
  vkrun diff softmax.mlir --args =random _ --plot errors.png
  vkrun diff old.spv new.spv --args 1024xf32=random 1024xf32 --grid 16 --ulp 2"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"{options.VALUES_HELP}\n\n{_EXAMPLES}"
    options.add_launch_flags(parser, several_devices=True)
    parser.add_argument("other", nargs="?", help="a second kernel, to compare with the first")
    parser.add_argument("--plot", metavar="FILE.png", help="draw the errors of a 2-D output")


def main(arguments: argparse.Namespace) -> int:
    if arguments.expect or arguments.out:
        raise InputError("diff compares runs with each other: leave out --expect and --out")
    if arguments.plot:
        from vkrun.devtools import plotting

        plotting.require()
    case = options.case_from(arguments)
    runs, failures = [], {}
    for name, contender, device in _contenders(case, arguments):
        try:
            work = functools.partial(_run, name, contender, device, arguments)
            runs.append(isolated(work, options.kernels_of(contender), arguments.timeout))
        except InputError:
            raise  # Bad input is bad on every device.
        except Error as error:
            failures[name] = error
            console.note(f"{name}: {error}")
    if len(runs) < 2:
        message = f"a comparison needs two results, not {len(runs)}"
        crashed = any(isinstance(error, DeviceError) for error in failures.values())
        raise (
            DeviceError(message) if crashed else UnsupportedError(f"{message}: see `vkrun devices`")
        )
    for guess in runs[0].guesses:
        console.note(guess)
    step = case.steps[-1]
    rows = [
        row
        for run in runs[1:]
        for row in compare_runs(runs[0], run, Tolerance(step.rtol, step.atol, step.ulp))
    ]
    differs = any(not row["within_tolerance"] for row in rows)
    if arguments.plot:
        plotting.draw(arguments.plot, error_maps(runs))
    if arguments.json:
        ran = [{"name": run.name, "backend": run.backend} for run in runs]
        failed = [{"name": name, "error": str(error)} for name, error in failures.items()]
        console.emit_json(
            {"ok": not differs, "runs": ran, "failures": failed, "comparisons": strict(rows)}
        )
    else:
        console.emit("\n".join(row["report"] for row in rows))
    return 1 if differs else 0


def _contenders(case: Case, arguments: argparse.Namespace) -> list[tuple[str, Case, int]]:
    present = isolated(selection.devices)
    chosen = list(dict.fromkeys(selection.choose(present, name) for name in arguments.device or ()))
    if not arguments.other:
        return [
            (f"{info.name} (device {info.index})", case, info.index) for info in chosen or present
        ]
    if len(chosen) > 1:
        raise InputError("two kernels are compared on one device")
    index = (chosen or [selection.choose(present, None)])[0].index
    other = options.case_from(arguments, arguments.other)
    return [
        (files.shown(arguments.kernel), case, index),
        (files.shown(arguments.other), other, index),
    ]


def _run(name: str, case: Case, device: int, arguments: argparse.Namespace) -> Run:
    ready = prepare_case(case, options.open_device(arguments, device), arguments.dump_ir)
    ready.require_work()
    with on_the_device(arguments.timeout):
        for step in ready.steps:
            step.launch()
    several = len(ready.steps) > 1
    outputs = {
        (number, index): (f"launch {number}, " * several + step.labels[index], step.values[index])
        for number, step in enumerate(ready.steps, 1)
        for index in (range(len(step.values)) if arguments.other else step.written)
    }
    if not any(step.written for step in ready.steps) and not arguments.other:
        raise InputError("the kernel writes no buffer, so there is nothing to compare")
    return Run(
        name, ready.device.backend, outputs, [step.guess for step in ready.steps if step.guess]
    )
