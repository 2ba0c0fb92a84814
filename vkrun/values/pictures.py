"""Picture files as arrays of pixels, through Pillow.

Pillow narrows or drops what its modes cannot hold, without a word. So each file's header is held
against what Pillow makes of it, and each file that is written is read back.
"""

import contextlib
import io
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from vkrun.base.errors import InputError, UnsupportedError
from vkrun.values.dtypes import Array, DType, convert, is_float, name_of, type_text

# Pillow's name for the format of each suffix.
FORMATS = {
    **{f".{name}": name.upper() for name in ("png", "jpeg", "bmp", "gif", "tga", "tiff", "webp")},
    ".jpg": "JPEG",
    ".tif": "TIFF",
    ".ppm": "PPM",
    ".pgm": "PPM",
}
_PNG_DEPTH_OFFSET = 24
# Tags of TIFF, and some of their values.
_SUBFILE_TYPE, _BITS_PER_SAMPLE, _PHOTOMETRIC, _SAMPLES_PER_PIXEL = 254, 258, 262, 277
_SAMPLE_FORMAT = 339
_THUMBNAIL, _WHITE_IS_ZERO, _SIGNED = 1, 0, 2
_AS_NPY = "save it as .npy"


class Picture(NamedTuple):
    """The samples of a file: (H, W) or (H, W, C), with an axis in front if it has several pages."""

    pixels: Array
    white: int | None  # The sample at full scale. It is None where samples are plain numbers.

    def scaled(self, dtype: DType) -> Array:
        """Return the pixels as floats that run from 0 to 1, if the file has a full scale."""
        if self.white is None:
            return convert(self.pixels, dtype)
        return (np.arange(self.white + 1) / self.white).astype(dtype)[self.pixels]


def _pillow() -> Any:
    try:
        from PIL import Image
    except ModuleNotFoundError:
        raise UnsupportedError("image files need Pillow: pip install pillow") from None
    return Image


@contextlib.contextmanager
def _translated_errors() -> Iterator[None]:
    """Turn Pillow's errors into ours. Its warning of a large picture gives way to our own limit."""
    pillow = _pillow()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", pillow.DecompressionBombWarning)
            yield
    except pillow.DecompressionBombError:
        most = 2 * pillow.MAX_IMAGE_PIXELS
        raise InputError(f"it has more than the limit of {most:,} pixels: {_AS_NPY}") from None
    except (OSError, ValueError, SyntaxError, EOFError, TypeError, LookupError):
        raise InputError("it is no picture that Pillow can read") from None


def read_picture(
    data: bytes, channels: int | None, check_size: Callable[[int, DType], object]
) -> Picture:
    """Return the pixels of a file, turned as a viewer would show them.

    They get `channels` channels if that loses nothing. `check_size` is given the number of samples
    and their type before anything is decoded, so that it can refuse a picture that is too large.
    """
    pillow = _pillow()
    with _translated_errors():
        stored = pillow.open(io.BytesIO(data), formats=sorted({*FORMATS.values()}))
        numbers, count = [], 0
        # The further pictures of a camera's JPEG are previews, as are the thumbnails of a TIFF.
        for number in range(1 if stored.format == "MPO" else getattr(stored, "n_frames", 1)):
            stored.seek(number)
            if not (number and _tag(stored, _SUBFILE_TYPE, 0) & _THUMBNAIL):
                numbers.append(number)
                own_channels = pillow.getmodebands(_mode_for(stored))
                count += math.prod(stored.size) * (channels or own_channels)
                check_size(count, _samples_of(stored, data)[0])
        pages = []
        for number in numbers:
            stored.seek(number)
            pages.append(_read_page(stored, data, channels))
    if len({(page.pixels.shape, page.pixels.dtype, page.white) for page in pages}) > 1:
        raise InputError(f"its {len(pages)} pages differ in size or type: save each on its own")
    if len(pages) == 1:
        return pages[0]
    return pages[0]._replace(pixels=np.stack([page.pixels for page in pages]))


def _tag(stored: Any, tag: int, default: int) -> int:
    """Return a tag of a TIFF file, or the largest of its values if it has one for each channel."""
    return int(np.max(getattr(stored, "tag_v2", {}).get(tag, default)))


def _mode_for(stored: Any) -> str:
    """Return the mode in which a page has plain samples, with no palette and no key colour."""
    mode, has_key_colour = str(stored.mode), "transparency" in stored.info
    if mode in ("P", "PA", "RGB", "RGBA"):
        has_alpha = "A" in mode or (mode == "P" and stored.palette.mode == "RGBA")
        return "RGBA" if has_alpha or has_key_colour else "RGB"
    if mode in ("1", "L", "LA"):
        return "LA" if "A" in mode or has_key_colour else "L"
    if mode[0] not in "IF" or has_key_colour:
        colours = "a key colour of 16 bits" if has_key_colour else f"{mode} colours"
        raise InputError(f"it has {colours}: convert it to RGB, RGBA or grey, or {_AS_NPY}")
    return mode


