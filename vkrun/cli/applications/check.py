"""Run a program, and check each of its dispatches and the barriers between them."""

import argparse
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from vkrun.base import files
from vkrun.base.errors import counted
from vkrun.cli import console
from vkrun.cli.applications import replaying, running
from vkrun.devtools.applications.census import dispatches

if TYPE_CHECKING:
    from vkrun.devtools.applications.capture import ApplicationCapture, SavedDispatch
    from vkrun.devtools.applications.checks import ApplicationCheck, DispatchFinding


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "vkrun check [options] -- COMMAND ..."
    parser.epilog = "example:\n  vkrun check --skip 500 --count 100 -- ./app model.bin"
    parser.add_argument("--nan", action="store_true", help="also find where a NaN is first made")
    replaying.add_flags(parser, several_devices=False)


def main(arguments: argparse.Namespace) -> int:
    run = running.ApplicationRun(arguments)
    with replaying.captured(run, arguments, seeks_barriers=True) as capture:
        check = _new_check(capture, arguments)
        try:
            check.run()
        except KeyboardInterrupt:  # A long check may have found something already.
            run.census.add_fault("the check was interrupted")
        found = check.findings
        shown = [saved for each in found for saved in (each.saved, each.earlier) if saved]
        cases = replaying.keep_cases(shown, arguments)
    status = run.exit_status(has_faults=bool(found), is_whole=not check.unchecked.total)
    unchecked = [*run.gaps, *check.unchecked.lines()]
    run.note_gaps()
    for text in check.unchecked.lines():
        console.note(f"not all was checked: {text}")
    if arguments.json:
        from vkrun.values.formatter import strict_json

        listed = strict_json([_as_json(each, cases) for each in found])
        report = {"checked": check.checked, "findings": listed, "unchecked": unchecked}
        console.emit_json(run.to_json(status) | report)
        return status
    if found:
        console.emit("\n".join(_lines(found, cases)))
    if run.census.chosen:
        clean = "no findings" + " in what could be checked" * bool(unchecked)
        verdict = counted(len(found), "finding") if found else clean
        console.note(f"checked {check.checked:,} of {dispatches(run.census.submitted)}: {verdict}")
    return status


def _new_check(capture: "ApplicationCapture", arguments: argparse.Namespace) -> "ApplicationCheck":
    from vkrun.backends import selection
    from vkrun.devtools.applications.checks import ApplicationCheck
    from vkrun.devtools.process.isolation import isolated

    present = isolated(selection.devices) if capture.saved else []
    own = {} if arguments.device else {info.name: info.index for info in reversed(present)}
    seeks_nans = arguments.nan or os.environ.get("VKRUN_CHECK") == "nan"

    def device_for(saved: "SavedDispatch") -> int:
        if saved.device not in own:
            own[saved.device] = selection.choose(present, arguments.device).index
        return own[saved.device]

    def replay_all(
        action: str, chosen: Sequence["SavedDispatch"]
    ) -> Iterator[tuple["SavedDispatch", Any]]:
        runs = [(each, device_for(each)) for each in chosen]
        results = replaying.replay_all(action, runs, arguments, seeks_nans=seeks_nans)
        return ((saved, result) for saved, _, result in results)

    return ApplicationCheck(capture, replay_all)


def _as_json(found: "DispatchFinding", cases: dict[int, str]) -> dict[str, Any]:
    saved, entry = found.saved, found.finding.to_json()
    if found.earlier:
        entry["other"] = entry["other"] | {"case": cases[found.earlier.number]}
    where = {"kernel": saved.kernel, "dispatch": saved.number, "dispatches": found.dispatches}
    return entry | where | {"message": f"{saved}: {entry['message']}", "case": cases[saved.number]}


def _lines(found: Sequence["DispatchFinding"], cases: dict[int, str]) -> Iterator[str]:
    from vkrun.instruments.findings import format_findings

    for _, same_dispatch in itertools.groupby(found, lambda each: each.saved.number):
        group = list(same_dispatch)
        saved, others = group[0].saved, max(each.dispatches for each in group) - 1
        yield f"{saved}{f', and {others:,} more like it' * bool(others)}:"
        yield from (f"  {x}" for x in format_findings([each.finding for each in group]).split("\n"))
        numbers = {saved.number, *(each.earlier.number for each in group if each.earlier)}
        yield from (f"  case of dispatch {x}: {files.shown(cases[x])}" for x in sorted(numbers))
