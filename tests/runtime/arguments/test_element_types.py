"""No argument is read as other bits, unless it is given as bytes."""

import array
import ctypes
import functools
import mmap
from pathlib import Path

import numpy as np
import pytest

import vkrun
from tests import support
from tests.kernel_files import write
from tests.support import cli, glsl_text

pytestmark = pytest.mark.usefixtures("in_empty_folder")

PIXELS = np.full((2, 4), 60, np.uint8)
TWO_FLOATS = np.float32([1.5, 2])


class Tensor:
    """An array that can be reached only through DLPack."""

    def __init__(self, values):
        self.__dlpack__, self.__dlpack_device__ = values.__dlpack__, values.__dlpack_device__


@functools.cache
def kernel_for(members, expression, kind="layout(binding = 0) readonly buffer"):
    body = f"""struct Pair {{ int n; int m; }};
        struct Point {{ float x, y, z; }};
        struct Ray {{ Point origin, direction; }};
        {kind} In {{ {members} }};
        layout(binding = 1) writeonly buffer Out {{ float y; }};
        void main() {{ y = {expression}; }}"""
    return support.glsl(body)


def evaluate(members, expression, argument):
    y = np.zeros(1, np.float32)
    kernel = vkrun.load(kernel_for(members, expression))
    kernel(argument(kernel.device) if callable(argument) else argument, y, grid=1)
    return y[0]


@pytest.mark.parametrize("element", ["float", "int", "uint"])
@pytest.mark.parametrize(
    "argument",
    [
        PIXELS,
        PIXELS.T,
        Tensor(PIXELS),
        array.array("B", bytes(8)),
        lambda device: device.buffer(PIXELS),
        lambda device: device.buffer(PIXELS)[1:],
        lambda device: device.empty(8, np.uint8),
        np.int16([1, 2, 3, 4]),
        np.ones(4, bool),
        np.zeros(2, [("left", "i2"), ("right", "i2")]),
    ],
)
def test_narrow_integers_are_not_joined_into_words(element, argument):
    with pytest.raises(vkrun.InputError, match=r"holds (u8|i16|bool); .* convert it"):
        evaluate(f"{element} x[];", "x[0]", argument)


def filled(memory):
    if isinstance(memory, vkrun.Buffer):
        memory.write(TWO_FLOATS)
    else:
        memoryview(memory).cast("B")[:] = TWO_FLOATS.tobytes()
    return memory


@pytest.mark.parametrize(
    "argument",
    [
        TWO_FLOATS.tobytes(),
        filled(bytearray(8)),
        filled(mmap.mmap(-1, 8)),
        filled((ctypes.c_uint8 * 8)()),
        TWO_FLOATS.view(np.uint8).data,
        vkrun.MemRef(TWO_FLOATS.ctypes.data, 8),
        lambda device: filled(device.buffer(8)),
        lambda device: device.buffer(bytes(4) + TWO_FLOATS.tobytes())[4:],
    ],
)
def test_bytes_have_no_type(argument):
    assert evaluate("float x[];", "x[0] + x[1]", argument) == 3.5


def test_a_call_with_bytes_does_not_let_pixels_pass_next():
    kernel, y = vkrun.load(kernel_for("float x[];", "x[0]")), np.zeros(1, np.float32)
    kernel(bytearray(8), y, grid=1)
    with pytest.raises(vkrun.InputError, match="holds u8"):
        kernel(np.zeros(8, np.uint8), y, grid=1)


def test_a_buffer_of_floats_takes_bytes_but_no_pixels():
    buffer = vkrun.load(kernel_for("float x[];", "x[0]")).device.buffer(np.zeros(2, np.float32))
    buffer.write(TWO_FLOATS.tobytes())
    with pytest.raises(vkrun.InputError, match="holds u8; the buffer holds f32"):
        buffer.write(PIXELS)
    assert buffer.numpy().tolist() == [1.5, 2]


SETTINGS = "int count; float scale;"
RECORD = np.array([(3, 2)], [("count", "i4"), ("scale", "f4")])


@pytest.mark.parametrize("argument", [np.float32([3, 2]), np.int32([3, 2]), np.int16([3, 0, 2, 0])])
def test_no_array_of_one_type_suits_members_of_two(argument):
    with pytest.raises(vkrun.InputError, match=r"holds only .* pass a dict or records"):
        evaluate(SETTINGS, "count * scale", argument)


