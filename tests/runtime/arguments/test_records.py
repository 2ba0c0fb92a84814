"""Constants, records and unused bindings: nothing is misread, and nothing needlessly refused."""

import ctypes
import subprocess

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import vkrun
from tests.kernel_files import STORE_K, write
from tests.support import cli, glsl_text

pytestmark = pytest.mark.usefixtures("in_empty_folder")

NESTED_PUSH = glsl_text("""
    struct Ramp { float start; vec2 slopes; };
    layout(push_constant) uniform Push { uint n; Ramp ramp; };
    layout(binding = 0) buffer Out { float y[]; };
    void main() { y[0] = ramp.start + n * ramp.slopes.y; }
""")


def test_whole_push_block_as_json():
    """One --push may hold every member, and one that is missing is named."""
    write("k.comp", NESTED_PUSH)
    launch = "k.comp", "--args", "1xf32", "--grid", 1
    cli(
        *launch, "--push", '{"n": 3, "ramp": {"start": 0.5, "slopes": [0, 2]}}', "--expect", "y:6.5"
    )
    cli(*launch, "--push", '{"n": 3}', status=2, says=["ramp"])


def test_push_array_is_not_reinterpreted():
    """Floats for a block that also holds integers are refused, never read as bits."""
    write(
        "k.comp",
        glsl_text("""
        layout(push_constant) uniform Push { uint sizes[2]; float gain; };
        layout(binding = 0) buffer Out { float y[]; };
        void main() { y[0] = (sizes[0] + sizes[1]) * gain; }
    """),
    )
    kernel, y = vkrun.load("k.comp"), np.zeros(1, np.float32)
    with pytest.raises(vkrun.InputError, match="holds only f32"):
        kernel(y, grid=1, push=np.float32([3, 4, 2]))


def test_name_and_id_are_one_specialization_constant():
    """Both constants of an id get its value, two values are refused, and a flag replaces a case
    file's.
    """
    write(
        "k.comp",
        glsl_text("""
        layout(constant_id = 0) const uint WIDTH = 8;
        layout(local_size_x_id = 0) in;
        layout(binding = 0) buffer Out { uint y[]; };
        void main() { y[gl_LocalInvocationID.x] = WIDTH; }
    """),
    )
    launch = "k.comp", "--args", "4xu32", "--grid", 1
    cli(*launch, "--spec", "WIDTH=3", "--expect", "y:3,3,3,0")
    cli(*launch, "--spec", "WIDTH=3", "--spec", "0=2", status=2)
    write(
        "k.vkrun.toml",
        """
        version = 1
        kernel = "k.comp"
        spec = { WIDTH = 3 }
        args = ["4xu32"]
        grid = 1
        expect = ["y:2,2,0,0"]
    """,
    )
    cli("run", "k.vkrun.toml", "--spec", "0=2")


# Layouts


def evaluate(element, expression, items, count, struct=""):
    """An expression of `item`, for the first `count` items of an array of `element`."""
    write(
        "k.comp",
        glsl_text(f"""
        {struct}
        layout(binding = 0) readonly buffer In {{ {element} items[]; }};
        layout(binding = 1) writeonly buffer Out {{ float y[]; }};
        void main() {{
            {element} item = items[gl_GlobalInvocationID.x];
            y[gl_GlobalInvocationID.x] = {expression};
        }}
    """),
    )
    y = np.zeros(count, np.float32)
    vkrun.load("k.comp")(items, y, grid=count)
    return y


def test_records_in_another_order_are_not_misread():
    """Fields that stand in another order than the kernel's are refused."""
    struct = "struct Body { float mass; uint tag; };"
    bodies = np.array([(1, 0.5), (2, 1.5)], [("tag", "u4"), ("mass", "f4")])
    with pytest.raises(vkrun.InputError, match="give it that layout"):
        evaluate("Body", "item.mass + item.tag", bodies, 2, struct)


def test_records_need_the_kernels_padding():
    """Records with the kernel's offsets pass; packed ones are refused."""
    struct, expression = "struct Ray { float reach; vec3 way; };", "item.reach * item.way.z"
    fields = {"names": ["reach", "way"], "formats": ["f4", ("f4", 3)]}
    rays = [(i + 1, (0, 0, 10)) for i in range(4)]
    padded = np.array(rays, {**fields, "offsets": [0, 16], "itemsize": 32})
    assert_array_equal(evaluate("Ray", expression, padded, 2, struct), [10, 20])
    with pytest.raises(vkrun.InputError, match="give it that layout"):
        evaluate("Ray", expression, np.array(rays, fields), 2, struct)


@pytest.mark.parametrize("given", ["rows", "records", "rows for a struct"])
def test_packed_triples_are_not_misread(given):
    """Points of 12 bytes for a stride of 16 are refused."""
    rows = np.arange(12, dtype=np.float32).reshape(4, 3)
    points = (
        rows.ravel().view([("x", "f4"), ("y", "f4"), ("z", "f4")]) if given == "records" else rows
    )
    element, expression = (
        ("Point", "item.at.x") if given == "rows for a struct" else ("vec3", "item.x")
    )
    with pytest.raises(vkrun.InputError, match="give it that layout"):
        evaluate(element, expression, points, 3, "struct Point { vec3 at; };")


def fields(text):
    return [tuple(each.split(":")) for each in text.split()]


CONVOLUTION = "struct Item { int stride; int padding; };"
SPARE = "struct Item { float x; float y; float pad0; float pad1; };"