def _samples_of(stored: Any, data: bytes) -> tuple[DType, int | None]:
    """Return the type of a page's samples, and their full scale, from the file's own header."""
    bits = data[_PNG_DEPTH_OFFSET] if stored.format == "PNG" else _tag(stored, _BITS_PER_SAMPLE, 8)
    white = (1 << max(bits, 8)) - 1
    if stored.format == "PPM" and stored.tile:
        codec, _, _, settings = stored.tile[0]
        has_own_scale = codec != "raw" and stored.mode != "1"
        white = settings[-1] if has_own_scale else 255 if stored.mode[0] != "I" else 65535
    if stored.mode == "F":
        return np.dtype("f4"), None
    if _tag(stored, _SAMPLE_FORMAT, 1) == _SIGNED:
        return np.dtype("i4"), None
    if bits > 16:
        return np.dtype("u4"), None
    if white > 255 and stored.mode[0] != "I":
        raise InputError(f"Pillow would cut its 16-bit colours to 8 bits: {_AS_NPY}")
    if white > 255 and _tag(stored, _PHOTOMETRIC, 1) == _WHITE_IS_ZERO:
        raise InputError(f"Pillow would read it as a negative, since its 0 is white: {_AS_NPY}")
    return np.dtype("u2" if white > 255 else "u1"), white


def _read_page(stored: Any, data: bytes, channels: int | None) -> Picture:
    from PIL import ImageOps

    (dtype, white), mode = _samples_of(stored, data), _mode_for(stored)
    if _tag(stored, _SAMPLES_PER_PIXEL, 1) > len(stored.getbands()) or stored.mode == "RGBX":
        raise InputError(f"Pillow would drop some of its channels: {_AS_NPY}")
    ImageOps.exif_transpose(stored, in_place=True)
    pixels = np.array(stored if stored.mode == mode else stored.convert(mode))
    if dtype.kind == "i" and pixels.itemsize == 1:
        pixels = pixels.view(np.int8)
    if stored.format == "PPM" and white and white != np.iinfo(dtype).max:
        pixels = np.rint(pixels * (white / np.iinfo(dtype).max))  # Pillow has stretched them.
    return Picture(_with_channels(pixels.astype(dtype, copy=False), channels, white or 1), white)


def _with_channels(pixels: Array, channels: int | None, opaque: int) -> Array:
    """Return the same picture with that many channels, or as it is if that would change it."""
    given = np.atleast_3d(pixels)
    if channels in (None, given.shape[2]) or channels not in (1, 3, 4):
        return pixels
    has_alpha = given.shape[2] % 2 == 0
    colours = given[..., :-1] if has_alpha else given
    if channels < 4 and has_alpha and (given[..., -1] != opaque).any():
        return pixels
    if channels == 1:
        return colours[..., 0].copy() if (colours == colours[..., :1]).all() else pixels
    result = np.full((*given.shape[:2], channels), opaque, given.dtype)
    result[..., :3] = colours
    if has_alpha and channels == 4:
        result[..., 3] = given[..., -1]
    return result


def check_picture(array: Array, suffix: str) -> None:
    """Refuse an array that a file of this suffix cannot hold, whatever its values are."""
    _check_shape(array)
    white = 1 if is_float(array.dtype) else np.iinfo(array.dtype).max
    picture_file(np.full((1, 1, *array.shape[2:]), white, array.dtype), suffix)


def _check_shape(array: Array) -> None:
    is_grey = array.ndim == 2 or array.shape[2:] == (1,)
    types = ("u8", "u16") if is_grey else ("u8",)
    has_channels = is_grey or array.shape[2:] in ((3,), (4,))
    if not (
        has_channels and array.size and (is_float(array.dtype) or name_of(array.dtype) in types)
    ):
        raise InputError(
            f"a picture is HxW, HxWx3 or HxWx4 of u8 or floats, or HxW of u16, not "
            f"{type_text(array)}"
        )


def picture_file(array: Array, suffix: str) -> bytes:
    """Return a file that reads back as these pixels.

    Floats must run from 0 to 1, and are rounded to 8 bits. A grey TIFF keeps any f32 as it is.
    """
    _check_shape(array)
    if FORMATS[suffix] == "JPEG":
        raise InputError("JPEG would change the pixels: save it as .png")
    pixels = array[..., 0] if array.shape[2:] == (1,) else array
    if is_float(pixels.dtype):
        keeps_floats = FORMATS[suffix] == "TIFF" and pixels.ndim == 2
        pixels = convert(pixels, np.dtype("f4")) if keeps_floats else _in_8_bits(pixels)
    stream, channels = io.BytesIO(), np.atleast_3d(pixels).shape[2]
    try:
        _pillow().fromarray(pixels).save(stream, FORMATS[suffix], lossless=True, exact=True)
    except (OSError, ValueError, KeyError, SystemError) as error:
        raise InputError(f"{type_text(array)} cannot be saved as {suffix}: {error}") from None
    saved = read_picture(stream.getvalue(), channels, lambda count, dtype: None).pixels
    if saved.dtype != pixels.dtype or not np.array_equal(saved, pixels, equal_nan=True):
        raise InputError(
            f"a {suffix} file would lose some of the depth, colours or alpha of this "
            f"{type_text(array)}: save it as .png or .npy"
        )
    return stream.getvalue()


def _in_8_bits(pixels: Array) -> Array:
    with np.errstate(all="ignore"):
        levels: Array = np.rint(pixels.astype(np.float64) * 255)
    fits = (levels >= 0) & (levels <= 255)
    if not fits.all():
        at = np.unravel_index(np.argmin(fits), fits.shape)
        raise InputError(
            f"a picture's floats run from 0 to 1, and this has {pixels[at]} at "
            f"{list(map(int, at))}: scale them, or save them as .npy or a grey .tiff"
        )
    return levels.astype(np.uint8)


def has_palette(data: bytes) -> bool:
    with _translated_errors():
        return bool(_pillow().open(io.BytesIO(data)).mode == "P")
