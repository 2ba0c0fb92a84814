"""Timing a kernel under each choice of its constants and defines."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from vkrun.api.loader import load
from vkrun.api.sources import Source
from vkrun.base.errors import InputError
from vkrun.runtime.device.plain_device import PlainDevice
from vkrun.runtime.kernels.launchable import Grid, Launchable, Push

if TYPE_CHECKING:
    from vkrun.devtools.timing.measurements import Trial


def sweep(
    source: Source,
    *arguments: Any,
    spec: Mapping[Any, Sequence[Any]] | None = None,
    defines: Mapping[str, Any] | None = None,
    grid: Grid | None = None,
    threads: Grid | None = None,
    push: Push | None = None,
    expect: Mapping[int, Any] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    ulp: int | None = None,
    entry: str | None = None,
    device: PlainDevice | None = None,
    repeats: int | None = None,
    flops: float | None = None,
    **options: Any,
) -> list["Trial"]:
    """Time every combination of some constants and macros, and return the trials, fastest first.

    Args:
        source: SPIR-V bytes, or the path of a kernel.
        *arguments: The kernel's arguments. It runs on copies of them.
        spec: The values to try for each specialization constant, by name or id.
        defines: A list of values to try for each macro, or its one value.
        grid: How many workgroups to launch: a number, up to three, or a `Buffer` of three `u32`.
        threads: How many invocations to launch, in place of `grid`. It is rounded up to workgroups.
        push: The push constants, as a dict by name or as bytes.
        expect: The right results, by the position of their argument. A combination that gives
            others is marked as wrong, and is not timed.
        rtol: The relative tolerance for floats. Giving any tolerance replaces all the defaults.
        atol: The absolute tolerance for floats.
        ulp: The tolerance in units in the last place.
        entry: The name of the entry point or function, if there are several.
        device: Where it runs. Without one, all kernels share a default device.
        repeats: How many launches to time. The default fills half a second, with 5 to 1,000.
        flops: The floating-point operations of one launch, for `gflops`.
        **options: Other keywords of `load`.
    """
    from vkrun.devtools.timing import measurements

    fixed = dict(defines or {})
    swept = {name: x for name, x in fixed.items() if isinstance(x, (list, tuple, range))}
    spec = {} if spec is None and swept else spec
    if not isinstance(spec, Mapping):
        raise InputError("spec= takes a dict of names or ids, and the values to try for each")
    if both := swept.keys() & spec.keys():
        raise InputError(f"{min(both)} is both a specialization constant and a define")

    def load_with(choice: Mapping[Any, Any]) -> Launchable:
        constants = {key: value for key, value in choice.items() if key not in swept}
        chosen = fixed | {name: choice[name] for name in swept}
        return load(source, entry=entry, spec=constants, defines=chosen, device=device, **options)

    launch = {"grid": grid, "threads": threads, "push": push}
    choices, tolerance = {**spec, **swept}, (rtol, atol, ulp)
    return measurements.sweep(
        load_with, arguments, launch, choices, expect, tolerance, repeats, flops
    )
