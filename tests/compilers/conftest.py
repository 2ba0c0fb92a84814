import pytest

from tests import support
from vkrun.compilers.mlir.tools import find_mlir_opt


@pytest.fixture(autouse=True)
def compiler():
    support.need_module("xdsl")
    support.tool("spirv-val")
    if find_mlir_opt() is None:
        support.missing("mlir-opt")
