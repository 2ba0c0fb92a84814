import copy

import numpy as np
import pytest

import vkrun
from tests import support
from tests.compilers.mlir.helpers import save
from vkrun.compilers.mlir.strategies import cpu, cpu_vectors


@pytest.fixture(autouse=True)
def needs_mlir_tools(mlir_tools):
    """Every test in this folder compiles MLIR."""


@pytest.fixture(params=["cpu", "gpu"])
def family(request, device, monkeypatch):
    """The device, with the schedules of either kind of device."""
    selection = device.engine.selection
    if request.param == "gpu" and selection.quirks.may_stop_loops:
        pytest.skip("no GPU has this driver's limit on loops")
    quirks = selection.quirks._replace(runs_on_the_cpu=request.param == "cpu")
    monkeypatch.setattr(selection, "quirks", quirks)
    if not quirks.lacks_scalar_code:  # The other drivers take seconds to compile a large tile.
        for module in cpu, cpu_vectors:  # Small problems would get only small tiles.
            monkeypatch.setattr(module, "_COMPILING", module._COMPILING // 20)
    return device


def assert_same_values(found, expected):
    """All NaNs are alike, but the two zeros differ."""
    found, expected = np.asarray(found), np.asarray(expected)
    if found.dtype.kind not in "biu":
        found, expected = (np.atleast_1d(x.astype(complex)).view(float) for x in (found, expected))
        np.testing.assert_array_equal(
            np.signbit(found[found == 0]), np.signbit(expected[found == 0])
        )
    np.testing.assert_array_equal(found, expected)


@pytest.fixture
def load(device, tmp_path):
    """Loads MLIR text. Each call then runs on the device and on the reference, which must agree."""

    def loaded(text):
        path = save(tmp_path, text)
        kernel, reference = vkrun.load(path, device=device), vkrun.reference(path)

        def call(*arguments, **launch):
            copies = copy.deepcopy(arguments)
            kernel(*arguments, **launch)
            reference(*copies, **launch)
            for found, expected in zip(arguments, copies, strict=True):
                assert_same_values(found, expected)

        return call

    support.tool("cc")
    return loaded


@pytest.fixture(params=["device", "reference"])
def loads(request, device, tmp_path):
    """Loads MLIR text, once on the device and once as the reference."""
    if request.param == "device":
        return lambda text: vkrun.load(save(tmp_path, text), device=device)
    support.tool("cc")
    return lambda text: vkrun.reference(save(tmp_path, text))
