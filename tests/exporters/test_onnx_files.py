"""ONNX files against ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest

import vkrun
from tests import support

# It has an old form of Unsqueeze, and reshapes to a size that it computes, as MiniLM does.
ENCODER = """<ir_version: 7, opset_import: ["" : 11]>
encode (int64[b, n] ids, uint8[b, n] mask) => (float[b, m] scores, uint8[b, n] same) {
  rows = Gather(table, ids)
  kept = Cast<to = 1>(mask)
  column = Unsqueeze<axes = [2]>(kept)
  masked = Mul(rows, column)
  shape = Constant<value = int64[2] {0, -1}>()
  scores = Reshape(masked, shape)
  same = Identity(mask)
}"""


@pytest.fixture(autouse=True)
def needs_tools(mlir_tools, driver):
    """Every test here compiles MLIR."""


def save(path, scale, **options):
    model, table = onnx.parser.parse_model(ENCODER), np.arange(4000, dtype="f4").reshape(-1, 4)
    model.graph.initializer.append(onnx.numpy_helper.from_array(table * scale, "table"))
    onnx.save(model, path, **options)


@pytest.mark.parametrize("is_external", [False, True])
def test_dynamic_shapes_and_new_weights(tmp_path, is_external):
    path, random = str(tmp_path / "model.onnx"), np.random.default_rng(0)
    for scale, shape in (1, (2, 3)), (2, (1, 5)):
        (tmp_path / "weights").unlink(missing_ok=True)
        save(path, scale, save_as_external_data=is_external, location="weights")
        inputs = {
            "ids": random.integers(0, 1000, shape),
            "mask": random.integers(0, 256, shape, "u1"),
        }
        model, expected = vkrun.load(path), onnxruntime.InferenceSession(path).run(None, inputs)
        assert [each.name for each in model.signature.inputs] == [*inputs]
        for found, wanted in zip(model(*inputs.values()), expected, strict=True):
            np.testing.assert_array_equal(found, wanted, strict=True)


def test_the_command_line_makes_a_model_file(tmp_path):
    save(tmp_path / "model.onnx", 1)
    support.cli("compile", "model.onnx", "-o", "model.vkrun", cwd=tmp_path)
    arguments = "--args", "1x1xi64=1", "1x1xu8=200"
    support.cli("model.vkrun", *arguments, says=["=800,1000,1200,1400", "u8=200"], cwd=tmp_path)


@pytest.mark.parametrize(
    "data, cause",
    [
        (b"", "no graph with outputs"),
        (b"not a model", "cannot be imported as ONNX"),
        (
            onnx.parser.parse_model("""<ir_version: 8, opset_import: ["" : 17]>
            f (float[2] x) => (float[2] y) { y = NoSuchOp(x) }""").SerializeToString(),
            "NoSuchOp",
        ),
        (
            onnx.parser.parse_model("""<ir_version: 8, opset_import: ["" : 20]>
            f (float[1, 1, 2, 2] x, float[1, 1, 1, 2] at) => (float[1, 1, 1, 1] y) {
              y = GridSample<mode = "nearest">(x, at) }""").SerializeToString(),
            "GridSample in the mode nearest",
        ),
    ],
    ids=["empty", "damaged", "unknown-op", "lowered-wrongly"],
)
def test_a_bad_file_is_status_2(tmp_path, data, cause):
    (path := tmp_path / "bad.onnx").write_bytes(data)
    support.cli(path, "--args", "2xf32", status=2, says=[cause])
