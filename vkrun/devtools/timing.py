"""Timing kernels on the device: `vkrun.bench` and `vkrun.sweep`."""

import itertools
import numbers
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from vkrun.backends import host
from vkrun.backends.protocol import Storage
from vkrun.base.errors import InputError, UnsupportedError
from vkrun.devtools.compare import mismatch_report
from vkrun.runtime import buffer
from vkrun.runtime.arguments import BufferView, packed, view_of
from vkrun.runtime.checks import as_triple
from vkrun.runtime.device import PlainDevice
from vkrun.runtime.graph import Graph
from vkrun.runtime.launchable import Grid, Launchable, Push, Runnable
from vkrun.runtime.memref import MemRef, Span
from vkrun.runtime.parameters import parameters_for
from vkrun.runtime.placement import group_overlaps
from vkrun.values.dtypes import dtype_named

T = TypeVar("T")
Call = tuple[Runnable, Sequence[Any], dict[str, Any]]
_WARM_UPS = 2
# Unless told how often, repeat for this long, within these counts.
_SECONDS, _FEWEST, _MOST = 0.5, 5, 1000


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
    """Time a launch on device copies of the arguments, which are left as they are."""
    if not hasattr(kernel, "device"):
        raise InputError("bench takes a kernel from vkrun.load")
    return measure(
        kernel.device,
        [(kernel, arguments, {"grid": grid, "threads": threads, "push": push})],
        repeats,
        flops,
    )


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
    """The work of `vkrun.sweep`. `load` gives the kernel for one combination."""
    if not isinstance(spec, Mapping):
        raise InputError("spec= takes a dict of names or ids, and the values to try for each")
    expect = {} if expect is None else expect
    if not isinstance(expect, Mapping) or any(key not in range(len(arguments)) for key in expect):
        raise InputError(
            f"expect= takes a dict whose keys are positions of arguments, below {len(arguments)}"
        )

    def attempt(choice: dict[Any, Any]) -> Trial:
        kernel = load(choice)
        copies = _Copies(kernel.device, [(kernel, arguments, options)])
        kernel(*copies.arguments[0], **options)
        for index, expected in expect.items():
            if report := mismatch_report(copies.read(index), expected, *tolerance):
                return Trial(choice, "wrong", reason=f"argument {index}: {report}")
        return Trial(
            choice, "ok", measure(kernel.device, [(kernel, arguments, options)], repeats, flops)
        )

    return ranked([skipping(attempt, choice) for choice in combinations(spec)])


def combinations(choices: Mapping[T, Sequence[Any]]) -> Iterator[dict[T, Any]]:
    listed = [[*values] if _is_several(values) else [values] for values in choices.values()]
    for name, values in zip(choices, listed, strict=True):
        if not values:
            raise InputError(f"there is no value to try for {name}")
    return (dict(zip(choices, values, strict=True)) for values in itertools.product(*listed))


def _is_several(values: object) -> bool:
    is_single = isinstance(values, (str, bytes)) or getattr(values, "ndim", 1) == 0
    return isinstance(values, Iterable) and not is_single


def skipping(attempt: Callable[[dict[Any, Any]], Trial], choice: dict[Any, Any]) -> Trial:
    try:
        return attempt(choice)
    except UnsupportedError as error:
        return Trial(choice, "skipped", reason=str(error))


def ranked(trials: list[Trial]) -> list[Trial]:
    return sorted(
        trials, key=lambda trial: trial.measurement.median if trial.measurement else np.inf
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
    copies = _Copies(device, calls)
    with Graph(copies.device, timed=True) as graph:
        for (kernel, _, options), arguments in zip(calls, copies.arguments, strict=True):
            kernel(*arguments, **options)

    def once() -> float:
        copies.restore()
        return graph._measure()

    for _ in range(_WARM_UPS):
        once()
    deadline = time.monotonic() + _SECONDS
    samples = [once() for _ in range(repeats or _FEWEST)]
    while repeats is None and len(samples) < _MOST and time.monotonic() < deadline:
        samples.append(once())
    return Measurement(tuple(samples), copies.traffic, flops)


def _is_empty(options: dict[str, Any]) -> bool:
    sizes = {name: options.get(name) for name in ("grid", "threads")}
    return any(0 in as_triple(size, name) for name, size in sizes.items() if size is not None)


class _Copies:
    """The array arguments of some calls, copied to the device with their overlaps kept."""

    def __init__(self, device: PlainDevice, calls: Sequence[Call]) -> None:
        self.device = device
        self.arguments = [list(arguments) for _, arguments, _ in calls]
        self.traffic = 0
        self._hosts: dict[tuple[int, int], Any] = {}
        written, spans = [], []
        for number, (kernel, arguments, _) in enumerate(calls):
            for index, parameter in enumerate(
                parameters_for(kernel.name, kernel.parameters, len(arguments))
            ):
                if parameter.binding is None and parameter.shape == () and not parameter.written:
                    continue  # A scalar of an MLIR function, which becomes a push constant.
                view, form = self._host_view(arguments[index], parameter)
                self._hosts[number, index] = view, form
                self.traffic += view.nbytes * (parameter.read + parameter.written)
                written.append(parameter.written)
                spans.append(Span(None, host.address_of(view), view.nbytes, form))
        keys = list(self._hosts)
        self._changing: list[tuple[Storage, Storage, object]] = []
        for members, _, start, size in group_overlaps(spans, written):
            data = host.ffi.buffer(host.pointer_to(start), size)
            whole = device.buffer(data)
            for position, offset in members:
                (number, index), (view, form) = keys[position], self._hosts[keys[position]]
                self.arguments[number][index] = BufferView(
                    whole, offset, view.nbytes, form, view.shape
                )
            if any(written[position] for position, _ in members):
                original = device.buffer(data)
                self._changing.append((whole._storage, original._storage, original))

    @staticmethod
    def _host_view(argument: Any, parameter: Any) -> tuple[memoryview, str]:
        if isinstance(argument, buffer.Buffer):
            argument = argument.numpy()
        elif isinstance(argument, MemRef):
            argument = host.ffi.buffer(host.pointer_to(argument.pointer), argument.size)
        view, form = view_of(packed(argument, parameter, "an argument"), "an argument")
        return view if view.c_contiguous else np.ascontiguousarray(view).data, form

    def restore(self) -> None:
        with self.device._engine.using_backend() as backend:
            for changed, original, _ in self._changing:
                backend.copy(changed, 0, original, 0, changed.size)

    def read(self, index: int) -> Any:
        """The contents now of an argument of the first call."""
        copy, (view, form) = self.arguments[0][index], self._hosts[0, index]
        data = copy.buffer.numpy()[copy.offset :][: view.nbytes]
        return data.view(dtype_named("bf16") if form == "bf16" else np.asarray(view).dtype).reshape(
            view.shape
        )
