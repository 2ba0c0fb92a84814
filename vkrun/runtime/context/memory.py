"""Allocating and freeing the memory of a device."""

import weakref
from collections.abc import Callable
from typing import Protocol, TypeVar

from vkrun.backends.protocol import Storage
from vkrun.base.errors import InputError, OutOfMemoryError, UnsupportedError
from vkrun.runtime.context.context import Context

T = TypeVar("T")


class Cache(Protocol):
    """Objects that refer to storages and hold memory themselves, but can be made again."""

    def forget(self, storage: Storage, /) -> None:
        """Drop those that refer to a storage."""

    def clear(self) -> None:
        """Drop them all."""


class DeviceMemory:
    """The live storages of one device."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.storages: set[Storage] = set()
        self.cache: Cache | None = None
        _of_every_device.add(self)

    def allocate(self, size: int, limit: int, host_visible: bool = False) -> Storage:
        """Return storage with undefined contents, which lives until it is passed to `free`."""
        if size < 0:
            raise InputError(f"a buffer cannot have {size} bytes")
        if size > limit:
            name = self._context.selection.info.name
            raise UnsupportedError(
                f"a buffer of {size:,} bytes is past the limit of {name}, {limit:,}"
            )
        with self._context.using_backend() as backend:
            storage = self.with_room(lambda: backend.allocate(size, host_visible))
            self.storages.add(storage)
            return storage

    def free(self, storage: Storage | None) -> None:
        """Free a storage once queued work is done with it. A finalizer may call this."""
        if storage is None:
            return

        def action() -> None:
            self.storages.discard(storage)
            if self.cache is not None:
                self.cache.forget(storage)
            self._context.backends.require_backend("device memory").free(storage)

        self._context.lock.defer(action)

    def with_room(self, attempt: Callable[[], T]) -> T:
        """Call `attempt`, and again after `make_room` if memory runs out. It needs the lock."""
        try:
            return attempt()
        except OutOfMemoryError:
            self.make_room()
        return attempt()

    def make_room(self) -> None:
        """Clear the cache of every open device, as they may share a GPU. It needs the lock."""
        self._clear_cache()
        for other in list(_of_every_device):
            if other is not self:
                other.clear_cache_later()

    def clear_cache_later(self) -> None:
        """Clear the cache as soon as this device's lock is free."""
        self._context.lock.defer(self._clear_cache)

    def _clear_cache(self) -> None:
        if self.cache is not None:
            self.cache.clear()


_of_every_device: "weakref.WeakSet[DeviceMemory]" = weakref.WeakSet()
