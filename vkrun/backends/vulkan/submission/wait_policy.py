"""Choosing whether to poll for a launch or to sleep, which depends on driver and machine."""

import os
import time
from collections.abc import Callable

LONGEST_POLL_SECONDS = 1e-3  # Polling for a longer launch would take a core from its kernel.
_RUNS_PER_TRIAL, _RUNS_BETWEEN_TRIALS = 7, 2000
yield_core = getattr(os, "sched_yield", int)


class WaitPolicy:
    """Times both ways of waiting on a launch that repeats, now and then, and keeps the faster.

    The owner counts `runs_left` down, and calls `run_trial` in the place of a run once that is 0.
    """

    def __init__(self) -> None:
        self.polls = False
        self.runs_left = 0
        self._seconds: list[float] = []

    def run_trial(self, run: Callable[[bool], None]) -> None:
        """Time one call of `run(polls)`. The runs of each way come in a row, as cores warm up."""
        seconds, start = self._seconds, time.perf_counter()
        run(len(seconds) >= _RUNS_PER_TRIAL)
        seconds.append(time.perf_counter() - start)
        sleeping, polling = sorted(seconds[:_RUNS_PER_TRIAL]), sorted(seconds[_RUNS_PER_TRIAL:])
        middle = _RUNS_PER_TRIAL // 2
        if len(sleeping) == _RUNS_PER_TRIAL and sleeping[0] > LONGEST_POLL_SECONDS:
            self._choose(polls=False)
        elif len(polling) == _RUNS_PER_TRIAL:
            self._choose(polls=polling[middle] < sleeping[middle])

    def _choose(self, polls: bool) -> None:
        self.polls, self.runs_left, self._seconds = polls, _RUNS_BETWEEN_TRIALS, []
