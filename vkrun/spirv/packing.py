"""Python values to bytes and back, by a reflected layout."""

import math
import struct
from collections.abc import Iterator, Mapping, Sized
from typing import Any

from vkrun.base.errors import InputError, printable, quoted
from vkrun.spirv.analysis.constants import FLOAT_CODES, decode
from vkrun.spirv.interface import Array, Scalar, Struct, Type


def pack_scalar(scalar: Scalar, value: Any, what: str) -> bytes:
    """Return a scalar's bytes. Floats are rounded; any other value must fit the type."""
    try:
        if isinstance(value, (str, bytes)) or getattr(value, "ndim", 0) > 0:
            raise TypeError
        if scalar.name in FLOAT_CODES:
            return struct.pack(FLOAT_CODES[scalar.name], float(value))
        if scalar.name == "bf16":
            return _pack_bfloat16(float(value))
        whole = int(value)
        if whole != value or (scalar.name == "bool" and whole not in (0, 1)):
            raise ValueError
        return whole.to_bytes(scalar.size, "little", signed=scalar.name[0] == "i")
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"{what}: {_shown(value)} does not fit in {scalar.name}") from None


def _shown(value: object) -> str:
    if isinstance(value, int) and value.bit_length() > 128:
        return f"an integer of {value.bit_length()} bits"
    return printable(repr(value) if isinstance(value, str) else str(value))[:60]


def _pack_bfloat16(value: float) -> bytes:
    bits = int.from_bytes(struct.pack("<f", value), "little")
    if not math.isnan(value):
        bits += 0x7FFF + (bits >> 16 & 1)  # To nearest, ties to even.
    if math.isfinite(value) and bits & 0x7F800000 == 0x7F800000:
        raise OverflowError
    return (bits >> 16).to_bytes(2, "little")


def pack(layout: Struct, value: object, what: str) -> bytes:
    """Return a block's bytes. A struct is a mapping or a sequence, and an array a sequence."""
    pieces = list(_pieces(layout, value, 0, what))
    end = max((offset + len(piece) for offset, piece in pieces), default=0)
    data = bytearray(max(layout.size, end))
    for offset, piece in pieces:
        data[offset : offset + len(piece)] = piece
    return bytes(data)


def _pieces(layout: Type, value: Any, offset: int, what: str) -> Iterator[tuple[int, bytes]]:
    if isinstance(layout, Scalar):
        yield offset, pack_scalar(layout, value, what)
    elif isinstance(layout, Array):
        items = _items(layout, value, layout.length, what)
        for index, item in enumerate(items):
            yield from _pieces(
                layout.element, item, offset + index * layout.stride, f"{what}[{index}]"
            )
    else:
        keys = layout.keys
        if isinstance(value, Mapping):
            items = _by_key(layout, {str(key): item for key, item in value.items()}, what)
        else:
            items = _items(layout, value, len(keys), what)
        for key, member, item in zip(keys, layout.members, items, strict=True):
            yield from _pieces(
                member.type, item, offset + member.offset, f"{what}.{printable(key)}"
            )


def _items(layout: Type, value: Any, length: int | None, what: str) -> list[Any]:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, (str, bytes, Mapping)) or not isinstance(value, Sized):
        if length == 1 and not isinstance(value, Sized):
            return [value]
        raise InputError(f"{what}: {_shown(value)} is not a list; the kernel declares {layout}")
    items = list(value)  # type: ignore[call-overload]
    if length is not None and len(items) != length:
        raise InputError(f"{what} has {len(items)} values; the kernel declares {layout}")
    return list(items)


def _by_key(layout: Struct, values: dict[str, object], what: str) -> list[object]:
    keys = layout.keys
    if unknown := [key for key in values if key not in keys]:
        known = ", ".join(map(printable, keys))
        raise InputError(f"{what} has no member {quoted(unknown[0])}; its members are: {known}")
    if missing := [(k, m) for k, m in zip(keys, layout.members, strict=True) if k not in values]:
        listed = ", ".join(f"{printable(key)} ({member.type})" for key, member in missing)
        raise InputError(f"{what} needs a value for: {listed}")
    return [values[key] for key in keys]


def unpack(layout: Type, data: bytes | memoryview, offset: int = 0) -> Any:
    """Return the Python value of some bytes. This is the inverse of `pack`."""
    if isinstance(layout, Scalar):
        return decode(int.from_bytes(data[offset : offset + layout.size], "little"), layout.name)
    if isinstance(layout, Struct):
        fields = zip(layout.keys, layout.members, strict=True)
        return {key: unpack(member.type, data, offset + member.offset) for key, member in fields}
    length = layout.length or -((offset - len(data)) // layout.stride)
    return [unpack(layout.element, data, offset + i * layout.stride) for i in range(length)]
