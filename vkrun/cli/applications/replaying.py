"""What `check` and `diff` share: a capture that is thrown away, and the flags of its replays."""

import argparse
import contextlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from vkrun.base import files
from vkrun.cli import numbers
from vkrun.cli.applications import running
from vkrun.devtools.capture import limit

if TYPE_CHECKING:
    from vkrun.devtools.applications.capture import ApplicationCapture, SavedDispatch

DEFAULT_TIMEOUT = 120.0


def add_flags(parser: argparse.ArgumentParser, *, several_devices: bool) -> None:
    also = f"; also give up on a replay after that (default there: {DEFAULT_TIMEOUT:g})"
    running.add_flags(parser, takes_snapshots=True, timeout_help=also)
    add = parser.add_argument_group("replays").add_argument
    if several_devices:
        text = "repeatable; the default is all but the program's own"
        add("--device", action="append", metavar="INDEX|NAME", help=text)
    else:
        add("--device", metavar="INDEX|NAME", help="the default is the program's own")
    numbers.add_jobs_flag(add)
    add("--cases", metavar="DIR", help="where the cases that show a fault go (default: a new one)")
    parser.set_defaults(backend="vulkan", validate=False, verbose=False)


@contextlib.contextmanager
def captured(
    run: running.ApplicationRun, arguments: argparse.Namespace, *, seeks_barriers: bool = False
) -> Iterator["ApplicationCapture"]:
    """Run the program, and yield its capture, which lasts as long as the block."""
    limit.capture_limit_mib()
    if arguments.cases:
        files.make_directory(arguments.cases)
        files.check_folder_is_writable(arguments.cases)
    with tempfile.TemporaryDirectory(prefix="vkrun-capture-") as folder:
        with run.started() as serve:
            from vkrun.devtools.applications.capture import ApplicationCapture

            memory = arguments.snapshot_memory << 20
            capture = ApplicationCapture(folder, run.census, memory, seeks_barriers=seeks_barriers)
            serve(capture.new_session)
        os.environ.pop("VKRUN_CAPTURE", None)  # It was meant for the program, not for the replays.
        yield capture


def replay_all(
    action: str,
    runs: Sequence[tuple["SavedDispatch", int]],
    arguments: argparse.Namespace,
    **settings: Any,
) -> Iterator[tuple["SavedDispatch", int, Any]]:
    """Replay each dispatch on the device whose index is beside it, with a `Replayer`'s settings."""
    from vkrun.cli.case_loader import CaseLoader
    from vkrun.devtools.applications import scheduler
    from vkrun.devtools.applications.replay import Replayer

    timeout = arguments.timeout or DEFAULT_TIMEOUT
    replayer = Replayer(CaseLoader(arguments, check=False).prepare, timeout, **settings)
    return scheduler.replay_all(action, runs, replayer, arguments.jobs, timeout)


def keep_cases(chosen: Sequence["SavedDispatch"], arguments: argparse.Namespace) -> dict[int, str]:
    """Copy some cases to where they outlast the run, and return their paths by their numbers."""
    from vkrun.devtools.applications.capture import export_cases

    if not chosen:
        return {}
    return export_cases(chosen, arguments.cases or tempfile.mkdtemp(prefix="vkrun-cases-"))
