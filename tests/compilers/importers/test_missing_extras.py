"""What the importers say without their packages. `tests/exporters` tests them with those."""

import sys

from tests import support


def test_an_onnx_file_names_its_extra(driver, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    (path := tmp_path / "model.onnx").write_bytes(b"\x08\x08")
    support.cli(path, "--args", "2xf32", status=3, says=["pip install '.[onnx]'"])
