"""Taking the data of `dense_resource` constants out of a file, so that no parser has to read it."""

import binascii
import re
from typing import NamedTuple

from vkrun.base import files
from vkrun.base.errors import InputError, quoted

BYTECODE = b"ML\xefR"
MOST_IR_BYTES, MOST_BYTES = 64 << 20, 32 << 30  # Without the weights, and with them.
_OPENING, _CLOSING = b"{-#", b"#-}"
_NAME = re.compile(rb'(?:"((?:\\.|[^"\\])*)"|([\w$.]+))\s*:\s*"0x')
_ALIGNMENT_DIGITS = 8  # A blob starts with its alignment, in four bytes.


class Weights(NamedTuple):
    """The blobs of one file, by name. Each is still in hexadecimal digits."""

    shown: str
    blobs: dict[str, memoryview]

    def data_of(self, name: str, nbytes: int) -> memoryview:
        subject = f"{self.shown}: the dense_resource {quoted(name)}"
        if name not in self.blobs:
            raise InputError(f"{subject} has no data in the file: export it with its weights")
        try:
            data = binascii.a2b_hex(self.blobs[name][_ALIGNMENT_DIGITS:])
        except binascii.Error as error:
            raise InputError(f"{subject} is damaged: {str(error).lower()}") from None
        if len(data) != nbytes:
            raise InputError(f"{subject} has {len(data):,} bytes; its type needs {nbytes:,}")
        return memoryview(data)

    def appended_to(self, text: str) -> str:
        """The text with the blobs that it names, for MLIR's own code generator."""
        named = {a or b for a, b in re.findall(r'dense_resource<(?:"(.*?)"|([\w$.]+))>', text)}
        if missing := named - self.blobs.keys():
            self.data_of(min(missing), 0)
        entries = (f'"{x}": "0x{str(self.blobs[x], "ascii", "replace")}"' for x in sorted(named))
        section = f"\n{{-# dialect_resources: {{builtin: {{{', '.join(entries)}}}}} #-}}"
        return text + section * bool(named)


def read(path: files.Path) -> bytes | bytearray:
    return files.read_growing(path, MOST_IR_BYTES, limit_for)


def limit_for(start: bytes | bytearray) -> int:
    """A file may pass the lower limit only if it has weights, or is bytecode, which may."""
    return MOST_BYTES if start.startswith(BYTECODE) or _OPENING in start else MOST_IR_BYTES


def split(path: files.Path, data: bytes | bytearray) -> tuple[str, Weights]:
    """The text without its section of resources. Every line keeps its number."""
    name, weights = str(path), Weights(files.shown(path), {})
    if data.startswith(files.WIDE_MARKS):
        data = files.read_text(files.Inline.of(name, bytes(data), ".mlir")).encode()
    if (start := _start_of_section(data)) is not None:
        position, lines, view = start, 0, memoryview(data)
        end = data.rfind(_CLOSING, start)
        if end < 0:
            raise InputError(f"{weights.shown} ends inside its resources: it was cut short")
        while found := _NAME.search(data, position, end):
            lines += data.count(b"\n", position, found.end())
            position = data.find(b'"', found.end(), end) + 1 or end
            key = (found[1] or found[2] or b"").decode(errors="replace")
            weights.blobs[key] = view[found.end() : position - 1]
        lines += data.count(b"\n", position, end)
        data = data[:start] + b"\n" * lines + data[end + len(_CLOSING) :]
    text = files.read_text(files.Inline.of(name, bytes(data), ".mlir"), MOST_IR_BYTES)
    return text, weights


def _start_of_section(data: bytes | bytearray) -> int | None:
    """The mark may also stand in a comment or a string."""
    position = data.find(_OPENING)
    while position >= 0:
        before = data[data.rfind(b"\n", 0, position) + 1 : position]
        if not re.search(rb'//|"', re.sub(rb'"(?:\\.|[^"\\])*"', b"", before)):
            return position
        position = data.find(_OPENING, position + 1)
    return None
