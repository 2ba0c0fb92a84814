"""A launch that is wrong is refused with its cause, and changes nothing."""

import ml_dtypes
import numpy as np
import pytest

import vkrun
from tests import support
from tests.support import ADD, SCALE, compiled, glsl, need_module
from vkrun import InputError, UnsupportedError

FIXED = """
layout(binding = 0) buffer A { float a[8]; };
layout(binding = 1) buffer B { int b[2]; };
void main() { b[0] = int(a[7]); }"""
A, B = np.full(8, 3, np.float32), np.zeros(2, np.int32)


@pytest.fixture(params=["vulkan", "kompute"])
def one_device(request, driver):
    need_module("kp")
    with vkrun.Device(backend=request.param) as device:
        yield device


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((A,), r'"main" takes 2 arguments \(a, b\), but got 1'),
        (
            (A[:4], B),
            r'argument 0 \("a", set 0 binding 0\) has 16 bytes; kernel "main" needs 32 \(8xf32\)',
        ),
        ((bytes(31), B), "has 31 bytes"),
        ((A.astype("f8"), B), "argument 0 .* holds f64; .* declares 8xf32"),
        ((A.astype("i4"), B), "holds i32"),
        ((np.zeros(16, ml_dtypes.bfloat16), B), "holds bf16"),
        ((np.ones(32, bool), B), "holds bool"),
        ((np.ones(4, [("d", "f8")]), B), "holds f64"),
        ((np.ones(8, [("x", ">f4")]), B), "big-endian"),
        ((A, B.astype("f4")), "argument 1 .* holds f32"),
        ((A, B.astype("i8")), "holds i64"),
        ((A.astype(">f4"), B), "big-endian"),
        ((A.astype(object), B), "no numbers"),
        ((A.tolist(), B), "is a list"),
        ((A, bytes(8)), "argument 1 .* is read-only, but .* writes it"),
        ((A, np.broadcast_to(np.int32(0), 2)), "read-only"),
        ((vkrun.MemRef(0, 32), B), "null pointer"),
        ((A, A.view("i4")[::4]), "strided and overlaps"),
    ],
)
def test_bad_arguments(one_device, arguments, message):
    with pytest.raises(InputError, match=message):
        vkrun.load(glsl(FIXED), device=one_device)(*arguments, grid=1)
    assert not B.any() and (A == 3).all()


def test_a_launch_that_passed_does_not_excuse_the_next(one_device):
    kernel, a, b = vkrun.load(glsl(FIXED), device=one_device), A.copy(), B.copy()
    kernel(a, b, grid=1)
    with pytest.raises(InputError, match="holds i32"):
        kernel(a.view("i4"), b, grid=1)
    b.flags.writeable = False
    with pytest.raises(InputError, match="read-only"):
        kernel(a, b, grid=1)


@pytest.mark.parametrize("words", [np.zeros(2, "u4"), bytearray(8), bytearray(5)])
def test_bytes_and_either_sign_pass(one_device, words):
    vkrun.load(glsl(FIXED), device=one_device)(A.view("u1").data, words, grid=1)
    assert bytes(words)[0] == 3


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, InputError, "either grid="),
        ({"grid": 1, "threads": 1}, InputError, "either grid="),
        ({"grid": -1}, InputError, "none negative"),
        ({"grid": (1.5, 1, 1)}, InputError, "whole numbers"),
        ({"grid": (1, 1, 1, 1)}, InputError, "one to three"),
        ({"grid": (1, 2**31)}, UnsupportedError, "^the grid .* 2,147,483,648 workgroups along y"),
        ({"grid": 1, "push": None}, InputError, r"needs a value for: factor \(f32\)"),
        (
            {"grid": 1, "push": {"facter": 1}},
            InputError,
            'no member "facter"; its members are: factor',
        ),
        ({"grid": 1, "push": {"factor": 1e39}}, InputError, "does not fit in f32"),
        ({"grid": 1, "push": np.int32(3)}, InputError, "push holds i32"),
        ({"grid": 1, "push": bytes(8)}, InputError, "8 bytes; .* has 4"),
    ],
)
def test_bad_grids_and_push_constants(one_device, options, error, message):
    with pytest.raises(error, match=message):
        vkrun.load(compiled(SCALE), device=one_device)(
            A.copy(), **{"push": {"factor": 2}} | options
        )


