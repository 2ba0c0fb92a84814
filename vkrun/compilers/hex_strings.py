"""Reading a file of MLIR without the long strings of hexadecimal digits that hold its weights.

The strings stay in the file until they are uploaded, so a model's text is never in memory whole.
"""

import binascii
import io
import os
import re
import weakref
from collections.abc import Callable
from typing import BinaryIO, NamedTuple

from vkrun.base.errors import InputError

_CHUNK_BYTES = 1 << 20
_LEAST_DIGITS = 1024
_LONG_STRING = re.compile(rb'"0x(?=[0-9A-Fa-f]{%d})' % _LEAST_DIGITS)


class OpenFile:
    """A file that stays open while something may read it, and that must not change meanwhile."""

    def __init__(self, file: BinaryIO, shown: str) -> None:
        self.file, self.shown = file, shown
        self._state = self._current_state()
        weakref.finalize(self, file.close)

    def _current_state(self) -> tuple[int, int] | None:
        if isinstance(self.file, io.BytesIO):
            return None
        status = os.fstat(self.file.fileno())
        return status.st_size, status.st_mtime_ns

    def read_at(self, offset: int, size: int) -> bytes:
        """Return so many bytes from an offset, or fewer at the end of the file."""
        try:
            self.file.seek(offset)
            data = self.file.read(size)
        except OSError as error:
            raise InputError(f"cannot read {self.shown}: {error.strerror}") from None
        if self._current_state() != self._state:
            raise InputError(f"{self.shown} has changed while it was being loaded")
        return data


class HexString(NamedTuple):
    """Some hexadecimal digits in a file."""

    file: OpenFile
    start: int
    length: int

    @staticmethod
    def of(digits: bytes, shown: str) -> "HexString":
        """Return the string of some digits that are in memory."""
        return HexString(OpenFile(io.BytesIO(digits), shown), 0, len(digits))

    def digits(self) -> bytes:
        """Return all the digits."""
        return self.file.read_at(self.start, self.length)

    def reader(self, subject: str) -> Callable[[int], bytes]:
        """Return a function that decodes the next so many bytes."""
        position = self.start

        def read(size: int) -> bytes:
            nonlocal position
            digits = self.file.read_at(position, min(2 * size, self.start + self.length - position))
            position += len(digits)
            try:
                return binascii.a2b_hex(digits)
            except binascii.Error as error:
                raise InputError(f"{subject} is damaged: {str(error).lower()}") from None

        return read


def without_long_strings(file: OpenFile, limit: int) -> tuple[bytearray, dict[bytes, HexString]]:
    """Return a file's bytes with a random token for the digits of each long string, and those.

    What is left may have `limit` bytes.
    """
    text, strings = bytearray(), dict[bytes, HexString]()
    offset = searched = 0
    while chunk := file.read_at(offset, _CHUNK_BYTES):
        text += chunk
        offset += len(chunk)
        while found := _LONG_STRING.search(text, searched):
            start, token = offset - (len(text) - found.end()), os.urandom(16).hex().encode()
            rest = bytes(text[found.end() :])
            while b'"' not in rest and (rest := file.read_at(offset, _CHUNK_BYTES)):
                offset += len(rest)
            rest = rest[max(rest.find(b'"'), 0) :]
            strings[token] = HexString(file, start, offset - len(rest) - start)
            searched = found.end()
            text[searched:] = token + rest
        searched = max(searched, len(text) - _LEAST_DIGITS - 3)  # A string may start at the end.
        if searched > limit:
            raise InputError(f"{file.shown} is larger than the limit of {limit:,} bytes")
    return text, strings
