"""Fences that only some invocations pass, at which lavapipe would wait for the others."""

import numpy as np
import pytest

import vkrun
from tests.support import glsl_text


@pytest.mark.parametrize("fence", ["memoryBarrierBuffer();", "subgroupBarrier();"])
@pytest.mark.parametrize("subgroup", ["0", "gl_NumSubgroups - 1"])
def test_a_loop_that_one_subgroup_runs_comes_to_its_end(device, in_empty_folder, fence, subgroup):
    text = f"""#extension GL_KHR_shader_subgroup_basic : require
    layout(binding = 0) coherent buffer O {{ int count, last, done; }};
    void main() {{
      if (gl_SubgroupID != {subgroup}) return;
      for (int n = 0; n < count; n++) {{ last = n; {fence} }}
      done = 1;
    }}"""
    words = np.int32([9, 0, 0])
    vkrun.loads(glsl_text(text, 64), language="glsl", device=device)(words, grid=1)
    assert words.tolist() == [9, 8, 1]


def test_a_barrier_that_orders_no_memory_still_waits(device, in_empty_folder):
    text = """#extension GL_KHR_memory_scope_semantics : require
    layout(binding = 0) buffer O { int arrived, seen[64]; };
    void main() {
      atomicAdd(arrived, 1);
      controlBarrier(gl_ScopeWorkgroup, gl_ScopeWorkgroup, 0, 0);
      seen[gl_LocalInvocationID.x] = atomicAdd(arrived, 0);
    }"""
    words = np.zeros(65, np.int32)
    vkrun.loads(glsl_text(text, 64), language="glsl", device=device)(words, grid=1)
    assert (words == 64).all()
