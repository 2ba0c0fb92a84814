"""Time a kernel on device buffers. --spec or -D NAME=A,B,C ranks every combination."""

import argparse
import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from vkrun.api.cases import prepare_case
from vkrun.base.errors import DeviceError, InputError, UnsupportedError, about, printable
from vkrun.base.progress import Progress
from vkrun.cases import casefile
from vkrun.cases.argument_names import assignments
from vkrun.cases.case import Case
from vkrun.cli import console, flags, numbers
from vkrun.cli.outputs import Outputs
from vkrun.devtools.process.isolation import isolated, on_the_device
from vkrun.devtools.timing import measurements
from vkrun.devtools.timing.dispatch_times import DispatchTime, dispatch_times
from vkrun.devtools.timing.equal_work import WorkDone
from vkrun.devtools.timing.measurements import Measurement, Trial
from vkrun.values.formatter import strict_json

_EXAMPLES = """\
examples:
  vkrun bench matmul.mlir --args =random =random _ --flops 268435456
  vkrun bench scale.comp --args 1000000xf32=1 --push factor=2 --threads 1000000 \\
      --spec GROUP=16,64,256 --expect x:2"""
_BAR_WIDTH, _LARGEST_GAP = 24, 6


class _Attempt(NamedTuple):
    """What the child process reports of one combination."""

    trial: Trial
    dispatches: Sequence[DispatchTime] = ()
    done: WorkDone | None = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"{flags.VALUES_HELP}\n\n{_EXAMPLES}"
    flags.add_launch_flags(parser)
    flags.add_tuning_flags(parser)
    add = parser.add_argument_group("timing").add_argument
    add("--flops", type=numbers.positive, metavar="N", help="operations in one launch, for GFLOP/s")
    add(
        "--repeats",
        type=numbers.count,
        metavar="N",
        help="timed launches (default: half a second of them, from 5 to 1,000)",
    )


def main(arguments: argparse.Namespace) -> int:
    case = flags.case_from(arguments)
    choices = {
        name: text.split(",") for name, text in assignments(arguments.spec, "--spec").items()
    }
    for name, values in _swept_defines(arguments).items():
        if choices.setdefault(name, values) is not values:
            raise InputError(f"{printable(name)} is given to both --spec and -D")
    combinations = list(measurements.combinations(choices))
    sweeps = len(combinations) > 1
    if sweeps and arguments.out:
        raise InputError("--out cannot be used with a sweep")
    device = isolated(functools.partial(flags.describe_device, arguments))
    if device["backend"] == "kompute":
        device["backend"] = "vulkan"  # Kompute has no timestamps, so `auto` will move.
    attempts = []
    with Progress() as progress:
        for done, choice in enumerate(combinations):
            progress.show(done, len(combinations), _name(choice))
            with about(_name(choice) if sweeps else None):
                attempts.append(_attempt_isolated(case, arguments, sweeps, choice))
    trials = measurements.ranked([x.trial for x in attempts], [x.done for x in attempts])
    dispatches = attempts[-1].dispatches
    for trial in trials:
        if trial.reason:
            console.note(
                f"{_name(trial.spec) + ': ' if sweeps else ''}{trial.outcome}: {trial.reason}"
            )
    outcomes = {trial.outcome for trial in trials}
    if outcomes == {"skipped"}:
        raise UnsupportedError("the device can run none of the combinations")
    status = 4 if "error" in outcomes else int("wrong" in outcomes)
    if arguments.json:
        report = {"ok": not status, **device, "results": [_as_json(t) for t in trials]}
        listed = {"dispatches": [each._asdict() for each in dispatches]} if dispatches else {}
        console.emit_json(strict_json(report | listed))
    elif lines := _chart(trials, sweeps):
        console.emit("\n".join([*lines, *_table(dispatches)]))
    return status


def _swept_defines(arguments: argparse.Namespace) -> dict[str, list[str]]:
    """Return the values of each -D that has several. A comma as in vec2(1,2) separates none."""
    swept = {}
    for define in arguments.defines or ():
        name, _, text = define.partition("=")
        values, depth = [""], 0
        for token in re.findall(r'"[^"]*"|.', text):
            depth += (token in "([{") - (token in ")]}")
            if token == "," and not depth:
                values.append("")
            else:
                values[-1] += token
        if len(values) > 1:
            swept[name] = values
    return swept


