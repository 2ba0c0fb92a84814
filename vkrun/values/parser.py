"""The value syntax: `2x2xf32=1,2,3,4`, `1024xf32=iota`, `@a.npy`, `_` and the rest."""

import math
import os
import re
from typing import NamedTuple

import numpy as np

from vkrun.base import files
from vkrun.base.errors import InputError, UnsupportedError, about, counted, quoted
from vkrun.spirv.interface import Struct
from vkrun.spirv.packing import pack
from vkrun.values import npy
from vkrun.values.chunk_lists import CHUNK_LIST_SUFFIX, read_chunks
from vkrun.values.dtypes import Array, DType, convert, dtype_named, is_float, name_of
from vkrun.values.file_formats import FORMATS, Format, format_to_read
from vkrun.values.numbers import (
    MAX_LITERAL_CHARACTERS,
    MAX_RANK,
    parse_constant,
    parse_json,
    parse_json_array,
    split_literal,
    to_array,
)
from vkrun.values.pictures import read_picture
from vkrun.values.value import Value

Shape = tuple[int | None, ...]
_WRAPPED = re.compile(r"(?:memref|tensor|vector)\s*<(.*)>", re.IGNORECASE | re.DOTALL)
_TYPE = re.compile(r"((?:(?:[0-9]{1,20}|\?)x)*)([a-wyz][a-z]*[0-9]+)", re.IGNORECASE)
_RANDOM_INTEGERS = 100


class ValueContext(NamedTuple):
    """What the kernel and the command line say about a value."""

    element: str | None = None
    shape: Shape | None = None
    block: Struct | None = None
    folder: str = ""  # Relative paths start here.
    seed: tuple[int, ...] = (0,)
    max_bytes: int = 1 << 32
    channels: int | None = None  # How many a picture should have, if the kernel says.
    file_format: Format | None = None  # It overrides what the name of a file tells.


class StatedType(NamedTuple):
    """The shape and the element type in front of a value, as in `2x2xf32`."""

    shape: Shape
    dtype: DType


def split_type(text: str) -> tuple[StatedType | None, str | None]:
    """Return the type in front of a value and the text after it. Either is None if absent."""
    text = text.strip()
    if text.startswith(("@", "{", "[", "$")):
        return None, text
    head, equals, body = text.partition("=")
    head = head.strip()
    if equals and not head:
        return None, body.strip()
    wrapped = _WRAPPED.fullmatch(head)
    match = _TYPE.fullmatch("".join((wrapped[1] if wrapped else head).split()))
    if not equals and (
        match is None
        or (head[:2].lower() == "0x" and match[2][0] in "abcdeABCDE" and match[2].lower() != "bf16")
    ):
        return None, text
    if match is None:
        raise InputError(f"{quoted(head[:40])} is not a type such as 2x3xf32")
    sizes = match[1].lower().split("x")[:-1]
    if len(sizes) > MAX_RANK or sizes.count("?") > 1:
        raise InputError(f"a shape has at most {MAX_RANK} sizes, and at most one ?")
    shape = tuple(None if size == "?" else int(size) for size in sizes)
    return StatedType(shape, dtype_named(match[2])), body.strip() if equals else None


def parse_value(text: str, context: ValueContext) -> Value:
    """Return the value that a text spells. `context` supplies the type and shape that it omits."""
    stated, body = split_type(text)
    if body is None or body.lower() in ("_", "iota", "random"):
        return _generate(stated, (body or "_").lower(), context)
    if body.startswith("@"):
        path = os.path.join(context.folder, os.path.expanduser(body[1:]))
        return _read_file(path, stated, context)
    if body.startswith("{") or (stated is None and context.element is None and context.block):
        return _packed_block(parse_constant(body), stated, context)
    if files.suffix_of(body) in FORMATS:
        raise InputError(f"a file needs an @ in front, as in @{files.shown(body[:80])}")
    tokens, shape = split_literal(body)
    array = to_array(tokens, _element_type(stated, context)).reshape(shape)
    if not tokens and not (stated or body):
        raise InputError("the value is empty")
    target = stated.shape if stated else context.shape
    if not shape and target is not None and None not in target:
        return Value(np.full(_checked_shape(target, array.dtype, context), array, array.dtype))
    return Value(fit_to_shape(array, stated, context))


