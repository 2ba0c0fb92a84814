"""Memory as a launch sees it."""

import operator
import struct
from typing import Any

from vkrun.backends.protocol import Storage
from vkrun.errors import InputError, printable

# Device storage or None for the host; the offset or address; the size in bytes; the format of the
# elements ("" if untyped); whether it is read-only. A plain tuple: one is built for each argument
# of each call, and then hashed.
Span = tuple[Storage | None, int, int, str, bool]

_KINDS = {
    **dict.fromkeys("bhilqn", "i"),
    **dict.fromkeys("HILQN", "u"),
    **dict.fromkeys("efdg", "f"),
}


class MemRef:
    """`size` bytes of host memory at the address `pointer`, which the caller keeps alive."""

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


def element_of(form: str, what: str) -> str | None:
    """The element type for a format of the buffer protocol; None for bytes and for records."""
    if form == "bf16":
        return form
    code = form.lstrip("@=<>!").removeprefix("Z")  # A complex number is two floats.
    if code in ("", "B", "c") or code.startswith("T{") or code[-1] in "sx":
        return None
    if code == "?":
        return "u8"
    if code not in _KINDS or code == "g":
        raise InputError(
            f"{what} holds no numbers that a kernel can read (format {printable(form)})"
        )
    if form[0] in ">!":
        raise InputError(f"{what} is big-endian; convert it with astype() to the native byte order")
    return f"{_KINDS[code]}{struct.calcsize(form.replace('Z', '')) * 8}"


def elements_of(form: str, what: str) -> list[str]:
    """The types that must suit the kernel: a record's fields too, and "bool" apart from "u8"."""
    order, elements = "@", []
    # Between each pair of colons stands the name of a field.
    for code in [form] if form == "bf16" else "".join(form.split(":")[::2]):
        if code in "@=<>!":
            order = code
        elif code == "?":
            elements.append("bool")
        elif code[0].isalpha() and code not in "TZ":
            elements.append(element_of(form if code == form else order + code, what) or "u8")
    return elements
