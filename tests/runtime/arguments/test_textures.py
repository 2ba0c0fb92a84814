"""Images, samplers and texel buffers."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import vkrun
from tests import support
from tests.kernel_files import write
from tests.support import cli, glsl_text

pytestmark = pytest.mark.usefixtures("in_empty_folder", "on_each_device")


def pixels(*shape):
    return np.random.default_rng(1).integers(0, 256, shape, np.uint8)


MIRROR = glsl_text("""
    layout(binding = 0, rgba32f) readonly uniform image2D source;
    layout(binding = 1, rgba32f) writeonly uniform image2D target;
    void main() {
        ivec2 at = ivec2(gl_GlobalInvocationID.xy);
        imageStore(target, at, imageLoad(source, ivec2(imageSize(source).x - 1 - at.x, at.y)));
    }
""")


def test_storage_image_is_height_by_width_by_channels():
    """x runs along the second axis of the value."""
    write("k.comp", MIRROR)
    cli(
        "k.comp",
        "--args",
        "2x3x4xf32=iota",
        "2x3x4xf32",
        "--grid",
        "3,2",
        "--out",
        "target:@out.npy",
    )
    assert_array_equal(np.load("out.npy"), np.arange(24).reshape(2, 3, 4)[:, ::-1])


def test_image_that_contradicts_the_modules_format_is_refused():
    """The wrong type or number of channels is an error that names the argument."""
    write("k.comp", MIRROR)
    for value in "2x3x4xi32", "2x4x2xf32":
        cli("k.comp", "--args", value, "2x3x4xf32", "--grid", 1, status=2, says=["source"])


@pytest.mark.parametrize("kind", ["iimage3D", "iimage2DArray"])
def test_deep_image_is_updated_in_place(kind):
    """Depth or layers come first, and texels that the kernel leaves alone keep their values."""
    write(
        "k.comp",
        glsl_text(f"""
        layout(binding = 0, r32i) uniform {kind} cells;
        void main() {{
            ivec3 at = ivec3(gl_GlobalInvocationID);
            imageStore(cells, at, imageLoad(cells, at) + 100 * at.z + 10 * at.y + at.x);
        }}
    """),
    )
    cells = np.full((2, 3, 5), 1000, np.int32)
    vkrun.load("k.comp")(cells, grid=(4, 3, 2))
    z, y, x = np.indices(cells.shape)
    assert_array_equal(cells, 1000 + np.where(x < 4, 100 * z + 10 * y + x, 0))


# PNG files


def test_png_in_and_out():
    """An rgba8 image is read from a PNG and saved as one."""
    write(
        "k.comp",
        glsl_text("""
        layout(binding = 0, rgba8) uniform image2D picture;
        void main() {
            ivec2 at = ivec2(gl_GlobalInvocationID.xy);
            vec4 colour = imageLoad(picture, at);
            imageStore(picture, at, vec4(1 - colour.rgb, colour.a));
        }
    """),
    )
    picture = pixels(3, 5, 4)
    Image.fromarray(picture).save("a.png")
    cli("k.comp", "--args", "@a.png", "--grid", "5,3", "--out", "picture:@b.png")
    assert_array_equal(Image.open("b.png"), np.dstack([255 - picture[..., :3], picture[..., 3]]))


def test_png_without_alpha_is_sampled_as_unorm():
    """Its channels run from 0 to 1, and alpha reads as 1."""
    write(
        "k.comp",
        glsl_text("""
        layout(binding = 0) uniform sampler2D photo;
        layout(binding = 1) writeonly buffer Out { vec4 y[]; };
        void main() {
            ivec2 at = ivec2(gl_GlobalInvocationID.xy);
            y[at.y * textureSize(photo, 0).x + at.x] = texelFetch(photo, at, 0);
        }
    """),
    )
    photo = pixels(2, 5, 3)
    Image.fromarray(photo).save("a.png")
    cli("k.comp", "--args", "@a.png", "2x5x4xf32", "--grid", "5,2", "--out", "y:@y.npy")
    assert_allclose(np.load("y.npy"), np.dstack([photo / 255, np.ones((2, 5))]), atol=1e-3)


def test_a_picture_for_a_buffer_means_its_pixels():
    write(
        "k.comp",
        glsl_text("layout(binding = 0) buffer X { uint x[]; }; void main() { x[0] += 0; }"),
    )
    Image.fromarray(picture := pixels(2, 2, 4)).save("a.png")
    launch = "k.comp", "--args", "@a.png", "--grid", 1
    cli(*launch, status=2, says=["holds u8", "--reinterpret"])
    cli(*launch, "--reinterpret", "--out", "0:@b.bin", "--out", "0:@b.png")
    assert Path("b.bin").read_bytes() == picture.tobytes()
    assert_array_equal(Image.open("b.png"), picture)


# Samplers

LOOK_UP = glsl_text("""
    layout(binding = 0) uniform sampler2D table;
    layout(binding = 1) readonly buffer In { vec2 places[]; };
    layout(binding = 2) writeonly buffer Out { float y[]; };
    void main() { y[gl_WorkGroupID.x] = textureLod(table, places[gl_WorkGroupID.x], 0).r; }
