"""Reading and writing the memory of a launch, whether it is the host's or the device's."""

from collections.abc import Callable, Iterable

from vkrun.backends import host
from vkrun.instruments.settings import KernelMemory
from vkrun.runtime.device.engine import Engine


def read(engine: Engine, storage: object, start: int, size: int) -> memoryview:
    """Return a copy of some bytes. With no storage, `start` is an address of the host."""
    copy = bytearray(size)
    if storage is None:
        host.ffi.memmove(copy, host.pointer_to(start), size)
    else:
        with engine.context.using_backend() as backend:
            backend.read(host.ffi.from_buffer(copy), storage, start, size)
    return memoryview(copy)


def save(engine: Engine, memory: Iterable[KernelMemory]) -> Callable[[], None]:
    """Copy some memory, and return a function that puts it back as it was."""
    saved = {each[:3]: read(engine, *each[:3]) for each in memory if each.size}

    def restore() -> None:
        for (storage, start, size), copy in saved.items():
            if storage is None:
                host.ffi.memmove(host.pointer_to(start), copy, size)
            else:
                with engine.context.using_backend() as backend:
                    backend.write(storage, start, host.ffi.from_buffer(copy), size)

    return restore