@pytest.mark.parametrize(
    ("element", "struct", "record", "expression"),
    [
        ("Item", CONVOLUTION, "stride:i4 padding:i4", "item.padding"),
        ("vec3", "", "x:f4 y:f4 z:f4 w:f4", "item.z"),
        ("vec4", "", "x:f4 y:f4 z:f4 pad:f4", "item.z"),
        ("Item", SPARE, "x:f4 y:f4 rest:V8", "item.y"),
        ("Item", "struct Item { float x; uint rg; };", "x:f4 r:u2 g:u2", "item.rg >> 16"),
    ],
)
def test_records_that_fit(element, struct, record, expression):
    items = np.zeros(2, fields(record))
    items[expression.split(".")[1].replace("rg >> 16", "g")] = 3, 4
    assert_array_equal(evaluate(element, expression, items, 2, struct), [3, 4])


class Triple(ctypes.Structure):
    _fields_ = [(name, ctypes.c_float) for name in "xyz"]


@pytest.mark.parametrize(
    ("element", "struct", "items"),
    [
        ("Item", CONVOLUTION, np.zeros(2, fields("padding:i4 stride:i4"))),
        ("vec4", "", np.zeros(4, fields("x:f4 y:f4 z:f4"))),
        ("vec3", "", np.zeros(4, fields("x:f4 y:f4"))),
        ("vec3", "", np.zeros(6, "f4")),
        ("vec3", "", (Triple * 4)()),
        ("vec3", "", memoryview(np.zeros((4, 3), "f4"))),
    ],
)
def test_records_that_do_not_fit(element, struct, items):
    with pytest.raises(vkrun.InputError, match="give it that layout"):
        evaluate(element, "0", items, 1, struct)


def test_records_in_a_file_are_judged_too():
    evaluate("Item", "item.padding", np.zeros(2, "i4"), 1, CONVOLUTION)
    launch = "k.comp", "--args", "@items.npy", "1xf32", "--grid", 1
    np.save("items.npy", np.array([(1, 2)], fields("stride:i4 padding:i4")))
    cli(*launch, "--expect", "y:2")
    np.save("items.npy", np.array([(1, 2)], fields("padding:i4 stride:i4")))
    cli(*launch, status=2, says=["give it that layout"])


class Bfloat16Tensor:
    """Like a bf16 tensor of PyTorch's, this can be reached only through DLPack."""

    TYPE_CODE_OFFSET, BFLOAT = 20, 4

    def __init__(self, values):
        self.bits = (np.float32(values).view(np.uint32) >> 16).astype(np.uint16)

    def __dlpack_device__(self):
        return self.bits.__dlpack_device__()

    def __dlpack__(self, **_):
        capsule = self.bits.__dlpack__()
        signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        tensor = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        ctypes.c_uint8.from_address(tensor + self.TYPE_CODE_OFFSET).value = self.BFLOAT
        return capsule


def test_bfloat16_through_dlpack():
    """A bf16 tensor is taken where a bf16 array is."""
    y = evaluate("uint", "uintBitsToFloat(item << 16)", Bfloat16Tensor([1.5, 9, -2, 9]), 2)
    assert_array_equal(y, [1.5, -2])


# Bindings that the kernel does not use

SKIPS_A_BINDING = glsl_text("""
    layout(binding = 0) readonly buffer In { float x[]; };
    layout(binding = 1) readonly buffer Mask { float mask[]; };
    layout(binding = 2) writeonly buffer Out { float y[]; };
    void main() { y[0] = x[0] + 1; }
""")


def test_unused_binding_may_be_left_out():
    """It may when the other arguments are named; a binding that is used may not."""
    write("k.comp", SKIPS_A_BINDING)
    cli("k.comp", "--args", "x:1xf32=4", "y:1xf32", "--grid", 1, "--expect", "y:5")
    cli("k.comp", "--args", "mask:1xf32", "y:1xf32", "--grid", 1, status=2)


def test_value_for_a_dropped_binding_is_ignored_with_a_warning():
    """One command line serves a module before and after the optimiser removes a binding."""
    subprocess.run(
        ["glslangValidator", "-V", write("k.comp", SKIPS_A_BINDING), "-o", "plain.spv"], check=True
    )
    subprocess.run(["spirv-opt", "-O", "plain.spv", "-o", "lean.spv"], check=True)
    launch = "--args", "0.0:1xf32=4", "0.1:1xf32", "0.2:1xf32", "--grid", 1, "--expect", "0.2:5"
    assert "warning" not in cli("plain.spv", *launch).stderr
    assert "warning" in cli("lean.spv", *launch).stderr


def test_unused_sampler_does_not_refuse_the_module():
    """A shared header may declare a texture and a sampler that this kernel never reads."""
    write(
        "k.comp",
        glsl_text("""
        #define K 6
        layout(binding = 1) uniform sampler2D noise;
        layout(binding = 2) uniform sampler smooth_sampler;
    """)
        + STORE_K,
    )
    cli("k.comp", "--args", "y:1xi32", "--grid", 1, "--expect", "y:6")


def test_unused_bindings_in_graphs_lists_and_at_the_end():
    source = glsl_text("""
        layout(binding = 0) buffer Spare { float spare[]; };
        layout(binding = 1) buffer Rows { float at[]; } rows[2];
        layout(binding = 2) uniform sampler2DShadow shadow;
        layout(binding = 3) uniform sampler2DMS samples;
        void main() { rows[1].at[0] += rows[0].at[0]; }
    """)
    kernel, x, y = vkrun.load(write("k.comp", source)), np.float32([2]), np.float32([0])
    kernel([x, y], grid=1)
    kernel(x, x, y, grid=1)
    resident = [kernel.device.buffer(each) for each in (x, y)]
    with kernel.device.record() as graph:
        kernel(resident, grid=1)
    graph()
    assert resident[1].numpy().tolist() == [6]
    cli("k.comp", "--args", "9", "2", "1", "--grid", 1, "--expect", "2:3")
