"""The time that each dispatch of an MLIR function takes."""

import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

from vkrun.devtools.timing.copies import DeviceCopies
from vkrun.executable.steps import Dispatch
from vkrun.runtime.device.graph import TimedGraph
from vkrun.runtime.functions.compiled_function import CompiledFunction

_ROUNDS = 5
_MAX_TIMED = 2048  # A host loop may launch many more. The rest count as those that were timed.


class DispatchTime(NamedTuple):
    """One dispatch of the source. A loop on the host may launch it several times in a call."""

    lines: Sequence[int]
    launches: int
    seconds: float  # For all of those.
    schedule: str
    op: str  # The ops that it runs, and their shapes.


def timed(function: CompiledFunction, launch: Callable[[], None]) -> TimedGraph:
    """Record a launch without running it, and return a graph whose `measure` times it."""
    with TimedGraph(function.device.engine) as graph:
        launch()
    return graph


def dispatch_times(function: CompiledFunction, arguments: Sequence[object]) -> list[DispatchTime]:
    """Return the time of each dispatch. They run in order, so that each has its real inputs."""
    copies = DeviceCopies(function.device, [(function, arguments, {})])
    copies.launch()
    steps: dict[int, Dispatch] = {}
    counts: dict[int, int] = {}
    graphs: list[tuple[int, TimedGraph]] = []
    for step, launch in function.runner.launchers(copies.arguments[0]):
        if len(graphs) < _MAX_TIMED or id(step) not in steps:
            graphs.append((id(step), timed(function, launch)))
        steps[id(step)], counts[id(step)] = step, counts.get(id(step), 0) + 1
    rounds = []
    for _ in range(_ROUNDS):
        copies.restore()
        rounds.append([graph.measure() for _, graph in graphs])
    seconds: dict[int, list[float]] = {key: [] for key in steps}
    for (key, _), samples in zip(graphs, zip(*rounds, strict=True), strict=True):
        seconds[key].append(statistics.median(samples))
    schedules = function.runner.executable.schedules
    totals = {key: counts[key] * statistics.mean(seconds[key]) for key in steps}
    return [
        DispatchTime(step.lines, counts[key], totals[key], schedules[step.module], step.title)
        for key, step in steps.items()
    ]
