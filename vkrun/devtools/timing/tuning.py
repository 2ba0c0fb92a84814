"""Searching the schedules of an MLIR function on its device."""

import contextlib
import json
import time
import warnings
from collections.abc import Callable, Sequence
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
Ranks = tuple[int, ...]  # For each module, which of its candidate schedules it has.
_TURNS = 7
_LEAST_GAIN = 0.03  # A smaller one may be noise.


class TunedFunction(CompiledFunction):
    """A compiled function whose first call chooses its schedules, on copies of the arguments."""

    def __init__(
        self,
        default: CompiledFunction,
        compile_: Callable[[Ranks], CompiledFunction],
        seconds: float,
    ) -> None:
        super().__init__(default.runner)
        self._compile, self._seconds = compile_, seconds
        self._is_tuned = all(count == 1 for _, count in default.runner.executable.schedules)

    def __call__(self, *arguments: object, **launch: Any) -> object:
        self._tune(arguments)
        return super().__call__(*arguments, **launch)

    def _tune(self, arguments: Sequence[object]) -> None:
        if self._is_tuned:
            return
        default = CompiledFunction(self.runner)
        default.runner.convention.check_count(arguments)
        arguments = default.runner.convention.as_real(default.runner.with_results(arguments))
        sizes = default.runner.convention.variables(arguments)
        modules = [cache.digest(code) for code in default.runner.executable.modules]
        # A search that had less time may have missed the best.
        selection = default.device.engine.selection
        device = selection.info._replace(index=0), selection.driver_version
        facts = device, modules, default.runner.executable.schedules, self._seconds
        key = ascii((facts, [size for name, size in sizes.items() if "." in name.name])).encode()
        if (stored := cache.fetch("tuning", key)) is not None:
            ranks: Ranks = tuple(json.loads(stored))
        elif default.device.engine.queue.recorders.current:
            raise InputError("a function cannot be tuned while recording: call it once before")
        else:
            with contextlib.redirect_stdout(None), Progress() as progress:  # Kernels may print.
                ranks = _Search(default, self._compile, arguments).run(self._seconds, progress)
            cache.store("tuning", key, json.dumps(ranks).encode())
        self.runner, self._is_tuned = (self._compile(ranks) if any(ranks) else default).runner, True


class _Search:
    """Round n tries the nth candidate of every kernel at once, against the best so far."""

    def __init__(
        self,
        default: CompiledFunction,
        compile_: Callable[[Ranks], CompiledFunction],
        arguments: Sequence[object],
    ) -> None:
        self._compile, self._name = compile_, default.name
        self._counts = [count for _, count in default.runner.executable.schedules]
        self._copies = DeviceCopies(default.device, [(default, arguments, {})])
        self._expected = self._results_of(default)
        self._best = {module: (0, graph) for module, graph in self._graphs_of(default).items()}

    def run(self, seconds: float, progress: Progress) -> Ranks:
        """No round starts after the time is up."""
        deadline, rounds = time.monotonic() + seconds, max(self._counts)
        for rank in range(1, rounds):
            if time.monotonic() >= deadline:
                break
            progress.show(rank, rounds, f"tuning {self._name}")
            function = self._if_right(tuple(rank * (rank < count) for count in self._counts))
            for module, graph in self._graphs_of(function).items() if function else ():
                if rank < self._counts[module] and _is_faster(graph, self._best[module][1]):
                    self._best[module] = rank, graph
        ranks = tuple(self._best.get(module, [0])[0] for module in range(len(self._counts)))
        return ranks if any(ranks) and self._if_right(ranks) else ()

    def _if_right(self, ranks: Ranks) -> CompiledFunction | None:
        try:
            results = self._results_of(function := self._compile(ranks))
        except UnsupportedError:
            return None  # It may need more workgroup memory than this device has.
        except CheckError:
            results = []
        if results and all(map(agrees_roughly, results, self._expected)):
            return function
        message = f"a schedule of {self._name} changes its result, and is left out of the search"
        warnings.warn(message, KernelWarning, stacklevel=5)
        return None

    def _results_of(self, function: CompiledFunction) -> list[Any]:
        self._copies.restore()
        function(*self._copies.arguments[0])
        return [self._copies.read(n) for n, each in enumerate(function.parameters) if each.written]

    def _graphs_of(self, function: CompiledFunction) -> dict[int, TimedGraph]:
        """One dispatch of each module stands for all."""
        launches = {
            step.module: x for step, x in function.runner.launchers(self._copies.arguments[0])
        }
        return {n: timed(function, x) for n, x in launches.items() if self._counts[n] > 1}


def _is_faster(candidate: TimedGraph, best: TimedGraph) -> bool:
    """They take turns, so that whatever else the machine does slows both."""
    new, old = np.array([(candidate.measure(), best.measure()) for _ in range(_TURNS)]).T
    return bool(new.min() < old.min() * (1 - _LEAST_GAIN) and np.median(new) < np.median(old))
