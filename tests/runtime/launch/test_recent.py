"""A launch like an earlier one takes shortcuts. None of them may show."""

import itertools
import random
import sys
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import vkrun
from tests.support import ADD, compiled, glsl
from vkrun.backends import kompute
from vkrun.backends.vulkan.submission import commands, queue, wait_policy, waiter
from vkrun.base.overlaps import group_overlaps
from vkrun.runtime.arguments import memref
from vkrun.runtime.launch import recent

# No two of its launches commute, so a lost, doubled or stale one changes the result.
MIX = """
layout(binding = 0) buffer X { uint x; };
layout(binding = 1) readonly buffer Y { uint y; };
layout(push_constant) uniform P { uint k; };
void main() { x = x * 31u + y + k; }"""
COPY_AND_MARK = """
layout(binding = 0) buffer A { uint a[]; };
layout(binding = 1) buffer B { uint b[]; };
layout(binding = 2) buffer C { uint c[]; };
void main() { for (int i = 0; i < 4; i++) c[i] = a[i] + 100 * b[i]; }"""
SPIN = """
layout(binding = 0) volatile buffer S { uint rounds; uint counts[]; };
void main() { for (uint i = 0; i < rounds; i++) counts[gl_GlobalInvocationID.x] += 1; }"""


def word(value):
    return np.array([value], np.uint32)


@pytest.fixture
def short_batches(monkeypatch):
    monkeypatch.setattr(queue, "_BATCH_LENGTH", 4)


@pytest.mark.parametrize("seed", range(4))
def test_loops_of_queued_work_with_buffers_replaced_between(vulkan, short_batches, seed):
    pick, mix = random.Random(seed), vkrun.load(glsl(MIX), device=vulkan)
    values = [1, 2, 3]
    buffers = [vulkan.buffer(word(value)) for value in values]
    loops = [
        [(*pick.sample(range(3), 2), pick.randrange(2)) for _ in range(length)]
        for length in (1, 2, 3, 7)
    ]
    for _ in range(25):
        for x, y, k in pick.choice(loops) * pick.randrange(1, 20):
            mix(buffers[x], buffers[y], grid=1, push={"k": k})
            values[x] = (values[x] * 31 + values[y] + k) % 2**32
        which, change = pick.randrange(3), pick.choice(["buffer", "kernel", "read", None])
        if change == "buffer":
            buffers[which] = None  # So that the next may take its place in memory.
            buffers[which] = vulkan.buffer(word(values[which]))
        elif change == "kernel":
            mix = vkrun.load(glsl(MIX), device=vulkan)
        elif change == "read":
            assert buffers[which].numpy()[0] == values[which]
    assert [buffer.numpy()[0] for buffer in buffers] == values


def test_work_that_is_queued_again_is_not_recorded_again(vulkan, short_batches, monkeypatch):
    monkeypatch.setattr(queue.Queue, "_is_idle", lambda _: False)  # So that batches end alike.
    mix = vkrun.load(glsl(MIX), device=vulkan)
    x, y = vulkan.buffer(word(0)), vulkan.buffer(word(1))

    def step():
        for k in range(10):
            mix(x, y, grid=1, push={"k": k})
        vulkan.synchronize()
        return x.numpy()[0]

    results = {step(), step()}
    monkeypatch.delattr(commands.CommandBuffer, "dispatch")
    assert step() not in results


def test_an_interrupted_recording_loses_no_work(vulkan, monkeypatch):
    mix = vkrun.load(glsl(MIX), device=vulkan)
    x, y = vulkan.buffer(word(0)), vulkan.buffer(word(1))
    monkeypatch.setattr(queue.Queue, "_is_idle", lambda _: False)  # So that the launches wait.
    for _ in range(3):
        mix(x, y, grid=1, push={"k": 0})

    def interrupt(self, **options):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(commands.CommandBuffer, "end", interrupt)
        vulkan.synchronize()
    assert x.numpy()[0] == 31 * 31 + 31 + 1


@pytest.fixture
def always_short(monkeypatch):
    """Under the validation layer, or on a busy machine, polling might never be chosen."""
    choose = wait_policy.WaitPolicy._choose
    monkeypatch.setattr(wait_policy.WaitPolicy, "_choose", lambda self, polls: choose(self, True))