def fit_to_shape(array: Array, stated: StatedType | None, context: ValueContext) -> Array:
    """Return the array in the stated shape, which it must fill, or else in the kernel's shape."""
    _checked_shape(array.shape, array.dtype, context)
    if stated and stated.shape:
        wanted = "x".join("?" if size is None else str(size) for size in stated.shape)
        fitted = _resolved_shape(array.size, stated.shape)
        if fitted is None:
            raise InputError(f"{counted(array.size, 'value')} cannot fill the shape {wanted}")
        if not can_stand_for(array.shape, fitted):
            raise InputError(
                f"the values have the shape {'x'.join(map(str, array.shape))}, not {wanted}"
            )
        return array.reshape(_checked_shape(fitted, array.dtype, context))
    if array.ndim <= 1 and context.shape is not None:
        fitted = _resolved_shape(array.size, context.shape)
        if fitted is not None:
            return array.reshape(fitted)
    return array


def can_stand_for(given: tuple[int, ...], needed: tuple[int, ...]) -> bool:
    """Return whether one shape may be given for another, as a flat list or a table of rows may."""
    a, b = ([size for size in shape if size != 1] for shape in (given, needed))
    is_flat = min(len(a), len(b)) <= 1
    return math.prod(a) == math.prod(b) and (is_flat or a == b or (len(a) == 2 and a[1] == b[-1]))


