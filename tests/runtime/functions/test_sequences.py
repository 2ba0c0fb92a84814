"""An MLIR function of several dispatches goes to the device in one piece."""

from collections import Counter

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import vkrun
from tests.support import tool
from vkrun.backends import host
from vkrun.backends.vulkan.driver import api
from vkrun.runtime.functions import call_plans

# Each trip of the loop is two dispatches, and no two of them commute.
STEPS = """
#same = affine_map<(i) -> (i)>
#next = affine_map<(i) -> ((i + 1) mod {size})>
func.func @steps(%x: memref<{size}x{t}>, %y: memref<{size}x{t}>, %trips: index, %k: {t}) {{
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %t = memref.alloc() : memref<{size}x{t}>
  scf.for %i = %c0 to %trips step %c1 {{
    linalg.generic {{indexing_maps = [#next, #same, #same], iterator_types = ["parallel"]}}
        ins(%x, %y : memref<{size}x{t}>, memref<{size}x{t}>) outs(%t : memref<{size}x{t}>) {{
    ^bb0(%a: {t}, %b: {t}, %o: {t}):
      %sum = arith.addi %a, %b : {t}
      linalg.yield %sum : {t}
    }}
    linalg.generic {{indexing_maps = [#next, #same], iterator_types = ["parallel"]}}
        ins(%t : memref<{size}x{t}>) outs(%x : memref<{size}x{t}>) {{
    ^bb0(%a: {t}, %o: {t}):
      %product = arith.muli %a, %k : {t}
      linalg.yield %product : {t}
    }}
  }}
  return
}}"""


def on_the_host(x, y, trips, k):
    for _ in range(trips):
        x[:] = np.roll(np.roll(x, -1) + y, -1) * x.dtype.type(k)


@pytest.fixture
def load(tmp_path):
    tool("mlir-opt-22")

    def load(device, size=100, element="i32"):
        (tmp_path / "steps.mlir").write_text(STEPS.format(size=size, t=element))
        return vkrun.load(tmp_path / "steps.mlir", device=device)

    return load


@pytest.fixture
def counts(monkeypatch):
    """Counts submits at the driver's own entry point, and copies to and from mapped memory."""
    counts, look_up = Counter(), api.Commands.__getattr__

    def counting(name, real):
        return lambda *given: counts.update([name]) or real(*given)

    def find(commands, name):
        command = look_up(commands, name)
        if name in ("QueueSubmit", "CmdCopyBuffer"):
            setattr(commands, name, counting(name, command))
        return getattr(commands, name)

    monkeypatch.setattr(api.Commands, "__getattr__", find)
    for name in "load", "store":
        monkeypatch.setattr(host.Staging, name, counting(name, getattr(host.Staging, name)))
    return counts


def has_submitted(counts, device, times):
    """A GPU may get more submits, for the sake of its watchdog."""
    if device.engine.quirks.is_dependable:
        return counts["QueueSubmit"] == times
    return counts["QueueSubmit"] >= times


