"""The committed declarations are what the generators write."""

import sys

import pytest

from tests.support import ROOT, missing, need_module, run

pytestmark = pytest.mark.slow

GRAMMAR = ROOT / ".tools/conda/include/spirv/unified1/spirv.core.grammar.json"


def assert_unchanged(folder, count):
    written = list(folder.rglob("generated_*"))
    assert len(written) == count
    for path in written:
        assert path.read_text() == (ROOT / path.relative_to(folder)).read_text(), path.name


def test_vulkan(tmp_path):
    need_module("vulkan_object")
    run([sys.executable, ROOT / "tools/generate_vulkan.py", tmp_path])
    assert_unchanged(tmp_path, 3)


def test_the_layer(tmp_path):
    need_module("vulkan_object")
    run([sys.executable, "-m", "tools.generate_layer", tmp_path], cwd=ROOT)
    assert_unchanged(tmp_path, 2)


def test_spirv(tmp_path):
    GRAMMAR.exists() or missing("the SPIR-V grammar from conda-forge")
    run([sys.executable, ROOT / "tools/generate_spirv.py", GRAMMAR, tmp_path])
    assert_unchanged(tmp_path, 1)