def test_short_launches_see_their_own_results(vulkan, always_short, monkeypatch):
    monkeypatch.setattr(waiter, "_RUNS_BETWEEN_FENCES", 50)
    x, expected = word(0), 0
    for _ in range(2):  # A kernel is dropped straight after a launch.
        mix = vkrun.load(glsl(MIX), device=vulkan)
        for step in range(200):
            mix(x, word(step), grid=1, push={"k": step // 70})
            expected = (expected * 31 + step + step // 70) % 2**32
            assert x[0] == expected


def test_a_long_launch_after_short_ones_is_waited_for(vulkan, always_short):
    spin = vkrun.load(glsl(SPIN, 64), device=vulkan)
    for rounds in 1, 1, 1, 30_000, 2, 2, 30_000, 3:
        state = np.zeros(1 + 1024, np.uint32)
        state[0] = rounds
        spin(state, grid=16)
        assert (state == rounds).all()


@pytest.mark.parametrize("place", ["yield_core", "end"])
def test_an_interrupted_launch_does_not_reach_the_next(vulkan, monkeypatch, place):
    monkeypatch.setattr(wait_policy.WaitPolicy, "run_trial", lambda self, run: run(True))
    spin = vkrun.load(glsl(SPIN, 64), device=vulkan)

    def launch(rounds, grid=16):
        state = np.zeros(1 + 1024, np.uint32)
        state[0] = rounds
        spin(state, grid=grid)
        return state

    def interrupt(*arguments):
        raise KeyboardInterrupt

    launch(1)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(waiter if place == "yield_core" else commands.CommandBuffer, place, interrupt)
        launch(30_000, 16 if place == "yield_core" else 15)
    assert (launch(5) == 5).all()


@given(st.data())
def test_launches_with_one_layout_are_placed_alike(data):
    sizes = data.draw(st.lists(st.integers(0, 6), min_size=1, max_size=3))
    written = [data.draw(st.booleans()) for _ in sizes]
    family, placed = recent._LaunchesOfKey(dict(enumerate(sizes)), 5, 4), {}
    for starts in itertools.product([8, 9, 12, 13, 16, 30], repeat=len(sizes)):
        spans = [memref.Span(None, at, size) for at, size in zip(starts, sizes, strict=True)]
        groups = group_overlaps(spans, written)
        shape = [(group.members, group.size >= 5 and group.start % 4) for group in groups]
        assert placed.setdefault(family.layout(memref.split(spans)[1]), shape) == shape


def test_arrays_of_one_size_in_every_kind_of_overlap(each_device):
    kernel, pick = vkrun.load(glsl(COPY_AND_MARK), device=each_device), random.Random(0)
    layouts = [(0, 8, 16), (0, 4, 8), (0, 8, 0), (0, 0, 0), (0, 2, 16), (0, 3, 6), (6, 3, 0)]
    for starts in pick.choices(layouts, k=40):
        shift = pick.choice([0, 4])
        memory, expected = np.arange(32, dtype=np.uint32), np.arange(32, dtype=np.uint32)
        kernel(*(memory[shift + start :][:4] for start in starts), grid=1)
        a, b, c = (expected[shift + start :][:4] for start in starts)
        for i in range(4):
            c[i] = a[i] + 100 * b[i]
        assert_array_equal(memory, expected, str(starts))


def test_a_null_pointer_is_refused_after_a_good_one(each_device):
    add, c = vkrun.load(compiled(ADD), device=each_device), np.ones(4, np.float32)
    add(c.copy(), c.copy(), vkrun.MemRef(c.ctypes.data, 16), grid=1)
    with pytest.raises(vkrun.InputError, match="null pointer"):
        add(c.copy(), c.copy(), vkrun.MemRef(0, 16), grid=1)


def test_other_threads_run_while_a_launch_is_waited_for(each_device, monkeypatch):
    """No thread is made to give the GIL up here, so the other runs only if the launch lets it."""
    spin, state = vkrun.load(glsl(SPIN, 64), device=each_device), np.zeros(1025, np.uint32)
    state[0] = 30_000
    monkeypatch.setattr(kompute, "_SHORT_SECONDS", 0)  # However fast the device is.
    monkeypatch.setattr(kompute, "_SPINNING_SECONDS", 0)
    places, done = set(), threading.Event()

    def watch(launcher):
        while not done.wait(0.0005):
            places.add(sys._current_frames()[launcher].f_code.co_qualname)

    watcher = threading.Thread(target=watch, args=[threading.get_ident()])
    interval = sys.getswitchinterval()
    spin(state, grid=16)
    sys.setswitchinterval(100)
    watcher.start()
    waits = {
        "Waiter._run",
        "Waiter._run_with_fence",
        "Waiter.wait_until_idle",
        "KomputeLauncher.run_without_gil",
    }
    try:
        for _ in range(100):
            if not places & waits:
                spin(state, grid=16)
    finally:
        done.set()
        sys.setswitchinterval(interval)
        watcher.join()
    assert places & waits
