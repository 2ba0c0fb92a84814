from pathlib import Path

import numpy as np
import pytest

from tests.instruments.sanitizer.kernels import A, write_kernel
from vkrun.api.cases import prepare_case
from vkrun.cases.case import Case, Step
from vkrun.devtools.check.checked_case import CheckedCase


def need(device, capability):
    if capability not in device.engine.target.capabilities:
        pytest.skip(f"{device.name} lacks {capability}")


def case_of(example, hole=""):
    np.save("a.npy", A)
    np.save("expected.npy", np.ravel(example.expected))
    kernel = write_kernel(example.body.replace("HOLE", hole), example.declarations)
    args = "@a.npy", f"{np.size(example.expected)}xi32"
    return case_for(kernel, *args, grid=2, push=example.push, expect=("1:@expected.npy",))


def case_for(kernel, *args, grid=1, **settings):
    return Case(
        "",
        (
            Step(str(kernel), args=args, grid=grid and np.atleast_1d(grid).tolist()).updated(
                **settings
            ),
        ),
        {},
    )


def checked(device, case, seeks_nans=False):
    run = CheckedCase(
        prepare_case(case.with_settings(source_lines=True), device), device.engine, seeks_nans
    )
    run.run()
    return run


def assert_clean(device, case, **options):
    """A failed expectation would be a finding too."""
    run = checked(device, case, **options)
    assert (run.findings, run.unchecked) == ([], [])


def assert_blames(device, case, kind, **options):
    """Only the lines marked `// here`. This gives the findings of that kind."""
    kernel = Path(case.steps[0].kernel)
    marked = {n for n, line in enumerate(kernel.read_text().splitlines(), 1) if "// here" in line}
    found = [each for each in checked(device, case, **options).findings if each.kind == kind]
    assert found and {each.line for each in found} <= marked, found
    assert {each.file for each in found} == {str(kernel)}
    return found
