"""Searching the schedules of an MLIR function on its device."""

import contextlib
import itertools
import json
import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from vkrun.base import cache
from vkrun.base.errors import CheckError, InputError, KernelWarning, UnsupportedError
from vkrun.base.progress import Progress
from vkrun.devtools.compare.differences import agrees_roughly
from vkrun.devtools.timing.copies import DeviceCopies
from vkrun.devtools.timing.dispatch_times import timed
from vkrun.runtime.device.graph import TimedGraph
from vkrun.runtime.functions.compiled_function import CompiledFunction

DEFAULT_SECONDS = 60
ScheduleIndices = Mapping[str, int]  # By the tuning key of a region, which candidate it takes.
# The dispatches that run one region: one launch of each kernel, and how many a call makes.
_Launches = list[tuple[TimedGraph, int]]
_SAMPLES = 7
_LEAST_GAIN = 0.03  # A smaller one may be noise.


class TunedFunction(CompiledFunction):
    """A compiled function whose first call chooses its schedules, on copies of the arguments."""

    def __init__(
        self,
        default: CompiledFunction,
        compile_: Callable[[ScheduleIndices], CompiledFunction],
        seconds: float,
    ) -> None:
        super().__init__(default.runner)
        self._compile, self._seconds = compile_, seconds
        self._is_tuned = all(count == 1 for _, count in default.runner.executable.candidate_counts)

    def __call__(self, *arguments: object, **launch: Any) -> object:
        self.tune(arguments)
        return super().__call__(*arguments, **launch)

    def tune(self, arguments: Sequence[object]) -> None:
        """Choose the schedules for the sizes of these arguments, unless that has been done."""
        if self._is_tuned:
            return
        self.runner.convention.check_count(arguments)
        arguments = self.runner.convention.as_arrays(self.runner.with_results(arguments))
        key = self._cache_key(arguments)
        if (stored := cache.fetch("tuning", key)) is not None:
            indices: ScheduleIndices = json.loads(stored)
        elif self.device.engine.queue.recorders.current:
            raise InputError("a function cannot be tuned while recording: call it once before")
        else:
            with contextlib.redirect_stdout(None), Progress() as progress:  # Kernels may print.
                search = _Search(CompiledFunction(self.runner), self._compile, arguments, progress)
                indices = search.run(self._seconds)
            cache.store("tuning", key, json.dumps(indices).encode())
        if indices:
            self.runner = self._compile(indices).runner
        self._is_tuned = True

    def _cache_key(self, arguments: Sequence[object]) -> bytes:
        """Return the key of the winners. It has the time, as a short search may miss the best."""
        executable, selection = self.runner.executable, self.device.engine.selection
        variables = self.runner.convention.variables(arguments)
        dimensions = [size for variable, size in variables.items() if "." in variable.name]
        device = selection.info._replace(index=0), selection.driver_version
        code = [*map(cache.digest, executable.modules)], executable.candidate_counts
        return ascii((device, code, dimensions, self._seconds)).encode()


class _Search:
    """Round n tries the nth candidate of every region at once, against the best so far."""

    def __init__(
        self,
        default: CompiledFunction,
        compile_: Callable[[ScheduleIndices], CompiledFunction],
        arguments: Sequence[object],
        progress: Progress,
    ) -> None:
        self._default, self._compile, self._progress = default, compile_, progress
        self._copies = DeviceCopies(default.device, [(default, arguments, {})])
        self._expected = self._results_of(default)

    def run(self, seconds: float) -> ScheduleIndices:
        """Return the winners that are not the default. No round starts after the time is up.

        A winner may have split its region into smaller ones, whose candidates are searched next.
        """
        deadline = time.monotonic() + seconds
        function, chosen = self._default, dict[str, int]()
        for depth in itertools.count(1):
            counts = function.runner.executable.candidate_counts
            if not (at_depth := {key: n for key, n in counts if key.count("/") == depth}):
                break
            winners = self._winners(function, chosen, at_depth, deadline)
            if winners and (together := self._if_right(chosen | winners)):
                function, chosen = together, chosen | winners
        self._copies.restore()  # The calls so far must leave no trace in the function's globals.
        return chosen

    def _winners(
        self,
        function: CompiledFunction,
        chosen: dict[str, int],
        counts: Mapping[str, int],
        deadline: float,
    ) -> dict[str, int]:
        """Return the best candidate of each of these regions, where that is not the first."""
        best = self._launches_of(function, [key for key, count in counts.items() if count > 1])
        winners, rounds = {}, max(counts.values())
        for index in range(1, rounds):
            if time.monotonic() >= deadline:
                break
            self._progress.show(index, rounds, f"tuning {function.name}")
            keys = [key for key in best if index < counts[key]]
            if keys and (trial := self._if_right(chosen | dict.fromkeys(keys, index))):
                for key, launches in self._launches_of(trial, keys).items():
                    if _is_faster(launches, best[key]):
                        best[key], winners[key] = launches, index
        return winners

    def _if_right(self, indices: ScheduleIndices) -> CompiledFunction | None:
        """Return the function with these candidates, if it runs and has the default's results."""
        try:
            results: list[Any] | None = self._results_of(function := self._compile(indices))
        except UnsupportedError:
            return None  # It may need more workgroup memory than this device has.
        except CheckError:
            results = None
        if results is not None and all(map(agrees_roughly, results, self._expected)):
            return function
        name = self._default.name
        message = f"a schedule of {name} changes its result, and is left out of the search"
        warnings.warn(message, KernelWarning, stacklevel=6)
        return None

    def _results_of(self, function: CompiledFunction) -> list[Any]:
        self._copies.restore()
        function(*self._copies.arguments[0])
        return [self._copies.read(n) for n, each in enumerate(function.parameters) if each.written]

    def _launches_of(self, function: CompiledFunction, keys: Sequence[str]) -> dict[str, _Launches]:
        """Return the launches of those of these regions that a call runs."""
        launchers = function.runner.launchers(self._copies.arguments[0])
        counts = Counter((step.tuning_key, step.module) for step, _ in launchers)
        samples = {(step.tuning_key, step.module): launch for step, launch in launchers}
        found = defaultdict[str, _Launches](list)
        for (own_key, module), launch in samples.items():
            for key in filter(own_key.startswith, keys):
                found[key].append((timed(function, launch), counts[own_key, module]))
        return found


def _is_faster(candidate: _Launches, best: _Launches) -> bool:
    """Return whether a candidate wins. They take turns, so that other load slows both alike."""

    def seconds(launches: _Launches) -> float:
        return sum(graph.measure() * count for graph, count in launches)

    new, old = np.array([(seconds(candidate), seconds(best)) for _ in range(_SAMPLES)]).T
    return bool(new.min() < old.min() * (1 - _LEAST_GAIN) and np.median(new) < np.median(old))