""")
TABLE = np.float32([[1, 2, 4, 8], [3, 9, 5, 7]])
# A quarter of a texel from the centres, inside the image and beyond each edge, for exact weights.
PLACES = np.float32(
    [(x / 4, y / 2) for x in np.arange(-5.75, 10, 1.5) for y in (-1.25, 0.75, 1.25, 3.25)]
)


def sampled(table, places, linear, address):
    """Sampling by Vulkan's rules, one axis at a time."""

    def weights(coordinate, size):
        centre = coordinate * size - 0.5
        first = int(np.floor(centre))
        taps = (
            {first: first + 1 - centre, first + 1: centre - first} if linear else {round(centre): 1}
        )
        row = np.zeros(size)
        for index, weight in taps.items():
            folded = min(index % (2 * size), (-1 - index) % (2 * size))
            row[
                {"clamp": np.clip(index, 0, size - 1), "repeat": index % size, "mirror": folded}[
                    address
                ]
            ] += weight
        return row

    height, width = table.shape
    return [weights(v, height) @ table @ weights(u, width) for u, v in places.tolist()]


def test_sampler_filters_and_address_modes():
    """The default is nearest and clamp, and a filter alone keeps clamp."""
    write("k.comp", LOOK_UP)
    for sampler, linear, address in [
        (None, False, "clamp"),
        ("linear", True, "clamp"),
        ("linear,repeat", True, "repeat"),
        ("nearest,mirror", False, "mirror"),
    ]:
        y = np.zeros(len(PLACES), np.float32)
        options = {"samplers": {"table": sampler}} if sampler else {}
        vkrun.load("k.comp", **options)(TABLE, PLACES, y, grid=len(y))
        assert_allclose(y, sampled(TABLE, PLACES, linear, address), atol=0.01, err_msg=str(sampler))


def test_separate_samplers_take_no_value():
    """Each has its own --sampler, and --args passes over them."""
    write(
        "k.comp",
        glsl_text("""
        layout(binding = 0) uniform sampler sharp;
        layout(binding = 1) uniform texture2D table;
        layout(binding = 2) uniform sampler soft;
        layout(binding = 3) writeonly buffer Out { float y[]; };
        void main() {
            y[0] = textureLod(sampler2D(table, sharp), vec2(1.375, 0.5), 0).r;
            y[1] = textureLod(sampler2D(table, soft), vec2(0.375, 0.5), 0).r;
        }
    """),
    )
    launch = "k.comp", "--args", "1x2xf32=4,8", "2xf32", "--grid", 1, "--atol", 0.01
    cli(
        *launch,
        "--sampler",
        "sharp:nearest,repeat",
        "--sampler",
        "soft:linear",
        "--expect",
        "y:4,5",
    )
    cli(*launch, "--sampler", "linear", "--expect", "y:8,5")
    cli(*launch, "--sampler", "cubic", status=2, says=["nearest", "linear"])


