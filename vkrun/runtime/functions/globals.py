"""Putting the globals of an executable, such as its weights, on a device."""

from collections.abc import Callable

from vkrun.base.errors import UnsupportedError, quoted
from vkrun.executable.function import Executable, Global, Resource
from vkrun.runtime.device.engine import Engine
from vkrun.runtime.functions.temporaries import memory_on

ResourceReader = Callable[[str, int], memoryview]  # Gives the data of a name, which has that size.


def _no_resources(name: str, nbytes: int) -> memoryview:
    raise UnsupportedError(f"the weights {quoted(name)} are not at hand")


class GlobalLoader:
    """Uploads globals to one device. Executables that it loads share their equal constants."""

    def __init__(self, engine: Engine, read_resource: ResourceReader = _no_resources) -> None:
        self._engine, self._read_resource = engine, read_resource
        self._constants: dict[object, list[object]] = {}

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
                f"the weights{name} have {nbytes:,} bytes; the limit of {self._engine.info.name} "
                f"for one buffer is {limit:,}"
            )

    def _memory_of(self, global_: Global) -> list[object]:
        if global_.is_mutable or global_.contents is None:
            return self._upload(global_)
        key = global_.contents, *(part.nbytes for part in global_.parts)
        if key not in self._constants:
            self._constants[key] = self._upload(global_)
        return self._constants[key]

    def _upload(self, global_: Global) -> list[object]:
        if global_.contents is None:
            return [memory_on(self._engine, part.nbytes) for part in global_.parts]
        if isinstance(global_.contents, Resource):
            data = self._read_resource(global_.contents.name, global_.nbytes)
        else:
            data = memoryview(global_.contents)
        buffers = []
        for part in global_.parts:
            buffers.append(memory_on(self._engine, data[: part.nbytes]))
            data = data[part.nbytes :]
        return buffers
