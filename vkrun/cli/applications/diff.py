"""Run a program, replay each dispatch on the other devices, and name the first that differs."""

import argparse
import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from vkrun.base import files
from vkrun.base.errors import Error
from vkrun.cli import console, numbers
from vkrun.cli.applications import replaying, running
from vkrun.devtools.applications.census import Omissions, dispatches

if TYPE_CHECKING:
    from vkrun.devtools.applications.capture import SavedDispatch
    from vkrun.values.comparison import Mismatch


@dataclasses.dataclass
class _DeviceVerdict:
    """How the dispatches have fared on one device."""

    name: str
    agreeing: int = 0
    differing: Omissions = dataclasses.field(default_factory=Omissions)
    not_run: Omissions = dataclasses.field(default_factory=Omissions)
    first: "tuple[SavedDispatch, list[Mismatch]] | None" = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "vkrun diff [options] -- COMMAND ..."
    parser.epilog = "example:\n  vkrun diff --device swiftshader --rtol 1e-3 -- ./app model.bin"
    numbers.add_tolerance_flags(parser.add_argument_group("results").add_argument)
    replaying.add_flags(parser, several_devices=True)


def main(arguments: argparse.Namespace) -> int:
    run = running.ApplicationRun(arguments)
    with replaying.captured(run, arguments) as capture:
        finished = [each for each in capture.in_order() if each.has_finished]
        verdicts, compared = _compare(finished, arguments)
        cases = replaying.keep_cases([x.first[0] for x in verdicts if x.first], arguments)
    differs = any(each.first for each in verdicts)
    status = run.exit_status(has_faults=differs, is_whole=compared == len(finished))
    if arguments.json:
        from vkrun.values.formatter import strict_json

        report = {"compared": compared, "runs": strict_json([_as_json(x, cases) for x in verdicts])}
        console.emit_json(run.to_json(status) | report | {"gaps": run.gaps})
    elif verdicts:
        console.emit("\n".join(line for each in verdicts for line in _lines(each, cases)))
    run.note_gaps()
    if finished and not verdicts:
        console.note("nothing was compared: there is no other device (see `vkrun devices`)")
    return status


def _compare(
    finished: list["SavedDispatch"], arguments: argparse.Namespace
) -> tuple[list[_DeviceVerdict], int]:
    """Return a verdict for each device, and how many dispatches have run on at least one."""
    from vkrun.backends import selection
    from vkrun.devtools.process.isolation import isolated
    from vkrun.values.comparison import Tolerance

    present = isolated(selection.devices) if finished else []
    wanted = {selection.choose(present, x).index for x in arguments.device or ()} if present else ()
    own = {info.name: info.index for info in reversed(present)}
    runs = [
        (saved, info.index)
        for info in present
        for saved in finished
        if (info.index in wanted if wanted else info.index != own.get(saved.device))
    ]
    verdicts = {index: _DeviceVerdict(present[index].name) for _, index in runs}
    tolerance, compared = Tolerance(arguments.rtol, arguments.atol, arguments.ulp), set()
    for saved, index, result in replaying.replay_all(
        "compare", runs, arguments, tolerance=tolerance
    ):
        verdict = verdicts[index]
        if isinstance(result, Error):
            verdict.not_run.add(saved.number, saved.kernel, str(result))
            continue
        compared.add(saved.number)
        verdict.agreeing += not result
        if result:
            verdict.differing.add(saved.number, saved.kernel, "differs")
            if verdict.first is None or saved.number < verdict.first[0].number:
                verdict.first = saved, result
    return list(verdicts.values()), len(compared)


def _lines(verdict: _DeviceVerdict, cases: dict[int, str]) -> Iterator[str]:
    if verdict.first:
        saved, mismatches = verdict.first
        yield f"{saved} is the first that differs on {verdict.name}, against {saved.device}:"
        for mismatch in mismatches:
            yield from (f"  {line}" for line in mismatch.report("got", "against").split("\n"))
        yield f"  case: {files.shown(cases[saved.number])}"
    total = verdict.agreeing + verdict.differing.total + verdict.not_run.total
    yield (
        f"{verdict.name}: of {dispatches(total)}, {verdict.agreeing:,} agree, "
        f"{verdict.differing.total:,} differ, and {verdict.not_run.total:,} could not run"
    )
    yield from (f"  {line}" for line in (*verdict.differing.lines(), *verdict.not_run.lines()))


def _as_json(verdict: _DeviceVerdict, cases: dict[int, str]) -> dict[str, Any]:
    first = None
    if verdict.first:
        saved, mismatches = verdict.first
        first = {"dispatch": saved.number, "kernel": saved.kernel, "case": cases[saved.number]}
        first["differences"] = [each.to_json() for each in mismatches]
    return {
        "device": verdict.name,
        "agreeing": verdict.agreeing,
        "differing": verdict.differing.total,
        "first": first,
        "not_run": verdict.not_run.to_json(),
    }
