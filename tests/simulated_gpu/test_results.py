"""Results are right on each simulated GPU, whatever its memory and its features."""

import pytest

from tests import support
from tests.compilers.mlir.helpers import kernel
from tests.kernel_files import write
from tests.simulated_gpu import PROFILES
from tests.simulated_gpu.scripts import (
    calls,
    cli,
    python,
)


@pytest.mark.parametrize("backend", ["kompute", "vulkan"])
@pytest.mark.parametrize("profile", PROFILES)
def test_host_arrays(simulate, profile, backend):
    """Small, odd and large arrays are right, also when a launch repeats with new contents."""
    simulate(profile, backend)
    python("""
        for n in 1, 1001, 1_200_003:
            for start in range(3):
                y = np.zeros(n, np.float32)
                step(ramp(n, start), y)
                assert (y == ramp(n, start + 1)).all(), (n, start)
    """)
    assert calls("invalid") == [] and calls("dispatch")


@pytest.mark.parametrize("profile", PROFILES)
def test_buffers_and_graphs(simulate, profile):
    """Device buffers start as zeros, and keep the order of writes, launches, replays and reads."""
    simulate(profile)
    python("""
        device = vkrun.Device()
        for n in 5, 300_001:
            assert not device.buffer(n).numpy().any()
            x, y = device.buffer(ramp(n)), device.buffer(ramp(n))
            with device.record() as graph:
                step(x, y, device), step(y, x, device)
            for start in 7, 7, 9:
                x.write(ramp(n, start))
                graph(), graph(), step(x, y, device)
                assert (y.numpy() == ramp(n, start + 5)).all()
                assert (x.numpy() == ramp(n, start + 4)).all()
    """)
    assert calls("invalid") == [] and calls("dispatch")


@pytest.mark.parametrize("profile", ["nvidia", "mali"])
def test_a_transfer_may_be_longer_than_the_staging_ring(simulate, profile):
    simulate(profile)
    python("""
        x = vkrun.Device().buffer(ramp(5_000_003))
        assert (x.numpy() == ramp(5_000_003)).all()
    """)
    assert not calls("invalid")


def test_a_float_atomic_addition_without_the_feature_becomes_a_loop(simulate):
    """RDNA 2 has the extension for float atomics, but cannot add in buffers."""
    support.tool("mlir-opt-22")
    simulate("amd")
    body = "%old = memref.atomic_rmw addf %x, %total[] : (f32, memref<f32>) -> f32"
    write("sum.mlir", kernel("%x: f32, %total: memref<f32>", body, "16, 1, 1"))
    cli("sum.mlir", "--args", 0.5, 1, "--grid", 4, "--expect", "total:33")
    assert [shader["float_atomic_adds"] for shader in calls("shader")] == [0]


@pytest.mark.parametrize("profile", ["amd", "mali"])
def test_so_does_one_in_glsl(simulate, profile):
    simulate(profile)
    body = """layout(binding = 0) buffer T { float first; vec2 totals[]; };
    shared float sums[2];
    void main() {
      uint i = gl_LocalInvocationID.x;
      if (i < 2) sums[i] = first;
      barrier();
      atomicAdd(sums[i % 2], float(i));
      barrier();
      if (i < 2 && atomicAdd(totals[i].y, sums[i]) < 0) totals[i].x = 1;
    }"""
    write("sums.comp", support.glsl_text(body, 16, "EXT_shader_atomic_float"))
    expected = f"0:6xf32=0.5,0,1,{-1 + 3 * 56.5},0,{3 * 64.5}"
    cli("sums.comp", "--args", "6xf32=0.5,0,0,-1,0,0", "--grid", 3, "--expect", expected)
    assert [shader["float_atomic_adds"] for shader in calls("shader")] == [0]


@pytest.mark.parametrize(("width", "is_full"), [(64, 1), (3, 0)])
def test_subgroups_have_the_size_that_the_device_reports(simulate, width, is_full):
    simulate("intel")
    body = "layout(binding = 0) buffer O { uint o; };"
    body += "void main() { o = subgroupMax(gl_SubgroupSize); }"
    write("size.comp", support.glsl_text(body, width, "KHR_shader_subgroup_arithmetic"))
    size = int(cli("size.comp", "--args", 0, "--grid", 1).stdout.rpartition("=")[2])
    assert calls("pipeline") == [
        {"name": "pipeline", "full_subgroups": is_full, "subgroup_size": size}
    ]
