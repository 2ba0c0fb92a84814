"""Run a program, and list its kernels by the time that they take on the device."""

import argparse
import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, TextIO

from vkrun.base import files
from vkrun.base.errors import InputError
from vkrun.cli import console
from vkrun.cli.applications import running

if TYPE_CHECKING:
    from vkrun.devtools.applications.timings import KernelTime


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "vkrun bench [options] -- COMMAND ..."
    parser.epilog = "example:\n  vkrun bench --trace trace.json -- ./app model.bin"
    parser.add_argument("--trace", metavar="FILE.json", help="write a trace that Perfetto opens")
    running.add_flags(parser, takes_snapshots=False)


def main(arguments: argparse.Namespace) -> int:
    run, start = running.ApplicationRun(arguments), time.monotonic() * 1e6
    with _trace_file(arguments.trace) as file, run.started() as serve:
        from vkrun.devtools.applications.timings import ApplicationTimes, TraceWriter

        trace = TraceWriter(file, start) if file else None
        times = ApplicationTimes(run.census, trace)
        serve(times.new_session)
        if trace:
            trace.finish()
    status, kernels = run.exit_status(), times.by_kernel()
    if arguments.json:
        listed = [each._asdict() for each in kernels]
        console.emit_json(run.to_json(status) | {"kernels": listed, "gaps": run.gaps})
    elif kernels:
        console.emit("\n".join(_table(kernels)))
    run.note_gaps()
    return status


@contextlib.contextmanager
def _trace_file(path: str | None) -> Iterator[TextIO | None]:
    if path is None:
        yield None
        return
    if files.suffix_of(path) != ".json":  # This also keeps the program's own files safe.
        raise InputError(f"--trace writes JSON: name {files.shown(path)} .json")
    with files.replacing(path) as file:
        yield file


def _table(kernels: Sequence["KernelTime"]) -> Iterator[str]:
    whole = sum(each.others_us for each in kernels) or 1
    yield f"{'calls':>8} {'first':>10} {'others':>10} {'share':>6} {'median':>10}  kernel"
    for each in kernels:
        others = "-", "-", "-"
        if each.median_us is not None:
            others = _time(each.others_us), f"{each.others_us / whole:.1%}", _time(each.median_us)
        yield "{:>8,} {:>10} {:>10} {:>6} {:>10}  {}".format(
            each.dispatches, _time(each.first_us), *others, each.kernel
        )


def _time(microseconds: float) -> str:
    for unit, size in ("s", 1e6), ("ms", 1e3):
        if microseconds >= size:
            return f"{microseconds / size:.2f} {unit}"
    return f"{microseconds:.2f} us"