def _resolved_shape(count: int, shape: Shape) -> tuple[int, ...] | None:
    """Return the shape with its one dynamic size chosen to hold `count` elements, if any does."""
    known = math.prod(size for size in shape if size is not None)
    if shape.count(None) > 1:
        return None
    fitted = tuple((count // known if known else 0) if size is None else size for size in shape)
    return fitted if math.prod(fitted) == count else None


def _element_type(stated: StatedType | None, context: ValueContext) -> DType:
    if stated:
        return stated.dtype
    if context.element is None:
        raise InputError("the kernel gives it no one type: put a type in front, as in 4xf32=...")
    return dtype_named(context.element)


def _checked_shape(shape: Shape, dtype: DType, context: ValueContext) -> tuple[int, ...]:
    """Return the shape, or refuse it if such an array would be too large for a buffer."""
    sizes = tuple(size or 0 for size in shape)
    size = math.prod(size or 1 for size in sizes) * dtype.itemsize
    if size > context.max_bytes:
        raise UnsupportedError(
            f"it has {size:,} bytes; the device's limit for a buffer is {context.max_bytes:,}"
        )
    return sizes


def _generate(stated: StatedType | None, kind: str, context: ValueContext) -> Value:
    """Return zeros, a count from zero or random numbers, for the kind "_", "iota" or "random"."""
    shape = stated.shape if stated else context.shape
    block = context.block
    if shape is None and block and kind == "_" and not _has_runtime_array(block):
        return Value(
            np.zeros(_checked_shape((block.size,), np.dtype("u1"), context), np.uint8), block
        )
    if shape is None or None in shape:
        sizes_text = f"16x16x{context.channels}" if context.channels else "1024"
        example = f"{sizes_text}x{context.element or 'f32'}{'' if kind == '_' else '=' + kind}"
        raise InputError(
            f"the kernel does not fix its size as a plain array: give one, as in {example}"
        )
    dtype = _element_type(stated, context)
    sizes = _checked_shape(shape, dtype, context)
    if kind == "_":
        return Value(np.zeros(sizes, dtype))
    if kind == "iota":
        return Value(convert(np.arange(math.prod(sizes)), dtype).reshape(sizes))
    # The stream of RandomState is frozen, so a stored case means the same under any NumPy.
    uniform = np.random.RandomState(context.seed).random_sample(math.prod(sizes))
    return Value(
        (uniform if is_float(dtype) else uniform * _RANDOM_INTEGERS).astype(dtype).reshape(sizes)
    )


def _has_runtime_array(block: Struct) -> bool:
    return bool(block.members) and getattr(block.members[-1].type, "length", 0) is None


def _packed_block(members: object, stated: StatedType | None, context: ValueContext) -> Value:
    block = context.block
    if block is None or stated:
        raise InputError("named members are for a struct block, and take no type in front")
    _checked_shape((block.size,), np.dtype("u1"), context)
    if len(block.members) == 1 and not (isinstance(members, dict) and list(members) == block.keys):
        members = [members]  # The only member need not be named.
    return Value(np.frombuffer(bytearray(pack(block, members, "block")), np.uint8), block)


def _read_file(path: str, stated: StatedType | None, context: ValueContext) -> Value:
    widest = context.max_bytes * (8 // stated.dtype.itemsize if stated else 1) + (1 << 16)
    format_, data = FORMATS.get(files.suffix_of(path)), b""
    if files.suffix_of(path) == CHUNK_LIST_SUFFIX:
        joined = read_chunks(path, widest)
        with about(files.shown(path)):
            return _from_raw_bytes(joined, stated, context)
    if format_ in (Format.TABLE, Format.JSON):
        text = files.read_text(path, MAX_LITERAL_CHARACTERS)
    else:
        if os.path.isfile(path) and os.path.getsize(path) > widest:
            _checked_shape((os.path.getsize(path),), np.dtype("u1"), context)
        text, data = "", files.read_bytes(path, widest)
    with about(files.shown(path)):
        match context.file_format or format_to_read(path, data, stated and stated.dtype):
            case Format.TABLE:
                text = text or files.read_text(files.Inline.of(path, data, ""))
                return _from_table(text, files.suffix_of(path) == ".tsv", stated, context)
            case Format.JSON:
                if "{" in text or (stated is None and context.element is None):
                    return _packed_block(parse_json(text), stated, context)
                array = parse_json_array(text, _element_type(stated, context))
                return Value(fit_to_shape(array, stated, context))
            case Format.PICTURE:
                return _from_picture(data, stated, context)
            case Format.NPY:
                return _from_npy(data, stated, context)
            case Format.RAW:
                return _from_raw_bytes(data, stated, context)


def _from_table(text: str, tabs: bool, stated: StatedType | None, context: ValueContext) -> Value:
    from vkrun.values.tables import read_table

    array = read_table(
        text, _element_type(stated, context), tabs, sized=bool(stated and stated.shape)
    )
    if not array.size and not stated:
        raise InputError("it holds no numbers")
    return Value(fit_to_shape(array, stated, context))


def _from_picture(data: bytes, stated: StatedType | None, context: ValueContext) -> Value:
    """Return a picture's pixels: from 0 to 1 where floats are wanted, and else as stored."""
    wanted = stated.dtype if stated else dtype_named(context.element) if context.element else None
    floats = wanted if wanted is not None and is_float(wanted) else None
    # A shape in front may ask for channels, as a kernel's format does.
    has_channels = stated and len(stated.shape) == 3 and stated.shape[2] in (1, 3, 4)
    picture = read_picture(
        data,
        stated.shape[2] if stated and has_channels else context.channels,
        lambda count, own: _checked_shape(
            (count,), floats or (stated.dtype if stated else own), context
        ),
    )
    if floats is not None:
        return Value(fit_to_shape(picture.scaled(floats), stated, context))
    if stated:
        return Value(fit_to_shape(convert(picture.pixels, stated.dtype), stated, context))
    if picture.white not in (None, 255, 65535):
        raise InputError(
            f"its samples run to {picture.white:,}, which is the full scale of no type: put f32= "
            f"in front to have them from 0 to 1, or {name_of(picture.pixels.dtype)}= as they are"
        )
    return Value(fit_to_shape(picture.pixels, stated, context))


def _from_npy(data: bytes, stated: StatedType | None, context: ValueContext) -> Value:
    array, records = npy.read_npy(data), None
    if array.dtype.names:
        records, array = array, array.reshape(-1).view(np.uint8)
    if array.dtype == bool:
        array = convert(array.view(np.uint8), dtype_named(context.element or "u8"))
    array = convert(array, stated.dtype) if stated else array
    return _block_or_array(array, stated, context)._replace(records=records)


def _from_raw_bytes(
    data: bytes | bytearray, stated: StatedType | None, context: ValueContext
) -> Value:
    dtype = stated.dtype if stated else dtype_named(context.element or "u8")
    if len(data) % dtype.itemsize:
        raise InputError(f"its {len(data):,} bytes are no whole number of {name_of(dtype)}")
    writable = data if isinstance(data, bytearray) else bytearray(data)
    return _block_or_array(np.frombuffer(writable, dtype), stated, context)


def _block_or_array(array: Array, stated: StatedType | None, context: ValueContext) -> Value:
    """Return bytes for a block of mixed types as that block, and anything else as an array."""
    block = context.block
    is_block = not stated and not context.element and array.dtype == np.uint8
    if block and is_block and array.size >= block.size:
        return Value(array.reshape(-1), block)
    return Value(fit_to_shape(array, stated, context))
