"""Device addresses, indirect grids and views."""

import os
import shlex
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import vkrun
from tests.kernel_files import write
from tests.runtime.arguments.test_textures import LOOK_UP, MIRROR
from tests.support import cli, glsl_text

pytestmark = pytest.mark.usefixtures("in_empty_folder", "on_each_device")

AXPY = glsl_text("""
    #extension GL_EXT_buffer_reference : require
    layout(buffer_reference, buffer_reference_align = 4) buffer Floats { float at[]; };
    layout(push_constant) uniform Push { Floats x; float a; Floats y; };
    void main() { y.at[gl_GlobalInvocationID.x] += a * x.at[gl_GlobalInvocationID.x]; }
""")


def test_pointers_on_the_command_line():
    """A pointer takes a value as a binding does, and its name serves --expect and --out."""
    write("k.comp", AXPY)
    launch = (
        "k.comp",
        "--push",
        "x=4xf32=1,2,3,4",
        "--push",
        "a=2",
        "--push",
        "y=4xf32=10",
        "--grid",
        4,
    )
    cli(*launch, "--expect", "y:12,14,16,18", "--out", "y:@y.npy")
    assert_array_equal(np.load("y.npy"), [12, 14, 16, 18])
    cli(*launch, "--expect", "y:10", status=1)


def test_pointers_take_arrays_and_buffers(device):
    """An array is updated in place, and a Buffer stays on the device between launches."""
    axpy = vkrun.load(write("k.comp", AXPY), device=device)
    x, y = np.float32([1, 2, 3]), np.zeros(3, np.float32)
    resident = device.buffer(y)
    for _ in range(2):
        axpy(grid=3, push={"x": x, "a": 1, "y": resident})
    axpy(grid=3, push={"x": resident, "a": 5, "y": y})
    assert_array_equal(y, 10 * x)


def test_buffer_addresses_may_be_stored_in_a_buffer(device):
    """A kernel reaches Buffers through a table of their addresses."""
    write(
        "k.comp",
        glsl_text("""
        #extension GL_EXT_buffer_reference : require
        #extension GL_EXT_buffer_reference_uvec2 : require
        layout(buffer_reference, buffer_reference_align = 4) readonly buffer Floats { float at[]; };
        layout(binding = 0) readonly buffer Table { uvec2 addresses[]; };
        layout(binding = 1) writeonly buffer Out { float y[]; };
        void main() { y[gl_WorkGroupID.x] = Floats(addresses[gl_WorkGroupID.x]).at[1]; }
    """),
    )
    rows = [device.buffer(np.float32([0, value])) for value in (7, 8, 9)]
    table, y = np.uint64([row.address for row in rows]).view(np.uint32), np.zeros(3, np.float32)
    vkrun.load("k.comp", device=device)(table, y, grid=3)
    assert_array_equal(y, [7, 8, 9])


# Indirect grids and views

ADD_LENGTH = glsl_text("""
    layout(binding = 0) buffer Data { uint x[]; };
    void main() { x[gl_GlobalInvocationID.x] += x.length(); }
""")


def test_indirect_grid_is_written_by_an_earlier_launch(device):
    """The grid is read when the launch runs, after the queued work that sets it."""
    count = vkrun.load(write("count.comp", ADD_LENGTH), device=device)
    grid, x = device.buffer(np.uint32([2, 1, 1])), device.buffer(np.zeros(8, np.uint32))
    count(grid, grid=1)
    count(x, grid=grid)
    assert_array_equal(x.numpy(), [8, 8, 8, 8, 8, 0, 0, 0])


def test_view_is_a_range_of_rows(device):
    """The kernel sees only those rows, even at an offset that the device cannot bind."""
    buffer = device.buffer(np.zeros((5, 3), np.uint32))
    vkrun.load(write("k.comp", ADD_LENGTH), device=device)(buffer[1:3], grid=6)
    expected = np.zeros((5, 3))
    expected[1:3] = 6
    assert_array_equal(buffer.numpy(), expected)
    assert_array_equal(buffer[2:4].numpy(), expected[2:4])


def test_every_tool_takes_pointers():
    write("k.comp", AXPY)
    launch = "k.comp", "--push", "x=4xf32=1", "a=2", "y=4xf32=10", "--grid", 4
    cli("bench", *launch, "--repeats", 2, "--expect", "y:12", says=["median"])
    cli("diff", "k.comp", *launch, says=["identical"])
    cli("check", *launch)
    cli(*launch, "--save-case", "saved.vkrun.toml")
    cli("test", "saved.vkrun.toml", says=["1 passed"])


def test_a_graph_keeps_its_pointers_and_its_grid_alive(device):
    axpy = vkrun.load(write("k.comp", AXPY), device=device)
    y, grid = device.buffer(np.zeros(3, np.float32)), np.uint32([2, 1, 1])
    with device.record() as graph:
        push = {"x": device.buffer(np.float32([9, 1, 2]))[1:], "a": 2, "y": y}
        axpy(grid=device.buffer(grid), push=push)
    del push
    others = [device.buffer(np.float32([7, 7, 7])) for _ in range(4)]
    graph()
    assert y.numpy().tolist() == [2, 4, 0] and others
    assert vkrun.bench(axpy, grid=device.buffer(grid), push={"x": y, "a": 1, "y": y}, repeats=1)
    assert y.numpy().tolist() == [2, 4, 0]


