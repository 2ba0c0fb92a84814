"""What a CPU driver does cheaply and a GPU does not is left out."""

from pathlib import Path

import pytest

from tests.simulated_gpu.scripts import (
    PROMPTLY,
    calls,
    python,
)

VISIBLE, CACHED = 2, 8  # Bits of `flags`, `from` and `to` in the layer's log.
HOST_STAGE, MIB = 0x4000, 1 << 20


def assert_cached_readback():
    """The host read a large result from cached memory, which it must have mapped."""
    uncached = sum(
        copy["bytes"] for copy in calls("copy") if copy["to"] & (VISIBLE | CACHED) == VISIBLE
    )
    cached = sum(mapping["bytes"] for mapping in calls("map") if mapping["flags"] & CACHED)
    assert uncached < MIB <= cached, (
        f"{uncached:,} bytes copied to uncached memory; {cached:,} mapped cached"
    )


def test_transfers_reuse_staging_memory(simulate):
    """An allocation is a call into the kernel, so 100 transfers make fewer than 10."""
    simulate("nvidia")
    python("""
        x = vkrun.Device().buffer(ramp(250_000))
        mark()
        for start in range(50):
            x.write(ramp(250_000, start))
            assert (x.numpy() == ramp(250_000, start)).all()
        mark()
    """)
    assert len(calls("allocate")) < 10


@pytest.mark.parametrize("profile", ["nvidia", "mali"])
def test_large_results_come_back_through_cached_memory(simulate, profile):
    """On Mali the only cached memory is not coherent."""
    simulate(profile)
    python("""
        y = ramp(4_000_000)
        for start in range(2):
            step(ramp(4_000_000, start), y)
            assert (y == ramp(4_000_000, start + 1)).all()
    """)
    assert_cached_readback()
    assert not calls("invalid")


def barriers_inside_a_graph(pairs):
    """How many dispatches wait for a barrier. Each reads one of a pair, and writes the other."""
    python(f"""
        device = vkrun.Device()
        b = [device.buffer(ramp(1024)) for _ in range(9)]
        device.synchronize()
        mark()
        with device.record() as graph:
            for x, y in {pairs}:
                step(b[x], b[y], device)
        graph(), device.synchronize()
        mark()
    """)
    order = "".join(call["name"][0] for call in calls("dispatch", "barrier"))
    assert order.count("d") == len(pairs)
    return order.strip("b").count("bd")


def test_no_barrier_between_independent_dispatches(simulate):
    """Dispatches that share only what they read may overlap on the device."""
    simulate("nvidia")
    assert barriers_inside_a_graph([(0, y) for y in range(1, 9)]) == 0


def test_barriers_between_dependent_dispatches(simulate):
    """A read after a write, a write after a read and a write after a write each wait."""
    simulate("nvidia")
    assert barriers_inside_a_graph([(0, 1), (1, 2), (3, 1), (4, 1)]) == 3


def test_queued_launches_need_no_barrier_and_start_by_themselves(simulate):
    simulate("nvidia")
    python(
        """
        device = vkrun.Device()
        x, *ys = (device.buffer(ramp(1024)) for _ in range(6))
        for y in ys:
            step(x, y, device)
        device.synchronize()
        mark()
        for y in reversed(ys):
            step(x, y, device)
        while open("log").read().partition("mark")[2].count("dispatch") < 5:
            time.sleep(0.01)
        mark()
    """,
        timeout=PROMPTLY,
    )
    assert calls("submit") and not calls("barrier")


def test_only_a_read_gets_a_host_barrier(simulate):
    simulate("nvidia")
    python("""
        device = vkrun.Device()
        x = device.buffer(ramp(1024))
        for _ in range(300):
            step(x, x, device)
        assert (x.numpy() == ramp(1024, 300)).all()
    """)
    assert sum(bool(barrier["later"] & HOST_STAGE) for barrier in calls("barrier")) == 1


def test_kompute_submits_a_host_barrier_after_its_results_have_arrived(simulate):
    simulate("nvidia", "kompute")
    python("step(ramp(64), ramp(64))")
    log = calls("copy", "submit", "barrier")
    last_result = max(n for n, call in enumerate(log) if call.get("bytes", 0) >= 256)
    submit = next(n for n in range(last_result, len(log)) if log[n]["name"] == "submit")
    assert any(call.get("later", 0) & HOST_STAGE for call in log[submit:])


@pytest.mark.parametrize("mode", ["r", "r+", "c"])
def test_the_pages_of_a_file_are_not_imported(simulate, mode):
    """Drivers pin imported pages for writing."""
    simulate("intel", "vulkan")
    python(f"""
        np.save("x.npy", ramp(1_000_000))
        step(np.load("x.npy", mmap_mode="{mode}"), y := ramp(1_000_000))
        assert (y == ramp(1_000_000, 1)).all()
        mark()
        step(ramp(1_000_000), y)
        mark()
    """)
    assert len(calls("import")) == Path("log").read_text().count("import") == 2
