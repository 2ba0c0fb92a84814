"""A case with its kernels loaded, and all its text parsed before any launch."""

import dataclasses
from collections.abc import Callable

from vkrun.base.errors import InputError, about
from vkrun.cases.argument_names import assignments, split_prefix
from vkrun.cases.case import Case, Step
from vkrun.cases.case_values import CaseValues, parse_constants
from vkrun.cases.prepared_step import PreparedStep
from vkrun.compilers.options import Options
from vkrun.runtime.kernels.launchable import Runnable
from vkrun.values.comparison import Mismatch

Loader = Callable[[str, Options], Runnable]  # Loads the kernel at a path.


class PreparedCase:
    """The launches of a case, ready to run."""

    def __init__(self, case: Case, load: Loader, max_bytes: int) -> None:
        """Load each kernel once with `load`, and parse values of up to `max_bytes` each."""
        self.case = case
        self.values = CaseValues(case, max_bytes)
        self.steps: list[PreparedStep] = []
        kernels: dict[object, Runnable] = {}
        for number, step in enumerate(case.steps, 1):
            with about(f"launch {number}" if len(case.steps) > 1 else None):
                key = step.kernel, step.options, step.spec, step.samplers
                if key not in kernels:
                    kernels[key] = load(case.path_of(step), _options_of(case, step))
                self.steps.append(PreparedStep(step, kernels[key], self.values))

    @property
    def grid_notes(self) -> list[str]:
        """A note for the user on each grid that was guessed."""
        return [step.grid_note for step in self.steps if step.grid_note]

    def run(self) -> list[Mismatch]:
        """Launch each step in order, and return the mismatches with its expectations."""
        mismatches = []
        for number, step in enumerate(self.steps, 1):
            step.launch()
            prefix = f"after launch {number}, " if len(self.steps) > 1 else ""
            mismatches += [found._replace(what=prefix + found.what) for found in step.verify()]
        return mismatches

    def require_work(self) -> None:
        """Refuse a case in which every grid is empty."""
        if all(step.grid and 0 in step.grid for step in self.steps):
            raise InputError("the grid is empty, so nothing would run")


def _options_of(case: Case, step: Step) -> Options:
    """Return all the options of a step, with those that were text parsed."""
    return dataclasses.replace(
        case.options_of(step),
        spec=parse_constants(assignments(step.spec, "--spec"), "--spec"),
        samplers=dict(map(split_prefix, step.samplers)),
    )
