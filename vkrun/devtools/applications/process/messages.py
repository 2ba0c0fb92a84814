"""Reading the messages that the layer sends.

A message is a header, a name, some 64-bit words and some bytes, all in the host's byte order. The
header has the length of the name and the number of words in 16 bits each, and the number of bytes
in 32.
"""

import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

from vkrun.base.errors import DeviceError, quoted

HEADER = struct.Struct("=HHI")
MAX_NAME_BYTES, MAX_WORDS, MAX_DATA_BYTES = 64, 32, 256 << 20
_WORDS = [struct.Struct(f"={count}Q") for count in range(MAX_WORDS + 1)]
_PREFIX = "on_"


class ProtocolError(DeviceError):
    """The layer has sent what it should not."""


class LayerMessage(NamedTuple):
    """One call of the application's, or a part of one."""

    name: str
    words: tuple[int, ...]
    data: bytes


class MessageReader:
    """Cuts a stream of bytes into messages, wherever the stream itself was cut."""

    def __init__(self) -> None:
        self._pending = bytearray()

    def feed(self, received: bytes) -> Iterator[LayerMessage]:
        """Add bytes, and yield each message that is now whole."""
        pending = self._pending
        pending += received
        while len(pending) >= HEADER.size:
            name_bytes, count, data_bytes = HEADER.unpack_from(pending)
            if name_bytes > MAX_NAME_BYTES or count > MAX_WORDS or data_bytes > MAX_DATA_BYTES:
                raise ProtocolError("the layer has sent a message that is too long")
            words_start = HEADER.size + name_bytes
            data_start = words_start + 8 * count
            if len(pending) < (end := data_start + data_bytes):
                return
            message = LayerMessage(
                pending[HEADER.size : words_start].decode("latin-1"),
                _WORDS[count].unpack_from(pending, words_start),
                bytes(pending[data_start:end]) if data_bytes else b"",
            )
            del pending[:end]
            yield message


class MessageRouter:
    """Passes the message NAME to the method `on_NAME` of whichever receiver has that.

    The words are its positional arguments. If it has the keyword `data`, that gets the bytes.
    """

    def __init__(self, *receivers: object) -> None:
        self.routes: dict[str, tuple[Callable[..., None], int, bool]] = {}
        for receiver in receivers:
            for name in dir(type(receiver)):
                if name.startswith(_PREFIX):
                    method = getattr(receiver, name)
                    code = method.__code__
                    route = method, code.co_argcount - 1, bool(code.co_kwonlyargcount)
                    self.routes[name.removeprefix(_PREFIX)] = route

    def deliver(self, message: LayerMessage) -> None:
        name, words, data = message
        if name not in self.routes or len(words) != self.routes[name][1]:
            raise ProtocolError(
                f"the layer has sent {quoted(name)} with {len(words)} words, which this vkrun "
                "does not know: install vkrun again"
            )
        method, _, takes_data = self.routes[name]
        if takes_data:
            method(*words, data=data)
        else:
            method(*words)


def integers_in(data: bytes, code: str = "Q") -> list[int]:
    """Return the array that a message's bytes hold. `code` is its type, as `struct` spells it."""
    count, remainder = divmod(len(data), struct.calcsize(code))
    if remainder:
        raise ProtocolError("the layer has sent an array that ends inside an element")
    return list(struct.unpack(f"={count}{code}", data))
