"""Run a program, and save each of its compute dispatches as a case file."""

import argparse

from vkrun.base import files
from vkrun.cli import console
from vkrun.cli.applications import running
from vkrun.devtools.applications.census import dispatches
from vkrun.devtools.capture import limit


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "vkrun capture DIR [options] -- COMMAND ..."
    parser.epilog = "example:\n  vkrun capture cases --kernel matmul --count 10 -- ./app model.bin"
    parser.add_argument("folder", metavar="DIR", help="where the cases go; `vkrun test` runs them")
    running.add_flags(parser, takes_snapshots=True)


def main(arguments: argparse.Namespace) -> int:
    run = running.ApplicationRun(arguments)
    limit.capture_limit_mib()
    files.make_directory(arguments.folder)
    files.check_folder_is_writable(arguments.folder)
    with run.started() as serve:
        from vkrun.devtools.applications.capture import ApplicationCapture

        capture = ApplicationCapture(arguments.folder, run.census, arguments.snapshot_memory << 20)
        serve(capture.new_session)
    run.note_gaps()
    status, census = run.exit_status(), run.census
    if arguments.json:
        cases = [
            {"dispatch": x.number, "kernel": x.kernel, "case": x.path} for x in capture.in_order()
        ]
        console.emit_json(run.to_json(status) | {"cases": cases, "gaps": run.gaps})
    elif census.chosen:
        inputs = f", and the inputs of {len(census.unfinished)}" * bool(census.unfinished)
        missed = f"; {census.missed.total:,} could not be captured" * bool(census.missed.total)
        console.note(
            f"captured {census.saved:,} of {dispatches(census.submitted)}{inputs} in "
            f"{files.shown(arguments.folder)}{missed}"
        )
    return status
