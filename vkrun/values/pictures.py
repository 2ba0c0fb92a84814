"""Image files as arrays of pixels, through Pillow."""

import io
from typing import Any

import numpy as np

from vkrun.base.errors import InputError, UnsupportedError
from vkrun.values.dtypes import Array, is_float, type_text

SUFFIXES = ".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tga", ".tif", ".tiff", ".webp", ".ppm", ".pgm"
_AS_THEY_ARE = "L", "RGB", "RGBA", "F", "I", "I;16"


def _pillow() -> Any:
    try:
        from PIL import Image
    except ModuleNotFoundError:
        raise UnsupportedError("image files need Pillow: pip install pillow") from None
    return Image


def read_picture(data: bytes, wants_colour: bool) -> Array:
    """(H, W) for one channel, and else (H, W, C), turned as a viewer would show it."""
    pillow = _pillow()
    from PIL import ImageOps

    try:
        picture: Any = ImageOps.exif_transpose(pillow.open(io.BytesIO(data)))
        has_key_colour = "transparency" in picture.info and picture.mode != "I;16"
        if (
            picture.mode not in _AS_THEY_ARE
            or has_key_colour
            or (wants_colour and picture.mode == "L")
        ):
            picture = picture.convert("L" if picture.mode == "1" and not wants_colour else "RGBA")
        return np.array(picture)
    except (OSError, ValueError, SyntaxError, pillow.DecompressionBombError):
        raise InputError("it is no picture that Pillow can read") from None


def picture_file(array: Array, suffix: str) -> bytes:
    """Floats run from 0 to 1, and are saved in 8 bits."""
    pillow, pixels = _pillow(), array[..., 0] if array.shape[2:] == (1,) else array
    if is_float(pixels.dtype):
        pixels = np.rint(np.nan_to_num(pixels.astype(float)).clip(0, 1) * 255).astype(np.uint8)
    is_grey = pixels.ndim == 2 and pixels.dtype in (np.uint8, np.uint16)
    if not (is_grey or (pixels.shape[2:] in ((3,), (4,)) and pixels.dtype == np.uint8)):
        raise InputError(
            f"a picture is HxW, HxWx3 or HxWx4 of u8 or floats, not {type_text(array)}"
        )
    stream, picture = io.BytesIO(), pillow.fromarray(pixels)
    if suffix in (".jpg", ".jpeg") and picture.mode == "RGBA":
        picture = picture.convert("RGB")
    try:
        picture.save(stream, pillow.registered_extensions()[suffix])
    except (OSError, ValueError, KeyError, SystemError) as error:
        raise InputError(f"{type_text(array)} cannot be saved as {suffix}: {error}") from None
    return stream.getvalue()
