"""Where the data of a `Resource` comes from: an MLIR file, or a model file."""

from collections.abc import Callable, Iterator
from typing import Protocol

_CHUNK_BYTES = 1 << 19  # It stays in the processor's cache between decoding, hashing and copying.
Reader = Callable[[int], bytes]  # Gives the next so many bytes.


class Resources(Protocol):
    """The weights of one file."""

    def reader_of(self, name: str, nbytes: int) -> Reader:
        """Return a reader of a resource, or raise unless that has this size."""

    def digest_of(self, name: str) -> str | None:
        """Return a resource's SHA-256, a dash and its CRC, if they are known without reading it."""


def chunks_of(read: Reader, nbytes: int) -> Iterator[bytes]:
    """Yield the next so many bytes of a reader, in small pieces."""
    for done in range(0, nbytes, _CHUNK_BYTES):
        yield read(min(_CHUNK_BYTES, nbytes - done))
