"""A long-lived process that times one contestant whenever it is given a turn.

usage: python -m contestants.worker MODULE WAY KERNEL_FOLDER

It prints the device's name, then answers each line of its input with one line:
    turn WORK FLOATS SECONDS    the seconds that each launch took
    drop                        nothing, once all that the turns made is freed
"""

import gc
import importlib
import os
import sys
from collections import deque
from pathlib import Path
from time import perf_counter

import numpy as np

from contestants.job import Array, Job, Launch

SLOW_LAUNCH = 0.05  # Past these seconds, waking up is too small a part to need a warm-up.
_CHUNK = 1 << 16  # Whole-array temporaries would count as the contestant's peak memory.


class Task:
    def __init__(self, job: Job, launch: Launch) -> None:
        self._launch = launch
        self._factors = job.factors
        self._renews = job.work == "fresh"
        # Old arrays are held for a while, or the allocator would hand out their addresses again.
        self._held: deque[list[Array]] = deque(maxlen=2048)
        self._arrays = [np.empty(job.floats, np.float32) for _ in range(3)]
        pattern = np.arange(64 * 1009, dtype=np.float32) % 1009
        for start in range(0, job.floats, pattern.size):
            part = self._arrays[0][start : start + pattern.size]
            part[:] = pattern[: part.size]
        self._launches = self._turns = self._factor = 0
        self._latest = 0.0

    def take_turn(self, seconds: float) -> list[float]:
        self._turns += 1
        self._arrays[1].fill(self._turns % 7 + 1)  # So that an earlier turn's result cannot pass.
        while self._launches < len(self._factors):
            self._time_launch()
        end = perf_counter() + seconds / 2
        while self._latest < SLOW_LAUNCH and perf_counter() < end:
            self._time_launch()
        end = perf_counter() + seconds
        times = [self._time_launch()]
        while perf_counter() < end:
            times.append(self._time_launch())
        self._check_all()
        return times

    def _time_launch(self) -> float:
        kernel = self._launches % len(self._factors)
        self._launches += 1
        if self._renews:
            self._held.append(self._arrays)
            self._arrays = [array.copy() for array in self._arrays]
        a, b, c = self._arrays
        a[0] = a[-1] = stamp = self._launches % 4096
        launch = self._launch
        start = perf_counter()
        launch(a, b, c, kernel)
        self._latest = perf_counter() - start
        self._factor = self._factors[kernel]
        if not c.item(0) == c.item(-1) == stamp + self._factor * b.item(0):
            sys.exit("wrong result")
        return self._latest

    def _check_all(self) -> None:
        for start in range(0, self._arrays[0].size, _CHUNK):
            a, b, c = (array[start : start + _CHUNK] for array in self._arrays)
            if not np.array_equal(c, a + self._factor * b):
                sys.exit("wrong result")


def main(module: str, way: str, folder: str) -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # What a peer prints must not pass for a reply.
    contestant = importlib.import_module(f"contestants.{module}").Contestant(way)
    print(contestant.device_name, file=replies)
    tasks: dict[Job, Task] = {}
    for line in sys.stdin:
        match line.split():
            case ["turn", work, floats, seconds]:
                job = Job(work, int(floats), Path(folder))
                if job not in tasks:
                    tasks[job] = Task(job, contestant.prepare(job))
                print(*tasks[job].take_turn(float(seconds)), file=replies)
            case _:
                tasks.clear()
                gc.collect()
                print(file=replies)


if __name__ == "__main__":
    main(*sys.argv[1:])
