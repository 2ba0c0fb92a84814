"""Compare one launch across devices or with a CPU reference, or two kernels on one device."""

import argparse
import functools
import os

from vkrun.api.cases import prepare_case, prepare_reference
from vkrun.backends import selection
from vkrun.base import files
from vkrun.base.errors import CheckError, DeviceError, Error, InputError, UnsupportedError
from vkrun.cases.case import Case
from vkrun.cases.prepared_case import PreparedCase
from vkrun.cli import console, flags
from vkrun.compilers import shaders
from vkrun.devtools.compare import pass_search
from vkrun.devtools.compare.runs import Run, compare_runs, error_maps
from vkrun.devtools.process.isolation import isolated, on_the_device
from vkrun.values.comparison import Tolerance
from vkrun.values.formatter import strict_json

_EXAMPLES = """\
examples:
  vkrun diff softmax.mlir --args =random _ --plot errors.png
  vkrun diff softmax.mlir --reference --args 4x256xf32=random 4x256xf32 --grid 4
  vkrun diff k.mlir --reference --pipeline 'builtin.module(cse,canonicalize)' --args =random _
  vkrun diff old.spv new.spv --args 1024xf32=random 1024xf32 --grid 16 --ulp 2"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"{flags.VALUES_HELP}\n\n{_EXAMPLES}"
    flags.add_launch_flags(parser, several_devices=True)
    flags.add_tuning_flags(parser)
    parser.add_argument("other", nargs="?", help="a second kernel, to compare with the first")
    parser.add_argument(
        "--reference", action="store_true", help="compare with the same MLIR on the CPU"
    )
    parser.add_argument("--plot", metavar="FILE.png", help="draw the errors of a 2-D output")


def main(arguments: argparse.Namespace) -> int:
    if arguments.expect or arguments.out:
        raise InputError("diff compares runs with each other: leave out --expect and --out")
    if arguments.reference and arguments.other:
        raise InputError("--reference takes one kernel, and compares each device with the CPU")
    if arguments.plot:
        from vkrun.devtools.compare import error_plot

        if files.suffix_of(arguments.plot) != ".png":
            raise InputError(f"--plot draws a PNG file: name {files.shown(arguments.plot)} .png")
        error_plot.require()
    case = flags.case_from(arguments)
    others = [x for x in flags.kernels_of(case) if arguments.reference and not shaders.is_mlir(x)]
    if others:
        raise InputError(
            f"the reference runs only .mlir files, and {files.shown(others[0])} is none"
        )
    runs, failures = [], {}
    for name, its_case, device in _planned_runs(case, arguments):
        try:
            work = functools.partial(_run, name, its_case, device, arguments)
            runs.append(isolated(work, flags.kernels_of(its_case), arguments.timeout))
        except InputError:
            raise  # Bad input is bad on every device.
        except Error as error:
            failures[name] = error
            console.note(f"{name}: {error}")
    # A device that lacks a feature is left out. One on which the kernel went wrong is a verdict.
    errors = failures.values()
    faults = [x for x in (CheckError, DeviceError) if any(isinstance(error, x) for error in errors)]
    if len(runs) + arguments.reference < 2:
        message = f"a comparison needs two results, not {len(runs) + arguments.reference}"
        advice = "it takes a second device (see `vkrun devices`), a second kernel, or --reference"
        raise faults[0](message) if faults else UnsupportedError(f"{message}: {advice}")
    for guess in runs[0].grid_notes:
        console.note(guess)
    step, stages = case.steps[-1], [*pass_search.stages_of(case)] if arguments.reference else []
    if arguments.reference:
        stages, pairs = _with_references(runs, stages, arguments)
        runs = [*{reference.name: reference for reference, _ in pairs}.values(), *runs]
    else:
        pairs = [(runs[0], run) for run in runs[1:]]
    tolerance, rows, verdict = Tolerance(step.rtol, step.atol, step.ulp), [], None
    for expected, run in pairs:
        rows += compare_runs(expected, run, tolerance)
        if stages[1:] and not verdict and not all(row.within_tolerance for row in rows):
            judge = functools.partial(_reference_like, run, arguments)
            verdict = pass_search.find_faulty_pass(
                stages, expected, judge, tolerance, arguments.dump_ir
            )
    differs = any(not row.within_tolerance for row in rows)
    status = 1 if differs else faults[0].exit_status if faults else 0
    if arguments.plot:
        error_plot.draw(arguments.plot, error_maps(pairs))
    if arguments.json:
        ran = [{"name": run.name, "backend": run.backend} for run in runs]
        failed = [{"name": name, "error": str(error)} for name, error in failures.items()]
        summary = {
            "ok": not status,
            "runs": ran,
            "failures": failed,
            "comparisons": strict_json([row._asdict() for row in rows]),
        }
        console.emit_json(summary | ({"culprit": verdict} if verdict else {}))
    else:
        console.emit(
            "\n".join([row.report for row in rows] + ([verdict["report"]] if verdict else []))
        )
    return status


def _planned_runs(case: Case, arguments: argparse.Namespace) -> list[tuple[str, Case, int]]:
    present = isolated(selection.devices)
    chosen = list(dict.fromkeys(selection.choose(present, name) for name in arguments.device or ()))
    if not arguments.other:
        return [
            (f"{info.name} (device {info.index})", case, info.index) for info in chosen or present
        ]
    if len(chosen) > 1:
        raise InputError("two kernels are compared on one device")
    index = (chosen or [selection.choose(present, None)])[0].index
    other = flags.case_from(arguments, arguments.other)
    return [
        (files.shown(arguments.kernel), case, index),
        (files.shown(arguments.other), other, index),
    ]


def _with_references(
    runs: list[Run], stages: list[pass_search.PassStage], arguments: argparse.Namespace
) -> tuple[list[pass_search.PassStage], list[tuple[Run, Run]]]:
    """Return the stages from the first that the reference can run, and each run's reference.

    The reference runs once, or once for each size of subgroup if that can matter.
    """
    judge = functools.partial(_reference_like, runs[0], arguments)
    start, first = pass_search.first_that_runs(stages, judge)
    if start:
        console.note(f"the reference can run the IR only after {stages[start].last_pass}")
    references = {first.subgroup_size: first}
    for run in runs:
        if not references.keys() & {None, run.subgroup_size}:
            references[run.subgroup_size] = _reference_like(run, arguments, stages[start].case)
    return stages[start:], [(references.get(run.subgroup_size, first), run) for run in runs]


def _reference_like(run: Run, arguments: argparse.Namespace, case: Case) -> Run:
    return isolated(functools.partial(_run_reference, run, case, arguments), (), arguments.timeout)


def _run_reference(like: Run, case: Case, arguments: argparse.Namespace) -> Run:
    folder = arguments.dump_ir and os.path.join(arguments.dump_ir, "reference")
    steps = [
        step.updated(grid=grid, threads=None, dump_ir=folder)
        for step, grid in zip(case.steps, like.grids, strict=True)
    ]
    ready = prepare_reference(case._replace(steps=tuple(steps)), like.subgroup_size)
    uses_subgroups = any(getattr(step.kernel, "uses_subgroups", False) for step in ready.steps)
    size = like.subgroup_size if uses_subgroups else None
    name = f"the reference with subgroups of {size}" if size else "the reference"
    return _results(name, "cpu", ready, size, arguments)


def _run(name: str, case: Case, index: int, arguments: argparse.Namespace) -> Run:
    device = flags.open_device(arguments, index)
    ready = prepare_case(case, device)
    ready.require_work()
    if not any(step.written for step in ready.steps) and not arguments.other:
        raise InputError("the kernel writes no buffer, so there is nothing to compare")
    emulated = (step.lowering.subgroup_size for step in ready.steps)
    size = max(filter(None, emulated), default=case.steps[0].options.subgroup_size)
    run = _results(name, "", ready, size or device.engine.target.subgroup_size, arguments)
    return run._replace(backend=device.backend)  # Only now is it known whether `auto` has moved.


def _results(
    name: str,
    backend: str,
    ready: PreparedCase,
    subgroup_size: int | None,
    arguments: argparse.Namespace,
) -> Run:
    with on_the_device(arguments.timeout):
        for step in ready.steps:
            step.launch()
    steps, several = list(enumerate(ready.steps, 1)), len(ready.steps) > 1
    outputs = {
        (number, index): (f"launch {number}, " * several + step.labels[index], step.values[index])
        for number, step in steps
        for index in (
            range(len(step.values)) if arguments.other or arguments.reference else step.written
        )
    }
    written = {(number, index) for number, step in steps for index in step.written}
    written = set(outputs) if arguments.other else written
    grids: list[tuple[int, ...] | None] = [step.grid for step in ready.steps]
    return Run(name, backend, outputs, written, ready.grid_notes, grids, subgroup_size)
