"""What every backend must do, on every driver and memory path."""

import array
import ctypes
import mmap
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import vkrun
from tests.support import ADD, SCALE, assemble, compiled, glsl

COPY = """
layout(binding = 0) buffer A { uint a[]; };
layout(binding = 1) buffer B { uint b[]; };
void main() { b[gl_GlobalInvocationID.x] = a[gl_GlobalInvocationID.x]; }"""
WRITE_THEN_READ = """
layout(binding = 0) buffer A { uint a[]; };
layout(binding = 1) restrict readonly buffer B { uint b[]; };
layout(binding = 2) buffer C { uint c[]; };
void main() {
  for (uint i = 0; i < a.length(); i++) a[i] = 100 + i;
  for (uint i = 0; i < b.length(); i++) c[i] = b[i];
}"""
LENGTHS = """
layout(binding = 0) buffer A { uint a[]; };
layout(binding = 1) buffer B { uint head; uvec4 b[]; };
layout(binding = 2) buffer C { uint c[]; };
void main() { c[0] = a.length(); c[1] = b.length(); c[2] = c.length(); }"""


@pytest.fixture
def add(each_device):
    return vkrun.load(compiled(ADD), device=each_device)


def floats(count, start=0):
    return np.arange(start, start + count, dtype=np.float32)


def test_host_arrays_are_seen_fresh_at_each_call(add):
    a, b, c = floats(100), floats(100, 5), np.zeros(100, np.float32)
    for step in range(3):
        a += step
        add(a, b, c, threads=100)
        assert_array_equal(c, a + b)


def test_sizes_and_grids_change_between_calls(add):
    for count, grid in [(64, 1), (200, 4), (200, 1), (1, (1, 1)), (64, [1, 1, 1]), (200, 4)]:
        c = np.full(count, -1, np.float32)
        add(floats(count), floats(count), c, grid=grid)
        covered = min(count, 64 * np.prod(grid))
        assert_array_equal(c, [*(2 * floats(covered)), *[-1] * (count - covered)])


@pytest.mark.parametrize("offset", [0, 1, 4, 64])
def test_large_arrays_at_any_alignment(add, offset):
    count = 1_100_000
    whole = np.full(count + 2048, 7, np.float32)
    start = -whole.ctypes.data % 4096 // 4 + offset
    a, c = floats(count), whole[start : start + count]
    add(a, a, c, threads=count)
    assert_array_equal(c, 2 * a)
    assert (whole[:start] == 7).all() and (whole[start + count :] == 7).all()


@pytest.mark.parametrize("count", [5, 70_000])
@pytest.mark.parametrize("declared", ["", "5"])
def test_stray_writes_reach_nothing(each_device, count, declared):
    kernel = glsl(f"""
    layout(binding = 0) buffer A {{ uint a[{declared}]; }};
    layout(binding = 1) buffer B {{ int indices[]; }};
    void main() {{ a[indices[gl_GlobalInvocationID.x]] = 9; }}""")
    count = int(declared or count)
    whole = np.zeros(count + 64, np.uint32)
    indices = np.array([2, -1, -3, count, count + 1, count + 40, 1 << 20], np.int32)
    vkrun.load(kernel, device=each_device)(whole[7 : 7 + count], indices, grid=len(indices))
    assert np.flatnonzero(whole).tolist() == [7 + 2]


@pytest.mark.parametrize("size", [1, 5, 6, 7])
def test_sizes_that_are_no_multiple_of_four(each_device, size):
    source, whole = bytes(range(1, size + 1)), np.full(16, 0xEE, np.uint8)
    vkrun.load(glsl(COPY), device=each_device)(source, whole[1 : 1 + size].data, grid=2)
    assert whole.tobytes() == b"\xee" + source + b"\xee" * (15 - size)


@pytest.mark.parametrize(("words", "tail", "expected"), [(0, 0, 0), (3, 8, 2), (1, 5, 2)])
def test_the_kernel_sees_exact_lengths(each_device, words, tail, expected):
    out = np.zeros(3, np.uint32)
    kernel = vkrun.load(glsl(LENGTHS), device=each_device)
    kernel(np.zeros(words, np.uint32), np.zeros(4 + tail, np.uint32), out, grid=1)
    assert out.tolist() == [words, expected, 3]


