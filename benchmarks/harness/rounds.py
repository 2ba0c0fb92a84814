"""Letting the entries of a row take turns."""

import random
import time
from collections.abc import Callable, Mapping

from harness.results import Row
from harness.workers import UnavailableError, WorkerError

FEWEST_ROUNDS = 3


def interleave(row: Row, turns: Mapping[str, Callable[[], float]], seconds: float) -> Row:
    """Each round is in a new order, so that nobody always follows the same neighbour."""
    row.rounds = {entry: [] for entry in turns}
    shuffler, done, end = random.Random(0), 0, 0.0
    while row.rounds and (done < FEWEST_ROUNDS or time.monotonic() < end):
        for entry in shuffler.sample(list(row.rounds), len(row.rounds)):
            try:
                row.rounds[entry].append(turns[entry]())
            except WorkerError as error:
                del row.rounds[entry]
                note_error(row, entry, error)
        done += 1
        if done == 1:  # The first round also starts workers and compiles kernels.
            end = time.monotonic() + seconds
    return row


def note_error(row: Row, entry: str, error: WorkerError) -> None:
    (row.absent if isinstance(error, UnavailableError) else row.failed)[entry] = str(error)
