"""What the subcommands share: their flags, running the application, and their exit status."""

import argparse
import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from vkrun.base.errors import DeviceError, InputError, UnsupportedError
from vkrun.base.progress import Progress
from vkrun.cli import console, numbers
from vkrun.devtools.applications.census import Census

if TYPE_CHECKING:
    from vkrun.devtools.applications.process.channel import LayerChannel, Peer

DEFAULT_SNAPSHOT_MIB = 2048
_PROGRESS_DELAY, _PROGRESS_PERIOD = 2.0, 0.25


def add_flags(
    parser: argparse.ArgumentParser, *, takes_snapshots: bool, timeout_help: str = ""
) -> None:
    add = parser.add_argument_group("dispatches").add_argument
    add(
        "--kernel",
        dest="patterns",
        action="append",
        default=[],
        metavar="PATTERN",
        help="only kernels whose name has this text, or matches it with * and ?; repeatable",
    )
    add("--skip", type=numbers.whole, default=0, metavar="N", help="pass over the first N of those")
    add("--count", type=numbers.count, metavar="N", help="take at most N of them")
    add = parser.add_argument_group("limits").add_argument
    text = "end the program if its device makes no progress for S seconds"
    add("--timeout", type=numbers.seconds, metavar="S", help=text + timeout_help)
    if takes_snapshots:
        add(
            "--snapshot-memory",
            type=numbers.count,
            default=DEFAULT_SNAPSHOT_MIB,
            metavar="MIB",
            help=f"the most that each device holds in snapshots (default: {DEFAULT_SNAPSHOT_MIB})",
        )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


class ApplicationRun:
    """One run of the user's command."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        if not arguments.command:
            raise InputError("give the program to run after --, as in: -- ./app its arguments")
        self._arguments = arguments
        self.census = Census(
            [x.strip() for x in arguments.patterns], arguments.skip, arguments.count
        )
        self.status, self._has_timed_out = 0, False

    @contextlib.contextmanager
    def started(self) -> Iterator[Callable[[Callable[["LayerChannel", int], "Peer"]], None]]:
        """Start the program, and yield the function that serves it to its end.

        The program runs until it opens a device, so what the block imports costs no time.
        """
        if sys.platform != "linux":
            raise UnsupportedError("running a program under vkrun needs Linux")
        from vkrun.devtools.applications.process import server

        next_show = 0.0

        def show() -> None:
            nonlocal next_show
            if self.census.chosen and (now := time.monotonic()) >= next_show:
                next_show = now + _PROGRESS_PERIOD
                progress.show(self.census.saved, self.census.chosen, "dispatches")

        def serve(new_peer: Callable[["LayerChannel", int], "Peer"]) -> None:
            self.status, self._has_timed_out = layer.serve(new_peer, show)

        layer = server.LayerServer(self._arguments.command, self._arguments.timeout)
        with contextlib.closing(layer), Progress(_PROGRESS_DELAY) as progress:
            yield serve

    @property
    def gaps(self) -> list[str]:
        """A text for all that was asked for and has no result."""
        return [*self.census.gaps(), *self.census.unfinished]

    def note_gaps(self) -> None:
        if self._has_timed_out:
            waited = self._arguments.timeout
            console.note(
                f"the program was ended, since its device made no progress in {waited:g} s"
            )
        for text in self.gaps:
            console.note(text)

    def exit_status(self, *, has_faults: bool = False, is_whole: bool = True) -> int:
        """Return 1 for a fault, and else the program's status, or 3 if 0 would claim too much."""
        if has_faults:
            return 1
        if self._has_timed_out:
            return DeviceError.exit_status
        return self.status or (0 if is_whole and not self.gaps else UnsupportedError.exit_status)

    def to_json(self, status: int) -> dict[str, Any]:
        census = self.census
        return {
            "ok": not status,
            "program_status": self.status,
            "devices": list(dict.fromkeys(census.devices)),
            "submitted": census.submitted,
            "chosen": census.chosen,
            "captured": census.saved,
            "not_captured": census.missed.to_json(),
        }
