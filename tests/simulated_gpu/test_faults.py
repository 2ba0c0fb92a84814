"""A lost device and exhausted memory are reported, on every backend, and nothing crashes."""

import sys
import textwrap
from pathlib import Path

import pytest

from tests import support
from tests.kernel_files import write
from tests.simulated_gpu.scripts import (
    BACKENDS,
    PRELUDE,
    PROMPTLY,
    SMALL_RUN,
    calls,
    cli,
    python,
)

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("backend", BACKENDS)
def test_lost_device_is_status_4(simulate, backend):
    """A lost device is reported within seconds, and no result is printed or saved."""
    simulate("nvidia", backend, lose_at=1)
    done = cli(*SMALL_RUN, "--out", "1:@y.npy", status=4, says=["lost"], timeout=PROMPTLY)
    assert not done.stdout and not Path("y.npy").exists()


@pytest.mark.parametrize("backend", BACKENDS)
def test_lost_device_in_a_repeated_launch(simulate, backend):
    """Each repeat of a short launch is right or raises; none gives the result of the one before."""
    simulate("amd", backend, lose_at=60)
    python(
        """
        def repeat():
            y = np.zeros(64, np.float32)
            for start in range(100):
                step(ramp(64, start), y)
                assert (y == ramp(64, start + 1)).all(), start
        assert raises(vkrun.DeviceError, repeat)
    """,
        timeout=PROMPTLY,
    )


def test_later_tests_survive_a_lost_device(simulate):
    """The pytest plugin fails the test that lost the device, and opens a new one for the next."""
    simulate("nvidia", "vulkan", lose_at=1)
    write(
        "test_three.py",
        PRELUDE
        + textwrap.dedent("""
        import pytest

        @pytest.mark.parametrize("start", range(3))
        def test_step(vk_device, start):
            y = vk_device.buffer(ramp(64))
            step(vk_device.buffer(ramp(64, start)), y, vk_device)
            assert (y.numpy() == ramp(64, start + 1)).all()
    """),
    )
    result = support.run([sys.executable, "-m", "pytest", "-q", "--tb=no", "test_three.py"])
    assert result.stdout.split()[0] == "F.."


@pytest.mark.parametrize(
    "call", ["device.buffer(ramp(64)).numpy()", "step(ramp(64), ramp(64), device)"]
)
def test_an_error_can_be_kept(simulate, call):
    """Python 3.11 crashes when it collects a memoryview that cffi still holds."""
    simulate("nvidia", lose_at=1)
    python(f"""
        import gc
        def keep_in_a_cycle(device):
            try:
                {call}
            except vkrun.DeviceError as error:
                kept = error
            return bool(kept)
        gc.disable()
        assert keep_in_a_cycle(vkrun.Device())
        gc.collect()
    """)


@pytest.mark.parametrize("backend", BACKENDS)
def test_out_of_memory_is_status_3(simulate, backend):
    """Arguments that do not fit on the device are refused, and nothing crashes."""
    simulate("nvidia", backend, vram_mb=32)
    values = ["6000000xf32"] * 2
    cli(
        "step.comp",
        "--args",
        *values,
        "--threads",
        6_000_000,
        status=3,
        says=["memory"],
        timeout=30,
    )


@pytest.mark.parametrize("backend", BACKENDS)
def test_device_works_after_running_out_of_memory(simulate, backend):
    """The launch that did not fit keeps no memory, so a smaller one runs."""
    simulate("amd", backend, vram_mb=32)
    python("""
        device = vkrun.Device()
        assert raises(vkrun.UnsupportedError, step, ramp(6_000_000), ramp(6_000_000), device)
        y = ramp(2_000_000)
        step(ramp(2_000_000), y, device)
        assert (y == ramp(2_000_000, 1)).all()
    """)


def test_no_allocation_is_larger_than_its_heap(simulate):
    """Asking for one is invalid, so it is refused without asking."""
    simulate("nvidia", vram_mb=32)
    python("assert raises(vkrun.UnsupportedError, vkrun.Device().buffer, 40_000_000)")
    assert calls("invalid") == []


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_default_device_is_replaced_once_it_is_lost(simulate, backend):
    simulate("nvidia", backend, lose_at=1)
    python("""
        y = ramp(8)
        assert raises(vkrun.DeviceError, step, ramp(8), y)
        vkrun.load("step.comp")(ramp(8), y, grid=1)
        assert (y == ramp(8, 1)).all()
    """)


@pytest.mark.parametrize("backend", ["kompute", "vulkan"])
def test_kept_launches_give_way_when_memory_is_short(simulate, backend):
    simulate("nvidia", backend, vram_mb=32)
    python("""
        other = vkrun.Device(backend="vulkan").buffer(12_000_000)
        for n in range(1_000_000, 1_000_010):
            step(ramp(n), y := ramp(n))
            assert (y == ramp(n, 1)).all()
        assert raises(vkrun.UnsupportedError, step, ramp(3_000_000), ramp(3_000_000))
    """)


@pytest.mark.parametrize("backend", BACKENDS)
def test_kept_launches_give_way_to_another_device(simulate, backend):
    simulate("nvidia", backend, vram_mb=32)
    python("""
        step(ramp(3_000_000), ramp(3_000_000), vkrun.Device())
        step(ramp(2_000_000), y := ramp(2_000_000), vkrun.Device())
        assert (y == ramp(2_000_000, 1)).all()
    """)


def test_kept_launches_give_way_to_a_transfer(simulate):
    simulate("mali", "vulkan", vram_mb=32)
    python("""
        buffer = (device := vkrun.Device()).buffer(ramp(1000))
        step(ramp(3_950_000), ramp(3_950_000), device)
        assert (buffer.numpy() == ramp(1000)).all()
    """)


def test_a_transfer_keeps_no_large_block_alive(simulate):
    simulate("mali", "vulkan", vram_mb=128)
    python("""
        buffer = (device := vkrun.Device()).buffer(ramp(1000))
        step(ramp(10_000_000), ramp(10_000_000), device)
        buffer.numpy()
        assert device.buffer(110_000_000).nbytes == 110_000_000
    """)


def test_a_device_that_was_lost_under_kompute_stays_lost(simulate):
    simulate("nvidia", lose_at=1)
    python("""
        assert raises(vkrun.DeviceError, step, ramp(8), ramp(8), device := vkrun.Device())
        assert raises(vkrun.DeviceError, device.buffer, 4)
    """)


@pytest.mark.parametrize("allocations", [2, 4, 6])
def test_a_device_may_be_collected_while_its_work_is_watched(simulate, allocations):
    """The collection falls due on the thread that starts queued work, which holds the lock."""
    simulate("nvidia", "vulkan")
    python(f"""
        import gc
        gc.disable()
        cycle = [kernel := vkrun.load("step.comp", device=vkrun.Device())]
        cycle += cycle, kernel.device.buffer(ramp(64))
        for _ in range(50):
            kernel(cycle[2], cycle[2], grid=1)
        del cycle, kernel
        gc.set_threshold(gc.get_count()[0] + {allocations})
        gc.enable()
        time.sleep(0.5)
        gc.disable()
        (cycle := []).append(cycle)
        del cycle
        assert gc.collect()
    """)
