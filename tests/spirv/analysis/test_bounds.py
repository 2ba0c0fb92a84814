"""A proof that a kernel stays in bounds lets the driver drop its checks, so none may be false."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vkrun
from tests.support import assemble, glsl, python, run, tool
from vkrun.runtime.launch.program import Program

HEAD = """
layout(local_size_x = 4, local_size_y = 2) in;
layout(binding = 0) buffer A { uint count; uint few[3]; uint a[]; };
layout(push_constant) uniform P { uint pushed; };
#define X gl_GlobalInvocationID.x
#define Y gl_GlobalInvocationID.y
"""
COUNT_UP = (
    "layout(binding = 0) buffer A { uint a[]; }; void main() { a[gl_GlobalInvocationID.x]++; }"
)
GRID = 3, 2, 1
LEAVES = {
    "X": lambda group, local: group[0] * 4 + local[0],
    "Y": lambda group, local: group[1] * 2 + local[1],
    "gl_LocalInvocationID.y": lambda group, local: local[1],
    "gl_LocalInvocationIndex": lambda group, local: local[1] * 4 + local[0],
    "gl_WorkGroupID.x": lambda group, local: group[0],
    "gl_NumWorkGroups.x": lambda group, local: GRID[0],
    **{f"{n}u": lambda group, local, n=n: n for n in (1, 3, 29, 1 << 30, 2**32 - 1)},
}
OPERATIONS = {
    "+": lambda a, b: a + b,
    "-": lambda a, b: a - b,
    "*": lambda a, b: a * b,
    "&": lambda a, b: a & b,
    "|": lambda a, b: a | b,
    "/": lambda a, b: a // b if b else None,
    "%": lambda a, b: a % b if b else None,
    "<<": lambda a, b: a << b if b < 32 else None,
    ">>": lambda a, b: a >> b if b < 32 else None,
}
EXPRESSIONS = st.recursive(
    st.sampled_from(list(LEAVES)),
    lambda parts: st.tuples(parts, st.sampled_from(list(OPERATIONS)), parts),
    max_leaves=5,
)


def holds(body, elements, before=""):
    program = Program(glsl(f"{HEAD}{before}void main() {{ {body} }}", 0))
    return program.bounds.hold(GRID, [16 + 4 * elements])


def statements(expression, names):
    """Each step has a variable, so that the compiler folds nothing."""
    name = f"v{next(names)}"
    if isinstance(expression, str):
        return f"uint {name} = {expression};", name
    (first, a), (second, b) = (statements(part, names) for part in expression[::2])
    return f"{first}{second}uint {name} = {a} {expression[1]} {b};", name


def value(expression, *position):
    """None where it is undefined."""
    if isinstance(expression, str):
        return LEAVES[expression](*position)
    a, b = (value(part, *position) for part in expression[::2])
    result = None if None in (a, b) else OPERATIONS[expression[1]](a, b)
    return None if result is None else result % 2**32


@pytest.mark.slow
@settings(max_examples=60)
@given(EXPRESSIONS)
def test_an_array_that_is_one_short_is_never_proven(expression):
    groups, places = itertools.product(range(3), range(2)), itertools.product(range(4), range(2))
    reached = [value(expression, *position) for position in itertools.product(groups, places)]
    code, index = statements(expression, itertools.count())
    assert not holds(f"{code} a[{index}] = 1;", 2**32 if None in reached else max(reached))


@pytest.mark.parametrize(
    ("body", "needed"),
    [
        ("a[X] = few[Y % 3];", 12),
        ("uint i = Y * gl_NumWorkGroups.x * 4 + X; if (i < count) a[i] += 1;", 48),
        ("int i = int(X); for (int n = 0; n < 9; n++) atomicAdd(a[i / 2], n);", 6),
        ("if (count > 0) { uint i = X; a[i] = 0; i = i << 1; a[i + 1] = a.length(); }", 24),
    ],
)
def test_plain_indices_are_proven_exactly(body, needed):
    assert holds(body, needed) and not holds(body, needed - 1)


@pytest.mark.parametrize(
    ("body", "before"),
    [
        ("a[count] = 0;", ""),
        ("a[pushed] = 0;", ""),
        ("few[X] = 0;", ""),
        ("a[int(X) - 1] = 0;", ""),
        ("a[int(X) + -1] = 0;", ""),
        ("a[X / Y] = 0;", ""),
        ("uint i; a[i] = 0; i = 1;", ""),
        ("uint i; if (count > 0) i = 1; a[i] = 0;", ""),
        ("uint i = 0; if (count > 0) i = count; a[i] = 0;", ""),
        ("for (uint i = 0; i < count; i++) a[i] = 0;", ""),
        ("uint i = 0; grow(i); a[i] = 0;", "void grow(inout uint i) { i = count; }"),
        ("uint i = 0, j; umulExtended(count, count, i, j); a[i] = 0;", ""),
        ("wide = 0; barrier(); a[wide] = 0;", "shared uint wide;"),
        ("outer = 0; grow(); a[outer] = 0;", "uint outer; void grow() { outer = count; }"),
        ("a[1u << FAR] = 0;", "layout(constant_id = 0) const uint FAR = 51;"),
        (
            "uint t[T.x]; t[X % 2] = 1; a[0] = t[0];",
            "layout(constant_id = 0) const uint N = 2; const uvec2 T = uvec2(N, N) * 2u;",
        ),
        ("clear(count);", "void clear(uint i) { a[i] = 0; }"),
    ],
)
def test_what_data_or_control_flow_decides_is_not_proven(body, before):
    assert not holds(body, 2**32, before)


@pytest.mark.parametrize("count", [4096, 1 << 18])
def test_a_proven_launch_does_not_excuse_a_larger_grid(each_device, count):
    kernel = vkrun.load(glsl(COUNT_UP, 64), device=each_device)
    whole = np.zeros(count + 8192, np.uint32)
    for threads in count, count + 1024, count:
        kernel(whole[4:][:count], threads=threads)
    assert (whole[4:][:count] == 3).all() and whole.sum() == 3 * count
    planner = each_device.engine.queue.planner
    expected = {planner.launcher.gains_from_proofs, False}
    assert {all(key.stays_in_bounds) for key in planner.plans._entries} == expected


def test_idle_lanes_of_a_proven_kernel_stay_inside_too(device_name):
    """Workgroups of 3 leave lanes idle, and an unreadable page follows the array."""
    script = """
