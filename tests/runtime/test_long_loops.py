"""A driver that cuts loops short gives a warning, whatever their form. Any other gives none."""

import contextlib
import warnings

import numpy as np
import pytest

import vkrun
from tests.support import glsl
from vkrun.runtime.loop_probe import loop_limit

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


@contextlib.contextmanager
def warned():
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield lambda: ["silently stops them after 65,535" in str(each.message) for each in caught]


@pytest.mark.parametrize("form", FORMS)
def test_a_long_loop_is_right_or_gets_a_warning(device, form):
    kernel = vkrun.load(counting(form), device=device)
    for n in (60_000, 100_000):
        words = np.array([n, 0], np.uint32)
        with warned() as messages:
            kernel(words, grid=1)
        is_wrong = bool(words[1] != n)
        assert messages() == [True] * is_wrong
    assert loop_limit(device._engine) == (65_535 if is_wrong else None)


@pytest.mark.parametrize("recorded", [False, True])
def test_a_queued_loop_is_reported_by_the_next_wait(vulkan, recorded):
    kernel = vkrun.load(counting("do"), device=vulkan)
    words = vulkan.buffer(np.array([100_000, 0], np.uint32))
    with warned() as messages:
        with vulkan.record() if recorded else contextlib.nullcontext() as graph:
            kernel(words, grid=1)
        if recorded:
            graph()
        is_wrong = bool(words.numpy()[1] != 100_000)
    assert messages() == [True] * is_wrong
