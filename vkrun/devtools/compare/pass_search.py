"""Finding which of the user's MLIR passes changes a result, for `diff --reference`."""

import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from vkrun.base import files
from vkrun.base.errors import InputError, NoReferenceError, UndefinedResultError, printable
from vkrun.cases.case import Case
from vkrun.compilers import cached
from vkrun.compilers.mlir import user_pipeline
from vkrun.devtools.compare.runs import Run, compare_runs
from vkrun.values.comparison import Tolerance


class PassStage(NamedTuple):
    """The case, with the user's passes run up to one of them."""

    last_pass: str  # It is empty before the first.
    step: int  # The launch whose pass that is.
    case: Case


def stages_of(case: Case) -> Iterator[PassStage]:
    """Yield the case with none of the user's passes, and then with one more each time."""
    steps = [step.updated(pipeline=None) for step in case.steps]
    yield PassStage("", 0, case._replace(steps=tuple(steps)))
    for number, step in enumerate(case.steps):
        pipeline = step.options.pipeline
        named = list(user_pipeline.prefixes(pipeline or ""))
        if cached.has_schedule(case.path_of(step)) and not user_pipeline.applies_schedule(pipeline):
            named.append(("the transform schedule", user_pipeline.with_schedule(pipeline)))
        for name, prefix in named:
            steps[number] = step.updated(pipeline=prefix)
            yield PassStage(printable(name), number, case._replace(steps=tuple(steps)))


def first_that_runs(stages: Sequence[PassStage], run: Callable[[Case], Run]) -> tuple[int, Run]:
    """Return the number and the run of the first stage that the reference can compile.

    The first passes may be needed to lower another dialect to one that has a reference.
    """
    refusals = []
    for number, stage in enumerate(stages):
        try:
            return number, run(stage.case)
        except NoReferenceError as error:
            refusals.append(error)
    raise refusals[0]


def find_faulty_pass(
    stages: Sequence[PassStage],
    expected: Run,
    run: Callable[[Case], Run],
    tolerance: Tolerance,
    folder: str | None,
) -> dict[str, Any]:
    """Run each stage until one differs from `expected`, which is the result of the first.

    Return the "culprit" object of `diff --json`: the passes at fault, and a report for the user.
    """
    good = 0
    for number, stage in enumerate(stages[1:], 1):
        try:
            rows = compare_runs(expected, run(stage.case), tolerance)
            cause = "" if all(row.within_tolerance for row in rows) else "the result differs"
        except UndefinedResultError as error:
            cause = f"{error}; that is so"
        except InputError:
            continue  # The reference cannot run this stage, but may run a later one.
        if cause:
            return _report_on(stages[good : number + 1], cause, folder)
        good = number
    ours = "vkrun's lowering or the driver"
    if unjudged := [stage.last_pass for stage in stages[good + 1 :]]:
        said = f"the reference cannot run the IR after {', '.join(unjudged)}"
        return {"passes": unjudged, "report": f"{said}: the difference comes from there, or {ours}"}
    return {
        "passes": [],
        "report": f"every pass keeps the result: the difference comes from {ours}",
    }


def _report_on(span: Sequence[PassStage], cause: str, folder: str | None) -> dict[str, Any]:
    """Save the IR at both ends of the stages in which the result changed, and name the passes."""
    names, step = [stage.last_pass for stage in span[1:]], span[-1].step
    folder = folder or tempfile.mkdtemp(prefix="vkrun-diff-")
    files.make_directory(folder)
    paths = {name: os.path.join(folder, f"{name}.mlir") for name in ("before", "after")}
    for path, (*_, case) in zip(paths.values(), (span[0], span[-1]), strict=True):
        text = cached.text_after(case.path_of(case.steps[step]), case.steps[step].options.pipeline)
        files.write_atomically(path, text.encode())
    lines = [f"{cause} first after {names[-1]}"]
    if names[1:]:
        lines.append(f"  the reference cannot run the IR after {', '.join(names[:-1])}")
    lines += (f"  the IR {name}: {files.shown(path)}" for name, path in paths.items())
    return {"passes": names, **paths, "report": "\n".join(lines)}