@pytest.mark.parametrize(
    ("spec", "error", "message"),
    [
        ({"GRUOP": 1}, InputError, '"GRUOP"; the kernel has: GROUP'),
        ({"GROUP": 1.5}, InputError, "1.5 does not fit in u32"),
        ({"GROUP": 0}, InputError, "local size"),
        ({"GROUP": 1, 0: 2}, InputError, "given twice"),
        ({"GROUP": 4096}, UnsupportedError, r"invocations along x in a workgroup \(4,096\)"),
    ],
)
def test_bad_specialization_constants(one_device, spec, error, message):
    with pytest.raises(error, match=message):
        vkrun.load(compiled(SCALE), spec=spec, device=one_device)


@pytest.mark.parametrize(
    ("body", "extensions", "message"),
    [
        (
            "layout(binding = 2) uniform sampler2DShadow depths;"
            "void main() { textureLod(depths, vec3(0), 0); }",
            "",
            "binding 2 of .* is a depth image",
        ),
        (
            "shared float s[1000000]; void main() { s[gl_LocalInvocationIndex] = 1; }",
            "",
            r"workgroup memory \(4,000,000\)",
        ),
        (
            "layout(push_constant) uniform P { float p[4096]; }; void main() {}",
            "",
            "bytes of push constants",
        ),
    ],
)
def test_kernels_that_cannot_run_are_refused_by_name(one_device, body, extensions, message):
    with pytest.raises(UnsupportedError, match=message):
        vkrun.load(glsl(body, extensions=extensions), device=one_device)


def test_sizes_have_64_bits(one_device):
    huge = vkrun.MemRef(A.ctypes.data, (1 << 32) + 32)
    with pytest.raises(UnsupportedError, match="4,294,967,328 bytes; the limit"):
        vkrun.load(compiled(ADD), device=one_device)(huge, A, vkrun.MemRef(8, 4), grid=1)


def test_choosing_a_device_or_backend_that_is_not_there(driver, monkeypatch):
    with pytest.raises(UnsupportedError, match=r'no device matches "voodoo"; there are: 0: '):
        vkrun.Device("voodoo")
    monkeypatch.setenv("VKRUN_BACKEND", "cuda")
    with pytest.raises(InputError, match='VKRUN_BACKEND is "cuda"'):
        vkrun.Device()


def test_rows_of_three_are_not_taken_for_padded_vectors(one_device):
    kernel = vkrun.load(
        glsl("layout(binding = 0) buffer V { vec3 v[]; }; void main() { v[1].x = 1; }"),
        device=one_device,
    )
    with pytest.raises(InputError, match=r"rows of 12 bytes.*stride 16"):
        kernel(np.zeros((4, 3), np.float32), grid=1)
    kernel(padded := np.zeros((4, 4), np.float32), grid=1)
    assert padded[1, 0] == 1


def tiled(local_size=""):
    return glsl(
        f"""layout({local_size} local_size_x_id = 0) in;
        layout(constant_id = 0) const uint TILE = 4;
        layout(binding = 0) buffer O {{ uint o[]; }};
        void main() {{ o[gl_WorkGroupID.x * TILE + gl_LocalInvocationID.x] = 7; }}""",
        0,
    )


def test_a_constant_has_one_default(one_device):
    """glslang gives it 1 as the local size, unless the source gives that a value too."""
    vkrun.load(tiled(), device=one_device)(out := np.zeros(4, np.uint32), threads=4)
    assert out.tolist() == [7] * 4
    assert vkrun.reflect(tiled()).entry_points[0].local_size == (4, 1, 1)
    ambiguous = tiled("local_size_x = 8,")
    with pytest.raises(vkrun.InputError, match=r"TILE has different defaults \(4, 8\)"):
        vkrun.load(ambiguous, device=one_device)
    assert vkrun.load(ambiguous, spec={"TILE": 2}, device=one_device).local_size == (2, 1, 1)


def test_a_case_of_version_1_keeps_both_defaults(driver, tmp_path):
    (tmp_path / "k.spv").write_bytes(tiled())
    (tmp_path / "k.vkrun.toml").write_text(
        'version = 1\nkernel = "k.spv"\nargs = ["4xu32"]\ngrid = 1\nexpect = ["o:7,0,0,0"]'
    )
    assert support.vkrun("test", tmp_path).returncode == 0
