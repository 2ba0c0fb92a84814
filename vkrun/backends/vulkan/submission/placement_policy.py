"""Choosing between one core and all of them for a long chain of dispatches, by timing both."""

import time
from collections.abc import Callable

from vkrun.backends.vulkan.driver.worker_threads import ThreadPlacement

LONG_CHAIN = 32  # In dispatches. In a shorter one, waking the cores is no large part of the time.
_RUNS_PER_TRIAL, _RUNS_BETWEEN_TRIALS = 2, 200
# With more cores busy than this, one alone is not tried. So a trial never slows a run by more.
_MOST_BUSY_CORES = 1.6


class PlacementPolicy:
    """Times both placements on a chain that repeats, now and then, and keeps the faster.

    The owner counts `runs_left` down, and calls `run_trial` in the place of a run once that is 0.
    """

    def __init__(self) -> None:
        self.placement = ThreadPlacement.SPREAD
        self.runs_left = 1  # In the first run, the driver compiles.
        self._seconds: list[float] = []
        self._busy_seconds = 0.0

    def run_trial(self, run: Callable[[], None]) -> None:
        """Time one call, which must run the chain with `placement`, and wait for it."""
        seconds, is_spread = self._seconds, len(self._seconds) < _RUNS_PER_TRIAL
        self.placement = ThreadPlacement.SPREAD if is_spread else ThreadPlacement.TOGETHER
        start, busy = time.perf_counter(), time.process_time()
        run()
        seconds.append(time.perf_counter() - start)
        self._busy_seconds += time.process_time() - busy
        spread, together = seconds[:_RUNS_PER_TRIAL], seconds[_RUNS_PER_TRIAL:]
        if len(seconds) == _RUNS_PER_TRIAL and self._busy_seconds > _MOST_BUSY_CORES * sum(spread):
            self._choose(is_together=False)
        elif len(together) == _RUNS_PER_TRIAL:
            self._choose(is_together=sum(together) < sum(spread))

    def _choose(self, is_together: bool) -> None:
        self.placement = ThreadPlacement.TOGETHER if is_together else ThreadPlacement.SPREAD
        self.runs_left, self._seconds, self._busy_seconds = _RUNS_BETWEEN_TRIALS, [], 0.0