@pytest.mark.parametrize("shift", [0, 1, 3, -2, 64])
def test_overlapping_arguments_are_one_memory(each_device, shift):
    whole, out = np.zeros(200, np.uint32), np.zeros(80, np.uint32)
    kernel = vkrun.load(glsl(WRITE_THEN_READ), device=each_device)
    kernel(whole[10:90], whole[10 + shift : 90 + shift], out, grid=1)
    assert_array_equal(whole, [0] * 10 + list(range(100, 180)) + [0] * 110)
    assert_array_equal(out, whole[10 + shift : 90 + shift])


def test_the_same_arrays_apart_and_then_together(add):
    a, c = floats(64), np.zeros(64, np.float32)
    add(a, a, c, grid=1)
    add(c, a, c, grid=1)
    assert_array_equal(c, 3 * floats(64))


def test_strided_and_fortran_arrays(add):
    a, b = np.asfortranarray(floats(12).reshape(3, 4)), np.broadcast_to(np.float32(10), (3, 4))
    whole = np.zeros((3, 8), np.float32)
    add(a, b, whole[::-1, ::2], grid=1)
    assert_array_equal(whole[::-1, ::2], a + 10)
    assert not whole[:, 1::2].any()
    view = whole[:, ::2]
    before = view.copy()
    add(view, view, view, grid=1)
    assert_array_equal(view, 2 * before)


def test_every_kind_of_argument(add, tmp_path):
    class DLPackOnly:
        def __init__(self, data):
            self._data = data

        def __dlpack__(self, **options):
            return self._data.__dlpack__(**options)

        def __dlpack_device__(self):
            return self._data.__dlpack_device__()

    out, raw = np.zeros(2, np.float32), (ctypes.c_float * 2)(1, 2)
    add(array.array("f", [5, 6]), vkrun.MemRef(ctypes.addressof(raw), 8), DLPackOnly(out), grid=1)
    assert out.tolist() == [6, 8]
    result = bytearray(4)
    add(np.float32(1.5), 2, result, grid=1)
    assert struct.unpack("f", result) == (3.5,)
    (tmp_path / "a").write_bytes(floats(65536).tobytes())
    with (
        (tmp_path / "a").open("rb") as file,
        mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped,
    ):
        out = np.zeros(65536, np.float32)
        add(mapped, mapped, out, threads=65536)
    assert_array_equal(out, 2 * floats(65536))


def test_a_zero_grid_and_empty_arrays_do_nothing(add):
    c = np.full(4, 9, np.float32)
    add(floats(4), floats(4), c, grid=(1, 0, 1))
    add(floats(0), floats(0), c[:0], grid=1)
    assert c.tolist() == [9] * 4


def test_sets_gaps_and_any_entry_name(each_device):
    body = """
    layout(set = 3, binding = 1) buffer C { uint c; };
    layout(set = 0, binding = 7) buffer A { uint a; };
    layout(set = 1, binding = 0) buffer Unused { uint unused; };
    void main() { c = a * 2; }"""
    code = glsl(body, flags="--target-env vulkan1.1 -e twice --source-entrypoint main")
    out = np.zeros(1, np.uint32)
    vkrun.load(code, entry="twice", device=each_device)(np.uint32(21), np.uint32(0), out, grid=1)
    assert out[0] == 42


