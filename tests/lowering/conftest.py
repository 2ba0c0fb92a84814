import pytest

from tests import support
from vkrun import lowering


@pytest.fixture(autouse=True)
def compiler():
    support.need_module("xdsl")
    support.tool("spirv-val")
    if lowering.find_mlir_opt() is None:
        support.missing("mlir-opt")
