"""Find races, bad accesses, divergent barriers, and undefined or unset values (status 1)."""

import argparse
import functools
import os
from typing import TYPE_CHECKING

from vkrun.base.errors import counted
from vkrun.cases.case import Case
from vkrun.cli import console, flags, programs
from vkrun.devtools.process.isolation import isolated, on_the_device

if TYPE_CHECKING:
    from vkrun.api.device import Device
    from vkrun.instruments.findings import Finding


def add_arguments(parser: argparse.ArgumentParser) -> None:
    example = "vkrun check add.comp --args 100xf32=1 100xf32=2 100xf32 --grid 2"
    parser.epilog = f"{flags.VALUES_HELP}\n\nexample:\n  {example}"
    flags.add_launch_flags(parser)
    add = parser.add_argument_group("checks").add_argument
    add(
        "--allow-unwritten",
        action="append",
        default=[],
        metavar="ARG",
        help="it may be written only in part",
    )
    add("--robust", action="store_true", help="the host has robust buffer access: spare reads")
    add("--nan", action="store_true", help="also find where a NaN is first made")


def main(arguments: argparse.Namespace) -> int:
    case = flags.case_from(arguments)
    case = case._replace(allow_unwritten=(*case.allow_unwritten, *arguments.allow_unwritten))
    return isolated(
        functools.partial(_check, case, arguments), flags.kernels_of(case), arguments.timeout
    )


def _check(case: Case, arguments: argparse.Namespace) -> int:
    from vkrun.instruments.findings import format_findings
    from vkrun.spirv.module import MalformedError
    from vkrun.values.formatter import strict_json

    if programs.is_chosen(arguments):
        return programs.run(case, arguments, check="nan" if arguments.nan else "1")
    device = flags.open_device(arguments, check=False)
    try:
        findings, unchecked = _findings(case, arguments, device)
    except MalformedError:
        if not (findings := _invalid_modules(case)):
            raise
        unchecked = []
    for each in unchecked:
        console.note(f"not all was checked: {each}")
    status = 1 if findings else 3 if unchecked else 0
    if arguments.json:
        listed = [finding.to_json() for finding in findings]
        verdict = {"ok": not status, **flags.device_json(device)}
        console.emit_json(verdict | {"findings": strict_json(listed), "unchecked": unchecked})
    else:
        if findings:
            console.emit(format_findings(findings))
        if any(finding.kind == "unwritten" for finding in findings):
            console.note(
                "if a buffer is meant to be written only in part, pass --allow-unwritten ARG"
            )
        clean = "no findings" + " in what could be checked" * bool(unchecked)
        console.note(counted(len(findings), "finding") if findings else clean)
    return status


def _findings(
    case: Case, arguments: argparse.Namespace, device: "Device"
) -> tuple[list["Finding"], list[str]]:
    """Return the findings, and what could not be checked."""
    from vkrun.api.cases import prepare_case
    from vkrun.cli.outputs import Outputs
    from vkrun.devtools.check.checked_case import CheckedCase

    ready = prepare_case(case.with_settings(source_lines=True), device)
    outputs = Outputs(arguments.out, ready)
    seeks_nans = arguments.nan or os.environ.get("VKRUN_CHECK") == "nan"
    checked = CheckedCase(ready, device.engine, seeks_nans)
    with on_the_device(arguments.timeout):
        checked.run()
    for note in dict.fromkeys(ready.grid_notes):
        console.note(note)
    if not checked.findings:
        outputs.save()
    return checked.findings, checked.unchecked


def _invalid_modules(case: Case) -> list["Finding"]:
    """Return spirv-val's findings, for modules that are too broken even to be loaded."""
    from vkrun.api.reflection import modules_of
    from vkrun.base import files
    from vkrun.devtools.check.validity import validate_module

    return [
        finding
        for step in case.steps
        for code in modules_of(case.path_of(step), case.options_of(step))
        for finding in validate_module(code, files.shown(step.kernel)).findings
    ]
