"""Kernels with the classic bugs, their repairs, and correct ones that look suspect."""

import textwrap
from typing import NamedTuple

import numpy as np

from tests.kernel_files import write

A = np.random.default_rng(0).permutation(128).astype(np.int32) + 1
ROWS = A.reshape(2, 64)

FRAME = """\
#version 450
#extension GL_KHR_shader_subgroup_basic : enable
#extension GL_EXT_shader_explicit_arithmetic_types : enable
layout(local_size_x = 64) in;
layout(binding = 0) readonly buffer A {{ {element} a[]; }};
layout(binding = 1) coherent buffer O {{ {element} o[]; }};
{declarations}
void main() {{
  uint t = gl_LocalInvocationID.x, w = gl_WorkGroupID.x, i = gl_GlobalInvocationID.x;
{body}
}}
"""


class Example(NamedTuple):
    """The body of a kernel for two workgroups, which reads `A` and leaves `expected` in `o`."""

    body: str
    expected: object
    declarations: str = "shared int s[64];"
    push: tuple = ()


class Bug(NamedTuple):
    """An example with a HOLE, and two ways to fill it. Only lines marked `// here` are to blame."""

    kind: str
    wrong: str
    right: str
    example: Example


def write_kernel(body, declarations="", element="int", name="k.comp"):
    body = textwrap.indent(textwrap.dedent(body).strip("\n"), "  ")
    return write(name, FRAME.format(element=element, declarations=declarations, body=body))


HANDOFF = """
    if (t != 0) return;
    o[w] = a[i];  // here
    RELEASE
    if (atomicAdd(o[2], 1) == 1) {
      ACQUIRE
      o[3] = o[0] + o[1];  // here
    }
"""
FENCE, HANDED_OVER = "memoryBarrierBuffer();", [A[0], A[64], 2, A[0] + A[64]]


def handoff(release, acquire):
    return Example(HANDOFF.replace("RELEASE", release).replace("ACQUIRE", acquire), HANDED_OVER)


TREE = Example(
    """
    s[t] = a[i];
    barrier();
    for (uint stride = 32; stride > 0; stride /= 2) {
      if (t < stride) s[t] += s[t + stride];  // here
      HOLE
    }
    if (t == 0) o[w] = s[0];
""",
    ROWS.sum(axis=1),
)

