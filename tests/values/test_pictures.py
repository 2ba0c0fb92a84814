"""Pictures keep their depth, pages, palette and range, or are refused."""

import io
import struct
import zlib

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import vkrun
from tests import support
from vkrun.values.formatter import check_savable, file_contents
from vkrun.values.parser import ValueContext, parse_value
from vkrun.values.value import Value

RED_AND_BLUE = np.uint8([[[255, 0, 0], [0, 0, 255]]])


@pytest.fixture(autouse=True)
def pillow(tmp_path, monkeypatch):
    support.need_module("PIL")
    monkeypatch.chdir(tmp_path)
    from PIL import Image

    return Image


def read(text, element=None, **context):
    return parse_value(text, ValueContext(element, **context)).array


def write_png(name, width, height, depth, colour_type, rows):
    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"
    framed = (struct.pack(f">I{len(x)}sI", len(x) - 4, x, zlib.crc32(x)) for x in chunks)
    with open(name, "wb") as file:
        file.write(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


def write_tiff(name, samples, bits=None, sample_format=1, photometric=1):
    """One pixel, with a channel for each of `samples`."""
    data = samples.tobytes().ljust(16, b"\0")
    tags = {256: 1, 257: 1, 258: bits or 8 * samples.itemsize, 262: photometric, 273: 8}
    tags |= {277: samples.size, 279: samples.nbytes, **({338: 0} if samples.size == 4 else {})}
    tags |= {339: sample_format}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    with open(name, "wb") as file:
        file.write(b"II*\0\x18\0\0\0" + data + struct.pack("<H", len(tags)) + entries + bytes(4))


@pytest.mark.parametrize("name", ["a.png", "a.gif", "a.bmp", "a.tif"])
def test_a_palette_adds_no_channel(pillow, name):
    pillow.fromarray(RED_AND_BLUE).quantize(2).save(name)
    assert_array_equal(read(f"@{name}"), RED_AND_BLUE, strict=True)
    assert read(f"@{name}", "f32", channels=4).tolist() == [[[1, 0, 0, 1], [0, 0, 1, 1]]]
    assert read(f"1x2x4xu8=@{name}")[..., 3].tolist() == [[255, 255]]


def test_a_palette_keeps_its_alpha_and_gives_grey_where_that_is_wanted(pillow):
    picture = pillow.fromarray(np.uint8([[0, 1]])).convert("P")
    picture.putpalette([7, 7, 7, 9, 9, 9])
    picture.save("grey.png")
    picture.save("clear.png", transparency=1)
    assert read("@grey.png", channels=1).tolist() == [[7, 9]]
    assert read("@clear.png", channels=1).tolist() == [[[7, 7, 7, 255], [9, 9, 9, 0]]]


@pytest.mark.parametrize("name", ["a.tif", "a.png", "a.gif", "a.webp"])
def test_pages_are_stacked(pillow, name):
    pages = np.stack([RED_AND_BLUE, RED_AND_BLUE[:, ::-1], RED_AND_BLUE // 5])
    first, *others = map(pillow.fromarray, pages)
    first.save(name, save_all=True, append_images=others, lossless=True)
    assert_array_equal(read(f"@{name}", channels=3), pages, strict=True)


def test_pages_that_differ_are_refused(pillow):
    pillow.new("L", (2, 2)).save("a.tif", save_all=True, append_images=[pillow.new("L", (1, 1))])
    with pytest.raises(vkrun.InputError, match="2 pages differ"):
        read("@a.tif")


def test_a_picture_is_turned_as_a_viewer_shows_it(pillow):
    exif = pillow.Exif()
    exif[0x112] = 6
    pillow.fromarray(np.uint8([[1, 2]])).save("a.png", exif=exif)
    assert read("@a.png").tolist() == [[1], [2]]


def test_samples_keep_their_range(tmp_path):
    (tmp_path / "ten.pgm").write_bytes(b"P5 2 1 1023 " + struct.pack(">2H", 341, 1023))
    (tmp_path / "plain.pgm").write_bytes(b"P2 2 1 100 33 100")
    assert read("u16=@ten.pgm").tolist() == [[341, 1023]]
    assert read("@ten.pgm", "f64").tolist() == [[1 / 3, 1]]
    assert read("@plain.pgm", "f64").tolist() == [[0.33, 1]]
    with pytest.raises(vkrun.InputError, match="run to 1,023"):
        read("@ten.pgm", "u16")
    write_tiff("twelve.tif", np.uint8([0xFF, 0xF0]).view("u2"), bits=12)
    assert read("@twelve.tif", "f32").tolist() == [[1]]


@pytest.mark.parametrize("sample", [np.int8(-3), np.int16(-300), np.uint32(4_000_000_000)])
def test_a_tiff_keeps_its_signs(sample):
    write_tiff("a.tif", np.array([sample]), sample_format=1 + (sample.dtype.kind == "i"))
    assert read("@a.tif").tolist() == [[sample]]


def test_what_pillow_would_narrow_or_drop_is_refused(pillow, tmp_path):
    write_png("colour.png", 1, 1, 16, 2, bytes(7))
    write_png("alpha.png", 1, 1, 16, 4, bytes(5))
    (tmp_path / "ten.ppm").write_bytes(b"P6 1 1 1023 " + bytes(6))
    write_tiff("colour.tif", np.uint16([1, 2, 3]), photometric=2)
    write_tiff("infrared.tif", np.uint8([1, 2, 3, 4]), photometric=2)
    write_tiff("negative.tif", np.uint16([1]), photometric=0)
    pillow.new("CMYK", (1, 1)).save("print.tif")
    for name, cause in [
        *((name, "16-bit") for name in ("colour.png", "alpha.png", "ten.ppm", "colour.tif")),
        ("infrared.tif", "channels"),
        ("negative.tif", "negative"),
        ("print.tif", "CMYK"),
    ]:
        with pytest.raises(vkrun.InputError, match=f"{name}: .*{cause}"):
            read(f"@{name}")


def test_the_limit_is_checked_from_the_header():
    """These files have no pixels, so decoding them would fail with another message."""
    write_png("large.png", 12_000, 12_000, 1, 0, b"")
    with pytest.raises(vkrun.UnsupportedError, match="576,000,000 bytes"):
        read("@large.png", "f32", max_bytes=1 << 28)
    write_png("huge.png", 100_000, 100_000, 1, 0, b"")
    with pytest.raises(vkrun.InputError, match=r"limit of .* pixels"):
        read("@huge.png")


@pytest.mark.parametrize(
    ("suffix", "array", "expected"),
    [
        (".png", np.float32([[-1e-4, 0.2, 1.001]]), [[0, 51, 255]]),
        (".png", np.uint16([[300]]), [[300]]),
        (".pgm", np.uint16([[[300]]]), [[300]]),
        (".tif", np.float16([[2.5, np.nan]]), [[2.5, np.nan]]),
        (".webp", np.uint8([[7]]), [[[7, 7, 7]]]),
        (".ppm", np.uint8([[[1, 2, 3, 255]]]), [[[1, 2, 3]]]),
    ],
)
def test_what_a_format_can_hold_is_saved(pillow, suffix, array, expected):
    check_savable(Value(array), f"a{suffix}")
    saved = pillow.open(io.BytesIO(file_contents(Value(array), f"a{suffix}")))
    assert_array_equal(saved, expected)


@pytest.mark.parametrize(
    ("suffix", "array", "message"),
    [
        (".png", np.float32([[0.5, 50]]), r"50.0 at \[0, 1\]"),
        (".png", np.float32([[-0.5]]), "run from 0 to 1"),
        (".png", np.float32([[np.nan]]), "has nan"),
        (".ppm", np.uint8([[[1, 2, 3, 4]]]), "would lose"),
        (".bmp", np.uint8([[[1, 2, 3, 4]]]), "would lose"),
        (".gif", np.random.default_rng(0).integers(0, 256, (20, 20, 3), "u1"), "would lose"),
    ],
)
def test_values_that_a_format_would_change_are_refused(suffix, array, message):
    with pytest.raises(vkrun.InputError, match=message):
        file_contents(Value(array), f"a{suffix}")


@pytest.mark.parametrize(
    ("name", "shape", "dtype"),
    [
        ("a.webp", (2, 2), "u2"),
        ("a.gif", (2, 2), "u2"),
        ("a.jpg", (2, 2), "u1"),
        ("a.png", 4, "u1"),
    ],
)
def test_a_type_that_a_format_cannot_hold_is_refused_before_the_run(name, shape, dtype):
    with pytest.raises(vkrun.InputError):
        check_savable(Value(np.zeros(shape, dtype)), name)
