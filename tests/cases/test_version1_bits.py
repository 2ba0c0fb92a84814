"""Stored cases whose values version 1 passed as bytes, or read from files in its own way.

The last release that wrote version 1 saved and captured the files in version1_bits/. They must
pass, unchanged, for good.
"""

from pathlib import Path

import pytest

import vkrun
from tests import support
from vkrun.api.cases import prepare_case
from vkrun.cases.case_saver import CaseSaver
from vkrun.cases.casefile import read_cases

FOLDER = Path(__file__).with_name("version1_bits")
NAMES = ["types", "names", "palette", "records", "capture/main", "wrapped"]


@pytest.fixture
def stored(request):
    support.need_module("PIL")
    support.tool("glslangValidator")
    support.need_module("slangpy")
    (case,) = read_cases(FOLDER / f"{request.param}.vkrun.toml")
    return case


@pytest.mark.parametrize("stored", NAMES, indirect=True)
def test_they_still_give_their_results(device, stored):
    assert prepare_case(stored, device).run() == []
    with pytest.raises(vkrun.InputError):
        prepare_case(stored._replace(version=2), device).run()


@pytest.mark.parametrize("stored", ["types"], indirect=True)
@pytest.mark.parametrize(("position", "value"), [(0, "2xi16"), (1, "2xf32"), (2, "2xf64")])
def test_what_version_1_refused_is_still_refused(device, stored, position, value):
    (step,) = stored.steps
    args = (*step.args[:position], value, *step.args[position + 1 :])
    with pytest.raises(vkrun.InputError, match=f"argument {position} .* holds"):
        prepare_case(stored._replace(steps=(step._replace(args=args),)), device)


@pytest.mark.parametrize("stored", ["padded"], indirect=True)
def test_hlsl_keeps_its_padding_and_its_wide_half(device, stored):
    assert prepare_case(stored, device).run() == []


@pytest.mark.parametrize("stored", ["names", "padded", "wrapped"], indirect=True)
def test_they_are_not_saved_as_a_version_that_would_refuse_them(device, stored, tmp_path):
    with pytest.raises(vkrun.InputError, match="only version 1"):
        CaseSaver(prepare_case(stored, device), str(tmp_path / "new.vkrun.toml"), [])


def test_a_constant_with_two_defaults_is_not_saved_as_one(device, tmp_path):
    body = """layout(constant_id = 0) const uint WIDTH = 4; layout(local_size_x_id = 0) in;
    layout(binding = 0) buffer X { uint x; }; void main() { x = WIDTH + gl_WorkGroupSize.x; }"""
    (tmp_path / "k.spv").write_bytes(support.glsl(body, 0))
    text = 'version = 1\nkernel = "k.spv"\nargs = ["0"]\ngrid = 1\nexpect = ["0:5"]\n'
    (path := tmp_path / "k.vkrun.toml").write_text(text)
    ready = prepare_case(*read_cases(path), device)
    assert ready.run() == []
    with pytest.raises(vkrun.InputError, match="only version 1"):
        CaseSaver(ready, str(path), [])