BUGS = {
    "reduction_without_barrier": Bug("race", "", "barrier();", TREE),
    "reduction_with_only_a_memory_barrier": Bug(
        "race", "memoryBarrierShared();", "barrier();", TREE
    ),
    # It is correct where a subgroup has 32 invocations or more. The CPU drivers have 4 or 8.
    "reduction_for_subgroups_of_32": Bug("race", "subgroupBarrier();", "barrier();", TREE),
    "neighbour_read_after_write": Bug(
        "race",
        "",
        "barrier();",
        Example(
            """
        s[t] = a[i];  // here
        HOLE
        o[i] = s[t ^ 1];  // here
    """,
            A.reshape(-1, 2)[:, ::-1],
        ),
    ),
    "matmul_without_second_barrier": Bug(
        "race",
        "",
        "barrier();",
        Example(
            """
        uint row = t / 8, column = t % 8;
        int sum = 0;
        for (uint tile = 0; tile < 2; tile++) {
          s[t] = a[64 * tile + t];  // here
          barrier();
          for (uint k = 0; k < 8; k++) sum += s[8 * row + k] * s[8 * k + column];  // here
          HOLE
        }
        o[i] = sum;
    """,
            [sum(tile @ tile for tile in A.reshape(2, 8, 8))] * 2,
        ),
    ),
    "scan_write_after_read": Bug(
        "race",
        "",
        "barrier();",
        Example(
            """
        s[t] = a[i];
        for (uint gap = 1; gap < 64; gap *= 2) {
          barrier();
          int left = t >= gap ? s[t - gap] : 0;  // here
          HOLE
          s[t] += left;  // here
        }
        o[i] = s[t];
    """,
            ROWS.cumsum(axis=1),
        ),
    ),
    "two_invocations_write_one_element": Bug(
        "race",
        "",
        "if (i % 2 == 0)",
        Example(
            """
        HOLE o[i / 2] = a[i];  // here
    """,
            A[::2],
        ),
    ),
    "two_workgroups_update_one_element": Bug(
        "race",
        "o[t] += a[i];",
        "atomicAdd(o[t], a[i]);",
        Example(
            """
        HOLE  // here
    """,
            ROWS.sum(axis=0),
        ),
    ),
    # All store the same value, but one may load what another has already stored.
    "all_invocations_add_to_one_element": Bug(
        "race",
        "",
        "if (t == 0)",
        Example(
            """
        HOLE o[w] += a[w];  // here
    """,
            A[:2],
        ),
    ),
    "buffer_shifted_in_place": Bug(
        "race",
        "",
        "memoryBarrierBuffer(); barrier();",
        Example(
            """
        o[i] = a[i];
        memoryBarrierBuffer(); barrier();
        int next = o[64 * w + (t + 1) % 64];  // here
        HOLE
        o[i] = next;  // here
    """,
            np.roll(ROWS, -1, axis=1),
        ),
    ),
    "barrier_does_not_span_workgroups": Bug(
        "race",
        "o[i ^ 64]",
        "o[i ^ 63]",
        Example(
            """
        o[i] = a[i];  // here
        memoryBarrierBuffer(); barrier();
        o[128 + i] = HOLE;  // here
    """,
            [ROWS, ROWS[:, ::-1]],
        ),
    ),
    "barrier_without_a_fence_for_buffers": Bug(
        "race",
        "",
        FENCE,
        Example(
            """
        o[i] = a[i];  // here
        HOLE barrier();
        o[128 + i] = o[i ^ 63];  // here
    """,
            [ROWS, ROWS[:, ::-1]],
        ),
    ),
    "handoff_without_release": Bug("race", "", FENCE, handoff("HOLE", FENCE)),
    "handoff_without_acquire": Bug("race", "", FENCE, handoff(FENCE, "HOLE")),
    "handoff_within_too_narrow_a_scope": Bug(
        "race", "groupMemoryBarrier();", FENCE, handoff("HOLE", FENCE)
    ),
    "handoff_taken_within_too_narrow_a_scope": Bug(
        "race", "groupMemoryBarrier();", FENCE, handoff(FENCE, "HOLE")
    ),
    "plain_read_beside_atomics": Bug(
        "race",
        "",
        "barrier();",
        Example(
            """
        if (t == 0) s[0] = 0;
        barrier();
        atomicAdd(s[0], a[i]);  // here
        HOLE
        if (t == 0) o[w] = s[0];  // here
    """,
            ROWS.sum(axis=1),
        ),
    ),
    "barrier_in_different_iterations": Bug(
        "divergent_barrier",
        "t",
        "w",
        Example(
            """
        for (uint k = 0; k < 2; k++) if (HOLE % 2 == k) barrier();  // here
        o[i] = a[i];
    """,
            A,
        ),
    ),
    "barrier_through_different_calls": Bug(
        "divergent_barrier",
        "t",
        "w",
        Example(
            """
        if (HOLE % 2 == 0) wait(); else wait();
        o[i] = a[i];
    """,
            A,
            "void wait() { barrier(); }  // here",
        ),
    ),
    "out_parameter_set_on_one_path": Bug(
        "uninitialised",
        "",
        "if (found)",
        Example(
            """
        int half_;
        bool found = halve(a[i], half_);
        o[i] = 0;
        HOLE o[i] = half_;  // here
    """,
            np.where(A % 2, 0, A // 2),
            "bool halve(int x, out int y) { if (x % 2 > 0) return false; y = x / 2; return true; }",
        ),
    ),
    "vector_set_in_part": Bug(
        "uninitialised",
        "z",
        "y",
        Example(
            """
        ivec3 v;
        v.xy = ivec2(1, a[i]);
        ivec3 copy = v;
        o[i] = copy.HOLE;  // here
    """,
            A,
        ),
    ),
    "rows_of_a_long_local_array": Bug(
        "uninitialised",
        "19",
        "20",
        Example(
            """
        ivec3 rows[20];
        for (int k = 0; k < HOLE; k++) rows[k] = ivec3(k);
        o[i] = (rows[t % 20] + 1).z;  // here
    """,
            np.arange(128) % 64 % 20 + 1,
        ),
    ),
    "barrier_after_early_return": Bug(
        "divergent_barrier",
        "if (i >= 100) return;",
        "",
        Example(
            """
        s[t] = a[i];
        HOLE
        barrier();  // here
        if (i < 100) o[i] = s[t ^ 1];
    """,
            A[:100].reshape(-1, 2)[:, ::-1],
        ),
    ),
    "barrier_in_a_branch": Bug(
        "divergent_barrier",
        "t < 32",
        "w < 2",
        Example(
            """
        s[t] = a[i];
        if (HOLE) barrier();  // here
        if (t < 32) o[32 * w + t] = s[31 - t];
    """,
            ROWS[:, 31::-1],
        ),
    ),
    "barrier_in_an_uneven_loop": Bug(
        "divergent_barrier",
        "first + t < 100",
        "first < 100",
        Example(
            """
        int sum = 0;
        for (uint first = 0; HOLE; first += 64) {
          if (first + t < 100) sum += a[first + t];
          barrier();  // here
        }
        o[i] = sum;
    """,
            [ROWS[0] + np.pad(A[64:100], (0, 28))] * 2,
        ),
    ),
    "tail_of_a_tile_never_written": Bug(
        "uninitialised",
        "",
        "else s[t] = 0;",
        Example(
            """
        if (t < 50) s[t] = a[i]; HOLE
        barrier();
        o[i] = s[63 - t];  // here
    """,
            np.where(np.arange(64) < 50, ROWS, 0)[:, ::-1],
        ),
    ),
    "shared_counter_never_zeroed": Bug(
        "uninitialised",
        "",
        "if (t == 0) s[0] = 0;",
        Example(
            """
        HOLE
        barrier();
        atomicAdd(s[0], a[i]);  // here
        barrier();
        if (t == 0) o[w] = s[0];  // here
    """,
            ROWS.sum(axis=1),
        ),
    ),
    "local_set_on_one_path": Bug(
        "uninitialised",
        "",
        "= 0",
        Example(
            """
        int kept HOLE;
        if (a[i] > 40) kept = a[i];
        o[i] = kept;  // here
    """,
            np.where(A > 40, A, 0),
        ),
    ),
    "local_array_filled_in_part": Bug(
        "uninitialised",
        "3",
        "4",
        Example(
            """
        int multiples[4];
        for (int k = 0; k < HOLE; k++) multiples[k] = k * a[i];
        o[i] = multiples[t % 4];  // here
    """,
            A * (np.arange(128) % 4),
        ),
    ),
    "local_array_read_past_its_end": Bug(
        "out_of_bounds",
        "5",
        "4",
        Example(
            """
        int multiples[4] = {0, a[i], 2 * a[i], 3 * a[i]};
        o[i] = multiples[t % HOLE];  // here
    """,
            A * (np.arange(128) % 4),
        ),
    ),
    "local_array_written_past_its_end": Bug(
        "out_of_bounds",
        "<=",
        "<",
        Example(
            """
        int multiples[4];
        for (int k = 0; k HOLE 4; k++) multiples[k] = k * a[i];  // here
        o[i] = multiples[t % 4];
    """,
            A * (np.arange(128) % 4),
        ),
    ),
    "push_array_read_past_its_end": Bug(
        "out_of_bounds",
        "5",
        "4",
        Example(
            """
        o[i] = a[i] * weights[t % HOLE] + bias;  // here
    """,
            A * np.tile([2, 3, 5, 7], 32) + 1,
            "layout(push_constant) uniform P { int weights[4]; int bias; };",
            ("weights=2,3,5,7", "bias=1"),
        ),
    ),
}


CORRECT = {
    "exchange_within_a_subgroup": Example(
        """
        uint slot = gl_SubgroupID * gl_SubgroupSize + gl_SubgroupInvocationID;
        s[slot] = a[64 * w + slot];
        subgroupBarrier();
        o[64 * w + slot] = s[slot ^ 3];
    """,
        A.reshape(-1, 4)[:, ::-1],
    ),
    "own_element_needs_no_barrier": Example(
        """
        s[t] = a[i];
        s[t] += s[t];
        o[i] = s[t];
        o[i] += 1;
    """,
        2 * A + 1,
    ),
    "atomics_in_both_memories": Example(
        """
        if (t == 0) s[0] = 0;
        barrier();
        atomicAdd(s[0], a[i]);
        barrier();
        if (t == 63) atomicAdd(o[0], s[0]);
    """,
        [A.sum()],
    ),
    "one_value_to_a_flag_in_a_buffer": Example(
        """
        if (a[i] > 40) o[0] = 1;
    """,
        [1],
    ),
    "one_value_to_a_shared_flag": Example(
        """
        s[0] = 0;
        barrier();
        if (a[i] > 40) s[0] = 1;
        barrier();
        o[i] = s[0];
    """,
        [1] * 128,
    ),
    "barrier_in_a_loop_with_a_loaded_bound": Example(
        """
        int value = a[i];
        for (int turn = 0; turn < a[w] % 5 + 2; turn++) {
          s[t] = value;
          barrier();
          value = s[(t + 1) % 64];
          barrier();
        }
        o[i] = value;
    """,
        [np.roll(ROWS[w], -(A[w] % 5 + 2)) for w in range(2)],
    ),
    "whole_workgroup_returns_early": Example(
        """
        if (i >= 64) return;
        s[t] = a[i];
        barrier();
        if (t >= 10) return;
        o[t] = s[63 - t];
    """,
        ROWS[0, :53:-1],
    ),
    "local_set_through_an_out_parameter": Example(
        """
        int low, high;
        order(a[i], a[i ^ 1], low, high);
        o[i] = high - low;
    """,
        np.repeat(abs(A[::2] - A[1::2]), 2),
        "void order(int x, int y, out int lo, out int hi) { lo = min(x, y); hi = max(x, y); }",
    ),
    "last_workgroup_adds_the_parts": Example(
        """
        if (t != 0) return;
        int part = 0;
        for (uint k = 0; k < 64; k++) part += a[i + k];
        o[w] = part;
        memoryBarrierBuffer();
        if (atomicAdd(o[2], 1) == 1) {
          memoryBarrierBuffer();
          o[3] = o[0] + o[1];
        }
    """,
        [*ROWS.sum(axis=1), 2, A.sum()],
    ),
    "last_workgroup_adds_all_that_the_others_wrote": Example(
        """
        o[i] = a[i];
        memoryBarrierBuffer(); barrier();
        if (t == 0) s[0] = atomicAdd(o[192], 1);
        barrier();
        if (s[0] == 0) return;
        memoryBarrierBuffer();
        o[128 + t] = o[t] + o[64 + t];
    """,
        [*A, *ROWS.sum(axis=0), 2],
    ),
    "one_invocation_fences_for_the_workgroup": Example(
        """
        if (t == 0) { o[128 + w] = a[w]; memoryBarrierBuffer(); }
        barrier();
        o[i] = o[128 + w];
    """,
        [*np.repeat(A[:2], 64), *A[:2]],
    ),
    "uneven_loop_over_memory_before_a_loop_of_barriers": Example(
        """
        o[i] = 0;
        for (uint k = 0; k < t % 16 + t / 16; k++) o[i] += 1;
        for (uint k = 0; k < 3; k++) { barrier(); o[i] += a[i]; }
    """,
        3 * A + np.arange(128) % 16 + np.arange(128) % 64 // 16,
    ),
    "uneven_loop_whose_barrier_never_runs": Example(
        """
        for (uint k = 0; k < t; k++) if (a[0] < 0) barrier();
        barrier();
        o[i] = a[i];
    """,
        A,
    ),
    "append_that_leaves_the_end_empty": Example(
        """
        if (a[i] > 126) { int slot = atomicAdd(o[2], 1); list[slot] = 7; }
    """,
        [7, 7, 2, 0],
        "layout(binding = 1) buffer L { int list[]; };",
    ),
    "two_views_of_one_binding": Example(
        """
        if (w == 0) o[t] = a[t];
        else if (t < 16) quads[16 + t] = ivec4(a[64 + 4 * t]);
    """,
        [ROWS[0], np.repeat(ROWS[1, ::4], 4)],
        "layout(binding = 1) coherent buffer Q { ivec4 quads[]; };",
    ),
    "histogram_with_empty_bins": Example(
        """
        atomicAdd(o[a[i] % 5 * 3], 1);
    """,
        np.bincount(A % 5 * 3, minlength=16),
    ),
}