import ctypes, mmap, sys, numpy as np, vkrun
size = 3 << 18
pages = np.frombuffer(mmap.mmap(-1, size + 65536), np.uint32)
assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.ctypes.data + size), 65536, 0)
device = vkrun.Device(sys.argv[2], backend="vulkan")
vkrun.load(bytes.fromhex(sys.argv[1]), device=device)(pages[3 : size // 4], threads=size // 4 - 3)
print(pages[: size // 4].sum())"""
    result = python(script, glsl(COUNT_UP, 3).hex(), device_name)
    assert (result.returncode, result.stdout) == (0, f"{3 * 65536 - 3}\n"), result.stderr


@pytest.mark.parametrize("length", ["", "4096"])
def test_a_damaged_kernel_from_linalg_stays_inside_its_buffer(device_name, length):
    """SwiftShader runs such a kernel without its own checks."""
    source = f"""layout(binding = 0) buffer X {{ uint x[{length}]; }};
    void main() {{ for (uint i = 0; i < x[0]; i++) x[i * x[1] + 2] = 7; }}"""
    with vkrun.Device(device_name, backend="vulkan") as device:
        kernel, whole = vkrun.load(glsl(source), device=device), device.buffer(np.zeros(8192, "u4"))
        kernel.program.is_from_linalg = True
        whole[:2].write(np.uint32([2, 5000]))
        kernel(whole[:4096], grid=1)
        assert whole.numpy()[2] == 7 and not whole.numpy()[4096:].any()


def test_each_of_two_linked_kernels_runs_with_the_size_that_was_checked(each_device, tmp_path):
    sizes = {"one": 1, "many": 64}
    for name, size in sizes.items():
        flags = f"--target-env vulkan1.1 -e {name} --source-entrypoint main"
        (tmp_path / name).write_bytes(glsl(COUNT_UP, size, flags=flags))
    command = [tool("spirv-link"), "--target-env", "spv1.3", *sizes, "-o", "both.spv"]
    assert run(command, cwd=tmp_path).returncode == 0
    for name, size in sizes.items():
        kernel = vkrun.load(tmp_path / "both.spv", entry=name, device=each_device)
        counts = np.zeros(4096, np.uint32)
        kernel(counts, grid=32)
        assert (kernel.local_size[0], counts.sum()) == (size, 32 * size)


def test_a_workgroup_size_that_cannot_be_worked_out_is_refused():
    code = assemble("""
        OpCapability Shader
        OpMemoryModel Logical GLSL450
        OpEntryPoint GLCompute %main "main"
        OpExecutionMode %main LocalSize 1 1 1
        OpDecorate %size BuiltIn WorkgroupSize
        %void = OpTypeVoid
        %fn = OpTypeFunction %void
        %uint = OpTypeInt 32 0
        %triple = OpTypeVector %uint 3
        %one = OpConstant %uint 1
        %many = OpConstant %uint 64
        %ones = OpConstantComposite %triple %one %one %one
        %size = OpSpecConstantOp %triple CompositeInsert %many %ones 0
        %main = OpFunction %void None %fn
        %start = OpLabel
        OpReturn
        OpFunctionEnd""")
    with pytest.raises(vkrun.UnsupportedError, match="WorkgroupSize is an expression"):
        Program(code)
