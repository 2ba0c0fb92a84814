"""An instrument needs no device, and sees the sequence that a plain run would submit."""

import json

import numpy as np
import pytest

import vkrun
from tests import support
from vkrun.runtime.launch.queue import LaunchQueue

RACY = """layout(binding = 0) buffer X { uint x[]; };
void main() { x[gl_GlobalInvocationID.x / 2] = gl_GlobalInvocationID.x; }"""

WITHOUT_A_RUNTIME = """
import json, sys
from pathlib import Path
sys.modules["vkrun.runtime"] = sys.modules["vkrun.backends"] = None

from vkrun.instruments.sanitizer.instrument import Sanitizer, SanitizerOptions
from vkrun.instruments.settings import ArgumentLabel, DispatchSettings, KernelMemory
from vkrun.spirv.analysis.facts import Analysis
from vkrun.spirv.kernel import KernelModule
from vkrun.spirv.parsing import parse

kernel, log = KernelModule(Analysis(parse(Path("kernel.spv").read_bytes()))), Path("log.bin")
memory = KernelMemory(None, 0, 16, ArgumentLabel(0, "the counters"), kernel.entry.bindings[0])
module, layout = Sanitizer(SanitizerOptions(8)).instrument(kernel, DispatchSettings([memory]))
if log.exists():
    report = layout.decode(memoryview(log.read_bytes()).cast("I"))
    print(json.dumps([each.to_json() for each in report.findings]))
else:
    layout.prepare(words := memoryview(bytearray(layout.nbytes)).cast("I"), 0)
    log.write_bytes(words)
    Path("checked.spv").write_bytes(module.to_bytes())
"""

TWO_KERNELS = """
func.func @f(%x: tensor<8x8xf32>) -> tensor<8x8xf32> {
  %zero = arith.constant dense<0.0> : tensor<8x8xf32>
  %y = linalg.matmul ins(%x, %x : tensor<8x8xf32>, tensor<8x8xf32>)
                     outs(%zero : tensor<8x8xf32>) -> tensor<8x8xf32>
  %z = linalg.matmul ins(%y, %y : tensor<8x8xf32>, tensor<8x8xf32>)
                     outs(%zero : tensor<8x8xf32>) -> tensor<8x8xf32>
  return %z : tensor<8x8xf32>
}"""


@pytest.mark.parametrize(("source", "kinds"), [(RACY, ["race"]), (RACY.replace("/ 2", ""), [])])
def test_a_stored_log_is_decoded_with_no_runtime(device, tmp_path, source, kinds):
    def run_the_script():
        result = support.python(WITHOUT_A_RUNTIME, cwd=tmp_path)
        assert result.returncode == 0, result.stderr
        return result.stdout

    (tmp_path / "kernel.spv").write_bytes(support.glsl(source, 4))
    run_the_script()
    log = np.fromfile(tmp_path / "log.bin", np.uint32)
    vkrun.load(tmp_path / "checked.spv", device=device)(np.zeros(4, np.uint32), log, grid=1)
    log.tofile(tmp_path / "log.bin")
    findings = json.loads(run_the_script())
    assert [each["kind"] for each in findings] == kinds
    assert all("the counters" in each["message"] for each in findings)


@pytest.mark.parametrize("check", [False, True])
def test_a_checked_function_is_one_sequence_too(device_name, tmp_path, monkeypatch, check):
    support.tool("mlir-opt-22")
    (path := tmp_path / "f.mlir").write_text(TWO_KERNELS)
    submitted, run = [], LaunchQueue._run

    def spy(queue, sequence, *others):
        submitted.append(len(sequence.work))
        run(queue, sequence, *others)

    monkeypatch.setattr(LaunchQueue, "_run", spy)
    x = np.arange(64, dtype=np.float32).reshape(8, 8) % 3
    with vkrun.Device(device_name, backend="vulkan", check=check) as device:
        result = vkrun.load(path, device=device)(x)
    assert (result == x @ x @ x @ x).all()
    assert len(submitted) == 1 and submitted[0] > 1