def test_a_pointer_in_a_block_takes_an_array():
    write(
        "k.comp",
        glsl_text("""
        #extension GL_EXT_buffer_reference : require
        layout(buffer_reference) buffer Ints { int at[]; };
        layout(binding = 0) readonly buffer Job { Ints y; int value; };
        void main() { y.at[1] = value; }
    """),
    )
    vkrun.load("k.comp")({"y": (y := np.zeros(2, np.int32)), "value": 5}, grid=1)
    assert y.tolist() == [0, 5]
    cli("k.comp", "--args", '{"y": "2xi32", "value": 5}', "--grid", 1, "--expect", "y:0,5")


TABLE = glsl_text("""
    #extension GL_EXT_buffer_reference : require
    layout(buffer_reference, buffer_reference_align = 4) buffer Ints { int at[]; };
    layout(push_constant) uniform Push { Ints rows[2]; };
    layout(binding = 0) readonly buffer Job { Ints y; };
    void main() { y.at[0] += rows[0].at[0]; y.at[1] = rows[1].at[0]; }
""")


def test_nested_pointers_are_checked_as_arguments_are(device):
    kernel, y = vkrun.load(write("k.comp", TABLE), device=device), np.int32([1, 0])
    kernel({"y": y}, grid=1, push={"rows": [np.int32([4]), y]})
    assert y.tolist() == [5, 5]
    resident = device.buffer(y)
    vkrun.bench(kernel, {"y": resident}, grid=1, push={"rows": [y, y]}, repeats=1)
    assert resident.numpy().tolist() == [5, 5]
    frozen = np.frombuffer(bytes(8), np.int32)
    with vkrun.Device(device.name) as other:
        wrong = {"holds f32": np.float32([1, 2]), "overlaps": y[:], "read-only": frozen}
        for says, value in (wrong | {"another device": other.buffer(y)}).items():
            with pytest.raises(vkrun.InputError, match=says):
                kernel({"y": value}, grid=1, push={"rows": [y, y]})


def test_nested_pointers_on_the_command_line():
    write("k.comp", TABLE)
    launch = "--args", '{"y": "1,0"}', "--push", 'rows=["4", "1xi32=7"]', "--grid", 1
    cli("k.comp", *launch, "--expect", "y:5,7", "rows.1:7")
    suggested = cli("inspect", "k.comp").stdout.rpartition("vkrun ")[2]
    cli(*shlex.split(suggested))


def test_a_view_for_a_pointer_has_its_own_address(device):
    source = glsl_text("""
        #extension GL_EXT_buffer_reference : require
        #extension GL_EXT_buffer_reference_uvec2 : require
        layout(buffer_reference, buffer_reference_align = 4) buffer Words { uint at[]; };
        layout(push_constant) uniform Push { Words x; Words y; };
        void main() { Words copy = y; copy.at[0] = uvec2(x).x; }
    """)
    kernel = vkrun.load(write("k.comp", source), device=device)
    assert [each.written for each in kernel.parameters] == [False, True]
    x, y = device.buffer(np.zeros(4, np.uint32))[1:], np.zeros(1, np.uint32)
    kernel(grid=1, push={"x": x, "y": y})
    assert y[0] == x.address % 2**32


def test_case_file_with_an_image_a_sampler_and_pointers():
    """They are spelled as on the command line."""
    write("look_up.comp", LOOK_UP)
    write("axpy.comp", AXPY)
    write(
        "k.vkrun.toml",
        """
        version = 1

        [[case]]
        name = "wraps round"
        kernel = "look_up.comp"
        samplers = { table = "linear,repeat" }
        args = ["1x2xf32=4,8", "2xf32=1,0.5", "1xf32"]
        grid = 1
        expect = ["y:6"]
        atol = 0.01

        [[case]]
        name = "pointers"
        kernel = "axpy.comp"
        push = ["x=2xf32=1,2", "a=3", "y=2xf32=1"]
        grid = 2
        expect = ["y:4,7"]
    """,
    )
    cli("test", "k.vkrun.toml", says=["2 passed, 0 failed"])


def test_capture_replays_every_kind_of_resource():
    """Each launch becomes a case that passes in another process, without its source."""
    kernels = {"mirror": MIRROR, "look_up": LOOK_UP, "axpy": AXPY, "add_length": ADD_LENGTH}
    sources = [write(f"{name}.comp", text) for name, text in kernels.items()]
    write(
        "host.py",
        """
        import numpy as np
        import vkrun

        def ramp(*shape):
            return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)

        with vkrun.Device() as device:
            vkrun.load("mirror.comp", device=device)(ramp(2, 3, 4), ramp(2, 3, 4), grid=(3, 2))
            look_up = vkrun.load("look_up.comp", device=device, samplers={"table": "linear,repeat"})
            look_up(ramp(2, 4), np.float32([1, 0.5]), ramp(1), grid=1)
            axpy = vkrun.load("axpy.comp", device=device)
            axpy(grid=3, push={"x": ramp(3), "a": 2, "y": ramp(3)})
            grid, x = device.buffer(np.uint32([2, 1, 1])), device.buffer(np.zeros(8, np.uint32))
            vkrun.load("add_length.comp", device=device)(x[3:7], grid=grid)
    """,
    )
    subprocess.run(
        [sys.executable, "host.py"], env={**os.environ, "VKRUN_CAPTURE": "captured"}, check=True
    )
    for source in sources:
        source.unlink()
    cli("test", "captured", says=["4 passed, 0 failed"])
