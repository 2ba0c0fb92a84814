"""A launch without a grid covers every element, or is refused."""

import pytest

from tests import support

BUFFERS = """
layout(binding = 0) readonly buffer X { uint x[]; };
layout(binding = 1) buffer Y { uint y[]; };
"""
ROW_SUM = "uint sum = 0; for (uint n = 0; n < 3; n++) sum += x[3 * i + n]; y[i] = sum;"
HISTOGRAM = "if (i < x.length()) atomicAdd(y[x[i]], 1);"
# The body, the lengths of x and y, and the result, or None if the guess would be wrong.
KERNELS = {
    "elementwise": ("if (i < y.length()) y[i] = x[i];", 6, 6, "1,1,1,1,1,1"),
    "pairs": ("y[i] = x[2 * i];", 8, 4, "1,1,1,1"),
    "rows": (ROW_SUM, 12, 4, "3,3,3,3"),
    "short_histogram": (HISTOGRAM, 3, 2, "0,3"),
    "long_histogram": (HISTOGRAM, 100, 2, None),
    "histogram_in_loops": (
        "for (uint n = 0; n < 2; n++) atomicAdd(y[x[2 * i + n]], 1);",
        100,
        2,
        None,
    ),
    "one_for_each_workgroup": ("y[gl_WorkGroupID.x] = x[gl_WorkGroupID.x];", 4, 4, None),
    "shared_index": ("y[i / x[0]] = 1;", 1, 8, None),
    "transpose": ("y[i % 4 * x[0] * 2 + i / 4] = x[i];", 8, 8, "1,1,1,1,1,1,1,1"),
    "long_input": ("if (i < y.length()) y[i] = x[i];", 100, 4, None),
}


def kernel(folder, body, position="uint i = gl_GlobalInvocationID.x;"):
    path = folder / "k.comp"
    path.write_text(support.glsl_text(f"{BUFFERS} void main() {{ {position} {body} }}", 4))
    return path


@pytest.mark.parametrize("name", KERNELS)
def test_a_guess_leaves_nothing_out(driver, tmp_path, name):
    body, inputs, outputs, expected = KERNELS[name]
    done = support.vkrun(kernel(tmp_path, body), "--args", f"{inputs}xu32=1", f"{outputs}xu32")
    if expected:
        assert done.stdout == f"1:{outputs}xu32={expected}\n", done.stderr
    else:
        support.assert_fails(done, 2, "leave out", "--grid or --threads")


@pytest.mark.parametrize(
    ("declared", "body", "value"),
    [
        (") buffer B { uint a[16]; uint n; }", "a[i] = 7;", "_"),
        (") buffer B { uint a[16]; uint n; }", "a[i + n] = 7;", "_"),
        (") buffer B { uint a[2][16]; }", "a[1][i] = 7;", "_"),
        (", r32ui) uniform uimage2D a", "imageStore(a, ivec2(i % 4, i / 4), uvec4(7));", "3x4xu32"),
    ],
)
def test_every_array_of_an_argument_counts(driver, tmp_path, declared, body, value):
    main = f"void main() {{ uint i = gl_GlobalInvocationID.x; {body} }}"
    (path := tmp_path / "k.comp").write_text(
        support.glsl_text(f"layout(binding = 0{declared}; {main}", 4)
    )
    support.assert_fails(support.vkrun(path, "--args", value), 2, "leave out")


def test_a_kernel_that_ignores_its_position_runs_once(driver, tmp_path):
    path = kernel(tmp_path, "atomicAdd(y[0], 1);", position="")
    assert support.vkrun(path, "--args", "1", "6xu32").stdout == "1:6xu32=4,0,0,0,0,0\n"


def test_a_case_of_version_1_keeps_its_guess(driver, tmp_path):
    kernel(tmp_path, KERNELS["long_input"][0])
    case = 'kernel = "k.comp"\nargs = ["100xu32=1", "4xu32"]\nexpect = ["y:1"]\n'
    for version, status in (1, 0), (2, 2):
        (tmp_path / "k.vkrun.toml").write_text(f"version = {version}\n{case}")
        assert support.vkrun("test", tmp_path).returncode == status
