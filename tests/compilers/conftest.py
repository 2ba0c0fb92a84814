import pytest

from tests import support
from vkrun.compilers import mlir


@pytest.fixture(autouse=True)
def compiler():
    support.need_module("xdsl")
    support.tool("spirv-val")
    if mlir.find_mlir_opt() is None:
        support.missing("mlir-opt")