def test_texel_buffers():
    """A uniform one takes (N, C) in the value's format, and a storage one (N) in the module's."""
    write(
        "k.comp",
        glsl_text("""
        layout(binding = 0) uniform samplerBuffer pairs;
        layout(binding = 1, r32f) writeonly uniform imageBuffer products;
        void main() {
            int i = int(gl_GlobalInvocationID.x);
            vec2 pair = texelFetch(pairs, textureSize(pairs) - 1 - i).rg;
            imageStore(products, i, vec4(pair.r * pair.g));
        }
    """),
    )
    pairs, products = np.arange(10, dtype=np.float32).reshape(5, 2), np.zeros(5, np.float32)
    vkrun.load("k.comp")(pairs, products, grid=5)
    assert_array_equal(products, pairs.prod(axis=1)[::-1])


def test_images_may_be_buffers_and_be_recorded(device):
    mirror = vkrun.load(write("k.comp", MIRROR), device=device)
    start = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    a, b, c = (device.buffer(start * scale) for scale in (1, 0, 0))
    with device.record() as graph:
        mirror(a, b, grid=(3, 2))
        mirror(b, c, grid=(3, 2))
    a.write(start + 1)
    graph()
    assert_array_equal([b.numpy()[:, ::-1], c.numpy()], [start + 1] * 2)


def test_every_tool_takes_images():
    Image.fromarray(pixels(4, 4, 3)).save("a.png")
    launch = support.SHADERS / "blur.comp", "--args", "@a.png", "4x4x4xf32", "--threads", "4,4"
    cli("bench", *launch, "-D", "RADIUS=0,1", "--repeats", 2, says=["RADIUS=1"])
    cli("diff", launch[0], *launch, "--sampler", "linear,mirror", says=["identical"])
    cli("check", *launch)
    cli(*launch, "--sampler", "nearest,border", "--save-case", "saved.vkrun.toml")
    cli("test", "saved.vkrun.toml", says=["1 passed"])
    cli(*launch, "--backend", "kompute", status=3, says=["Kompute"])


FETCH = glsl_text("""
    layout(binding = 0) uniform sampler2D photo;
    layout(binding = 1) buffer Out { vec4 y; };
    void main() { y = texelFetch(photo, ivec2(0), 0); }
""")


@pytest.mark.parametrize(
    ("name", "picture", "expected"),
    [
        ("grey.png", np.uint8([[51]]), "0.2,0.2,0.2,1"),
        ("alpha.png", np.uint8([[[51, 102]]]), "0.2,0.2,0.2,0.4"),
        ("deep.png", np.uint16([[13107]]), "0.2,0.2,0.2,1"),
        ("deep.pgm", np.uint16([[13107]]), "0.2,0.2,0.2,1"),
        ("float.tiff", np.float32([[2.5]]), "2.5,2.5,2.5,1"),
    ],
)
def test_a_grey_picture_samples_as_grey(name, picture, expected):
    Image.fromarray(picture).save(name)
    launch = "--args", f"@{name}", "_", "--grid", 1, "--atol", 1e-4
    cli(write("k.comp", FETCH), *launch, "--expect", f"y:{expected}")


def test_pictures_lose_nothing_in_silence():
    Path("deep.ppm").write_bytes(b"P6 1 1 65535 " + bytes(range(6)))
    cli(write("k.comp", FETCH), "--args", "@deep.ppm", "_", status=2, says=["16-bit"])
    launch = write("k.comp", MIRROR), "--args", "4x4x4xf32=random", "4x4x4xf32", "--grid", "4,4"
    cli(*launch, "--out", "1:@a.webp", "1:@a.png")
    assert_array_equal(Image.open("a.webp"), Image.open("a.png"))
    cli(*launch, "--out", "1:@a.exr", status=2)


def test_one_array_cannot_be_two_written_images():
    source = MIRROR.replace("readonly ", "").replace(
        ";\n}", "; imageStore(source, at, vec4(1));\n}"
    )
    x = np.zeros((1, 1, 4), np.float32)
    with pytest.raises(vkrun.InputError, match="one is an image"):
        vkrun.load(write("k.comp", source))(x, x, grid=1)