@pytest.mark.parametrize("argument", [{"count": 3, "scale": 2}, RECORD, RECORD.view(np.uint8)])
def test_members_of_two_types_take_a_dict_a_record_or_bytes(argument):
    assert evaluate(SETTINGS, "count * scale", argument) == 6


@pytest.mark.parametrize(
    ("members", "expression", "record"),
    [
        ("Pair p[];", "p[0].n", [("n", "i2"), ("pad", "i2"), ("m", "i4")]),
        ("ivec2 p[];", "p[0].x", [("x", "i2"), ("y", "i2")]),
    ],
)
def test_a_narrow_field_is_not_read_as_a_whole_member(members, expression, record):
    with pytest.raises(vkrun.InputError, match="give it that layout"):
        evaluate(members, expression, np.zeros(4, record))


@pytest.mark.parametrize(
    ("element", "shape"),
    [
        ("vec4", (4, 3)),
        ("vec4", (4, 2)),
        ("vec4", (2, 4, 3)),
        ("vec2", (4, 3)),
        ("mat4", (4, 3, 4)),
        ("Point", (3, 4)),
        ("Point", (3, 100)),
        ("Ray", (3, 8)),
    ],
)
def test_rows_are_not_read_as_items_of_another_length(element, shape):
    with pytest.raises(vkrun.InputError, match="has rows of"):
        evaluate(f"{element} p[];", "p.length()", np.zeros(shape, np.float32))


@pytest.mark.parametrize("shape", [(12,), (12, 1), (3, 4), (3, 2, 2), (2, 6), (1, 3, 4)])
def test_rows_that_fit_and_long_rows_pass(shape):
    assert evaluate("vec4 p[];", "p[2].y", np.arange(12, dtype=np.float32).reshape(shape)) == 9


@pytest.mark.parametrize("shape", [(12,), (12, 1), (4, 3), (2, 6), (2, 2, 3)])
def test_rows_of_whole_points_pass(shape):
    assert evaluate("Point p[];", "p[2].y", np.arange(12, dtype=np.float32).reshape(shape)) == 7


def test_push_constants():
    kernel = vkrun.load(kernel_for("int a; int b;", "a + b", "layout(push_constant) uniform"))
    for push in np.uint8(range(8)), np.int16([1, 2, 3, 4]), np.float32([1, 2]):
        with pytest.raises(vkrun.InputError, match="push holds"):
            kernel(np.zeros(1, np.float32), grid=1, push=push)
    for push in np.int32([1, 2]), np.int32([1, 2]).tobytes():
        kernel(y := np.zeros(1, np.float32), grid=1, push=push)
        assert y[0] == 3


INCREMENT = glsl_text("""
    layout(binding = 0) buffer X { int x[]; };
    layout(binding = 1) readonly buffer Points { vec4 points[]; };
    void main() { x[0] += int(points[1].x); }
""")


def test_the_command_line_refuses_and_reinterprets():
    launch = write("k.comp", INCREMENT), "--grid", 1, "--args"
    cli(*launch, "2xi16=1,2", "8xf32", status=2, says=["holds i16", "--reinterpret"])
    cli(*launch, "1", "32xu8", status=2, says=["holds u8", "--reinterpret"])
    cli(*launch, "1", "4x3xf32=iota", status=2, says=["rows of 3", "points", "--reinterpret"])
    cli(*launch, "2xi16=1,2", "4x3xf32=iota", "--reinterpret", "--expect", "x:5,2")


def test_a_capture_of_bytes_replays():
    """Neither value has the size or the type that the kernel declares."""
    launch = write("k.comp", INCREMENT), "--grid", 1, "--args", "5xu8=iota", "4x3xf32=iota"
    cli(*launch, "--reinterpret", env={"VKRUN_CAPTURE": "captured"})
    cli("test", "captured", says=["1 passed"])


def test_the_bytes_of_a_block_from_a_file():
    write(
        "k.comp", glsl_text("layout(binding = 0) buffer S { float a, b; }; void main() { a += b; }")
    )
    Path("s.bin").write_bytes(TWO_FLOATS.tobytes())
    cli("k.comp", "--args", "@s.bin", "--grid", 1, "--expect", "0:3.5,2")
