"""Timing kernels on the device: `vkrun.bench` and `vkrun.sweep`."""

import itertools
import numbers
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from vkrun.base.errors import InputError, UnsupportedError
from vkrun.devtools.compare.differences import mismatch_report
from vkrun.devtools.timing.copies import Call, DeviceCopies
from vkrun.devtools.timing.equal_work import WorkDone, why_unranked
from vkrun.runtime.arguments.parameters import parameters_for
from vkrun.runtime.arguments.spans import BufferView
from vkrun.runtime.device.buffer import Buffer
from vkrun.runtime.device.graph import TimedGraph
from vkrun.runtime.device.plain_device import PlainDevice
from vkrun.runtime.kernels.launchable import Grid, Launchable, Push
from vkrun.runtime.launch.checks import as_triple

T = TypeVar("T")
_WARM_UPS = 2
# Unless told how often, repeat for this long, within these counts.
_SECONDS, _MIN_REPEATS, _MAX_REPEATS = 0.5, 5, 1000


class Measurement(NamedTuple):
    """The times of a launch on the device, in seconds."""

    samples: tuple[float, ...]
    nbytes: int  # Those read, plus those written.
    flops: float | None

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def spread(self) -> float:
        """The interquartile range."""
        low, high = np.percentile(self.samples, [25, 75])
        return float(high - low)

    @property
    def gb_per_second(self) -> float:
        return self._rate(self.nbytes)

    @property
    def gflops(self) -> float | None:
        return None if self.flops is None else self._rate(self.flops)

    def _rate(self, amount: float) -> float:
        return amount / self.median / 1e9 if self.median else float("inf")


class Trial(NamedTuple):
    """One combination of a sweep."""

    spec: dict[Any, Any]
    outcome: str  # "ok", "wrong" (it failed an expectation) or "skipped" (the device cannot).
    measurement: Measurement | None = None
    reason: str = ""


def bench(
    kernel: Launchable,
    *arguments: Any,
    grid: Grid | None = None,
    threads: Grid | None = None,
    push: Push | None = None,
    repeats: int | None = None,
    flops: float | None = None,
) -> Measurement:
    """Time a launch on the device, and return the measurement.

    Args:
        kernel: What `load` has returned.
        *arguments: The kernel's arguments. It runs on device copies, so they stay as they are.
        grid: How many workgroups to launch: a number, up to three, or a `Buffer` of three `u32`.
        threads: How many invocations to launch, in place of `grid`. It is rounded up to workgroups.
        push: The push constants, as a dict by name or as bytes.
        repeats: How many launches to time. The default fills half a second, with 5 to 1,000.
        flops: The floating-point operations of one launch, for `gflops`.
    """
    if not hasattr(kernel, "device"):
        raise InputError("bench takes a kernel from vkrun.load")
    call = kernel, arguments, {"grid": grid, "threads": threads, "push": push}
    return measure(kernel.device, [call], repeats, flops)


