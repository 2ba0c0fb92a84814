"""The MLIR compiler's entries in the cache on disk, and when one is stale.

The key has the inputs and the version of vkrun's own code. The versions of the tools are in the
entry instead, so that it can be found where they cannot: a tool makes it stale only if that tool is
in reach and is not the one that made it.
"""

import contextlib
import functools
import importlib.machinery
import os
from collections.abc import Callable, Iterator, Sequence

from vkrun.base import cache, external
from vkrun.base.errors import UnsupportedError
from vkrun.compilers.mlir import tools

Finder = Callable[[], str | None]  # Gives the path of a tool. It may raise if there is none.
_SECTION = "mlir"
_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_OWN_FOLDERS = "base", "compilers", "executable", "spirv"  # All that a compiler may import.


@functools.cache
def _library(name: str) -> str | None:
    """Return the main file of a Python package, without importing it."""
    found = importlib.machinery.PathFinder.find_spec(name)
    return found.origin if found else None


_FINDERS: Sequence[Finder] = (
    tools.find_mlir_opt,
    functools.partial(tools.companion, "mlir-translate"),
    functools.partial(external.find, "spirv-val"),
    *(functools.partial(_library, name) for name in ("xdsl", "numpy", "ml_dtypes")),
)


class Entry:
    """The place in the cache of what is made from some inputs."""

    def __init__(self, *inputs: object, more_tools: Sequence[Finder] = ()) -> None:
        self.key = ascii((_own_versions(), inputs)).encode()
        self.versions = [*_versions_of([*_FINDERS, *more_tools])]

    def fetch(self) -> bytes | None:
        """Return what was stored, or None if nothing was or a tool has changed since."""
        if (entry := cache.fetch(_SECTION, self.key)) is None:
            return None
        *versions, data = entry.split(b"\n", len(self.versions))
        pairs = zip(self.versions, versions, strict=True)
        return data if all(now in (b"", then) for now, then in pairs) else None

    def store(self, data: bytes) -> None:
        """Store a result, after a line for each tool."""
        cache.store(_SECTION, self.key, b"\n".join([*self.versions, data]))


def _versions_of(finders: Sequence[Finder]) -> Iterator[bytes]:
    """Yield the version of each tool, which is empty for one that is not in reach."""
    for find in finders:
        path = None
        with contextlib.suppress(UnsupportedError):  # A step that needs the tool will say so.
            path = find()
        yield ascii(tools.version_of(os.path.realpath(path))).encode() if path else b""


@functools.cache
def _own_versions() -> list[tuple[str, int, int]]:
    return sorted(
        tools.version_of(os.path.join(folder, name))
        for top in _OWN_FOLDERS
        for folder, _, names in os.walk(os.path.join(_PACKAGE, top))
        for name in names
        if name.endswith((".py", ".c"))
    )
