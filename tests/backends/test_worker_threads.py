"""Where lavapipe's threads run."""

import os
import time
from pathlib import Path

import numpy as np
import pytest

import vkrun
from tests.support import ADD, compiled
from vkrun.backends.vulkan.driver.worker_threads import ThreadPlacement
from vkrun.backends.vulkan.submission.placement_policy import PlacementPolicy


def cores_by_thread():
    return {x.name: os.sched_getaffinity(int(x.name)) for x in Path("/proc/self/task").iterdir()}


@pytest.mark.parametrize("setting", ["", "0"])
def test_only_the_drivers_threads_are_pinned(device_name, monkeypatch, setting):
    if "llvmpipe" not in device_name or len(allowed := os.sched_getaffinity(0)) < 2:
        pytest.skip("this takes lavapipe, and two cores")
    monkeypatch.setenv("VKRUN_PIN_THREADS", setting)
    before, name = cores_by_thread(), Path("/proc/thread-self/comm").read_bytes()
    with vkrun.Device(device_name, backend="vulkan") as device:
        add, x = vkrun.load(compiled(ADD), device=device), np.ones(1 << 18, np.float32)
        add(x, x, x.copy(), threads=len(x))
        after = cores_by_thread()
        pinned = [cores for key, cores in after.items() if cores != before.get(key, allowed)]
        assert all(after[key] == before[key] for key in before.keys() & after)
        assert sorted(x for cores in pinned for x in cores) == sorted(allowed) * (setting != "0")
        for _ in range(300):
            add(x[:4], x[:4], x[4:8], threads=4)
        assert all(cores == before.get(key, allowed) for key, cores in cores_by_thread().items())
    assert Path("/proc/thread-self/comm").read_bytes() == name


@pytest.mark.parametrize(
    ("together", "busy_cores", "chosen", "trials"),
    [(0.8, 1, "TOGETHER", 4), (1.2, 1, "SPREAD", 4), (0.8, 4, "SPREAD", 2)],
)
def test_a_long_chain_keeps_the_faster_placement(monkeypatch, together, busy_cores, chosen, trials):
    policy, seconds = PlacementPolicy(), []
    monkeypatch.setattr(time, "perf_counter", lambda: sum(seconds))
    monkeypatch.setattr(time, "process_time", lambda: sum(seconds) * busy_cores)

    def run():
        seconds.append(together if policy.placement is ThreadPlacement.TOGETHER else 1)

    policy.runs_left = 0
    while not policy.runs_left:
        policy.run_trial(run)
    assert (policy.placement.name, len(seconds)) == (chosen, trials)
