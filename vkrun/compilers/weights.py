"""Taking the weights out of an MLIR file, so that no parser has to read them.

They are the data of `dense_resource` constants, and of large inline `dense<"0x...">` ones, which
become resources too.
"""

import binascii
import hashlib
import io
import os
import re
from typing import BinaryIO, NamedTuple

from vkrun.base import files
from vkrun.base.errors import InputError, quoted
from vkrun.compilers.hex_strings import HexString, OpenFile, without_long_strings
from vkrun.executable.resources import Reader, chunks_of

BYTECODE = b"ML\xefR"
MOST_IR_BYTES, MOST_BYTES = 64 << 20, 32 << 30  # Without the weights, and with them.
_OPENING = b"{-#"
_SIGNS_OF_WEIGHTS = _OPENING, b'dense<"0x'
_LINE_END = re.compile(rb"\r\n?|\n")
_STRING = rb'"(?:\\.|[^"\\\r\n])*"'
# The start of a blob, the end of the section, or a comment or a string, which may look like either.
_IN_SECTION = re.compile(rb'(%s|[\w$.]+)\s*:\s*"0x|(#-})|//[^\r\n]*|%s' % (_STRING, _STRING))
_ESCAPED = {b"n": b"\n", b"t": b"\t"}
_ALIGNMENT_DIGITS = 8  # A blob starts with its alignment, in four bytes.
_ALIGNMENT = "10000000"  # 16 bytes, which suit every type.
_TOKEN = re.compile(rb'(?<="0x)[0-9a-f]{32}')
# The types whose inline digits are laid out as a resource's are. Booleans and indices differ.
_PLAIN = rb"<(?:\d+x)+(?:[su]?i(?:8|16|32|64)|b?f\d+\w*)>"
_INLINE = re.compile(
    rb'(?P<type>memref%s\s*=\s*)?dense<"0x(?P<token>[0-9a-f]{32})">(?(type)|(?=\s*:\s*tensor%s))'
    % (_PLAIN, _PLAIN)
)
_LEAST_INLINE_DIGITS = 1 << 14  # MLIR may need to see into a smaller constant, to fold it.


class Weights(NamedTuple):
    """The resources of one file, by name."""

    shown: str
    blobs: dict[str, HexString]
    text_digest: bytes = b""  # That of the rest of the file.

    def _blob(self, spelled: str) -> tuple[HexString, str]:
        """Return the blob of a name as MLIR spells it, and the start of a message about it."""
        name = _unquoted(spelled.encode())
        subject = f"{self.shown}: the dense_resource {quoted(name)}"
        if name not in self.blobs:
            raise InputError(f"{subject} has no data in the file: export it with its weights")
        return self.blobs[name], subject

    def reader_of(self, name: str, nbytes: int) -> Reader:
        """Return a reader of a blob, which must have this size."""
        blob, subject = self._blob(name)
        if blob.length != 2 * nbytes:
            blob.reader(subject)(blob.length)  # Damage is the better explanation.
            raise InputError(f"{subject} has {blob.length // 2:,} bytes; its type needs {nbytes:,}")
        return blob.reader(subject)

    def digest_of(self, name: str) -> None:
        """Return None, since only reading a blob tells its digest."""

    def digest(self) -> str:
        """Return one digest of all the blobs, and raise if any is damaged."""
        total = hashlib.sha256(ascii([(x, y.length) for x, y in self.blobs.items()]).encode())
        for name, blob in self.blobs.items():
            subject = f"{self.shown}: the dense_resource {quoted(name)}"
            for chunk in chunks_of(blob.reader(subject), (blob.length + 1) // 2):
                total.update(chunk)
        return total.hexdigest()

    def appended_to(self, text: str) -> str:
        """Return the text with the blobs that it names, for MLIR's own code generator."""
        named = set(re.findall(rf"dense_resource<({_STRING.decode()}|[\w$.]+)>", text))
        digits = {x: self._blob(x)[0].digits().decode("ascii", "replace") for x in sorted(named)}
        entries = (f'{name}: "0x{_ALIGNMENT}{each}"' for name, each in digits.items())
        section = f"\n{{-# dialect_resources: {{builtin: {{{', '.join(entries)}}}}} #-}}"
        return text + section * bool(named)


def open_file(path: files.Path) -> BinaryIO:
    """Return an MLIR file, in which one can seek. What comes through a pipe is held in memory."""
    if isinstance(path, files.Inline) or not os.path.isfile(path):
        return io.BytesIO(files.read_growing(path, MOST_IR_BYTES, limit_for))
    return files.open_binary(path, MOST_BYTES)


def limit_for(start: bytes | bytearray) -> int:
    """Return the limit on the size of a stream that starts so. Bytecode may hold weights too."""
    narrow = start.replace(b"\0", b"") if start.startswith(files.WIDE_MARKS) else start
    has_weights = any(sign in narrow for sign in _SIGNS_OF_WEIGHTS)
    return MOST_BYTES if has_weights or start.startswith(BYTECODE) else MOST_IR_BYTES


def split(path: files.Path, file: BinaryIO) -> tuple[str, Weights]:
    """Return the text without its weights, and those. Every line keeps its number."""
    name, weights = str(path), Weights(files.shown(path), {})
    opened = OpenFile(file, weights.shown)
    if opened.read_at(0, 2) in files.WIDE_MARKS:
        file.seek(0)
        wide = bytes(files.read_stream(file, weights.shown, MOST_IR_BYTES, limit_for))
        return split(path, io.BytesIO(files.read_text(files.Inline.of(name, wide, "")).encode()))
    data, strings = without_long_strings(opened, MOST_IR_BYTES)
    if (start := _start_of_section(data)) is not None:
        end, lines = _take_blobs(data, start, strings, weights)
        # Unlike a bare line feed, these cannot join a carriage return that stands before them.
        data[start:end] = b"\r\n" * lines
    rest = _without_tokens(bytes(data), strings, weights) if strings else bytes(data)
    text = files.read_text(files.Inline.of(name, rest, ".mlir"), MOST_IR_BYTES)
    return text, weights._replace(text_digest=hashlib.sha256(rest).digest())


def _take_blobs(
    data: bytearray, position: int, strings: dict[bytes, HexString], weights: Weights
) -> tuple[int, int]:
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
            digits = bytes(data[found.end() : position - 1])
            file, start, length = strings.get(digits) or HexString.of(digits, weights.shown)
            skipped = min(_ALIGNMENT_DIGITS, length)
            weights.blobs[name] = HexString(file, start + skipped, length - skipped)
    raise InputError(f"{weights.shown} ends inside its resources: it was cut short")


def _without_tokens(data: bytes, strings: dict[bytes, HexString], weights: Weights) -> bytes:
    """Make a resource of each large inline constant, and put the other strings back."""
    room = MOST_IR_BYTES

    def as_resource(found: re.Match[bytes]) -> bytes:
        string = strings.get(found["token"])
        if string is None or string.length < _LEAST_INLINE_DIGITS:
            return found[0]
        weights.blobs[name := f"vkrun.inline{len(weights.blobs)}"] = string
        return (found["type"] or b"") + f"dense_resource<{name}>".encode()

    def as_digits(found: re.Match[bytes]) -> bytes:
        nonlocal room
        if (string := strings.get(found[0])) is None:
            return found[0]
        if (room := room - string.length) < 0:
            raise InputError(f"{weights.shown} is larger than the limit of {MOST_IR_BYTES:,} bytes")
        return string.digits()

    return _TOKEN.sub(as_digits, _INLINE.sub(as_resource, data))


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
