"""Answering the layer, and making requests of it. runtime_c/layer/channel.c is the other end.

Some messages are questions, after which the layer waits. It then serves requests until it gets an
answer. Either is a frame: a count of 64-bit words, and those words, of which the first is a
`LayerRequest`.
"""

import enum
import socket
import struct
import sys
from collections.abc import Iterable, Sequence
from typing import Protocol

_ALL_BITS = (1 << 64) - 1


class LayerRequest(enum.IntEnum):
    """What a frame is, with its operands and its reply. The numbers are those of requests.h."""

    ANSWER = 0
    ALLOCATE_BLOCK = (
        1  # A size and a file. Replies a buffer or 0, its address, and if it is shared.
    )
    FREE_BLOCK = 2  # A buffer.
    READ_HOST_MEMORY = 3  # An address and a size. Replies the bytes.
    CLEAR_HOST_MEMORY = 4  # An address and a size.
    CREATE_QUERY_POOL = 5  # A number of timestamps. Replies a pool, or 0.
    RECORD_COMMAND_BUFFER = 6  # A queue family, then commands. Replies a buffer or 0, and its pool.
    DESTROY_OBJECT = 7  # A type and a handle: of a pool, a buffer, an image or memory.


class LayerCommand(enum.IntEnum):
    """What the layer can record, with its operands. The numbers are those of recorder.c."""

    OWN_COMMAND = 0  # The place of the application's command.
    BARRIER = 1  # Between everything before and everything after.
    COPY_BUFFER = 2  # From, to, the offset in each, and the size.
    COPY_IMAGE = 3  # The image, its layout, aspect, level, layers and extent; a buffer, an offset.
    FILL_BUFFER = 4  # A buffer, an offset, a size and a word.
    COPY_QUERIES = 5  # A pool, the first and the count; a buffer and an offset.


class Peer(Protocol):
    """What follows one device of the application."""

    def receive(self, data: bytes) -> None:
        """Take the next bytes from the layer."""

    def tick(self) -> float:
        """Look at the device's progress, and return for how many seconds its work has made none."""

    def finish(self, error: Exception | None) -> None:
        """Save what can be saved. The connection has ended, because of `error` if that is given."""


class LayerChannel:
    """The connection of one device."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection

    def answer(self, words: Iterable[int] = ()) -> None:
        """Let the layer go on."""
        self.request(LayerRequest.ANSWER, *words)

    def request(self, kind: LayerRequest, *operands: int, files: Sequence[int] = ()) -> None:
        """Send a frame. It may be done only between a question and its answer."""
        words = [each & _ALL_BITS for each in (len(operands) + 1, kind, *operands)]
        frame = struct.pack(f"={len(words)}Q", *words)
        sent = 0
        if sys.platform != "win32" and files:
            sent = socket.send_fds(self._socket, [frame], files)
        if sent < len(frame):
            self._socket.sendall(frame[sent:])

    def receive_words(self, count: int) -> tuple[int, ...]:
        """Return the reply to the last request."""
        self.receive_into(memoryview(reply := bytearray(8 * count)))
        return struct.unpack(f"={count}Q", reply)

    def read_host_memory(self, address: int, destination: memoryview) -> None:
        """Fill a view with the application's memory."""
        self.request(LayerRequest.READ_HOST_MEMORY, address, len(destination))
        self.receive_into(destination)

    def receive_into(self, destination: memoryview) -> None:
        while destination:
            if not (count := self._socket.recv_into(destination)):
                raise ConnectionResetError
            destination = destination[count:]
