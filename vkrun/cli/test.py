"""Run case files, and every NAME.vkrun.toml under the folders given."""

import argparse
import contextlib
import functools
from collections import Counter
from typing import TYPE_CHECKING, NamedTuple

from vkrun.base import files
from vkrun.base.errors import Error, InputError, MissingFeatureError, printable
from vkrun.base.progress import Progress
from vkrun.cases import casefile
from vkrun.cases.case import CASE_SUFFIX, Case
from vkrun.cli import console, flags, numbers
from vkrun.devtools.process import workers
from vkrun.devtools.process.isolation import explained, isolated, on_the_device

if TYPE_CHECKING:
    from vkrun.cli.case_loader import CaseLoader


class CaseOutcome(NamedTuple):
    """How one case ended."""

    name: str
    outcome: str  # "passed", "failed", "skipped" or "error".
    status: int
    report: str = ""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "example:\n  vkrun test shaders/ --device swiftshader"
    parser.add_argument("paths", nargs="+", metavar="PATH", help="a case file or a folder")
    numbers.add_jobs_flag(parser.add_argument)
    flags.add_device_flags(parser)


def main(arguments: argparse.Namespace) -> int:
    import vkrun.api.device  # noqa: F401 (else each child would import it afresh)
    from vkrun.cli.case_loader import CaseLoader

    paths = casefile.find_case_files(arguments.paths)
    if not paths:
        raise InputError(
            f"there is no *{CASE_SUFFIX} under {', '.join(map(files.shown, arguments.paths))}"
        )
    device = isolated(functools.partial(flags.describe_device, arguments))
    results, cases = [], []
    for path in paths:
        try:
            read = casefile.read_cases(path)
            cases += [(printable(path + f"::{case.name}" * (len(read) > 1)), case) for case in read]
        except Error as error:
            results.append(CaseOutcome(printable(path), "error", error.exit_status, str(error)))
            _show(results[-1], arguments)
    run = functools.partial(_run, CaseLoader(arguments), arguments.timeout)
    ended = workers.run_tasks(run, (case for _, case in cases), arguments.jobs, arguments.timeout)
    with contextlib.closing(ended):
        for done, (name, _) in enumerate(cases):
            with Progress() as progress:
                progress.show(done, len(cases), name)
                results.append(_outcome(name, *next(ended)))
            _show(results[-1], arguments)
    counts = Counter(result.outcome for result in results)
    # If every case was skipped, nothing was shown to work.
    status = max(result.status for result in results) or (0 if counts["passed"] else 3)
    if arguments.json:
        listed = [{"name": r.name, "outcome": r.outcome, "report": r.report} for r in results]
        console.emit_json({"ok": not status, **device, "cases": listed})
    else:
        skipped = f", {counts['skipped']} skipped" * bool(counts["skipped"])
        console.emit(
            f"{counts['passed']} passed, {counts['failed'] + counts['error']} failed{skipped}"
        )
    return status


def _run(loader: "CaseLoader", timeout: float | None, case: Case) -> list[str]:
    ready = loader.prepare(case)
    with on_the_device(timeout):
        return [mismatch.report() for mismatch in ready.run()]


def _outcome(name: str, case: Case, result: list[str] | Error) -> CaseOutcome:
    if isinstance(result, MissingFeatureError):
        return CaseOutcome(name, "skipped", 0, str(result))
    if isinstance(result, Error):
        report = str(explained(result, flags.kernels_of(case)))
        return CaseOutcome(name, "error", result.exit_status, report)
    outcome, status = ("failed", 1) if result else ("passed", 0)
    return CaseOutcome(name, outcome, status, "\n".join(result))


def _show(result: CaseOutcome, arguments: argparse.Namespace) -> None:
    if not arguments.json:
        details = "".join(f"\n  {line}" for line in result.report.splitlines())
        console.emit(f"{result.outcome} {result.name}{details}")
