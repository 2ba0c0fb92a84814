"""Memory as a launch sees it."""

import functools
import operator
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from vkrun.backends import host
from vkrun.backends.protocol import Pointer, Storage
from vkrun.base.errors import InputError, printable


class Span(NamedTuple):
    """The memory of one argument."""

    storage: Storage | None  # None for host memory.
    start: int  # The offset in the storage, or the address on the host.
    size: int
    format: str = ""  # That of its elements in the buffer protocol, or "" if it is untyped.
    read_only: bool = False
    shape: tuple[int, ...] = ()  # It is given only for an image or a texel buffer.


# A span whose host address is left out, so that launches on different arrays have equal keys.
# The address travels beside it, as a pointer.
SpanKey = Span
# This stands in for the pointer of device memory. It is true, since a false pointer means null.
ON_DEVICE: Pointer = True

_KINDS = {
    **dict.fromkeys("bhilqn", "i"),
    **dict.fromkeys("BHILQN", "u"),
    **dict.fromkeys("efdg", "f"),
}


class MemRef:
    """Raw host memory as a kernel's argument. The caller keeps it alive.

    Args:
        pointer: Its address, as an integer or a `ctypes.c_void_p`.
        size: Its size in bytes.
    """

    __slots__ = ("pointer", "size")

    def __init__(self, pointer: Any, size: int) -> None:
        try:
            self.pointer: int = operator.index(getattr(pointer, "value", pointer) or 0)
            self.size: int = operator.index(size)
        except TypeError:
            raise InputError("a MemRef takes an address and a size in bytes, as integers") from None
        if self.pointer < 0 or self.size < 0 or self.pointer + self.size > 1 << 64:
            raise InputError(f"{self!r} is no range of memory")

    def __repr__(self) -> str:
        return f"MemRef({self.pointer:#x}, {self.size})"


def format_of(exporter: type, format: str) -> str:
    """Return the format of an object's elements, or "" if it holds untyped bytes.

    The buffer protocol spells both as "B". An array that knows its type, as NumPy's and the
    standard library's do, holds numbers. `bytes`, a `memoryview`, an `mmap` and their like do not.
    """
    is_array = hasattr(exporter, "dtype") or hasattr(exporter, "typecode")
    return "" if format[-1:] == "B" and not is_array else format


@functools.lru_cache(maxsize=4096)  # Finding a record is quicker than making one for each call.
def host_span_key(size: int, format: str, read_only: bool, exporter: type = bytes) -> SpanKey:
    return Span(None, 0, size, format_of(exporter, format), read_only)


def split(spans: Sequence[Span]) -> tuple[tuple[SpanKey, ...], list[Pointer]]:
    """Return the spans without their host addresses, for a cache key, and those as pointers."""
    span_keys = [s if s.storage else s._replace(start=0) for s in spans]
    return tuple(span_keys), [ON_DEVICE if s.storage else host.pointer_to(s.start) for s in spans]


def join(span_keys: Sequence[SpanKey], pointers: Sequence[Pointer]) -> tuple[Span, ...]:
    """Return the spans that `split` has taken apart."""
    return tuple(
        form if form.storage else form._replace(start=host.address_of(pointer))
        for form, pointer in zip(span_keys, pointers, strict=True)
    )


def is_record(form: str) -> bool:
    return "T{" in form


def element_of(form: str, what: str) -> str | None:
    """Return the element type of a buffer-protocol format, or None for bytes and records."""
    if form == "bf16":
        return form
    code = form.lstrip("@=<>!").removeprefix("Z")  # A complex number is two floats.
    if code in ("", "c") or is_record(code) or code[-1] in "sx":
        return None
    if code == "?":
        return "u8"
    if code not in _KINDS or code == "g":
        raise InputError(
            f"{what} holds no numbers that a kernel can read (format {printable(form)})"
        )
    if form[0] in ">!" and code not in "bB":
        raise InputError(f"{what} is big-endian; convert it with astype() to the native byte order")
    return f"{_KINDS[code]}{struct.calcsize(form.replace('Z', '')) * 8}"


def elements_of(form: str, what: str) -> list[str]:
    """Return every element type in a format: a record's fields too, and "bool" apart from "u8"."""
    order, elements = "@", []
    # Between each pair of colons stands the name of a field.
    for code in [form] if form == "bf16" else "".join(form.split(":")[::2]):
        if code in "@=<>!":
            order = code
        elif code == "?":
            elements.append("bool")
        elif code[0].isalpha() and code not in "TZ":
            elements += filter(None, [element_of(form if code == form else order + code, what)])
    return elements
