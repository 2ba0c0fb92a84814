"""Taking the data of `dense_resource` constants out of a file, so that no parser has to read it."""

import binascii
import re
from typing import NamedTuple

from vkrun.base import files
from vkrun.base.errors import InputError, quoted

BYTECODE = b"ML\xefR"
MOST_IR_BYTES, MOST_BYTES = 64 << 20, 32 << 30  # Without the weights, and with them.
_OPENING = b"{-#"
_WIDE_OPENING = b"{\0-\0#"  # The same in UTF-16, in either byte order.
_LINE_END = re.compile(rb"\r\n?|\n")
_STRING = rb'"(?:\\.|[^"\\\r\n])*"'
# The start of a blob, the end of the section, or a comment or a string, which may look like either.
_IN_SECTION = re.compile(rb'(%s|[\w$.]+)\s*:\s*"0x|(#-})|//[^\r\n]*|%s' % (_STRING, _STRING))
_ESCAPED = {b"n": b"\n", b"t": b"\t"}
_ALIGNMENT_DIGITS = 8  # A blob starts with its alignment, in four bytes.


class Weights(NamedTuple):
    """The blobs of one file, by name. Each is still in hexadecimal digits."""

    shown: str
    blobs: dict[str, memoryview]

    def _blob(self, spelled: str) -> tuple[memoryview, str]:
        """Return the blob of a name as MLIR spells it, and the start of a message about it."""
        name = _unquoted(spelled.encode())
        subject = f"{self.shown}: the dense_resource {quoted(name)}"
        if name not in self.blobs:
            raise InputError(f"{subject} has no data in the file: export it with its weights")
        return self.blobs[name], subject

    def data_of(self, name: str, nbytes: int) -> memoryview:
        """Return the bytes of a blob, which must have this size."""
        blob, subject = self._blob(name)
        try:
            data = binascii.a2b_hex(blob[_ALIGNMENT_DIGITS:])
        except binascii.Error as error:
            raise InputError(f"{subject} is damaged: {str(error).lower()}") from None
        if len(data) != nbytes:
            raise InputError(f"{subject} has {len(data):,} bytes; its type needs {nbytes:,}")
        return memoryview(data)

    def appended_to(self, text: str) -> str:
        """Return the text with the blobs that it names, for MLIR's own code generator."""
        named = set(re.findall(rf"dense_resource<({_STRING.decode()}|[\w$.]+)>", text))
        entries = (f'{x}: "0x{str(self._blob(x)[0], "ascii", "replace")}"' for x in sorted(named))
        section = f"\n{{-# dialect_resources: {{builtin: {{{', '.join(entries)}}}}} #-}}"
        return text + section * bool(named)


def read(path: files.Path) -> bytes | bytearray:
    """Return the bytes of an MLIR file, which may be large only if it has weights."""
    return files.read_growing(path, MOST_IR_BYTES, limit_for)


def limit_for(start: bytes | bytearray) -> int:
    """Return the limit on the size of a file that starts so. Bytecode may hold weights too."""
    has_weights = _OPENING in start or (
        start.startswith(files.WIDE_MARKS) and _WIDE_OPENING in start
    )
    return MOST_BYTES if has_weights or start.startswith(BYTECODE) else MOST_IR_BYTES


def split(path: files.Path, data: bytes | bytearray) -> tuple[str, Weights]:
    """Return the text without its resources, and the weights. Every line keeps its number."""
    name, weights = str(path), Weights(files.shown(path), {})
    if data.startswith(files.WIDE_MARKS):
        data = files.read_text(files.Inline.of(name, bytes(data), ".mlir")).encode()
    if (start := _start_of_section(data)) is not None:
        end, lines = _take_blobs(data, start, weights)
        # Unlike a bare line feed, these cannot join a carriage return that stands before them.
        data = data[:start] + b"\r\n" * lines + data[end:]
    text = files.read_text(files.Inline.of(name, bytes(data), ".mlir"), MOST_IR_BYTES)
    return text, weights


def _take_blobs(data: bytes | bytearray, position: int, weights: Weights) -> tuple[int, int]:
    """Add the blobs to `weights`. Return the end of the section, and how many lines it has."""
    lines = 0
    while found := _IN_SECTION.search(data, position):
        lines += len(_LINE_END.findall(data, position, found.end()))
        position = found.end()
        if found[2]:
            return position, lines
        if found[1]:
            name, position = _unquoted(found[1]), data.find(b'"', position) + 1 or len(data)
            if name in weights.blobs:
                raise InputError(f"{weights.shown} has the dense_resource {quoted(name)} twice")
            weights.blobs[name] = memoryview(data)[found.end() : position - 1]
    raise InputError(f"{weights.shown} ends inside its resources: it was cut short")


def _unquoted(name: bytes) -> str:
    def unescaped(found: re.Match[bytes]) -> bytes:
        return binascii.a2b_hex(found[1]) if found[1] else _ESCAPED.get(found[2], found[2])

    bare = name[1:-1] if name.startswith(b'"') else name
    return re.sub(rb"\\(?:([0-9A-Fa-f]{2})|(.))", unescaped, bytes(bare)).decode(errors="replace")


def _start_of_section(data: bytes | bytearray) -> int | None:
    """Return where the resources start. Their mark may also stand in a comment or a string."""
    position = data.find(_OPENING)
    while position >= 0:
        line_start = max(data.rfind(end, 0, position) for end in (b"\r", b"\n")) + 1
        before = data[line_start:position]
        if not re.search(rb'//|"', re.sub(_STRING, b"", before)):
            return position
        position = data.find(_OPENING, position + 1)
    return None
