"""Long work goes to a GPU in short submits, which its watchdog has no cause to end."""

import pytest

from tests import support
from tests.kernel_files import write
from tests.simulated_gpu.scripts import calls, python
from vkrun.spirv.analysis.facts import Analysis
from vkrun.spirv.analysis.instruction_count import InstructionCount
from vkrun.spirv.parsing import parse

# For all that the host can tell it takes every step, but it stops after the first.
HEAVY = """
    #version 450
    layout(local_size_x = 1) in;
    layout(binding = 0) buffer X { float x[]; };
    layout(push_constant) uniform P { int steps; };
    void main() {
      for (int n = 0; n < steps; n++) if ((x[0] += 1) > 0) return;
    }
"""
COUNT_UP = """
    func.func @f(%x: memref<1024xi32>) {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %c1000 = arith.constant 1000 : index
      %one = arith.constant 1 : i32
      scf.for %n = %c0 to %c1000 step %c1 {
        linalg.generic {indexing_maps = [affine_map<(i) -> (i)>], iterator_types = ["parallel"]}
            outs(%x : memref<1024xi32>) {
        ^bb0(%old: i32):
          %new = arith.addi %old, %one : i32
          linalg.yield %new : i32
        }
      }
      return
    }
"""


def dispatches_of_each_submit():
    return [each["dispatches"] for each in calls("submit") if each["dispatches"]]


def test_a_long_function_is_cut_and_its_array_is_copied_once(simulate):
    support.tool("mlir-opt-22")
    simulate("nvidia", "vulkan")
    write("count.mlir", COUNT_UP)
    python("""
        count, x = vkrun.load("count.mlir"), np.zeros(1024, "i4")
        mark(), count(x), count(x), mark()
        assert (x == 2000).all()
    """)
    submits = dispatches_of_each_submit()
    assert sum(submits) == 2000 and max(submits) <= 128 and len(submits) <= 18
    assert len(calls("copy")) == 2  # The second call repeats the commands of the first.


@pytest.mark.parametrize(("steps", "submits"), [(1, [10, 10]), (4_000_000, [1] * 20)])
def test_a_graph_is_cut_by_the_work_of_its_dispatches(simulate, steps, submits):
    simulate("nvidia")
    write("heavy.comp", HEAVY)
    python(f"""
        device = vkrun.Device()
        heavy, x = vkrun.load("heavy.comp", device=device), device.buffer(np.zeros(1, "f4"))
        with device.record() as graph:
            for _ in range(10):
                heavy(x, grid=1, push=dict(steps={steps}))
        graph(), graph()
        assert x.numpy() == 20
    """)
    assert dispatches_of_each_submit() == submits


def test_queued_launches_are_cut_too(simulate):
    simulate("nvidia")
    write("heavy.comp", HEAVY)
    python("""
        device = vkrun.Device()
        heavy, x = vkrun.load("heavy.comp", device=device), device.buffer(np.zeros(1, "f4"))
        for _ in range(200):
            heavy(x, grid=1, push=dict(steps=4_000_000))
        assert x.numpy() == 200
    """)
    assert dispatches_of_each_submit() == [1] * 200


def test_a_device_that_is_lost_between_the_parts_is_reported(simulate):
    support.tool("mlir-opt-22")
    simulate("nvidia", "vulkan", lose_at=3)
    write("count.mlir", COUNT_UP)
    python("""assert raises(vkrun.DeviceError, vkrun.load("count.mlir"), np.zeros(1024, "i4"))""")


def test_the_estimate_follows_loops_and_calls():
    body = """layout(binding = 0) buffer X { float x[]; };
        layout(push_constant) uniform P { float scale; int rows; };
        void row() { for (int n = 0; n < 100; n++) for (int k = 0; k < x[1]; k++) x[0] *= scale; }
        void main() { for (int n = 0; n < rows; n++) row(); }"""
    effort = InstructionCount(Analysis(parse(support.glsl(body))))
    innermost = effort.instructions(bytes([0, 0, 0, 0, 200, 0, 0, 0]), 3000) / (200 * 100 * 3000)
    assert 10 < innermost < 30
