"""Putting the globals of an executable, such as its weights, on a device."""

import hashlib
import io
import math
import weakref
import zlib
from collections.abc import Iterator, Sequence

import numpy as np

from vkrun.base.errors import UnsupportedError, quoted
from vkrun.executable.function import Executable, Global, Resource
from vkrun.executable.resources import Reader, Resources, chunks_of
from vkrun.runtime.device.buffer import from_chunks
from vkrun.runtime.device.engine import Engine
from vkrun.runtime.functions.temporaries import memory_on

# For each device, the memory of each part that some function still uses.
_pools = weakref.WeakKeyDictionary[Engine, weakref.WeakValueDictionary[object, object]]()
_BYTES_AT_ONCE, _FEWEST_BYTES = 256 << 10, 256  # The second is for each run that is read.


class GlobalLoader:
    """Uploads the globals of one file to one device.

    All functions on a device share equal constants. Those of one file share its mutable globals.
    """

    def __init__(
        self, engine: Engine, resources: Resources | None = None, file: object = None
    ) -> None:
        """Take the file's weights, and an identity that differs once its code or its path does."""
        self._engine, self._resources, self._file = engine, resources, file
        self._pool = _pools.setdefault(engine, weakref.WeakValueDictionary())
        self._digests: dict[bytes | Resource, str] = {}  # Of the contents that have been read.

    def load(self, executable: Executable) -> dict[int, object]:
        """Return the memory of each part of each global, by the number of its buffer."""
        for each in executable.globals:
            self._check_size(each)
        return {
            part.buffer: memory
            for each in executable.globals
            for part, memory in zip(each.parts, self._memory_of(each), strict=True)
        }

    def _check_size(self, global_: Global) -> None:
        limit, contents = self._engine.target.max_storage_bytes, global_.contents
        if (nbytes := max(part.nbytes for part in global_.parts)) > limit:
            name = f" {quoted(contents.name)}" if isinstance(contents, Resource) else ""
            raise UnsupportedError(
                f"the global{name} has {nbytes:,} bytes; the limit of {self._engine.info.name} "
                f"for one buffer is {limit:,}"
            )

    def _memory_of(self, global_: Global) -> list[object]:
        contents = global_.contents
        if contents is None and not global_.is_mutable:  # Load steps will write it.
            return self._upload(global_)
        if isinstance(contents, Resource) and self._resources:
            self._resources.reader_of(contents.name, global_.nbytes)  # It checks the size.
            if digest := self._resources.digest_of(contents.name):
                self._digests[contents] = digest
        if contents is None or contents in self._digests:
            found = [self._pool.get(key) for key in self._keys_of(global_)]
            if all(each is not None for each in found):
                return found
        uploaded = self._upload(global_)  # Only reading the contents shows that they are known.
        return [*map(self._pool.setdefault, self._keys_of(global_), uploaded)]

    def _keys_of(self, global_: Global) -> list[object]:
        digest = None if global_.contents is None else self._digests[global_.contents]
        owner = (self._file, global_.name) if global_.is_mutable else None
        sizes = tuple(part.nbytes for part in global_.parts)
        return [(digest, owner, sizes, global_.transposes, number) for number in range(len(sizes))]

    def _upload(self, global_: Global) -> list[object]:
        contents, engine = global_.contents, self._engine
        if contents is None:
            return [memory_on(engine, part.nbytes) for part in global_.parts]
        read, hasher = self._reader_of(contents, global_.nbytes), hashlib.sha256()
        crc = 0

        def chunks(nbytes: int) -> Iterator[bytes]:
            nonlocal crc
            for chunk in chunks_of(read, nbytes):
                if contents not in self._digests:
                    hasher.update(chunk)
                    crc = zlib.crc32(chunk, crc)
                yield chunk

        def laid_out(nbytes: int) -> Iterator[bytes]:
            shape = global_.transposes
            return (
                _transposed(bytearray().join(chunks(nbytes)), *shape) if shape else chunks(nbytes)
            )

        uploaded = [
            memoryview(bytearray().join(laid_out(nbytes)))
            if engine.backends.is_pinned_to_kompute
            else from_chunks(engine, nbytes, laid_out(nbytes))
            for _, nbytes in global_.parts
        ]
        self._digests.setdefault(contents, f"{hasher.hexdigest()}-{crc}")
        return [*uploaded]

    def _reader_of(self, contents: bytes | Resource, nbytes: int) -> Reader:
        if isinstance(contents, bytes):
            return io.BytesIO(contents).read
        if self._resources is None:
            raise UnsupportedError(f"the weights {quoted(contents.name)} are not at hand")
        return self._resources.reader_of(contents.name, nbytes)


def _transposed(data: bytearray, shape: Sequence[int], order: Sequence[int]) -> Iterator[bytes]:
    """Yield an array with its axes in another order, in pieces that stay in a cache."""
    array = np.frombuffer(data, f"u{len(data) // math.prod(shape)}").reshape(shape).transpose(order)
    rows = max(_BYTES_AT_ONCE * len(array) // len(data), _FEWEST_BYTES // array.strides[0], 1)
    for start in range(0, len(array), rows):
        yield array[start : start + rows].copy("K").tobytes()
