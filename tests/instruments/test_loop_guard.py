"""A driver that cuts loops short fails the launch, whatever their form. No other does."""

import contextlib

import numpy as np
import pytest

import vkrun
from tests.support import glsl
from vkrun.base.errors import LoopLimitError
from vkrun.instruments.loop_limit.probe import measure_limit

FORMS = {
    "nested": "for (uint i = 0; i < n / 100; i++) for (int j = 100; j > 0; j--) count++;",
    "do": "do count++; while (count != n);",
    "break": "while (true) { if (n <= count) break; count++; }",
    "return": "for (;;) { if (++count >= n) return; }",
    "float": "for (float x = 0; x < float(n); x += 1) count++;",
    "two in a row": "for (uint k = 2; k > 0; k--) while (count < n / k) count++;",
}


def counting(form):
    return glsl(f"""layout(binding = 0) volatile buffer O {{ uint n, count; }};
    void main() {{ {FORMS[form]} }}""")


def failing_where_loops_are_cut(device):
    if measure_limit(lambda code, words: vkrun.load(code, device=device)(words, grid=1)) is None:
        return contextlib.nullcontext()
    return pytest.raises(LoopLimitError, match=r"after 65,535 iterations.*mesa-lavapipe")


@pytest.mark.parametrize("form", FORMS)
def test_a_long_loop_is_right_or_fails_each_time(device, form):
    kernel = vkrun.load(counting(form), device=device)
    for n in 100_000, 60_000, 200_000:
        words = np.array([n, 0], np.uint32)
        with failing_where_loops_are_cut(device) if n > 60_000 else contextlib.nullcontext():
            kernel(words, grid=1)
            assert words[1] == n


@pytest.mark.parametrize("recorded", [False, True])
def test_a_queued_loop_fails_the_next_wait(vulkan, recorded):
    kernel = vkrun.load(counting("do"), device=vulkan)
    words = vulkan.buffer(np.array([100_000, 0], np.uint32))
    with failing_where_loops_are_cut(vulkan):
        with vulkan.record() if recorded else contextlib.nullcontext() as graph:
            kernel(words, grid=1)
        if recorded:
            graph()
        assert words.numpy()[1] == 100_000


def test_a_kernel_that_binds_the_most_buffers_is_watched_too(device):
    count = min(device.engine.target.max_storage_buffers, 32)
    others = "".join(
        f"layout(binding = {n}) buffer B{n} {{ uint b{n}; }};" for n in range(1, count)
    )
    total = " + ".join(f"b{n}" for n in range(1, count))
    kernel = vkrun.load(
        glsl(f"""layout(binding = 0) volatile buffer O {{ uint n, count; }}; {others}
        void main() {{ count = {total}; {FORMS["do"]} }}"""),
        device=device,
    )
    words, zeros = np.uint32([60_000, 0]), np.zeros((count - 1, 1), np.uint32)
    kernel(words, *zeros, grid=1)
    assert words[1] == 60_000
    with failing_where_loops_are_cut(device):
        kernel(words := np.uint32([100_000, 0]), *zeros, grid=1)
        assert words[1] == 100_000


@pytest.mark.parametrize("width", [1, 3, 12])
def test_idle_lanes_use_up_no_iterations(device, width):
    """They load zeros, on which the first loop never ends. From 27 it takes 111 steps."""
    code = glsl(
        """layout(binding = 0) buffer X { uint x[]; };
        void main() {
          uint i = gl_GlobalInvocationID.x, steps = 0;
          for (uint v = x[i]; v != 1; v = v % 2 == 0 ? v / 2 : 3 * v + 1) steps++;
          for (uint n = 0; n < x[i]; n++) steps++;
          x[i] = steps;
        }""",
        width,
    )
    vkrun.load(code, device=device)(x := np.full(width, 27, np.uint32), grid=1)
    assert (x == 111 + 27).all()


@pytest.mark.parametrize(("barrier", "shared"), [("barrier()", 1), ("wait()", 8192)])
def test_an_uneven_loop_past_an_unreached_barrier_is_right_or_fails(device, barrier, shared):
    """The larger array leaves no workgroup memory for the guard."""
    source = f"""layout(binding = 0) buffer O {{ int waits, lengths[36], counts[]; }};
    shared int all[{shared}];
    void wait() {{ barrier(); }}
    void main() {{
      uint own = gl_LocalInvocationID.x;
      for (int i = 0; i < lengths[own]; i++) {{
        if (waits != 0) {{ {barrier}; }}
        counts[gl_GlobalInvocationID.x]++;
      }}
      if (waits != 0) counts[0] = atomicAdd(all[waits], 1);
    }}"""
    kernel = vkrun.load(glsl(source, local_size=36), device=device)
    for lengths in range(36), range(36, 0, -1), [5] * 36:
        words = np.int32([0, *lengths, *[0] * 36 * 200])
        may_fail = "llvmpipe" in device.name and len({*lengths}) > 1
        with contextlib.suppress(*[LoopLimitError] * may_fail):
            kernel(words, grid=200)
            assert words[37:].tolist() == [*lengths] * 200