def sweep(
    load: Callable[[dict[Any, Any]], Launchable],
    arguments: Sequence[Any],
    options: dict[str, Any],
    spec: Mapping[Any, Sequence[Any]],
    expect: Mapping[int, Any] | None,
    tolerance: tuple[float | None, float | None, int | None],
    repeats: int | None,
    flops: float | None,
) -> list[Trial]:
    """Time every combination of `spec`, and rank them. `load` gives the kernel for one."""
    expect = {} if expect is None else expect
    if not isinstance(expect, Mapping) or any(key not in range(len(arguments)) for key in expect):
        raise InputError(
            f"expect= takes a dict whose keys are positions of arguments, below {len(arguments)}"
        )

    done: dict[int, WorkDone] = {}

    def attempt(choice: dict[Any, Any]) -> Trial:
        kernel = load(choice)
        copies = DeviceCopies(kernel.device, [(kernel, arguments, options)])
        is_unchecked = options["grid"] is not None and not expect
        kinds = parameters_for(kernel.name, kernel.parameters, len(copies.arguments[0]))
        compared = [
            index
            for index, parameter in enumerate(kinds if is_unchecked else ())
            if parameter.written and isinstance(copies.arguments[0][index], BufferView)
        ]
        before = [*map(copies.read, compared)]
        copies.launch()
        results = {index: copies.read(index) for index in expect}
        if is_unchecked:
            done[id(choice)] = WorkDone.of([kernel], before, [*map(copies.read, compared)])
        copies.restore()
        for index, expected in expect.items():
            if report := mismatch_report(results[index], expected, *tolerance):
                return Trial(choice, "wrong", reason=f"argument {index}: {report}")
        return Trial(
            choice, "ok", measure(kernel.device, [(kernel, arguments, options)], repeats, flops)
        )

    trials = [_or_skipped(attempt, choice) for choice in combinations(spec)]
    return ranked(trials, [done.get(id(each.spec)) for each in trials])


def combinations(choices: Mapping[T, Sequence[Any]]) -> Iterator[dict[T, Any]]:
    listed = [[*values] if _is_several(values) else [values] for values in choices.values()]
    for name, values in zip(choices, listed, strict=True):
        if not values:
            raise InputError(f"there is no value to try for {name}")
    return (dict(zip(choices, values, strict=True)) for values in itertools.product(*listed))


def _is_several(values: object) -> bool:
    is_single = isinstance(values, (str, bytes)) or getattr(values, "ndim", 1) == 0
    return isinstance(values, Iterable) and not is_single


def _or_skipped(attempt: Callable[[dict[Any, Any]], Trial], choice: dict[Any, Any]) -> Trial:
    try:
        return attempt(choice)
    except UnsupportedError as error:
        return Trial(choice, "skipped", reason=str(error))


def ranked(trials: list[Trial], done: Sequence[WorkDone | None]) -> list[Trial]:
    """Return the trials with the fastest first, and mark as wrong those that did less work.

    `done` has the outputs of each trial, or None where there is no need to compare them.
    """
    all_work = [each for each in done if each]
    judged = [
        Trial(trial.spec, "wrong", reason=reason)
        if work and (reason := why_unranked(work, all_work))
        else trial
        for trial, work in zip(trials, done, strict=True)
    ]
    return sorted(
        judged, key=lambda trial: trial.measurement.median if trial.measurement else np.inf
    )


def measure(
    device: PlainDevice, calls: Sequence[Call], repeats: int | None, flops: float | None
) -> Measurement:
    if repeats is not None and (not isinstance(repeats, numbers.Integral) or repeats < 1):
        raise InputError(f"repeats must be a whole number above 0; got {repeats!r}")
    if flops is not None and not (isinstance(flops, numbers.Real) and 0 < float(flops) < np.inf):
        raise InputError(f"flops must be a number above 0; got {flops!r}")
    if all(_is_empty(options) for _, _, options in calls):
        raise InputError("there is nothing to time: the grid is empty")
    copies = DeviceCopies(device, calls)
    with TimedGraph(copies.device.engine) as graph:
        copies.launch()

    def once() -> float:
        copies.restore()
        return graph.measure()

    for _ in range(_WARM_UPS):
        once()
    deadline = time.monotonic() + _SECONDS
    samples = [once() for _ in range(repeats or _MIN_REPEATS)]
    while repeats is None and len(samples) < _MAX_REPEATS and time.monotonic() < deadline:
        samples.append(once())
    copies.restore()
    return Measurement(tuple(samples), copies.traffic, flops)


def _is_empty(options: dict[str, Any]) -> bool:
    sizes = {name: options.get(name) for name in ("grid", "threads")}
    known = {name: x for name, x in sizes.items() if x is not None and not isinstance(x, Buffer)}
    return any(0 in as_triple(size, name) for name, size in known.items())