@pytest.mark.parametrize("size", [100, 200_000])
@pytest.mark.parametrize("trips", [6, 70])
def test_one_upload_one_submit_one_download(counts, vulkan, load, size, trips):
    trips = min(trips, 1_500_000 // size)
    steps, x, y = load(vulkan, size), np.arange(size, dtype=np.int32), np.ones(size, np.int32)
    expected = x.copy()
    steps(x, y, 1, 3)
    counts.clear()
    steps(x, y, trips, 5)
    assert (counts["load"], counts["store"]) == (1, 1) and has_submitted(counts, vulkan, 1)
    assert counts["CmdCopyBuffer"] in (0, 3)  # With staging: x and y go in, and x comes out.
    on_the_host(expected, y, 1, 3)
    on_the_host(expected, y, trips, 5)
    assert_array_equal(x, expected)


def test_with_buffers_it_is_queued_and_can_be_recorded(counts, vulkan, load):
    steps, expected = load(vulkan), np.arange(100, dtype=np.int32)
    x, y = vulkan.buffer(expected), vulkan.buffer(np.ones(100, np.int32))
    steps(x, y, 1, 3)  # The first call also clears its temporary.
    on_the_host(expected, 1, 1, 3)
    vulkan.synchronize()
    counts.clear()
    steps(x, y, 100, 3)
    with vulkan.record() as graph:
        steps(x, y, 2, 5)
    assert has_submitted(counts, vulkan, 1) and vulkan.engine.context.has_queued_work()
    graph()
    graph()
    on_the_host(expected, 1, 100, 3)
    on_the_host(expected, 1, 4, 5)
    assert_array_equal(x.numpy(), expected)


@pytest.mark.parametrize("element", ["i32", "i8"])
@pytest.mark.parametrize(
    "views",
    [
        lambda whole: (whole[:101], whole[101:202]),
        lambda whole: (whole[:101], whole[:101]),
        lambda whole: (whole[4:105], whole[:101]),
        lambda whole: (whole[:202:2], whole[202:]),
    ],
    ids=["apart", "same", "overlapping", "strided"],
)
def test_every_placement_gives_the_result_of_one_launch_after_another(
    each_device, load, element, views
):
    whole = np.arange(303).astype(f"int{element[1:]}")
    expected = whole.copy()
    load(each_device, 101, element)(*views(whole), 3, 7)
    on_the_host(*views(expected), 3, 7)
    assert_array_equal(whole, expected)


def test_a_long_sequence_is_run_in_parts(counts, vulkan, load, monkeypatch):
    monkeypatch.setattr(call_plans, "_MAX_DISPATCHES_PER_BATCH", 5)
    steps, x, y = load(vulkan), np.arange(100, dtype=np.int32), np.ones(100, np.int32)
    expected = x.copy()
    steps(x, y, 1, 3)
    counts.clear()
    steps(x, y, 8, 3)
    assert counts["QueueSubmit"] == 4
    on_the_host(expected, y, 9, 3)
    assert_array_equal(x, expected)


def test_a_long_queued_sequence_is_submitted_in_parts(counts, vulkan, load, monkeypatch):
    monkeypatch.setattr(call_plans, "_MAX_DISPATCHES_PER_BATCH", 200)
    steps, expected = load(vulkan), np.arange(100, dtype=np.int32)
    x, y = vulkan.buffer(expected), vulkan.buffer(np.ones(100, np.int32))
    steps(x, y, 1, 3)  # The first call also clears its temporary.
    on_the_host(expected, 1, 1, 3)
    vulkan.synchronize()
    counts.clear()
    steps(x, y, 300, 3)
    vulkan.synchronize()
    assert has_submitted(counts, vulkan, 3)
    on_the_host(expected, 1, 300, 3)
    assert_array_equal(x.numpy(), expected)


def test_a_strided_array_may_overlap_one_that_another_dispatch_writes(vulkan, tmp_path):
    tool("mlir-opt-22")
    (tmp_path / "k.mlir").write_text("""
    func.func @k(%a: memref<4xi32>, %saved: memref<4xi32>, %b: memref<8xi32>) {
      %seven = arith.constant 7 : i32
      memref.copy %a, %saved : memref<4xi32> to memref<4xi32>
      linalg.fill ins(%seven : i32) outs(%b : memref<8xi32>)
      return
    }""")
    x, saved = np.arange(8, dtype=np.int32), np.zeros(4, np.int32)
    vkrun.load(tmp_path / "k.mlir", device=vulkan)(x[::2], saved, x)
    assert (saved.tolist(), x.tolist()) == ([0, 2, 4, 6], [7] * 8)


def test_a_capture_has_each_dispatch(device_name, load, tmp_path, monkeypatch):
    monkeypatch.setenv("VKRUN_CAPTURE", str(tmp_path / "captured"))
    with vkrun.Device(device_name) as device:
        load(device)(np.ones(100, np.int32), np.ones(100, np.int32), 3, 2)
    assert len(list(tmp_path.glob("captured/*.vkrun.toml"))) == 6
