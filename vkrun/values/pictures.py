"""Image files as arrays of pixels, through Pillow."""

import io
import re
from typing import Any

import numpy as np

from vkrun.base.errors import InputError, UnsupportedError
from vkrun.values.dtypes import Array, is_float, type_text

SUFFIXES = ".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tga", ".tif", ".tiff", ".webp", ".ppm", ".pgm"
_AS_THEY_ARE = "L", "LA", "RGB", "RGBA", "F", "I", "I;16", "I;16B"


def _pillow() -> Any:
    try:
        from PIL import Image
    except ModuleNotFoundError:
        raise UnsupportedError("image files need Pillow: pip install pillow") from None
    return Image


def read_picture(data: bytes, channels: int | None) -> Array:
    """(H, W) for one channel, and else (H, W, C), turned as a viewer would show it.

    Where four channels are wanted, grey becomes colour, and a missing alpha is 1.
    """
    pillow = _pillow()
    from PIL import ImageOps

    try:
        stored = pillow.open(io.BytesIO(data))
        if stored.mode in ("RGB", "RGBA") and re.search(r";16[BLN]|, 65535\)", str(stored.tile)):
            raise InputError("Pillow would cut its 16-bit colours to 8 bits: save it as .npy")
        picture: Any = ImageOps.exif_transpose(stored)
        has_key_colour = "transparency" in picture.info and picture.mode[0] != "I"
        if picture.mode not in _AS_THEY_ARE or has_key_colour:
            picture = picture.convert("L" if picture.mode == "1" else "RGBA")
        pixels = np.array(picture)
    except (OSError, ValueError, SyntaxError, pillow.DecompressionBombError):
        raise InputError("it is no picture that Pillow can read") from None
    if picture.mode.startswith("I;16") or (picture.mode == "I" and stored.format != "TIFF"):
        pixels = pixels.astype(np.uint16)
    return _as_rgba(pixels) if channels == 4 else pixels


def _as_rgba(pixels: Array) -> Array:
    pixels = np.atleast_3d(pixels)
    opaque = np.iinfo(pixels.dtype).max if pixels.dtype.kind == "u" else 1
    if pixels.shape[2] % 2:
        pixels = np.pad(pixels, [(0, 0), (0, 0), (0, 1)], constant_values=opaque)
    return np.ascontiguousarray(pixels[..., [0, 0, 0, 1]]) if pixels.shape[2] == 2 else pixels


def picture_file(array: Array, suffix: str) -> bytes:
    """Floats run from 0 to 1, and are saved in 8 bits. A grey TIFF keeps them as they are."""
    pillow, pixels = _pillow(), array[..., 0] if array.shape[2:] == (1,) else array
    keeps_floats = suffix in (".tif", ".tiff") and pixels.ndim == 2 and pixels.dtype == np.float32
    if is_float(pixels.dtype) and not keeps_floats:
        pixels = np.rint(np.nan_to_num(pixels.astype(float)).clip(0, 1) * 255).astype(np.uint8)
    is_grey = pixels.ndim == 2 and pixels.dtype in (np.uint8, np.uint16, np.float32)
    if not (is_grey or (pixels.shape[2:] in ((3,), (4,)) and pixels.dtype == np.uint8)):
        raise InputError(
            f"a picture is HxW, HxWx3 or HxWx4 of u8 or floats, not {type_text(array)}"
        )
    stream, picture = io.BytesIO(), pillow.fromarray(pixels)
    if suffix in (".jpg", ".jpeg") and picture.mode == "RGBA":
        picture = picture.convert("RGB")
    try:
        picture.save(stream, pillow.registered_extensions()[suffix], lossless=True, exact=True)
    except (OSError, ValueError, KeyError, SystemError) as error:
        raise InputError(f"{type_text(array)} cannot be saved as {suffix}: {error}") from None
    return stream.getvalue()
