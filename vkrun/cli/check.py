"""Look for out-of-bounds accesses, unwritten elements and races. Exits with 1 on a finding."""

import argparse
import functools

from vkrun.base.errors import counted
from vkrun.cases.case import Case
from vkrun.cli import console, options
from vkrun.devtools.isolation import isolated, on_the_device


def add_arguments(parser: argparse.ArgumentParser) -> None:
    example = "vkrun check add.comp --args 100xf32=1 100xf32=2 100xf32 --grid 2"
    parser.epilog = f"{options.VALUES_HELP}\n\nexample:\n  {example}"
    options.add_launch_flags(parser)
    add = parser.add_argument_group("checks").add_argument
    add(
        "--allow-unwritten",
        action="append",
        default=[],
        metavar="ARG",
        help="it may be written only in part",
    )
    add(
        "--runs",
        type=options.count,
        default=8,
        metavar="N",
        help="runs to compare for races (default: 8)",
    )


def main(arguments: argparse.Namespace) -> int:
    case = options.case_from(arguments)
    case = case._replace(allow_unwritten=(*case.allow_unwritten, *arguments.allow_unwritten))
    return isolated(
        functools.partial(_check, case, arguments), options.kernels_of(case), arguments.timeout
    )


def _check(case: Case, arguments: argparse.Namespace) -> int:
    from vkrun.api import prepare_case
    from vkrun.cli.outputs import Outputs
    from vkrun.devtools.sanitizer.session import Sanitizer
    from vkrun.values.formatting import strict

    device = options.open_device(arguments)
    ready = prepare_case(case, device, arguments.dump_ir, source_lines=True)
    outputs = Outputs(arguments.out, ready)
    sanitizer = Sanitizer(ready, device._engine, arguments.runs)
    with on_the_device(arguments.timeout):
        sanitizer.run()
    findings = sanitizer.findings
    for note in dict.fromkeys(
        [*filter(None, (step.guess for step in ready.steps)), *sanitizer.notes]
    ):
        console.note(note)
    if not findings:
        outputs.save()
    if arguments.json:
        listed = [{"kind": f.kind, "message": f.message, **f.details} for f in findings]
        console.emit_json(
            {"ok": not findings, **options.device_json(device), "findings": strict(listed)}
        )
    else:
        for finding in findings:
            console.emit(finding.message)
        if any(finding.kind == "unwritten" for finding in findings):
            console.note(
                "if a buffer is meant to be written only in part, pass --allow-unwritten ARG"
            )
        console.note(counted(len(findings), "finding") if findings else "no findings")
    return 1 if findings else 0