def test_one_of_several_entry_points_in_either_byte_order(each_device):
    entries = "\n".join(
        f"""%{name} = OpFunction %void None %fn
        %{name}_start = OpLabel
        %{name}_p = OpAccessChain %ptr %{name}_out %0
        OpStore %{name}_p %{value}
        OpReturn
        OpFunctionEnd"""
        for name, value in [("main", 0), ("other", 7)]
    )
    code = assemble(f"""
        OpCapability Shader
        OpMemoryModel Logical GLSL450
        OpEntryPoint GLCompute %main "main"
        OpEntryPoint GLCompute %other "other"
        OpExecutionMode %main LocalSize 1 1 1
        OpExecutionMode %other LocalSize 1 1 1
        OpDecorate %block Block
        OpMemberDecorate %block 0 Offset 0
        OpDecorate %group DescriptorSet 0
        OpDecorate %group Binding 0
        %group = OpDecorationGroup
        OpGroupDecorate %group %main_out %other_out
        %void = OpTypeVoid
        %fn = OpTypeFunction %void
        %uint = OpTypeInt 32 0
        %0 = OpConstant %uint 0
        %7 = OpConstant %uint 7
        %block = OpTypeStruct %uint
        %block_ptr = OpTypePointer StorageBuffer %block
        %ptr = OpTypePointer StorageBuffer %uint
        %main_out = OpVariable %block_ptr StorageBuffer
        %other_out = OpVariable %block_ptr StorageBuffer
        {entries}""")
    out = np.ones(1, np.uint32)
    vkrun.load(np.frombuffer(code, "<u4").byteswap().tobytes(), entry="other", device=each_device)(
        out, grid=1
    )
    assert out[0] == 7
    with pytest.raises(vkrun.InputError, match=r"several entry points \(main, other\)"):
        vkrun.load(code, device=each_device)


def test_mixed_push_and_specialization_constants(each_device):
    code = glsl("""
    layout(constant_id = 3) const int OFFSET = 0;
    layout(constant_id = 10) const float GAIN = 1;
    layout(constant_id = 11) const bool NEGATE = false;
    layout(push_constant) uniform P { uint big; float scale; ivec2 pair; };
    layout(binding = 0) buffer O { uint word; float value; int sum; };
    void main() {
      word = big;
      value = (NEGATE ? -scale : scale) * GAIN;
      sum = pair.x + pair.y + OFFSET;
    }""")
    kernel = vkrun.load(code, spec={"OFFSET": -100, 10: 0.5, "NEGATE": True}, device=each_device)
    out = bytearray(12)
    for big in 0xFFFFFFFF, 0x7F800001:  # As floats these are NaNs, which a conversion would change.
        kernel(out, grid=1, push={"big": big, "scale": 3, "pair": [-1, 5]})
        assert struct.unpack("Ifi", out) == (big, -1.5, -96)
    kernel(out, grid=1, push=struct.pack("Ifii", 1, 2, 3, 4))
    assert struct.unpack("Ifi", out) == (1, -1, -93)


@pytest.mark.parametrize("group", [8, 128])
def test_the_local_size_follows_its_constant(each_device, group):
    kernel, x = vkrun.load(compiled(SCALE), spec={"GROUP": group}, device=each_device), floats(300)
    kernel(x, grid=1, push={"factor": 2})
    assert_array_equal(x, [*(2 * floats(group)), *floats(300 - group, group)])


def test_a_kernel_without_buffers_leaves_the_device_working(add, each_device):
    vkrun.load(glsl("void main() {}"), device=each_device)(grid=3)
    c = np.zeros(1, np.float32)
    add(1, 2, c, grid=1)
    assert c[0] == 3


def test_eight_threads_at_once(add):
    def work(number):
        a, c = floats(256, number), np.zeros(256, np.float32)
        for step in range(25):
            add(a, np.full(256, step, np.float32), c, grid=4)
            assert_array_equal(c, a + step)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def test_a_pointer_given_to_modf_is_confined_too(each_device):
    kernel = glsl("""layout(binding = 0) buffer A { float a[]; };
    layout(binding = 1) buffer B { int indices[]; };
    void main() { modf(7.5, a[indices[gl_GlobalInvocationID.x]]); }""")
    whole = np.zeros(70_064, np.float32)
    indices = np.array([2, -1, -3, 70_000, 1 << 24], np.int32)
    vkrun.load(kernel, device=each_device)(whole[7:70_007], indices, grid=len(indices))
    assert np.flatnonzero(whole).tolist() == [7 + 2]


def test_a_buffer_may_be_longer_than_its_fixed_array(each_device):
    kernel = glsl("""layout(binding = 0) buffer A { uint a[4]; };
    void main() { a[gl_GlobalInvocationID.x] = gl_GlobalInvocationID.x; }""")
    a = np.zeros(8, np.uint32)
    vkrun.load(kernel, device=each_device)(a, grid=8)
    assert a.tolist() == list(range(8))