def _attempt(
    case: Case, arguments: argparse.Namespace, sweeps: bool, choice: dict[str, str]
) -> _Attempt:
    device = flags.open_device(arguments)
    ready = prepare_case(case, device)
    ready.require_work()
    outputs = Outputs(arguments.out, ready)
    for note in [] if sweeps else ready.grid_notes:
        console.note(note)
    calls = [
        (step.kernel, step.arguments, {"grid": step.grid, "push": step.push})
        for step in ready.steps
    ]
    has_expectations = any(step.expectations for step in ready.steps)
    is_unchecked = sweeps and not has_expectations and any(step.grid for step in case.steps)
    written = [step.values[n].array for step in ready.steps for n in step.written if is_unchecked]
    before = [each.copy() for each in written]
    with on_the_device(arguments.timeout):
        measurement = measurements.measure(device, calls, arguments.repeats, arguments.flops)
        functions: list[Any] = [
            x for x in ready.steps if x.lowering.steps and not x.kernel.local_size
        ]
        dispatches = [x for each in functions for x in dispatch_times(each.kernel, each.arguments)]
        mismatches = ready.run() if arguments.out or has_expectations or is_unchecked else []
    outputs.save()
    if mismatches:
        reason = "\n".join(found.report() for found in mismatches)
        return _Attempt(Trial(choice, "wrong", reason=reason))
    done = WorkDone.of([step.kernel for step in ready.steps], before, written)
    return _Attempt(Trial(choice, "ok", measurement), dispatches, done if is_unchecked else None)


def _attempt_isolated(
    case: Case, arguments: argparse.Namespace, sweeps: bool, choice: dict[str, str]
) -> _Attempt:
    swept = _swept_defines(arguments)
    given = {
        "spec": tuple(f"{name}={value}" for name, value in choice.items() if name not in swept),
        "defines": tuple(f"{name}={choice[name]}" for name in swept),
    }
    case = case._replace(steps=tuple(casefile.overridden(step, given) for step in case.steps))
    attempt = functools.partial(_attempt, case, arguments, sweeps, choice)
    try:
        return isolated(attempt, flags.kernels_of(case), arguments.timeout)
    except (DeviceError, UnsupportedError) as error:
        if not sweeps:
            raise
        outcome = "error" if isinstance(error, DeviceError) else "skipped"
        return _Attempt(Trial(choice, outcome, reason=str(error)))


def _name(choice: dict[str, str]) -> str:
    return printable(" ".join(f"{name}={value}" for name, value in choice.items()))


def _duration(seconds: float) -> str:
    scale, unit = next(
        (s, u) for s, u in [(1, "s"), (1e-3, "ms"), (1e-6, "us")] if seconds >= s or u == "us"
    )
    return f"{seconds / scale:.4g} {unit}"


def _summary(measurement: Measurement) -> str:
    parts = [
        f"median {_duration(measurement.median)}",
        f"spread {_duration(measurement.spread)} over {len(measurement.samples)} runs",
        f"{measurement.gb_per_second:.3g} GB/s",
    ]
    if measurement.gflops is not None:
        parts.append(f"{measurement.gflops:.3g} GFLOP/s")
    return ", ".join(parts)


def _chart(trials: list[Trial], sweeps: bool) -> list[str]:
    timed = {_name(trial.spec): trial.measurement for trial in trials if trial.measurement}
    if not sweeps or not timed:
        return [_summary(measurement) for measurement in timed.values()]
    width, slowest = max(map(len, timed)), max(m.median for m in timed.values()) or 1
    return [
        f"{name:{width}}  {_bar(m.median / slowest)}  {_summary(m)}" for name, m in timed.items()
    ]


def _table(dispatches: Sequence[DispatchTime]) -> Iterator[str]:
    total = sum(each.seconds for each in dispatches) or 1
    for lines, launches, seconds, schedule, op in sorted(
        dispatches, key=lambda each: -each.seconds
    ):
        times = f", {launches:,} times" * (launches > 1)
        said = f"{printable(op)}, {_runs_of(lines)}{times}{': ' * bool(schedule)}{schedule}"
        yield f"{_duration(seconds):>10} {seconds / total:4.0%}  {said}"


def _runs_of(lines: Sequence[int]) -> str:
    """Return line numbers as text, with a range for those that nearly follow each other."""
    runs: list[list[int]] = []
    for line in lines:
        if runs and line - runs[-1][-1] <= _LARGEST_GAP:
            runs[-1][1:] = [line]
        else:
            runs.append([line])
    return f"line{'s' * (len(lines) > 1)} {', '.join('-'.join(map(str, run)) for run in runs)}"


def _bar(share: float) -> str:
    return ("#" * max(round(_BAR_WIDTH * share), 1)).ljust(_BAR_WIDTH)


def _as_json(trial: Trial) -> dict[str, Any]:
    spec = {name: _number_or_text(text) for name, text in trial.spec.items()}
    row: dict[str, Any] = {"spec": spec, "outcome": trial.outcome, "reason": trial.reason}
    if m := trial.measurement:
        row |= {"median_seconds": m.median, "spread_seconds": m.spread, "runs": len(m.samples)}
        row |= {"gb_per_second": m.gb_per_second, "gflops": m.gflops}
    return row


def _number_or_text(text: str) -> object:
    from vkrun.values.numbers import parse_constant

    try:
        return parse_constant(text)
    except InputError:  # A define may be any text, such as a type.
        return text
