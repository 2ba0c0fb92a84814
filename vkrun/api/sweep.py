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
    """Time every combination of the constants and the defines, and rank them: the fastest first.

    `expect` has the right results by argument position; a combination that fails it is not timed.
    A define that is no list keeps its one value. Other options are those of `load`.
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
