"""A quick slice of the random programs. `tools/compare_random.py` runs them for longer."""

import functools

import pytest

import vkrun
from tests import support
from tests.compilers.mlir.random_programs.judging import FAMILIES, disagreement, has_wide_types


@pytest.mark.parametrize("family", FAMILIES)
def test_a_device_agrees_with_the_reference(device, tmp_path, family):
    support.tool("cc")
    make, count = FAMILIES[family]
    first = 100 * (wide := has_wide_types(device))  # So that the drivers get different programs.
    batch = make(range(first, first + max(count // 2, 1)), wide)
    assert disagreement(batch, device, tmp_path) is None


@pytest.mark.parametrize(
    ("family", "old", "new"), [("arithmetic", "subf", "addf"), ("memrefs", "addi", "subi")]
)
def test_a_planted_fault_is_found(driver, tmp_path, monkeypatch, family, old, new):
    def load_changed(load, path, **options):
        path.write_text(path.read_text().replace(old, new))
        return load(path, **options)

    support.tool("cc")
    monkeypatch.setattr(vkrun, "load", functools.partial(load_changed, vkrun.load))
    make, count = FAMILIES[family]
    assert " should " in disagreement(make(range(count), False), vkrun.Device(), tmp_path)
