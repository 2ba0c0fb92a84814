import copy

import pytest

import vkrun
from tests import support
from tests.compilers.helpers import save
from vkrun.compilers.mlir.tools import find_mlir_opt


@pytest.fixture(autouse=True)
def compiler(checking):
    support.need_module("xdsl")
    support.tool("spirv-val")
    if find_mlir_opt() is None:
        support.missing("mlir-opt")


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
            assert repr(copies) == repr(arguments)

        return call

    support.tool("cc")
    return loaded
