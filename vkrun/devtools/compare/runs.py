"""Comparing the outputs of two runs of a case, for `vkrun diff`."""

from typing import Any, NamedTuple

from vkrun.base.errors import InputError, counted
from vkrun.values.comparison import Tolerance, compare_values
from vkrun.values.dtypes import Array, type_text
from vkrun.values.value import Value

_EXACT = Tolerance(rtol=0)


class Run(NamedTuple):
    """The outputs of one case on one device, or on the reference."""

    name: str
    backend: str
    outputs: dict[tuple[int, int], tuple[str, Value]]  # With a label, by launch and argument.
    written: set[tuple[int, int]]  # Any other output is reported only if it differs.
    grid_notes: list[str]  # About the grids that were guessed.
    grids: list[tuple[int, ...] | None]  # For each launch.
    subgroup_size: int | None  # None if the results do not depend on it.


class OutputComparison(NamedTuple):
    """How one output differs between two runs. The fields are the keys of `diff --json`."""

    reference: str
    run: str
    argument: int
    within_tolerance: bool
    differences: list[dict[str, Any]]
    report: str


def compare_runs(reference: Run, run: Run, tolerance: Tolerance) -> list[OutputComparison]:
    """Return a comparison for each output that is written, or that differs."""
    if reference.outputs.keys() != run.outputs.keys():
        raise InputError(f"{reference.name} and {run.name} do not have the same arguments")
    comparisons = []
    for key, (what, expected) in reference.outputs.items():
        actual = run.outputs[key][1]
        kinds = [str(value.layout or type_text(value.array)) for value in (expected, actual)]
        if kinds[0] != kinds[1]:
            raise InputError(
                f"{what} is {kinds[0]} for {reference.name}, but {kinds[1]} for {run.name}"
            )
        differences = compare_values(what, actual, expected, _EXACT)
        if not (differences or key in run.written):
            continue
        failing = compare_values(what, actual, expected, tolerance) if differences else []
        lines = [mismatch.report("got", "against") for mismatch in failing] or [
            f"{found.what}: {counted(found.differing, 'element')} of {found.total:,} not "
            f"identical, all within the tolerance\n  {found.worst_errors()}"
            for found in differences
        ]
        details = "\n".join(lines) or f"{what}: identical"
        report = f"{run.name} against {reference.name}: {details}"
        listed = [found.to_json() for found in differences]
        comparisons.append(
            OutputComparison(reference.name, run.name, key[1], not failing, listed, report)
        )
    return comparisons


def error_maps(pairs: list[tuple[Run, Run]]) -> dict[str, tuple[Array, Array]]:
    """Return the actual and the expected array of each 2-D output, by the title of its plot."""
    maps = {
        f"{what}\n{run.name}\nagainst {reference.name}": (run.outputs[key][1].array, value.array)
        for reference, run in pairs
        for key, (what, value) in reference.outputs.items()
        if key in run.written and value.array.ndim >= 2 and value.array.size
    }
    if not maps:
        raise InputError(
            "--plot needs an output with two dimensions: give it a shape, as in 64x64xf32"
        )
    return maps
